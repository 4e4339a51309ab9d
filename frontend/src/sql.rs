//! From SQL text to statements, and from a query's syntax to DataFusion's logical plan.

mod amend;
mod binder;
mod parse;
mod tokens;
mod using;

pub use amend::{disambiguated, max_chars};
pub use binder::Binder;
use datafusion::sql::sqlparser::ast::{ColumnDef, Expr, Ident, ObjectName, Query};
pub use parse::{parse, parse_expr, table_name};
pub use tokens::split_script;
use wingmate_flight_proto::{Result, bail};

pub const CATALOG: &str = "wingmate";
pub const SCHEMA: &str = "public";

#[derive(Clone, Debug)]
pub struct Parsed {
    pub statement: Statement,
    /// The number of values that it must be given.
    pub parameters: usize,
}

#[derive(Clone, Debug)]
pub enum Statement {
    Query(Box<Query>),
    Explain { analyze: bool, query: Box<Query> },
    Insert { table: String, columns: Vec<String>, source: Box<Query> },
    CreateTable(CreateTable),
    CreateIndex(CreateIndex),
    DropTables { names: Vec<String>, if_exists: bool },
    DropIndexes { names: Vec<String>, if_exists: bool },
    Analyze { table: Option<String> },
}

#[derive(Clone, Debug, Default)]
pub struct CreateTable {
    pub name: String,
    pub if_not_exists: bool,
    pub columns: Vec<ColumnDef>,
    /// Each PRIMARY KEY clause that stands apart from a column.
    pub primary_keys: Vec<Vec<String>>,
    pub range_columns: Vec<String>,
    /// Each partition's name and upper bound, in which `None` is MAXVALUE.
    pub partitions: Vec<(String, Vec<Option<Expr>>)>,
    /// The routing columns, if named, and the number of shards.
    pub clustered: Option<(Vec<String>, u64)>,
    pub replicated: bool,
    /// Columns, and whether each descends.
    pub order_by: Vec<(String, bool)>,
    pub replicas: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct CreateIndex {
    pub name: String,
    pub if_not_exists: bool,
    pub table: String,
    pub columns: Vec<(String, bool)>,
    pub splits: Vec<Vec<Expr>>,
}

impl Statement {
    pub fn returns_rows(&self) -> bool {
        matches!(self, Self::Query(_) | Self::Explain { .. })
    }
}

/// Names fold to lower case unless they are quoted.
pub fn normalize(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_ascii_lowercase() }
}

/// A table's name, without the only catalog and schema that it may be qualified by.
fn unqualified(name: &ObjectName) -> Result<String> {
    let parts: Option<Vec<_>> = name.0.iter().map(|part| part.as_ident().map(normalize)).collect();
    match parts.unwrap_or_default().as_slice() {
        [table] => Ok(table.clone()),
        [schema, table] => check_schema(None, Some(schema)).map(|()| table.clone()),
        [catalog, schema, table] => {
            check_schema(Some(catalog), Some(schema)).map(|()| table.clone())
        }
        _ => bail!(Invalid, "{name} is not a table's name"),
    }
}

pub fn check_schema(catalog: Option<&str>, schema: Option<&str>) -> Result<()> {
    for (kind, given, only) in [("catalog", catalog, CATALOG), ("schema", schema, SCHEMA)] {
        if let Some(given) = given.filter(|given| *given != only) {
            bail!(NotFound, "{kind} {given:?} does not exist; the only one is {only:?}");
        }
    }
    Ok(())
}

/// Whether a statement's result is rows, and not just the number of rows that it wrote.
pub fn returns_rows(statement: &str) -> Result<bool> {
    Ok(parse(statement)?.statement.returns_rows())
}
