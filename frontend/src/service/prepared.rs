//! Prepared statements. Binding values makes a new handle that holds them.
//!
//! Some clients ignore it and go on with the first handle, so a frontend also keeps the values, for
//! one run. Behind a proxy, newer ones may be bound on another frontend. So only one frontend's
//! values count: at first those of the one that prepared the statement, and any other takes over by
//! a commit before it accepts values under the first handle.

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow_flight::sql::{
    ActionClosePreparedStatementRequest, ActionCreatePreparedStatementRequest,
    ActionCreatePreparedStatementResult, Any, DoPutPreparedStatementResult, ProstMessageExt,
};
use bytes::Bytes;
use prost::Message;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use uuid::Uuid;
use wingmate_flight_proto::transport::encode_schema;
use wingmate_flight_proto::{Kind, Result, bail, error};

use super::Request;
use super::upload::Upload;
use crate::catalog::Change;
use crate::execute::Outcome;
use crate::session::Session;
use crate::sql::{self, Parsed};

/// The values last bound to each statement's first handle.
pub struct Bindings {
    frontend: u64,
    /// By user and statement.
    values: Cache<(String, u64), Binding, BySize>,
}

#[derive(Clone)]
struct Binding {
    parameters: Bytes,
    /// The catalog's, when they were bound.
    version: u64,
}

#[derive(Clone)]
struct BySize;

impl Weighter<(String, u64), Binding> for BySize {
    fn weight(&self, _: &(String, u64), binding: &Binding) -> u64 {
        binding.parameters.len() as u64
    }
}

impl Default for Bindings {
    fn default() -> Self {
        let values = Cache::with_weighter(256, 32 << 20, BySize);
        Self { frontend: Uuid::new_v4().as_u64_pair().1, values }
    }
}

/// `ActionCreatePreparedStatementResult`, with the field that arrow-flight's lacks.
#[derive(Message)]
struct Prepared {
    #[prost(bytes = "bytes", tag = "1")]
    handle: Bytes,
    /// JDBC takes a statement without one for an update.
    #[prost(bytes = "bytes", tag = "2")]
    dataset_schema: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    parameter_schema: Bytes,
    #[prost(bool, optional, tag = "4")]
    is_update: Option<bool>,
}

fn unpack<M: ProstMessageExt>(body: Bytes) -> Result<M> {
    let message = Any::decode(body).ok().and_then(|any| any.unpack().ok().flatten());
    message.ok_or_else(|| error!(Invalid, "cannot decode the action's body as {}", M::type_url()))
}

impl Session {
    pub(super) async fn prepare(&self, body: Bytes) -> Result<Bytes> {
        let mut request =
            Request::of_sql(unpack::<ActionCreatePreparedStatementRequest>(body)?.query);
        let mut statements = request.statements()?;
        let last = statements.pop().ok_or_else(|| error!(Invalid, "the SQL holds no statement"))?;
        let parsed = self.parsed(&last).await?;
        if parsed.parameters > 0 {
            request.prepared = Some(Uuid::new_v4().as_u64_pair().1);
            request.prepared_on = self.frontend.bindings.frontend;
        }
        let (parameters, schema) = match self.signature(&last, &parsed).await {
            (parameters, Ok(schema)) => (parameters, schema),
            // The result's types may follow from the values that are bound, or from earlier statements.
            (parameters, Err(error))
                if !statements.is_empty()
                    || (parsed.parameters > 0 && error.kind != Kind::NotFound) =>
            {
                (
                    parameters,
                    Some(Schema::new(vec![Field::new("unknown", DataType::Utf8, true)]).into()),
                )
            }
            (_, Err(error)) => return self.noting_failure(Some(&last.sql), Err(error)).await,
        };
        let parameter_schema =
            if parsed.parameters > 0 { encode_schema(&parameters)? } else { Bytes::new() };
        let prepared = Prepared {
            handle: self.handle(request),
            dataset_schema: schema.map_or(Ok(Bytes::new()), |schema| encode_schema(&schema))?,
            parameter_schema,
            is_update: Some(!parsed.statement.returns_rows()),
        };
        let type_url = ActionCreatePreparedStatementResult::type_url().to_owned();
        Ok(Any { type_url, value: prepared.encode_to_vec().into() }.encode_to_vec().into())
    }

