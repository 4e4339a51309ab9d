//! Narrows a mask to the rows that meet a condition, on codes wherever that is possible.

use arrow::array::{Array, ArrayRef};
use arrow::buffer::BooleanBuffer;
use datafusion::common::cast::as_boolean_array;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::BinaryExpr;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::prune::{Condition, ValueSet};
use wingmate_flight_proto::value::{Value, float_of_rank, float_rank, values};
use wingmate_kernels::{CodeSet, Domain, Mask, Values, float_code};

use super::{Numbers, Segment, like};
use crate::BATCH_ROWS;

/// Each part of the condition sees only the rows that the parts before it left undecided.
pub fn keep(condition: &Condition, segment: &Segment, mask: &mut Mask) -> Result<()> {
    match condition {
        Condition::In { column, values } => {
            let column = segment.column(*column);
            column.keep(&code_set(column.domain(), values), mask);
        }
        Condition::All(parts) => parts.iter().try_for_each(|part| keep(part, segment, mask))?,
        Condition::Any(parts) => {
            let mut failing = mask.clone();
            for part in parts {
                let mut passing = failing.clone();
                keep(part, segment, &mut passing)?;
                failing.subtract(&passing);
            }
            mask.subtract(&failing);
        }
        Condition::Is { expr, expected } => {
            let rows = mask.count();
            if let Some((column, results)) =
                like::tabulate(expr, segment, rows).or_else(|| segment.tabulate(expr, rows))
            {
                column.keep_entries(&rows_that_are(*expected, &results)?, mask);
            } else if compare_numbers(expr, *expected, segment, mask).is_none() {
                let mut pending = mask.clone();
                while let rows @ [_, ..] = pending.pop_front(BATCH_ROWS).as_slice() {
                    mask.retain(rows, &rows_that_are(*expected, &segment.evaluate(expr, rows)?)?);
                }
            }
        }
    }
    Ok(())
}

fn rows_that_are(expected: bool, results: &ArrayRef) -> Result<BooleanBuffer> {
    let results = as_boolean_array(results)?;
    let matching = if expected { results.values().clone() } else { !results.values() };
    Ok(results.nulls().map_or_else(|| matching.clone(), |valid| &matching & valid.inner()))
}

/// Compares two numeric expressions by the sign of their difference.
fn compare_numbers(
    expr: &PhysicalExprRef,
    expected: bool,
    segment: &Segment,
    mask: &mut Mask,
) -> Option<()> {
    let comparison = expr.downcast_ref::<BinaryExpr>()?;
    let (negative, positive) = ((i128::MIN, -1), (1, i128::MAX));
    let ranges: &[_] = match if expected { *comparison.op() } else { comparison.op().negate()? } {
        Operator::Eq => &[(0, 0)],
        Operator::NotEq => &[negative, positive],
        Operator::Lt => &[negative],
        Operator::LtEq => &[(i128::MIN, 0)],
        Operator::Gt => &[positive],
        Operator::GtEq => &[(0, i128::MAX)],
        _ => return None,
    };
    let rows = mask.clone();
    let mut numbers = Numbers::new(segment, &rows);
    let (left, right) = (numbers.of(comparison.left())?, numbers.of(comparison.right())?);
    let difference = match left.float().zip(right.float()) {
        Some((left, right)) => numbers.program.compare_floats(left, right),
        None => numbers.program.add(left.int()?, right.int()?.affine(-1, 0)?)?,
    };
    [left.valid, right.valid].iter().flatten().for_each(|valid| mask.intersect(valid));
    numbers.program.keep(difference, ranges, mask);
    Some(())
}

/// The codes of a domain that stand for values in a set.
pub fn code_set(domain: &Domain, set: &ValueSet) -> CodeSet {
    let (first, end) = (u128::from(domain.nullable), u128::from(domain.last) + 1);
    // Reading one entry costs as much as listing dozens.
    let listed = match &domain.values {
        Values::Dictionary(entries) if entries.len() < 256 * set.ranges().len() => values(entries),
        _ => None,
    };
    let first_reaching = |value: &Value| match (value, &domain.values) {
        (Value::Null, _) => 0,
        (Value::Lowest, _) => first,
        (_, Values::Dictionary(entries)) => match &listed {
            Some(listed) => listed.partition_point(|entry| *entry < value.borrowed()) as u128,
            None => partition_point(entries.len(), |code| {
                Value::at(entries, code).is_some_and(|entry| entry < *value)
            }) as u128,
        },
        (&Value::Int(int), &Values::Steps { base, step }) => {
            (int.max(base).abs_diff(base).div_ceil(step.into())).clamp(first, end)
        }
        (&Value::Int(rank), Values::Fractions(fractions)) => {
            let is_less = |code: usize| float_rank(fractions.value(code as u64)) < rank;
            (partition_point(end as usize, is_less) as u128).max(first)
        }
        (Value::Int(0), Values::Floats) => float_code(-0.0).into(),
        (&Value::Int(rank), Values::Floats) if rank <= float_rank(f64::NAN) => {
            float_code(float_of_rank(rank)).into()
        }
        _ => end,
    };
    CodeSet::from_ranges(
        set.ranges().iter().map(|(low, end)| (first_reaching(low), first_reaching(end))),
    )
}

/// The first index below `len` that is not `before`.
fn partition_point(len: usize, before: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low.midpoint(high);
        if before(middle) { low = middle + 1 } else { high = middle }
    }
    low
}
