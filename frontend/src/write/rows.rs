//! Makes whole rows of a table from the columns that a statement or a client gives.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat;
use datafusion::common::ScalarValue;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::sql::sqlparser::ast::{Expr, Values};
use futures::StreamExt;
use itertools::Itertools;
use wingmate_flight_proto::column::{Column, position};
use wingmate_flight_proto::file::ColumnId;
use wingmate_flight_proto::write::{Digits, fit};
use wingmate_flight_proto::{Error, Result, bail};

use crate::catalog::Definition;
use crate::run::Batches;
use crate::sql::{Binder, parse_expr};

/// In an ingested schema's metadata: the name of the file that its rows come from, for messages.
pub const SOURCE_KEY: &str = "wingmate.source";

/// Fills in the columns that were not given.
struct Defaults {
    table: Arc<Definition>,
    values: Vec<PhysicalExprRef>,
}

impl Defaults {
    fn new(binder: &Binder, table: &Arc<Definition>) -> Result<Self> {
        let values =
            table.columns.iter().map(|column| binder.default_of(column)).collect::<Result<_>>()?;
        Ok(Self { table: Arc::clone(table), values })
    }

    /// `given` already fit their columns.
    fn complete(&self, mut given: HashMap<ColumnId, ArrayRef>, rows: usize) -> Result<RecordBatch> {
        let columns = self.table.columns.iter().zip(&self.values).map(|(column, default)| {
            given
                .remove(&column.id)
                .map_or_else(|| fit(&Binder::evaluate(default, rows)?, column, Digits::Round), Ok)
        });
        Ok(RecordBatch::try_new(self.table.schema(), columns.collect::<Result<_>>()?)?)
    }
}

/// The columns that an INSERT names, or all; there must be one for each of `given` values.
pub fn inserted_columns<'a>(
    table: &'a Definition,
    names: &[String],
    given: usize,
) -> Result<Vec<&'a Column>> {
    let named = names.iter().map(|name| table.column_named(name));
    let columns = if names.is_empty() {
        table.columns.iter().collect()
    } else {
        named.collect::<Result<Vec<_>>>()?
    };
    if columns.len() != given {
        bail!(
            Invalid,
            "INSERT into {:?} has {given} values for {} columns",
            table.name,
            columns.len()
        );
    }
    each_once(columns)
}

fn each_once(columns: Vec<&Column>) -> Result<Vec<&Column>> {
    match columns.iter().duplicates_by(|column| column.id).next() {
        Some(column) => bail!(Invalid, "column {:?} is given twice", column.name),
        None => Ok(columns),
    }
}

/// Ingested rows. A name matches a column exactly, or else in any letter case.
pub fn by_name(binder: &Binder, table: &Arc<Definition>, rows: Batches) -> Result<Batches> {
    let defaults = Defaults::new(binder, table)?;
    let mut rows_before = HashMap::<Option<String>, usize>::new();
    let mut shape = move |batch: RecordBatch| {
        let source = batch.schema_ref().metadata().get(SOURCE_KEY);
        let before = rows_before.entry(source.cloned()).or_default();
        let shaped = || {
            let fields = batch.schema_ref().fields().iter();
            let columns = fields
                .map(|field| column_like(&defaults.table, field.name()))
                .collect::<Result<_>>()?;
            let given =
                each_once(columns)?.into_iter().zip(batch.columns()).map(|(column, values)| {
                    let fitted = fit(values, column, Digits::Keep);
                    Ok((column.id, fitted.map_err(|error| in_row(error, values, column, *before))?))
                });
            defaults.complete(given.collect::<Result<_>>()?, batch.num_rows())
        };
        let shaped = shaped().map_err(|error| source.iter().fold(error, Error::context));
        *before += batch.num_rows();
        shaped
    };
    Ok(rows.map(move |batch| shape(batch?)).boxed())
}

fn column_like<'a>(table: &'a Definition, name: &str) -> Result<&'a Column> {
    let found = position(table.columns.iter().map(|column| &column.name), name);
    found.map_or_else(|| table.column_named(name), |at| Ok(&table.columns[at]))
}

/// The error of the first value that does not fit, with its row's number.
fn in_row(error: Error, values: &ArrayRef, column: &Column, rows_before: usize) -> Error {
    let misfit = |rows: usize| fit(&values.slice(0, rows), column, Digits::Keep).err();
    let row = Vec::from_iter(1..=values.len()).partition_point(|&rows| misfit(rows).is_none()) + 1;
    misfit(row.min(values.len()))
        .unwrap_or(error)
        .context(format_args!("row {}", rows_before + row))
}

pub fn is_default(value: &Expr) -> bool {
    matches!(value, Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default"))
}

/// What the word DEFAULT stands for.
pub fn default_expr(column: &Column) -> Result<Expr> {
    parse_expr(column.default.as_deref().unwrap_or("NULL"))
}

/// The rows of INSERT ... VALUES, for each row of parameters. Each value goes straight to its
/// column's type, never through one that it would share with the others.
pub fn values(
    binders: &[Binder],
    table: &Arc<Definition>,
    names: &[String],
    values: &Values,
) -> Result<RecordBatch> {
    let widths = values.rows.iter().map(|row| row.content.len()).dedup();
    let columns = widths
        .map(|width| inserted_columns(table, names, width))
        .try_fold(Vec::new(), |_, columns| columns)?;
    let mut given = HashMap::new();
    for (position, &column) in columns.iter().enumerate() {
        let cells = binders.iter().cartesian_product(&values.rows).map(|(binder, row)| match &row
            .content[position]
        {
            value if is_default(value) => binder.constant(default_expr(column)?),
            value => binder.constant(value.clone()),
        });
        let cells = cells
            .collect::<Result<Vec<_>>>()
            .map_err(|error| error.context(format_args!("column {:?}", column.name)))?;
        let runs = cells.chunk_by(|a, b| a.data_type() == b.data_type());
        let runs = runs.map(|run| {
            fit(&ScalarValue::iter_to_array(run.iter().cloned())?, column, Digits::Round)
        });
        let runs = runs.collect::<Result<Vec<_>>>()?;
        given.insert(column.id, concat(&Vec::from_iter(runs.iter().map(AsRef::as_ref)))?);
    }
    Defaults::new(&binders[0], table)?.complete(given, binders.len() * values.rows.len())
}