    /// The parameters' schema and the result's. Those of no known type are text, unless only integers fit.
    async fn signature(
        &self,
        statement: &Request,
        parsed: &Parsed,
    ) -> (Schema, Result<Option<SchemaRef>>) {
        let types = if parsed.parameters > 0 {
            sql::parameter_types(&self.binder(), parsed)
        } else {
            Vec::new()
        };
        let with_unknown_as = async |guess: DataType| {
            let field = |(known, number): (&Option<DataType>, usize)| {
                Field::new(format!("${number}"), known.as_ref().unwrap_or(&guess).clone(), true)
            };
            let parameters = Schema::new(Vec::from_iter(types.iter().zip(1..).map(field)));
            let result = match &parsed.statement {
                query if query.is_query() => {
                    self.describe_unbound(statement, parsed, &parameters).await
                }
                other => Ok(other.returns_rows().then(|| Outcome::schema(other))),
            };
            (parameters, result)
        };
        match with_unknown_as(DataType::Utf8).await {
            (_, Err(_)) if types.contains(&None) => with_unknown_as(DataType::Int64).await,
            signature => signature,
        }
    }

    /// Replies with the new handle.
    pub(super) async fn bind(&self, request: Request, upload: Upload) -> Result<Bytes> {
        let is_first_handle = request.parameters.is_empty();
        // Values that are refused, or too large to keep, must not leave earlier ones behind.
        self.forget_binding(&request);
        let bound = upload.bind(request).await?;
        if let Some(statement) = bound.prepared.filter(|_| is_first_handle) {
            let (catalog, bindings) = (&self.frontend.catalog, &self.frontend.bindings);
            if !self.keeps_values_of(&bound) {
                let frontend = bindings.frontend;
                catalog.commit_change(Change::Rebind { statement, frontend }).await?;
            }
            let (parameters, version) = (bound.parameters.clone(), catalog.last_seen().version);
            bindings
                .values
                .insert((bound.user.clone(), statement), Binding { parameters, version });
        }
        let prepared_statement_handle = Some(self.handle(bound));
        Ok(DoPutPreparedStatementResult { prepared_statement_handle }.encode_to_vec().into())
    }

    fn keeps_values_of(&self, request: &Request) -> bool {
        let moved_to = request.prepared.and_then(|id| self.snapshot.rebinds.frontend(id));
        moved_to.unwrap_or(request.prepared_on) == self.frontend.bindings.frontend
    }

    pub(super) fn with_binding(&self, request: Request) -> Result<Request> {
        let Some(id) = request.prepared.filter(|_| request.parameters.is_empty()) else {
            return Ok(request);
        };
        let is_latest = |binding: &Binding| {
            self.keeps_values_of(&request) && self.snapshot.rebinds.are_known_since(binding.version)
        };
        let binding = self.frontend.bindings.values.get(&(request.user.clone(), id));
        let Some(Binding { parameters, .. }) = binding.filter(is_latest) else {
            bail!(
                Invalid,
                "the statement has parameters, and no values are bound to them on this frontend"
            );
        };
        Ok(Request { parameters, ..request })
    }

    pub(super) fn close_prepared(&self, body: Bytes) -> Result<()> {
        let request = self.own_request(
            unpack::<ActionClosePreparedStatementRequest>(body)?.prepared_statement_handle,
        )?;
        self.forget_binding(&request);
        Ok(())
    }

    pub(super) fn forget_binding(&self, request: &Request) {
        request
            .prepared
            .and_then(|id| self.frontend.bindings.values.remove(&(request.user.clone(), id)));
    }
}
