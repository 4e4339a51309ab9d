//! Keys with so few possible values that all can be listed, and each row needs only a position.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{CaseExpr, Column};
use wingmate_flight_proto::plan::shape;
use wingmate_kernels::{Domain, Int, Values};

use super::codes::Coded;
use crate::scan::{Numbers, Segment, evaluate, rounding, scaled};

const MAX_BUCKETS: i128 = 1 << 16;
/// Evaluating an entry, which is done for each segment, takes about as long as grouping this many rows.
const ROWS_PER_ENTRY: usize = 8;

/// For a CASE of constants, the number of the branch that each row takes.
pub fn branches(
    numbers: &mut Numbers,
    expr: &PhysicalExprRef,
    previous: Option<&Domain>,
) -> Option<Coded> {
    let case = expr.downcast_ref::<CaseExpr>().filter(|case| case.expr().is_none())?;
    let null = expr.data_type(&numbers.segment.schema).ok()?.try_into().ok()?;
    let results = case.when_then_expr().iter().map(|(_, then)| shape::literal(then));
    let results: Option<Vec<_>> =
        results.chain([case.else_expr().map_or(Some(&null), shape::literal)]).collect();
    let results = ScalarValue::iter_to_array(results?.into_iter().cloned()).ok()?;
    let mut codes = Int::constant(case.when_then_expr().len() as i128)?;
    for (branch, (when, _)) in case.when_then_expr().iter().enumerate().rev() {
        let when = numbers.mask(when)?;
        codes = numbers.program.select(&when, Int::constant(branch as i128)?, codes)?;
    }
    Some(listed(results, codes, previous))
}

/// For an expression that makes few values of a column's many, such as a part of a path: each row's
/// code among those few.
pub fn coarsened(numbers: &mut Numbers, expr: &PhysicalExprRef) -> Option<Coded> {
    let (column, results) =
        numbers.segment.tabulate(expr, numbers.rows.count() / ROWS_PER_ENTRY)?;
    let table = Arc::new(wingmate_kernels::Column::encode(&results).ok()?);
    (table.domain().last < column.domain().last / 2)
        .then(|| Coded::new(table.domain().clone(), numbers.program.lookup(column, &table), None))
}

/// For a function of a rounded float, such as `floor(x / 25) * 25`, each row's whole number.
pub fn histogram(
    numbers: &mut Numbers,
    expr: &PhysicalExprRef,
    previous: Option<&Domain>,
) -> Option<Coded> {
    let (bucket_column, mut found) = (numbers.segment.schema.fields().len(), None);
    let of_bucket = Arc::clone(expr).transform_up(|expr| {
        found = rounding(&expr);
        let Some((_, _, factor)) = &found else { return Ok(Transformed::no(expr)) };
        let bucket = scaled(Arc::new(Column::new("", bucket_column)), Operator::Divide, *factor);
        Ok(Transformed::new(bucket, true, TreeNodeRecursion::Stop))
    });
    let of_bucket = of_bucket.ok()?.data;
    let (rounding, operand, _) =
        found.filter(|_| Segment::only_column(&of_bucket) == Some(bucket_column))?;
    let results = |buckets| evaluate(&of_bucket, bucket_column, Arc::new(buckets)).ok();
    // Both zeros fall in one bucket.
    let zeros = results(Float64Array::from(vec![0.0, -0.0]))?;
    if *zeros.slice(0, 1) != *zeros.slice(1, 1) {
        return None;
    }

    let number = numbers.of(&operand)?;
    let mut rows = numbers.rows.clone();
    number.valid.iter().for_each(|valid| rows.intersect(valid));
    let bucket = numbers.program.round(number.float()?, rounding, &rows)?;
    let (low, high) = Some(bucket.bounds()).filter(|(low, high)| high - low < MAX_BUCKETS)?;
    let buckets = (low..=high).map(|bucket| Some(bucket as f64)).chain([None]);
    let mut codes = bucket.affine(1, -low)?;
    if let Some(valid) = &number.valid {
        codes = numbers.program.select(valid, codes, Int::constant(high - low + 1)?)?;
    }
    Some(listed(results(buckets.collect())?, codes, previous))
}

fn listed(results: ArrayRef, codes: Int, previous: Option<&Domain>) -> Coded {
    let same =
        |domain: &&Domain| matches!(&domain.values, Values::Unordered(held) if **held == *results);
    let domain = previous.filter(same).cloned().unwrap_or(Domain {
        data_type: results.data_type().clone(),
        nullable: false,
        last: results.len() as u64 - 1,
        values: Values::Unordered(results),
    });
    Coded::new(domain, codes, None)
}
