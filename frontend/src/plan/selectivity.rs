//! Estimates the share of a file's rows that meet a condition, taking values to be spread evenly
//! and columns to be independent.

use arrow::datatypes::Schema;
use datafusion::physical_expr::expressions::LikeExpr;
use wingmate_flight_proto::file::{Bounds, ColumnStats};
use wingmate_flight_proto::prune::{Condition, ValueSet};
use wingmate_flight_proto::value::{Value, float_of_rank};

/// For a test that statistics say nothing about.
pub const UNKNOWN: f64 = 0.3;
const PATTERN: f64 = 0.05;
/// Up to this many values are counted one by one, not measured as a range.
const MAX_POINTS: usize = 1000;

pub fn selectivity<'a>(
    condition: &Condition,
    schema: &Schema,
    rows: u64,
    stats: &impl Fn(usize) -> Option<&'a ColumnStats>,
) -> f64 {
    let of = |part| selectivity(part, schema, rows, stats);
    match condition {
        Condition::All(parts) => parts.iter().map(of).product(),
        Condition::Any(parts) => 1.0 - parts.iter().map(|part| 1.0 - of(part)).product::<f64>(),
        Condition::Is { expr, expected } => match expr.downcast_ref::<LikeExpr>() {
            Some(like) if like.negated() != *expected => PATTERN,
            Some(_) => 1.0 - PATTERN,
            None => UNKNOWN,
        },
        Condition::In { column, values } => stats(*column).map_or(UNKNOWN, |stats| {
            let nulls = stats.bounds.nulls as f64 / rows as f64;
            let present =
                share_of_values(values, stats, schema.field(*column).data_type().is_floating());
            (1.0 - nulls) * present + if values.has_null() { nulls } else { 0.0 }
        }),
    }
}

fn share_of_values(values: &ValueSet, stats: &ColumnStats, floats: bool) -> f64 {
    let Bounds { low, end, .. } = &stats.bounds;
    let within =
        |set: ValueSet| ValueSet::intersection([set, ValueSet::new([(low.clone(), end.clone())])]);
    let (inside, outside) = (within(values.clone()), within(values.clone().complement()));
    let number = |value: &Value| match *value {
        Value::Int(rank) if floats => float_of_rank(rank),
        Value::Int(int) => int as f64,
        _ => f64::NAN,
    };
    let measured = inside.ranges().iter().map(|(low, end)| number(end) - number(low)).sum::<f64>()
        / (number(end) - number(low));
    // A few values, named one by one, are likely ones that occur.
    let named = |set: &ValueSet| {
        Some(set.points(MAX_POINTS)?.len()).filter(|&points| points == set.ranges().len())
    };
    let distinct = stats.distinct.estimate().max(1.0);
    match (named(&inside), named(&outside)) {
        (_, Some(0)) => 1.0,
        (Some(points), _) => (points as f64 / distinct).min(1.0),
        (_, Some(points)) => (1.0 - points as f64 / distinct).max(0.0),
        _ if measured.is_finite() => measured,
        _ => UNKNOWN,
    }
}
