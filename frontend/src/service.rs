//! The clients' protocol: Flight SQL, and plain Flight with SQL text or a table's path.
//!
//! A statement that writes runs in GetFlightInfo or DoPut, because clients may never fetch its
//! ticket. Handles and tickets carry the SQL and its parameters, so any frontend can take any call.

mod info;
mod messages;
mod metadata;
mod options;
mod prepared;
mod statements;
mod upload;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use arrow_flight::flight_descriptor::DescriptorType;
use arrow_flight::sql::{Command, DoPutUpdateResult};
use arrow_flight::{Action, FlightData, FlightDescriptor, FlightEndpoint, FlightInfo, Ticket};
use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use messages::Asked;
pub use messages::Request;
pub use prepared::Bindings;
use prost::Message;
use tonic::Streaming;
use tonic::metadata::MetadataMap;
use wingmate_flight_proto::metrics::{Registry, gauge};
use wingmate_flight_proto::ticket::StatementId;
use wingmate_flight_proto::transport::{
    Call, Replies, Service, authorization, encode_batches, encode_schema, from_ipc, one_reply,
};
use wingmate_flight_proto::{Result, bail, error, ticket};

use crate::catalog::DataFile;
use crate::execute::Outcome;
use crate::idempotency::IdempotencyKey;
use crate::session::Session;
use crate::{Frontend, backup, sql, system};

const TYPES_HEADER: &str = "wingmate-types";
const IDEMPOTENCY_HEADER: &str = "wingmate-idempotency-key";

/// A client's call, and the bearer token that it came with.
pub struct ClientCall(Session, Option<String>);

#[async_trait]
impl Service for Frontend {
    type Call = ClientCall;

    async fn accept(self: Arc<Self>, headers: &MetadataMap) -> Result<ClientCall> {
        let snapshot = self.catalog.snapshot().await?;
        let caller = self.auth.caller(headers, &snapshot).await?;
        // ADBC adds to a header that is set again, so the last value is the one that is meant.
        let header = |name| {
            headers
                .get_all(name)
                .iter()
                .next_back()
                .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
        };
        let dashboard_types = match header(TYPES_HEADER).as_deref() {
            None | Some("exact") => false,
            Some("grafana") => true,
            Some(other) => {
                bail!(Invalid, "the header {TYPES_HEADER} is `exact` or `grafana`, not {other:?}")
            }
        };
        let idempotency_key =
            header(IDEMPOTENCY_HEADER).filter(|key| !key.is_empty()).map(IdempotencyKey::new);
        let session = Session {
            frontend: self,
            snapshot,
            caller,
            id: StatementId::random(),
            dashboard_types,
            idempotency_key,
            patient: false,
        };
        Ok(ClientCall(session, authorization(headers, "bearer").map(str::to_owned)))
    }

    fn metrics(&self, registry: &mut Registry) {
        let (snapshot, members) = (self.catalog.last_seen(), self.cluster.members());
        let (mut files, mut lacking, mut unreadable) = (0, 0, 0);
        for (table, relation) in snapshot.relations() {
            let copies = snapshot.copies(table, &relation.layout);
            files += relation.files.len();
            for readable in relation.files.iter().map(|file| members.readable_copies(file)) {
                lacking += usize::from(readable < copies);
                unreadable += usize::from(readable == 0);
            }
        }
        gauge(registry, "files", "Files of tables and indexes", files);
        gauge(
            registry,
            "files_lacking_copies",
            "Files with fewer readable copies than their table wants",
            lacking,
        );
        gauge(registry, "files_unreadable", "Files with no readable copy", unreadable);
        gauge(registry, "datanodes_up", "Datanodes that answer", members.nodes.len());
        gauge(
            registry,
            "catalog_version",
            "Entries ever made in the catalog's log",
            snapshot.version,
        );
        registry.register(
            "maintenance_failing",
            "Whether a background job's last run failed",
            self.failing_jobs.clone(),
        );
        self.activity.metrics(registry);
    }
}

#[async_trait]
impl Call for ClientCall {
    async fn handshake(self) -> Result<Option<String>> {
        let Self(session, token) = self;
        Ok(session.frontend.auth.login_token(&session.caller, &session.snapshot).or(token))
    }

    async fn list_flights(self) -> Result<Vec<FlightInfo>> {
        let session = self.0;
        let flight = |table: system::Described| {
            let descriptor = FlightDescriptor::new_path(vec![table.name.clone()]);
            let ticket = session.ticket(Request::of_table(&table.name));
            let rows = session
                .snapshot
                .tables
                .get(&table.name)
                .map(|table| DataFile::rows(&table.rows.files) as i64);
            let schema = session.shown(&Arc::new(sql::Binder::result_schema(&table.schema())));
            Ok(flight_info(descriptor, &schema, ticket)?.with_total_records(rows.unwrap_or(-1)))
        };
        system::described(&session.binder(), true).into_iter().map(flight).collect()
    }

