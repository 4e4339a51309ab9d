//! Makes whole rows of a table from the columns that a statement or a client gives.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::compute::concat;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::sql::sqlparser::ast::{Expr, Values};
use futures::StreamExt;
use itertools::Itertools;
use wingmate_flight_proto::{Result, bail, error};

use super::{Digits, fit};
use crate::catalog::{Column, Definition};
use crate::run::Batches;
use crate::sql::Binder;

/// In an ingested schema's metadata: the name of the file that its rows come from, for messages.
pub const SOURCE_KEY: &str = "wingmate.source";

struct Shaper {
    table: Arc<Definition>,
    schema: SchemaRef,
    defaults: Vec<Option<PhysicalExprRef>>,
    digits: Digits,
}

impl Shaper {
    fn new(binder: &Binder, table: &Arc<Definition>, digits: Digits) -> Result<Self> {
        let default = |column: &Column| {
            column.default.as_ref().map(|_| binder.compile(column.default_expr()?)).transpose()
        };
        let defaults = table.columns.iter().map(default).collect::<Result<_>>()?;
        Ok(Self { table: Arc::clone(table), schema: table.schema(), defaults, digits })
    }

    /// `targets` names the table's column for each of the batch's.
    fn shape(&self, batch: &RecordBatch, targets: &[&Column]) -> Result<RecordBatch> {
        let rows = batch.num_rows();
        let no_columns = RecordBatch::try_new_with_options(
            Arc::new(Schema::empty()),
            Vec::new(),
            &RecordBatchOptions::new().with_row_count(Some(rows)),
        )?;
        let mut given = std::collections::HashMap::<_, _>::from_iter(
            targets.iter().map(|column| column.id).zip(batch.columns()),
        );
        let columns =
            self.table.columns.iter().zip(&self.defaults).map(|(column, default)| {
                match (given.remove(&column.id), default) {
                    (Some(values), _) => fit(values, column, self.digits),
                    (None, Some(default)) => fit(
                        &default.evaluate(&no_columns)?.into_array(rows)?,
                        column,
                        Digits::Round,
                    ),
                    (None, None) => {
                        fit(&new_null_array(&column.data_type, rows), column, self.digits)
                    }
                }
            });
        Ok(RecordBatch::try_new(Arc::clone(&self.schema), columns.collect::<Result<_>>()?)?)
    }
}

/// The columns that an INSERT names, or all; there must be one for each of `given` values.
fn targets<'a>(table: &'a Definition, names: &[String], given: usize) -> Result<Vec<&'a Column>> {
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

/// The rows of an INSERT from a query, whose result has `columns` columns.
pub fn by_position(
    binder: &Binder,
    table: &Arc<Definition>,
    names: &[String],
    columns: usize,
    rows: Batches,
) -> Result<Batches> {
    let (shaper, names) = (Shaper::new(binder, table, Digits::Round)?, names.to_vec());
    targets(table, &names, columns)?;
    Ok(rows
        .map(move |batch| shaper.shape(&batch?, &targets(&shaper.table, &names, columns)?))
        .boxed())
}

/// Ingested rows. A name matches a column exactly, or else in any letter case.
pub fn by_name(binder: &Binder, table: &Arc<Definition>, rows: Batches) -> Result<Batches> {
    let shaper = Shaper::new(binder, table, Digits::Keep)?;
    let shape = move |batch: RecordBatch| {
        let table = &shaper.table;
        let column = |name: &String| {
            let alike = || {
                table
                    .columns
                    .iter()
                    .filter(|column| column.name.to_lowercase() == name.to_lowercase())
                    .exactly_one()
            };
            table.column_named(name).or_else(|error| alike().map_err(|_| error))
        };
        let targets = batch
            .schema_ref()
            .fields()
            .iter()
            .map(|field| column(field.name()))
            .collect::<Result<_>>();
        targets.and_then(|targets| shaper.shape(&batch, &each_once(targets)?)).map_err(|error| {
            match batch.schema_ref().metadata().get(SOURCE_KEY) {
                Some(source) => error.context(source),
                None => error,
            }
        })
    };
    Ok(rows.map(move |batch| shape(batch?)).boxed())
}

/// The rows of INSERT ... VALUES, for each row of parameters. Each value goes straight to its
/// column's type, never through one that it would share with the others.
pub fn values(
    binders: &[Binder],
    table: &Arc<Definition>,
    names: &[String],
    values: &Values,
) -> Result<RecordBatch> {
    let first = binders.first().ok_or_else(|| {
        error!(Invalid, "the statement has parameters, but no row of values for them")
    })?;
    let columns = values
        .rows
        .iter()
        .try_fold(Vec::new(), |_, row| targets(table, names, row.content.len()))?;
    let mut arrays: Vec<(&String, ArrayRef, bool)> = Vec::new();
    for (position, &column) in columns.iter().enumerate() {
        let cells = binders.iter().cartesian_product(&values.rows).map(|(binder, row)| match &row
            .content[position]
        {
            Expr::Identifier(word)
                if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default") =>
            {
                binder.constant(column.default_expr()?)
            }
            expr => binder.constant(expr.clone()),
        });
        let cells = cells
            .collect::<Result<Vec<_>>>()
            .map_err(|error| error.context(format_args!("column {:?}", column.name)))?;
        let runs = cells.chunk_by(|a, b| a.data_type() == b.data_type());
        let runs = runs
            .map(|run| {
                fit(&ScalarValue::iter_to_array(run.iter().cloned())?, column, Digits::Round)
            })
            .collect::<Result<Vec<_>>>()?;
        arrays.push((&column.name, concat(&Vec::from_iter(runs.iter().map(AsRef::as_ref)))?, true));
    }
    Shaper::new(first, table, Digits::Round)?
        .shape(&RecordBatch::try_from_iter_with_nullable(arrays)?, &columns)
}
