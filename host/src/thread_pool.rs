//! Runs blocking work away from the threads that drive runs.

use std::any::Any;

use tokio::task::{JoinError, JoinHandle};

type Erased = Box<dyn Any + Send>;

/// As `tokio::task::spawn_blocking`, whose code would be compiled again for each caller's closure.
pub(crate) fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = Result<T, JoinError>> {
    let task = spawn_erased(Box::new(|| Box::new(work())));
    async { Ok(*task.await?.downcast().expect("the task gives what its work gave")) }
}

fn spawn_erased(work: Box<dyn FnOnce() -> Erased + Send>) -> JoinHandle<Erased> {
    tokio::task::spawn_blocking(work)
}
