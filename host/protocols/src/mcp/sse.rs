//! The older HTTP transport, of protocol version 2024-11-05. The server's messages come in one stream of events,
//! whose first names the URL to which the client posts its own.

use std::{io, time::Duration};

use futures_util::{
    StreamExt,
    future::{BoxFuture, ready},
    stream::BoxStream,
};
use reqwest::{Client, Url};
use rmcp::{
    RoleClient,
    model::{ClientJsonRpcMessage, ServerJsonRpcMessage},
    transport::{Transport, streamable_http_client::StreamableHttpClient},
};

/// A server with the newer transport may open a stream too, and names no endpoint in it.
const ENDPOINT_TIMEOUT: Duration = Duration::from_secs(10);

/// An open stream of events, with its endpoint.
pub struct SseTransport {
    client: Client,
    endpoint: Url,
    messages: BoxStream<'static, ServerJsonRpcMessage>,
    describe: fn(reqwest::Error) -> String,
}

impl SseTransport {
    /// There is none if `url` does not speak this transport. `describe` words the error of a message that is not sent.
    pub fn open<'a>(
        client: &'a Client,
        url: &'a Url,
        describe: fn(reqwest::Error) -> String,
    ) -> BoxFuture<'a, Option<Self>> {
        let opening = async move {
            let stream = client.get_stream(url.as_str().into(), None, None, None, Default::default());
            let until_broken = stream.await.ok()?.take_while(|event| ready(event.is_ok()));
            let mut events = until_broken.filter_map(|event| ready(event.ok()));
            let endpoint = loop {
                let event = events.next().await?;
                if event.event.as_deref() == Some("endpoint") {
                    break url.join(event.data?.trim()).ok()?;
                }
            };
            let messages = events
                .filter_map(|event| ready(event.data.and_then(|data| serde_json::from_str(&data).ok())));
            Some(Self { client: client.clone(), endpoint, messages: messages.boxed(), describe })
        };
        Box::pin(async { tokio::time::timeout(ENDPOINT_TIMEOUT, opening).await.ok()? })
    }

    /// Where the server wants its messages. It may have named any origin.
    pub fn endpoint(&self) -> &Url {
        &self.endpoint
    }
}

impl Transport<RoleClient> for SseTransport {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ClientJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let sending = self.client.post(self.endpoint.clone()).json(&message).send();
        let describe = self.describe;
        async move {
            match sending.await.map_err(|error| io::Error::other(describe(error)))?.status() {
                status if status.is_success() => Ok(()),
                status => Err(io::Error::other(format!("it answered a message with {status}"))),
            }
        }
    }

    fn receive(&mut self) -> impl Future<Output = Option<ServerJsonRpcMessage>> + Send {
        self.messages.next()
    }

    async fn close(&mut self) -> io::Result<()> {
        self.messages = futures_util::stream::empty().boxed();
        Ok(())
    }
}
