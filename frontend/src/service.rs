//! The clients' protocol: Flight SQL, and plain Flight with SQL text as the command or the ticket.
//!
//! A statement that writes runs in GetFlightInfo or DoPut, because clients may never fetch its
//! ticket. Handles and tickets carry the SQL and its parameters, so no call depends on an earlier one.

mod messages;
mod metadata;
mod upload;

use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow_flight::sql::{
    ActionCreatePreparedStatementRequest, Any, Command, DoPutPreparedStatementResult,
    DoPutUpdateResult, ProstMessageExt, TicketStatementQuery,
};
use arrow_flight::{Action, FlightData, FlightDescriptor, FlightEndpoint, FlightInfo, Ticket};
use async_trait::async_trait;
use bytes::Bytes;
use datafusion::common::ScalarValue;
use futures::{StreamExt, TryStreamExt, stream};
pub use messages::Request;
use messages::{Asked, PreparedStatement};
use prost::Message;
use tonic::Streaming;
use wingmate_flight_proto::transport::{
    Replies, Service, encode_batches, encode_schema, one_reply,
};
use wingmate_flight_proto::{Kind, Result, bail, error};

use crate::Frontend;
use crate::sql::{self, split_script};

#[async_trait]
impl Service for Frontend {
    async fn get_flight_info(self: Arc<Self>, descriptor: FlightDescriptor) -> Result<FlightInfo> {
        let (schema, ticket) = match Asked::by_descriptor(&descriptor)? {
            Asked::Statement(request) => {
                let mut request = self.run_all_but_last(request).await?;
                let schema = self.describe(&request).await?;
                if schema.is_none() {
                    request = Request {
                        written: Some(self.run_for_effect(&request).await?),
                        ..Request::default()
                    };
                }
                let ticket = TicketStatementQuery { statement_handle: request.to_bytes() }.as_any();
                (schema.unwrap_or_else(count_schema), ticket.encode_to_vec().into())
            }
            Asked::Other(command) => {
                (metadata::answer(&self.catalog, *command).await?.schema(), descriptor.cmd.clone())
            }
        };
        let endpoint = FlightEndpoint::new().with_ticket(Ticket { ticket });
        Ok(FlightInfo {
            schema: encode_schema(&schema)?,
            ..FlightInfo::new().with_endpoint(endpoint).with_descriptor(descriptor)
        })
    }

    async fn get_schema(self: Arc<Self>, descriptor: FlightDescriptor) -> Result<Bytes> {
        let schema = match Asked::by_descriptor(&descriptor)? {
            Asked::Statement(request) => {
                self.describe(&request).await?.unwrap_or_else(count_schema)
            }
            Asked::Other(command) => metadata::answer(&self.catalog, *command).await?.schema(),
        };
        encode_schema(&schema)
    }

    async fn do_get(self: Arc<Self>, ticket: Bytes) -> Result<Replies<FlightData>> {
        let batch = match Asked::by_bytes(&ticket)? {
            Asked::Statement(Request { written: Some(count), .. }) => count_batch(count)?,
            Asked::Statement(request) => {
                let request = self.run_all_but_last(request).await?;
                if self.describe(&request).await?.is_some() {
                    let (schema, batches) = self.query(&request).await?;
                    return Ok(encode_batches(schema, batches).boxed());
                }
                count_batch(self.run_for_effect(&request).await?)?
            }
            Asked::Other(command) => metadata::answer(&self.catalog, *command).await?,
        };
        Ok(encode_batches(batch.schema(), one_reply(batch)).boxed())
    }

    async fn do_put(
        self: Arc<Self>,
        first: FlightData,
        rest: Streaming<FlightData>,
    ) -> Result<Replies<Bytes>> {
        let descriptor = first
            .flight_descriptor
            .clone()
            .ok_or_else(|| error!(Invalid, "the first message of DoPut has no descriptor"))?;
        let upload = upload::Upload::new(first, rest);
        let request = match Asked::command(&descriptor.cmd)? {
            Some(Command::CommandStatementIngest(ingest)) => {
                return Ok(update_result(upload.ingest(&self, ingest).await?));
            }
            Some(Command::CommandStatementUpdate(update)) => Request::of_sql(update.query),
            Some(Command::CommandPreparedStatementUpdate(update)) => {
                upload.bind(Request::from_bytes(update.prepared_statement_handle)?).await?
            }
            Some(Command::CommandPreparedStatementQuery(query)) => {
                let bound =
                    upload.bind(Request::from_bytes(query.prepared_statement_handle)?).await?;
                let result = DoPutPreparedStatementResult {
                    prepared_statement_handle: Some(bound.to_bytes()),
                };
                return Ok(one_reply(result.encode_to_vec().into()));
            }
            _ => bail!(
                Unsupported,
                "DoPut takes Flight SQL's commands for ingest, updates and parameters"
            ),
        };
        Ok(update_result(self.run_for_effect(&self.run_all_but_last(request).await?).await?))
    }

