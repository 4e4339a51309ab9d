//! A table: its columns, its rows and its indexes.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::sql::sqlparser::ast::Expr;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use wingmate_flight_proto::file::{ColumnId, ColumnStats, FileInfo, StoreId};
use wingmate_flight_proto::{Result, error};

use super::Layout;

#[derive(Clone, Debug)]
pub struct Table {
    /// The commit that last changed it.
    pub version: u64,
    pub definition: Arc<Definition>,
    pub rows: Arc<Relation>,
    pub indexes: BTreeMap<String, Arc<Relation>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Definition {
    pub name: String,
    pub columns: Vec<Column>,
    /// Declared, but not enforced: nothing may assume that it is unique.
    pub primary_key: Vec<ColumnId>,
    /// `number_of_replicas`, if it was given.
    pub replicas: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Column {
    pub id: ColumnId,
    pub name: String,
    #[serde(with = "ipc_type")]
    pub data_type: DataType,
    pub nullable: bool,
    /// SQL text.
    pub default: Option<String>,
    /// The `n` of `VARCHAR(n)`.
    pub max_chars: Option<u64>,
}

/// One stored copy of some of a table's columns: the table itself, or an index.
#[derive(Clone, Debug)]
pub struct Relation {
    pub layout: Arc<Layout>,
    pub files: Vec<Arc<DataFile>>,
    statistics: OnceLock<BTreeMap<ColumnId, ColumnStats>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataFile {
    pub cell: u32,
    /// The stores that hold a copy.
    pub stores: Vec<StoreId>,
    /// For a file of an index, the table's file that it was made from.
    pub source: Option<Uuid>,
    pub info: FileInfo,
}

impl Table {
    pub fn new(definition: Arc<Definition>, layout: Arc<Layout>) -> Self {
        Self {
            version: 0,
            definition,
            rows: Arc::new(Relation::new(layout, Vec::new())),
            indexes: BTreeMap::new(),
        }
    }
}

impl Definition {
    pub fn column_named(&self, name: &str) -> Result<&Column> {
        let column = self.columns.iter().find(|column| column.name == name);
        column.ok_or_else(|| error!(Invalid, "table {:?} has no column {name:?}", self.name))
    }

    pub fn schema(&self) -> SchemaRef {
        Arc::new(Schema::new(Vec::from_iter(self.columns.iter().map(Column::field))))
    }

    pub fn column(&self, id: ColumnId) -> &Column {
        self.columns
            .iter()
            .find(|column| column.id == id)
            .expect("a layout names only its table's columns")
    }
}

impl Column {
    pub fn default_expr(&self) -> Result<Expr> {
        crate::sql::parse_expr(self.default.as_deref().unwrap_or("NULL"))
    }

    pub fn field(&self) -> Field {
        Field::new(&self.name, self.data_type.clone(), self.nullable)
    }
}

impl Relation {
    pub fn new(layout: Arc<Layout>, files: Vec<Arc<DataFile>>) -> Self {
        Self { layout, files, statistics: OnceLock::new() }
    }

    pub(super) fn add(&mut self, files: Vec<Arc<DataFile>>) {
        self.files.extend(files);
        self.statistics.take();
    }

    /// A column's statistics over all files. Each write brings its own, so they are never stale.
    pub fn statistics(&self, column: ColumnId) -> Option<&ColumnStats> {
        let of = |id: ColumnId| {
            let stats = self.files.iter().filter_map(move |file| file.info.columns.get(&id));
            stats.clone().next().map(|_| (id, ColumnStats::union(stats)))
        };
        self.statistics
            .get_or_init(|| self.layout.columns.iter().copied().filter_map(of).collect())
            .get(&column)
    }
}

/// Stores a type as an Arrow IPC schema of one field, the only lasting encoding of every Arrow type.
mod ipc_type {
    use arrow::datatypes::{DataType, Field, Schema};
    use arrow::ipc::convert::try_schema_from_ipc_buffer;
    use serde::{Deserializer, Serializer, de, ser};
    use wingmate_flight_proto::transport::encode_schema;
    use wingmate_flight_proto::value::base64_bytes;

    pub fn serialize<S: Serializer>(
        data_type: &DataType,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let schema = Schema::new(vec![Field::new("", data_type.clone(), true)]);
        base64_bytes::serialize(encode_schema(&schema).map_err(ser::Error::custom)?, serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DataType, D::Error> {
        let bytes: Vec<u8> = base64_bytes::deserialize(deserializer)?;
        let schema = try_schema_from_ipc_buffer(&bytes).map_err(de::Error::custom)?;
        schema
            .fields()
            .first()
            .map(|field| field.data_type().clone())
            .ok_or_else(|| de::Error::custom("a type is missing"))
    }
}
