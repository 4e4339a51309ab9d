//! Flight connections and servers, set up for large batches and short queries.

mod batches;
mod channel;
mod server;

use std::collections::HashMap;
use std::time::Duration;

use arrow_flight::Action;
use arrow_flight::flight_service_client::FlightServiceClient;
pub use batches::{batch_bytes, decode_batches, encode_batches, encode_schema};
pub use channel::{Dispatch, Resolver};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use server::{Replies, Service, one_reply, serve};
use tonic::transport::{Channel, Endpoint};
use url::Url;

use crate::{Error, Kind, Result, error, ticket};

/// Clients do not split the batches that they ingest, so this is well above any usual batch.
const MAX_MESSAGE_BYTES: usize = 1 << 30;
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
/// HTTP/2's largest, so that streams that nobody reads cannot starve the others of a connection.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
const FRAME_BYTES: u32 = 1 << 20;

pub type Client = FlightServiceClient<Channel>;

/// A client that connects on first use, and again after a failure.
pub fn connect(url: &Url) -> Result<Client> {
    let address =
        url.host_str().zip(url.port()).filter(|_| matches!(url.scheme(), "grpc" | "grpc+tcp"));
    let endpoint = address
        .and_then(|(host, port)| Endpoint::from_shared(format!("http://{host}:{port}")).ok());
    let channel = endpoint
        .ok_or_else(|| error!(Invalid, "{url} is not of the form grpc://HOST:PORT"))?
        .tcp_nodelay(true)
        .connect_timeout(Duration::from_secs(5))
        .http2_keep_alive_interval(Duration::from_secs(10))
        .keep_alive_timeout(Duration::from_secs(60))
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .connect_lazy();
    Ok(Client::new(channel).max_decoding_message_size(usize::MAX))
}

/// One warm connection to each datanode.
#[derive(Debug, Default)]
pub struct Connections(Mutex<HashMap<Url, Client>>);

impl Connections {
    pub fn client(&self, url: &Url) -> Result<Client> {
        let mut clients = self.0.lock();
        if !clients.contains_key(url) {
            clients.insert(url.clone(), connect(url)?);
        }
        Ok(clients[url].clone())
    }

    /// Calls an action of a datanode.
    pub async fn call<R: DeserializeOwned>(
        &self,
        url: &Url,
        action: &str,
        request: &impl Serialize,
    ) -> Result<R> {
        let action = Action::new(action, ticket::encode(request));
        let reply =
            async { self.client(url)?.do_action(action).await?.into_inner().message().await }.await;
        ticket::decode(
            &reply.map_err(|status| from_datanode(url, status))?.unwrap_or_default().body,
        )
    }
}

/// Says which datanode an error is about, unless it is about the statement.
pub fn from_datanode(url: &Url, error: impl Into<Error>) -> Error {
    match error.into() {
        error @ Error { kind: Kind::Invalid | Kind::Unsupported, .. } => error,
        error => error.context(format_args!("datanode {url}")),
    }
}
