//! What commands, tickets and handles hold.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use arrow_flight::FlightDescriptor;
use arrow_flight::flight_descriptor::DescriptorType;
use arrow_flight::sql::{Any, Command, ProstMessageExt, TicketStatementQuery};
use bytes::Bytes;
use datafusion::common::ScalarValue;
use prost::Message;
use wingmate_flight_proto::transport::{from_ipc, to_ipc};
use wingmate_flight_proto::write::plain_type;
use wingmate_flight_proto::{Result, bail, error};

use crate::session::Session;
use crate::sql::{check_schema, quoted, split_script};

const FLIGHT_SQL_TYPES: &str = "type.googleapis.com/arrow.flight.protocol.sql.";

/// SQL and its parameters: a prepared statement's handle, and the body of a ticket. It grants
/// nothing, as its SQL runs with the rights of whoever sends it, and so it needs no signature.
#[derive(Clone, PartialEq, Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub sql: String,
    /// An Arrow IPC stream, or nothing.
    #[prost(bytes = "bytes", tag = "2")]
    pub parameters: Bytes,
    /// In the ticket of a statement that has already run: its result, as an IPC stream.
    #[prost(bytes = "bytes", tag = "3")]
    pub answer: Bytes,
    /// Whom it was made for.
    #[prost(string, tag = "4")]
    pub user: String,
    /// Tells apart the prepared statements that have parameters.
    #[prost(fixed64, optional, tag = "5")]
    pub prepared: Option<u64>,
    /// The frontend that prepared such a statement.
    #[prost(fixed64, tag = "6")]
    pub prepared_on: u64,
}

impl Request {
    pub fn of_sql(sql: String) -> Self {
        Self { sql, ..Self::default() }
    }

    pub fn of_table(name: &str) -> Self {
        Self::of_sql(format!("SELECT * FROM {}", quoted(name)))
    }

    pub fn of_answer(answer: &RecordBatch) -> Result<Self> {
        Ok(Self {
            answer: to_ipc(answer.schema_ref(), std::slice::from_ref(answer))?.into(),
            ..Self::default()
        })
    }

    /// All that decides its plan and its effect.
    pub fn content(&self) -> Bytes {
        Self { parameters: self.parameters.clone(), ..Self::of_sql(self.sql.clone()) }
            .encode_to_vec()
            .into()
    }

    /// The statements of its script. The last has the parameters.
    pub fn statements(&self) -> Result<Vec<Self>> {
        let mut statements = Vec::from_iter(
            split_script(&self.sql)?.into_iter().map(|sql| Self::of_sql(sql.to_owned())),
        );
        statements
            .last_mut()
            .into_iter()
            .for_each(|last| last.parameters = self.parameters.clone());
        Ok(statements)
    }

    pub fn with_batches(self, schema: &Schema, batches: &[RecordBatch]) -> Result<Self> {
        Ok(Self { parameters: to_ipc(schema, batches)?.into(), ..self })
    }

    /// The values by position: clients name and type them as they please.
    pub fn parameter_rows(&self) -> Result<Vec<Vec<ScalarValue>>> {
        if self.parameters.is_empty() {
            return Ok(Vec::new());
        }
        let batch = from_ipc(&self.parameters)?;
        let value = |column, row| {
            let value = match ScalarValue::try_from_array(column, row)? {
                ScalarValue::Union(held, ..) => held.map_or(ScalarValue::Null, |(_, value)| *value),
                value => value,
            };
            let plain = plain_type(&value.data_type());
            Ok(if plain == value.data_type() { value } else { value.cast_to(&plain)? })
        };
        (0..batch.num_rows())
            .map(|row| batch.columns().iter().map(|column| value(column, row)).collect())
            .collect()
    }

    /// Whether it was bound to no row at all, as by `executemany` of an empty list.
    pub fn is_bound_to_nothing(&self) -> bool {
        !self.parameters.is_empty()
            && from_ipc(&self.parameters).is_ok_and(|rows| rows.num_rows() == 0)
    }
}

/// What a descriptor or a ticket asks for.
pub enum Asked {
    Statement(Request),
    Other(Box<Command>),
}

impl Session {
    pub(super) fn asked_by_descriptor(&self, descriptor: &FlightDescriptor) -> Result<Asked> {
        match descriptor.r#type() {
            DescriptorType::Path => {
                Ok(Asked::Statement(Request::of_table(table_at(&descriptor.path)?)))
            }
            _ => self.asked(&descriptor.cmd),
        }
    }

    pub(super) fn asked(&self, bytes: &Bytes) -> Result<Asked> {
        let not_sql = |_| error!(Invalid, "this is neither a Flight SQL command nor SQL in UTF-8");
        Ok(Asked::Statement(match command(bytes)? {
            None => Request::of_sql(String::from_utf8(bytes.to_vec()).map_err(not_sql)?),
            Some(Command::CommandStatementQuery(query)) => Request::of_sql(query.query),
            Some(Command::CommandPreparedStatementQuery(query)) => {
                self.with_binding(self.own_request(query.prepared_statement_handle)?)?
            }
            Some(Command::TicketStatementQuery(ticket)) => {
                self.own_request(ticket.statement_handle)?
            }
            Some(other) => return Ok(Asked::Other(Box::new(other))),
        }))
    }

    pub(super) fn handle(&self, request: Request) -> Bytes {
        Request { user: self.caller.name.clone(), ..request }.encode_to_vec().into()
    }

    pub(super) fn ticket(&self, request: Request) -> Bytes {
        TicketStatementQuery { statement_handle: self.handle(request) }
            .as_any()
            .encode_to_vec()
            .into()
    }

    pub(super) fn own_request(&self, handle: Bytes) -> Result<Request> {
        let request = Request::decode(handle)
            .map_err(|_| error!(Invalid, "the handle or ticket is not one of this server's"))?;
        if request.user != self.caller.name {
            bail!(Denied, "the prepared statement or ticket is another user's");
        }
        Ok(request)
    }
}

/// `None` if the bytes are not Flight SQL.
pub fn command(bytes: &Bytes) -> Result<Option<Command>> {
    let any =
        Any::decode(bytes.clone()).ok().filter(|any| any.type_url.starts_with(FLIGHT_SQL_TYPES));
    Ok(any.map(Command::try_from).transpose()?)
}

/// The table that a descriptor's path names, letter for letter.
pub fn table_at(path: &[String]) -> Result<&str> {
    match path {
        [table] => Ok(table),
        [schema, table] => check_schema(None, Some(schema)).map(|()| table.as_str()),
        [catalog, schema, table] => {
            check_schema(Some(catalog), Some(schema)).map(|()| table.as_str())
        }
        _ => bail!(Invalid, "a path is a table's name, perhaps after its catalog and schema"),
    }
}
