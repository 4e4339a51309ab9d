//! What commands, tickets and handles hold.

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::Schema;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use arrow_flight::FlightDescriptor;
use arrow_flight::flight_descriptor::DescriptorType;
use arrow_flight::sql::{ActionCreatePreparedStatementResult, Any, Command, ProstMessageExt};
use bytes::Bytes;
use datafusion::common::ScalarValue;
use prost::Message;
use wingmate_flight_proto::{Result, bail, error};

use crate::write::plain_type;

const FLIGHT_SQL_TYPES: &str = "type.googleapis.com/arrow.flight.protocol.sql.";

/// SQL and its parameters: a prepared statement's handle, and the body of a ticket.
#[derive(Clone, PartialEq, Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub sql: String,
    /// An Arrow IPC stream, or nothing.
    #[prost(bytes = "bytes", tag = "2")]
    pub parameters: Bytes,
    /// In the ticket of a statement that has already run: the rows that it wrote.
    #[prost(uint64, optional, tag = "3")]
    pub written: Option<u64>,
}

impl Request {
    pub fn of_sql(sql: String) -> Self {
        Self { sql, ..Self::default() }
    }

    pub fn from_bytes(bytes: Bytes) -> Result<Self> {
        Self::decode(bytes)
            .map_err(|_| error!(Invalid, "the handle or ticket is not one of this server's"))
    }

    pub fn to_bytes(&self) -> Bytes {
        self.encode_to_vec().into()
    }

    pub fn with_batches(self, schema: &Schema, batches: &[RecordBatch]) -> Result<Self> {
        let mut writer = StreamWriter::try_new(Vec::new(), schema)?;
        batches.iter().try_for_each(|batch| writer.write(batch))?;
        Ok(Self { parameters: writer.into_inner()?.into(), ..self })
    }

    pub fn with_parameters(self, row: Vec<ScalarValue>) -> Result<Self> {
        if row.is_empty() {
            return Ok(self);
        }
        let columns = row
            .iter()
            .map(|value| Ok(("", value.to_array()?, true)))
            .collect::<Result<Vec<_>>>()?;
        let batch = RecordBatch::try_from_iter_with_nullable(columns)?;
        self.with_batches(&batch.schema(), &[batch])
    }

    /// The values by position: clients name and type them as they please.
    pub fn parameter_rows(&self) -> Result<Vec<Vec<ScalarValue>>> {
        let mut rows = Vec::new();
        if self.parameters.is_empty() {
            return Ok(rows);
        }
        for batch in StreamReader::try_new(&*self.parameters, None)? {
            let batch = batch?;
            let columns = batch
                .columns()
                .iter()
                .map(|column| cast(column, &plain_type(column.data_type())))
                .collect::<Result<Vec<_>, _>>()?;
            for row in 0..batch.num_rows() {
                rows.push(
                    columns
                        .iter()
                        .map(|column| ScalarValue::try_from_array(column, row))
                        .collect::<Result<_, _>>()?,
                );
            }
        }
        Ok(rows)
    }
}

/// What a descriptor or a ticket asks for.
pub enum Asked {
    Statement(Request),
    Other(Box<Command>),
}

impl Asked {
    pub fn by_descriptor(descriptor: &FlightDescriptor) -> Result<Self> {
        if descriptor.r#type() == DescriptorType::Path {
            bail!(Unsupported, "a descriptor with a path is not supported; send SQL as a command");
        }
        Self::by_bytes(&descriptor.cmd)
    }

    pub fn by_bytes(bytes: &Bytes) -> Result<Self> {
        Ok(Self::Statement(match Self::command(bytes)? {
            None => Request::of_sql(String::from_utf8(bytes.to_vec()).map_err(|_| {
                error!(Invalid, "this is neither a Flight SQL command nor SQL in UTF-8")
            })?),
            Some(Command::CommandStatementQuery(query)) => Request::of_sql(query.query),
            Some(Command::CommandPreparedStatementQuery(query)) => {
                Request::from_bytes(query.prepared_statement_handle)?
            }
            Some(Command::TicketStatementQuery(ticket)) => {
                Request::from_bytes(ticket.statement_handle)?
            }
            Some(other) => return Ok(Self::Other(Box::new(other))),
        }))
    }

    /// `None` if the bytes are not Flight SQL.
    pub fn command(bytes: &Bytes) -> Result<Option<Command>> {
        let any = Any::decode(bytes.clone())
            .ok()
            .filter(|any| any.type_url.starts_with(FLIGHT_SQL_TYPES));
        Ok(any.map(Command::try_from).transpose()?)
    }
}

/// `ActionCreatePreparedStatementResult`, with the field that arrow-flight's lacks.
#[derive(Message)]
pub struct PreparedStatement {
    #[prost(bytes = "bytes", tag = "1")]
    pub handle: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub dataset_schema: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    pub parameter_schema: Bytes,
    #[prost(bool, optional, tag = "4")]
    pub is_update: Option<bool>,
}

impl PreparedStatement {
    pub fn to_bytes(&self) -> Bytes {
        let type_url = ActionCreatePreparedStatementResult::type_url().to_owned();
        Any { type_url, value: self.encode_to_vec().into() }.encode_to_vec().into()
    }
}

/// A `CloseSessionResult` with the status CLOSED.
pub fn session_closed() -> Bytes {
    #[derive(Message)]
    struct CloseSessionResult {
        #[prost(int32, tag = "1")]
        status: i32,
    }
    CloseSessionResult { status: 1 }.encode_to_vec().into()
}
