//! Serves a [`Service`] as Arrow Flight. Errors become gRPC statuses here, and a panic fails only
//! the call that it happened in.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use tokio::net::TcpListener;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use super::{CONNECTION_WINDOW_BYTES, FRAME_BYTES, MAX_MESSAGE_BYTES, STREAM_WINDOW_BYTES};
use crate::{Error, Result, error};

pub type Replies<T> = BoxStream<'static, Result<T>>;

pub fn one_reply<T: Send + 'static>(reply: T) -> Replies<T> {
    stream::iter([Ok(reply)]).boxed()
}

/// The Flight methods that our servers answer.
#[async_trait]
pub trait Service: Send + Sync + 'static {
    async fn do_get(self: Arc<Self>, ticket: Bytes) -> Result<Replies<FlightData>>;

    /// Replies with each result's metadata.
    async fn do_put(
        self: Arc<Self>,
        first: FlightData,
        rest: Streaming<FlightData>,
    ) -> Result<Replies<Bytes>>;

    /// Replies with each result's body.
    async fn do_action(self: Arc<Self>, action: Action) -> Result<Replies<Bytes>>;

    async fn get_flight_info(self: Arc<Self>, _descriptor: FlightDescriptor) -> Result<FlightInfo> {
        Err(error!(Unsupported, "this is a datanode; clients connect to a frontend"))
    }

    /// Replies with the schema's IPC message.
    async fn get_schema(self: Arc<Self>, _descriptor: FlightDescriptor) -> Result<Bytes> {
        Err(unsupported("GetSchema"))
    }

    async fn do_exchange(
        self: Arc<Self>,
        _first: FlightData,
        _rest: Streaming<FlightData>,
    ) -> Result<Replies<FlightData>> {
        Err(unsupported("DoExchange"))
    }
}

pub async fn serve(service: Arc<impl Service>, listener: TcpListener) -> Result<()> {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        // A shuffle holds a stream for each partition, and cannot go on until it has them all.
        .max_concurrent_streams(u32::MAX)
        .add_service(
            FlightServiceServer::new(Adapter(service)).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)))
        .await
        .map_err(|cause| error!(Unavailable, "the server stopped: {cause}"))
}

struct Adapter<S>(Arc<S>);

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

#[async_trait]
impl<S: Service> FlightService for Adapter<S> {
    type HandshakeStream = Stream<HandshakeResponse>;
    type ListFlightsStream = Stream<FlightInfo>;
    type DoGetStream = Stream<FlightData>;
    type DoPutStream = Stream<PutResult>;
    type DoExchangeStream = Stream<FlightData>;
    type DoActionStream = Stream<arrow_flight::Result>;
    type ListActionsStream = Stream<ActionType>;

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> Reply<FlightInfo> {
        Ok(Response::new(caught(self.0.clone().get_flight_info(request.into_inner())).await?))
    }

    async fn get_schema(&self, request: Request<FlightDescriptor>) -> Reply<SchemaResult> {
        Ok(Response::new(SchemaResult {
            schema: caught(self.0.clone().get_schema(request.into_inner())).await?,
        }))
    }

    async fn do_get(&self, request: Request<Ticket>) -> Reply<Self::DoGetStream> {
        streamed(self.0.clone().do_get(request.into_inner().ticket), |data| data).await
    }

    async fn do_put(&self, request: Request<Streaming<FlightData>>) -> Reply<Self::DoPutStream> {
        let (first, rest) = split_first(request).await?;
        streamed(self.0.clone().do_put(first, rest), |app_metadata| PutResult { app_metadata })
            .await
    }

    async fn do_exchange(
        &self,
        request: Request<Streaming<FlightData>>,
    ) -> Reply<Self::DoExchangeStream> {
        let (first, rest) = split_first(request).await?;
        streamed(self.0.clone().do_exchange(first, rest), |data| data).await
    }

    async fn do_action(&self, request: Request<Action>) -> Reply<Self::DoActionStream> {
        streamed(self.0.clone().do_action(request.into_inner()), arrow_flight::Result::new).await
    }

    async fn handshake(
        &self,
        _: Request<Streaming<HandshakeRequest>>,
    ) -> Reply<Self::HandshakeStream> {
        Err(unsupported("authentication").into())
    }

    async fn list_flights(&self, _: Request<Criteria>) -> Reply<Self::ListFlightsStream> {
        Err(unsupported("ListFlights").into())
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Reply<PollInfo> {
        Err(unsupported("PollFlightInfo").into())
    }

    async fn list_actions(&self, _: Request<Empty>) -> Reply<Self::ListActionsStream> {
        Err(unsupported("ListActions").into())
    }
}

fn unsupported(what: &str) -> Error {
    error!(Unsupported, "{what} is not supported")
}

async fn split_first(
    request: Request<Streaming<FlightData>>,
) -> Result<(FlightData, Streaming<FlightData>)> {
    let mut messages = request.into_inner();
    let first =
        messages.message().await?.ok_or_else(|| error!(Invalid, "the call has no message"))?;
    Ok((first, messages))
}

async fn caught<T>(reply: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(reply).catch_unwind().await.unwrap_or_else(|panic| Err(panicked(&*panic)))
}

async fn streamed<T: 'static, M: 'static>(
    replies: impl Future<Output = Result<Replies<T>>>,
    message: fn(T) -> M,
) -> Reply<Stream<M>> {
    let replies = AssertUnwindSafe(caught(replies).await?).catch_unwind();
    let replies = replies.map(|reply| reply.unwrap_or_else(|panic| Err(panicked(&*panic))));
    Ok(Response::new(replies.map_ok(message).map_err(Status::from).boxed()))
}

fn panicked(panic: &(dyn std::any::Any + Send)) -> Error {
    let message = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied());
    error!(Internal, "internal error: {}", message.unwrap_or("a panic"))
}
