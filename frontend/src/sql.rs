//! From SQL text to statements, and from a query's syntax to DataFusion's logical plan.
//!
//! The text becomes `tokens`, and `parse` makes a `statement` of them. `dialect` restates its
//! queries in DataFusion's SQL, and the `binder` resolves their names and parameters.

mod binder;
mod dialect;
mod expansion;
pub mod name_clash;
mod parameters;
mod parse;
mod statement;
mod tokens;

pub use binder::Binder;
use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgumentList, FunctionArguments, Ident, ObjectName,
};
pub use dialect::{max_chars, translate};
pub use parameters::{parameter_position, parameter_types};
pub use parse::{parse, parse_expr, parse_query, table_name};
pub use statement::*;
pub use tokens::split_script;
use wingmate_flight_proto::{Result, bail};

pub const CATALOG: &str = "wingmate";
pub const SCHEMA: &str = "public";

/// A name as SQL must spell it.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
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

/// The syntax of a call to a function of two arguments.
fn call(name: &str, arguments: [Expr; 2]) -> Expr {
    let args = arguments.map(|argument| FunctionArg::Unnamed(argument.into())).into();
    Expr::Function(Function {
        name: vec![Ident::new(name)].into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList {
            duplicate_treatment: None,
            args,
            clauses: Vec::new(),
        }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

/// Whether a statement's result is rows, and not just the number of rows that it wrote.
pub fn returns_rows(statement: &str) -> Result<bool> {
    Ok(parse(statement)?.statement.returns_rows())
}