    async fn do_action(self: Arc<Self>, action: Action) -> Result<Replies<Bytes>> {
        match action.r#type.as_str() {
            "CreatePreparedStatement" => {
                let body = Any::decode(action.body).ok().and_then(|any| {
                    any.unpack::<ActionCreatePreparedStatementRequest>().ok().flatten()
                });
                let body =
                    body.ok_or_else(|| error!(Invalid, "cannot decode CreatePreparedStatement"))?;
                Ok(one_reply(self.prepare(Request::of_sql(body.query)).await?.to_bytes()))
            }
            // Nothing is kept for a prepared statement or a session.
            "ClosePreparedStatement" => Ok(stream::empty().boxed()),
            "CloseSession" => Ok(one_reply(messages::session_closed())),
            other => bail!(Unsupported, "the action {other:?} is not supported"),
        }
    }
}

impl Frontend {
    async fn prepare(&self, request: Request) -> Result<PreparedStatement> {
        let statements = split_script(&request.sql)?;
        let last = Request::of_sql(statements.last().ok_or_else(no_statement)?.to_string());
        let sql::Parsed { statement, parameters } = sql::parse(&last.sql)?;
        // The types of a result may follow from those of the parameters, or from earlier statements.
        let schema = match self
            .describe(&last.with_parameters(vec![ScalarValue::Null; parameters])?)
            .await
        {
            Err(error)
                if statements.len() > 1 || (parameters > 0 && error.kind != Kind::NotFound) =>
            {
                None
            }
            described => described?,
        };
        let parameters = Schema::new(Vec::from_iter(
            (1..=parameters).map(|number| Field::new(format!("${number}"), DataType::Null, true)),
        ));
        Ok(PreparedStatement {
            handle: request.to_bytes(),
            dataset_schema: schema.map_or(Ok(Bytes::new()), |schema| encode_schema(&schema))?,
            parameter_schema: if parameters.fields().is_empty() {
                Bytes::new()
            } else {
                encode_schema(&parameters)?
            },
            is_update: Some(!statement.returns_rows()),
        })
    }

    /// Runs a script up to its last statement, and returns that. A syntax error anywhere runs none.
    async fn run_all_but_last(&self, request: Request) -> Result<Request> {
        let statements = split_script(&request.sql)?;
        let (last, earlier) = statements.split_last().ok_or_else(no_statement)?;
        if !earlier.is_empty() {
            statements.iter().try_for_each(|statement| sql::parse(statement).map(drop))?;
        }
        for statement in earlier {
            self.run_for_effect(&Request::of_sql(statement.to_string())).await?;
        }
        Ok(Request { sql: last.to_string(), ..request.clone() })
    }

    /// The rows that one statement wrote. A query runs too, for its errors.
    async fn run_for_effect(&self, request: &Request) -> Result<u64> {
        let parsed = sql::parse(&request.sql)?;
        if parsed.statement.returns_rows() {
            return self.query(request).await?.1.try_fold(0, async |written, _| Ok(written)).await;
        }
        let written = self.update(&parsed, &request.parameter_rows()?).await;
        self.noting_lost_datanodes(written).await
    }

    /// A write is not tried again, but the client's next try should know which datanodes are left.
    async fn noting_lost_datanodes(&self, written: Result<u64>) -> Result<u64> {
        if written.as_ref().is_err_and(|error| error.kind == Kind::Unavailable) {
            self.cluster.refresh(&self.catalog).await?;
        }
        written
    }
}

fn no_statement() -> wingmate_flight_proto::Error {
    error!(Invalid, "the SQL holds no statement")
}

fn count_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("count", DataType::Int64, false)]))
}

fn count_batch(count: u64) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new(count_schema(), vec![Arc::new(Int64Array::from(vec![count as i64]))])?)
}

fn update_result(count: u64) -> Replies<Bytes> {
    one_reply(DoPutUpdateResult { record_count: count as i64 }.encode_to_vec().into())
}
