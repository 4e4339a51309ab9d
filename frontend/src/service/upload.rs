//! The batches that a client sends with DoPut: rows to ingest, or parameters.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use arrow_flight::FlightData;
use arrow_flight::decode::{DecodedPayload, FlightDataDecoder};
use arrow_flight::sql::{CommandStatementIngest, TableExistsOption, TableNotExistOption};
use futures::{StreamExt, TryStreamExt, future, stream};
use tonic::Streaming;
use wingmate_flight_proto::{Error, Result, bail, error};

use super::Request;
use crate::Frontend;
use crate::frontend::{IfExists, IngestMode};
use crate::run::Batches;
use crate::sql::check_schema;

pub struct Upload(FlightDataDecoder);

impl Upload {
    pub fn new(first: FlightData, rest: Streaming<FlightData>) -> Self {
        // A call that the client cancelled ends its stream just as a complete one does. The server
        // drops a cancelled call when it next waits, so it must wait once before it believes the end.
        let confirm_end =
            stream::once(tokio::task::yield_now()).filter_map(|()| future::ready(None));
        let messages = stream::iter([Ok(first)]).chain(rest).chain(confirm_end);
        Self(FlightDataDecoder::new(
            messages
                .try_filter(|message| future::ready(!message.data_header.is_empty()))
                .err_into(),
        ))
    }

    /// The first schema, and the batches. Later schemas may differ, as when each is a file's.
    async fn batches(mut self) -> Result<Option<(SchemaRef, Batches)>> {
        self.0.try_next().await?;
        let Some(schema) = self.0.schema().map(Arc::clone) else { return Ok(None) };
        let batches = self.0.map_err(Error::from).try_filter_map(|message| {
            future::ok(if let DecodedPayload::RecordBatch(batch) = message.payload {
                Some(batch)
            } else {
                None
            })
        });
        Ok(Some((schema, batches.boxed())))
    }

    /// The request, with these values in place of any that it had.
    pub async fn bind(self, request: Request) -> Result<Request> {
        match self.batches().await? {
            Some((schema, batches)) if !schema.fields().is_empty() => {
                request.with_batches(&schema, &batches.try_collect::<Vec<_>>().await?)
            }
            _ => Ok(request),
        }
    }

    pub async fn ingest(self, frontend: &Frontend, command: CommandStatementIngest) -> Result<u64> {
        check_schema(
            command.catalog.as_deref().filter(|name| !name.is_empty()),
            command.schema.as_deref().filter(|name| !name.is_empty()),
        )?;
        if command.temporary || command.transaction_id.is_some() || !command.options.is_empty() {
            bail!(
                Unsupported,
                "ingest into a temporary table, in a transaction or with options is not supported"
            );
        }
        let options = command.table_definition_options.unwrap_or_default();
        let if_exists = match options.if_exists() {
            TableExistsOption::Append => IfExists::Append,
            TableExistsOption::Replace => IfExists::Replace,
            TableExistsOption::Fail | TableExistsOption::Unspecified => IfExists::Fail,
        };
        let mode =
            IngestMode { create: options.if_not_exist() == TableNotExistOption::Create, if_exists };
        let (schema, batches) = self
            .batches()
            .await?
            .ok_or_else(|| error!(Invalid, "the ingested stream has no schema"))?;
        frontend
            .noting_lost_datanodes(frontend.ingest(&command.table, mode, &schema, batches).await)
            .await
    }
}