    async fn get_flight_info(self, descriptor: FlightDescriptor) -> Result<FlightInfo> {
        let (schema, ticket) = match self.0.asked_by_descriptor(&descriptor)? {
            Asked::Statement(request) => {
                let (session, request) = self.0.run_all_but_last(request).await?;
                let described = session.describe(&request).await;
                let is_parsed = described.is_ok() || sql::parse(&request.sql).is_ok();
                match session.noting_failure(is_parsed.then_some(&request.sql), described).await? {
                    Some(schema) => (schema, session.ticket(request)),
                    None => {
                        let answer = session.answer(&request).await?;
                        (answer.schema(), session.ticket(Request::of_answer(&answer)?))
                    }
                }
            }
            Asked::Other(command) => {
                (metadata::answer(&self.0, *command)?.schema(), descriptor.cmd.clone())
            }
        };
        flight_info(descriptor, &schema, ticket)
    }

    async fn get_schema(self, descriptor: FlightDescriptor) -> Result<Bytes> {
        let schema = match self.0.asked_by_descriptor(&descriptor)? {
            Asked::Statement(request) => {
                let request = request.statements()?.pop().unwrap_or(request);
                match self.0.describe(&request).await? {
                    Some(schema) => schema,
                    None => Outcome::schema(&sql::parse(&request.sql)?.statement),
                }
            }
            Asked::Other(command) => metadata::answer(&self.0, *command)?.schema(),
        };
        encode_schema(&schema)
    }

    async fn do_get(self, ticket: Bytes) -> Result<Replies<FlightData>> {
        let batch = match self.0.asked(&ticket)? {
            Asked::Statement(request) if !request.answer.is_empty() => from_ipc(&request.answer)?,
            Asked::Statement(request) => {
                let (session, request) = self.0.run_all_but_last(request).await?;
                if session.is_query(&request)? {
                    let (schema, batches) = session.rows(&request).await?;
                    return Ok(encode_batches(schema, batches).boxed());
                }
                session.answer(&request).await?
            }
            Asked::Other(command) => metadata::answer(&self.0, *command)?,
        };
        Ok(encode_batches(batch.schema(), one_reply(batch)).boxed())
    }

    async fn do_put(
        self,
        first: FlightData,
        rest: Streaming<FlightData>,
    ) -> Result<Replies<Bytes>> {
        let session = self.0;
        let descriptor = first
            .flight_descriptor
            .clone()
            .ok_or_else(|| error!(Invalid, "the first message of DoPut has no descriptor"))?;
        if descriptor.cmd == backup::RESTORE {
            let parts = rest
                .err_into()
                .and_then(async |message| ticket::decode(&message.data_body))
                .boxed();
            let restored = session.watched("restore", session.restore(parts)).await?;
            return Ok(one_reply(ticket::encode(&restored)));
        }
        let upload = upload::Upload::new(first, rest);
        let request = match messages::command(&descriptor.cmd)? {
            None if descriptor.r#type() == DescriptorType::Path => {
                return upload.append_to_path(&session, &descriptor.path).await.map(update_result);
            }
            Some(Command::CommandStatementIngest(ingest)) => {
                return upload.ingest(&session, ingest).await.map(update_result);
            }
            Some(Command::CommandStatementUpdate(update)) => Request::of_sql(update.query),
            Some(Command::CommandPreparedStatementUpdate(update)) => {
                upload.bind(session.own_request(update.prepared_statement_handle)?).await?
            }
            Some(Command::CommandPreparedStatementQuery(query)) => {
                let request = session.own_request(query.prepared_statement_handle)?;
                return session.bind(request, upload).await.map(one_reply);
            }
            _ => bail!(
                Unsupported,
                "DoPut takes a table's path, or Flight SQL's commands for ingest, updates and parameters"
            ),
        };
        let (session, request) = session.run_all_but_last(session.with_binding(request)?).await?;
        session.run_for_effect(&request).await.map(update_result)
    }

    async fn do_action(self, action: Action) -> Result<Replies<Bytes>> {
        let session = self.0;
        Ok(match action.r#type.as_str() {
            "CreatePreparedStatement" => one_reply(session.prepare(action.body).await?),
            "ClosePreparedStatement" => {
                session.close_prepared(action.body)?;
                stream::empty().boxed()
            }
            "SetSessionOptions" => one_reply(options::set(action.body)?),
            "GetSessionOptions" => one_reply(options::get()),
            "CloseSession" => one_reply(options::closed()),
            backup::BACKUP => {
                let parts = session
                    .backup(ticket::decode(&action.body)?)?
                    .map_ok(|part| ticket::encode(&part));
                session.frontend.activity.begin(&session, "backup").stream(parts.boxed())
            }
            "BeginTransaction" => {
                bail!(Unsupported, "there are no transactions: each statement commits by itself")
            }
            other => bail!(Unsupported, "the action {other:?} is not supported"),
        })
    }
}

/// One endpoint with no location, which is all that some clients can follow.
fn flight_info(
    descriptor: FlightDescriptor,
    schema: &SchemaRef,
    ticket: Bytes,
) -> Result<FlightInfo> {
    let endpoint = FlightEndpoint::new().with_ticket(Ticket { ticket });
    Ok(FlightInfo {
        schema: encode_schema(schema)?,
        ..FlightInfo::new().with_endpoint(endpoint).with_descriptor(descriptor)
    })
}

/// The count is never -1, on which JDBC would run the statement again.
fn update_result(count: u64) -> Replies<Bytes> {
    one_reply(DoPutUpdateResult { record_count: count as i64 }.encode_to_vec().into())
}
