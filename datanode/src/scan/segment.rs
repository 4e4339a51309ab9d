//! A segment's encoded columns, and DataFusion's evaluation of expressions on them.

use std::sync::Arc;

use arrow::array::{ArrayRef, NullArray, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::file::Bounds;
use wingmate_kernels::Column;

pub struct Segment {
    pub schema: SchemaRef,
    pub rows: usize,
    pub outline: Arc<Outline>,
    columns: Vec<Option<Arc<Column>>>,
    /// Columns again, in codes that other segments share.
    recoded: Vec<(usize, Arc<Column>)>,
}

/// What is known of all the segments of a scan before any is read.
#[derive(Debug)]
pub struct Outline {
    pub segments_per_thread: usize,
    pub bounds: Vec<Option<Bounds>>,
}

impl Segment {
    pub fn new(schema: SchemaRef, rows: usize, outline: Arc<Outline>) -> Self {
        Self {
            columns: vec![None; schema.fields().len()],
            recoded: Vec::new(),
            schema,
            rows,
            outline,
        }
    }

    pub fn set_recoded(&mut self, column: usize, recoded: Arc<Column>) {
        self.recoded.push((column, recoded));
    }

    /// A column in the codes that are best to group by.
    pub fn key(&self, column: usize) -> &Arc<Column> {
        let recoded = self.recoded.iter().find(|(recoded, _)| *recoded == column);
        recoded.map_or_else(|| self.column(column), |(_, recoded)| recoded)
    }

    pub fn has(&self, column: usize) -> bool {
        self.columns[column].is_some()
    }

    pub fn set(&mut self, column: usize, encoded: Arc<Column>) {
        self.columns[column] = Some(encoded);
    }

    pub fn column(&self, column: usize) -> &Arc<Column> {
        self.columns[column].as_ref().expect("a scan loads each column before it is used")
    }

    /// Some rows of the columns that `exprs` use, as a batch on which they can be evaluated.
    pub fn decode<'a>(
        &self,
        exprs: impl IntoIterator<Item = &'a PhysicalExprRef>,
        rows: &[u32],
    ) -> Result<RecordBatch> {
        let mut columns = Vec::from_iter(exprs.into_iter().flat_map(columns_of));
        columns.sort_unstable();
        columns.dedup();
        let decoded =
            columns.into_iter().map(|column| Ok((column, self.column(column).decode(rows)?)));
        sparse_batch(decoded.collect::<Result<_>>()?, rows.len())
    }

    pub fn evaluate(&self, expr: &PhysicalExprRef, rows: &[u32]) -> Result<ArrayRef> {
        Ok(expr.evaluate(&self.decode([expr], rows)?)?.into_array(rows.len())?)
    }

    /// The column, if `expr` always gives the same result for the same value of one column.
    pub fn only_column(expr: &PhysicalExprRef) -> Option<usize> {
        match columns_of(expr)[..] {
            [column] if !is_volatile(expr) => Some(column),
            _ => None,
        }
    }

    /// For an expression of one column with at most `limit` codes: the column, and the result for
    /// each code. An error counts as `None`, as the value that raised it may be in no row that matters.
    pub fn tabulate(
        &self,
        expr: &PhysicalExprRef,
        limit: usize,
    ) -> Option<(&Arc<Column>, ArrayRef)> {
        let index = Self::only_column(expr)?;
        let column = self.column(index);
        if may_allocate(expr) {
            return None;
        }
        Some((column, evaluate(expr, index, column.domain().entries(limit)?).ok()?))
    }
}

/// Whether a result's size depends on an argument, so that a value in no row could cost gigabytes.
pub fn may_allocate(expr: &PhysicalExprRef) -> bool {
    let allocates = |expr: &PhysicalExprRef| {
        let call = expr.downcast_ref::<ScalarFunctionExpr>();
        Ok(call.is_some_and(|call| {
            matches!(call.name(), "repeat" | "lpad" | "rpad") || call.return_type().is_nested()
        }))
    };
    expr.exists(allocates).unwrap_or(true)
}

pub fn columns_of(expr: &PhysicalExprRef) -> Vec<usize> {
    collect_columns(expr).iter().map(|column| column.index()).collect()
}

/// Evaluates an expression of one column on the given values of it.
pub fn evaluate(expr: &PhysicalExprRef, column: usize, values: ArrayRef) -> Result<ArrayRef> {
    let rows = values.len();
    evaluate_on(expr, vec![(column, values)], rows)
}

/// Evaluates an expression on the given values of its columns, which are in ascending order.
pub fn evaluate_on(
    expr: &PhysicalExprRef,
    columns: Vec<(usize, ArrayRef)>,
    rows: usize,
) -> Result<ArrayRef> {
    Ok(expr.evaluate(&sparse_batch(columns, rows)?)?.into_array(rows)?)
}

/// A batch with the given columns at their ascending positions, and fillers between them.
fn sparse_batch(columns: Vec<(usize, ArrayRef)>, rows: usize) -> Result<RecordBatch> {
    let mut arrays: Vec<ArrayRef> = Vec::new();
    for (position, array) in columns {
        arrays.resize_with(position, || Arc::new(NullArray::new(rows)));
        arrays.push(array);
    }
    let fields =
        Vec::from_iter(arrays.iter().map(|array| Field::new("", array.data_type().clone(), true)));
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &options)?)
}
