//! The older HTTP transport, of protocol version 2024-11-05. The server's messages come in one stream of events,
//! whose first names the URL to which the client posts its own.

use std::{io, time::Duration};

use futures_util::{StreamExt, future::ready, stream::BoxStream};
use reqwest::Client;
use rmcp::{
    RoleClient,
    model::{ClientJsonRpcMessage, ServerJsonRpcMessage},
    transport::{Transport, streamable_http_client::StreamableHttpClient},
};
use url::Url;

use crate::http_client;

/// A server with the newer transport may open a stream too, and names no endpoint in it.
const ENDPOINT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct SseTransport {
    client: Client,
    endpoint: Url,
    messages: BoxStream<'static, ServerJsonRpcMessage>,
}

impl SseTransport {
    /// There is none if `url` does not speak this transport.
    pub(super) async fn open(client: &Client, url: &Url) -> Result<Option<Self>, String> {
        let opening = async {
            let stream = client.get_stream(url.as_str().into(), None, None, None, Default::default());
            let until_broken = stream.await.ok()?.take_while(|event| ready(event.is_ok()));
            let mut events = until_broken.filter_map(|event| ready(event.ok()));
            loop {
                let event = events.next().await?;
                if event.event.as_deref() == Some("endpoint") {
                    return Some((url.join(event.data?.trim()).ok()?, events));
                }
            }
        };
        let Ok(Some((endpoint, events))) = tokio::time::timeout(ENDPOINT_TIMEOUT, opening).await else {
            return Ok(None);
        };
        if endpoint.origin() != url.origin() {
            return Err(format!(
                "it wants its messages at {}, and headers are never taken to another origin; give url that origin",
                http_client::shown(&endpoint)
            ));
        }
        let messages =
            events.filter_map(|event| ready(event.data.and_then(|data| serde_json::from_str(&data).ok())));
        Ok(Some(Self { client: client.clone(), endpoint, messages: messages.boxed() }))
    }
}

impl Transport<RoleClient> for SseTransport {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ClientJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let sending = self.client.post(self.endpoint.clone()).json(&message).send();
        async move {
            match sending.await.map_err(|error| io::Error::other(http_client::cause(error)))?.status() {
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
