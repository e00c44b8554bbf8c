//! Ways to run work that must not block the runtime, or must not stop half-way.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, future::BoxFuture};
use turnhost_contracts::Error;

use super::internal;
use crate::thread_pool;

/// Does `work` off the runtime's threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    thread_pool::spawn(work).await.map_err(internal)?
}

/// Does `work` in the caller's task. If the caller drops it, the rest is done in a task of its own.
pub(crate) fn to_completion<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> impl Future<Output = T> {
    ToCompletion(Some(work.boxed()))
}

struct ToCompletion<T: Send + 'static>(Option<BoxFuture<'static, T>>);

impl<T: Send + 'static> Future for ToCompletion<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        let output = ready!(self.0.as_mut().expect("it is not polled once it is done").poll_unpin(context));
        self.0 = None;
        Poll::Ready(output)
    }
}

impl<T: Send + 'static> Drop for ToCompletion<T> {
    fn drop(&mut self) {
        if let (Some(rest), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current())
            && !std::thread::panicking()
        {
            runtime.spawn(rest);
        }
    }
}
