//! Recognises the expressions whose effect on a column's values is known without running them.

use std::sync::Arc;

use arrow::datatypes::{DataType, IntervalDayTime, IntervalMonthDayNano, Schema, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, CaseExpr, CastExpr, Column, Literal};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use datafusion::physical_plan::aggregates::AggregateExec;

use crate::file::Bounds;
use crate::prune::ValueSet;
use crate::semantics::Scalar;
use crate::value::{Value, float_rank, integer_range, is_ordered};

const SECOND: i128 = 1_000_000_000;
pub(crate) const DAY: i128 = 86_400 * SECOND;

pub fn literal(expr: &PhysicalExprRef) -> Option<&ScalarValue> {
    expr.downcast_ref::<Literal>().map(Literal::value)
}

pub fn column(expr: &PhysicalExprRef) -> Option<usize> {
    expr.downcast_ref::<Column>().map(Column::index)
}

/// The column of a sort key, which for floats is under the function that leaves them one zero.
pub fn compared_column(expr: &PhysicalExprRef) -> Option<usize> {
    match scalar_call(expr) {
        Some((Scalar::Canonical, [value])) => column(value),
        _ => column(expr),
    }
}

/// Whether some call needs its rows sorted. `first_value` and `last_value` compare them instead.
pub fn needs_sorted_rows(aggregate: &AggregateExec) -> bool {
    aggregate.aggr_expr().iter().any(|call| {
        !call.order_bys().is_empty() && !matches!(call.fun().name(), "first_value" | "last_value")
    })
}

/// `expr` with each of its columns replaced.
pub fn substitute(expr: &PhysicalExprRef, columns: &[PhysicalExprRef]) -> Result<PhysicalExprRef> {
    let substituted = Arc::clone(expr).transform_up(|expr| {
        Ok(column(&expr)
            .map_or(Transformed::no(expr), |at| Transformed::yes(Arc::clone(&columns[at]))))
    });
    Ok(substituted?.data)
}

/// Each of the schema's columns.
pub fn columns(schema: &Schema) -> Vec<PhysicalExprRef> {
    schema
        .fields()
        .iter()
        .enumerate()
        .map(|(at, field)| Arc::new(Column::new(field.name(), at)) as _)
        .collect()
}

/// The column under any casts that only widen an integer: equal values, which also route alike.
pub fn widened_column(expr: &PhysicalExprRef, schema: &Schema) -> Option<usize> {
    match expr.downcast_ref::<CastExpr>() {
        Some(cast)
            if is_widening(&cast.expr().data_type(schema).ok()?, cast.cast_type()) == Some(1) =>
        {
            widened_column(cast.expr(), schema)
        }
        _ => column(expr),
    }
}

/// Which of our scalar functions `expr` calls, and with what.
pub fn scalar_call(expr: &PhysicalExprRef) -> Option<(Scalar, &[PhysicalExprRef])> {
    let call = expr.downcast_ref::<ScalarFunctionExpr>()?;
    Some((Scalar::of(call.fun())?, call.args()))
}

/// The digits after the point of an integer or decimal type.
pub fn scale(data_type: &DataType) -> Option<u32> {
    match data_type {
        DataType::Decimal128(_, scale) => u32::try_from(*scale).ok(),
        _ => data_type.is_integer().then_some(0),
    }
}

/// The nanoseconds in one unit of a date, or of a timestamp whose days are UTC's.
pub(crate) fn tick(data_type: &DataType) -> Option<i128> {
    match data_type {
        DataType::Date32 => Some(DAY),
        DataType::Timestamp(unit, zone)
            if matches!(zone.as_deref(), None | Some("UTC" | "+00:00")) =>
        {
            Some(match unit {
                TimeUnit::Second => SECOND,
                TimeUnit::Millisecond => 1_000_000,
                TimeUnit::Microsecond => 1_000,
                TimeUnit::Nanosecond => 1,
            })
        }
        _ => None,
    }
}

/// What a cast multiplies the stored integer by, if that is all it does. It may still overflow.
pub fn cast_factor(from: &DataType, to: &DataType) -> Option<i128> {
    match (tick(from), tick(to)) {
        (Some(from), Some(to)) => (from % to == 0).then_some(from / to),
        _ => 10i128.checked_pow(scale(to)?.checked_sub(scale(from)?)?),
    }
}

/// The [`cast_factor`] of a cast between numbers that can never overflow.
pub fn is_widening(from: &DataType, to: &DataType) -> Option<i128> {
    let (factor, from_range, to_range) =
        (cast_factor(from, to)?, integer_range(from)?, integer_range(to)?);
    let fits = to_range.0 <= from_range.0.checked_mul(factor)?
        && from_range.1.checked_mul(factor)? <= to_range.1;
    (fits && from.is_numeric()).then_some(factor)
}

/// An expression that is `floor(column / divisor) * factor` on stored integers, or just a column.
#[derive(Clone, Copy, Debug)]
pub struct Monotone {
    pub column: usize,
    divisor: i128,
    factor: i128,
    /// Set if the result is then cast to DOUBLE: the digits after its point.
    float_scale: Option<u32>,
}

impl Monotone {
    pub fn new(expr: &PhysicalExprRef, schema: &Schema) -> Option<Self> {
        if let Some(column) = column(expr) {
            return is_ordered(schema.field(column).data_type()).then_some(Self {
                column,
                divisor: 1,
                factor: 1,
                float_scale: None,
            });
        }
        if let Some((Scalar::Canonical, [inner])) = scalar_call(expr) {
            return Self::new(inner, schema);
        }
        // `inner` is rounded down to a multiple of `width` of its own units.
        let floor = |inner: &PhysicalExprRef, width: i128, factor: i128| {
            let inner = Self::new(inner, schema).filter(|inner| width % inner.factor == 0)?;
            Some(Self {
                divisor: inner.divisor.checked_mul(width / inner.factor)?,
                factor,
                ..inner
            })
        };
        if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            let (from, to) = (cast.expr().data_type(schema).ok()?, cast.cast_type());
            if (&from, to) == (&DataType::Float32, &DataType::Float64) {
                return Self::new(cast.expr(), schema);
            }
            if *to == DataType::Float64 {
                return Some(Self {
                    float_scale: Some(scale(&from)?),
                    ..Self::new(cast.expr(), schema)?
                });
            }
            if *to == DataType::Date32 {
                return floor(cast.expr(), DAY / tick(&from)?, 1);
            }
            // A time that overflows a finer unit still compares rightly as the number that it is.
            let factor =
                if from.is_temporal() { cast_factor(&from, to) } else { is_widening(&from, to) }?;
            let inner = Self::new(cast.expr(), schema)?;
            return Some(Self { factor: inner.factor.checked_mul(factor)?, ..inner });
        }
        let call = expr.downcast_ref::<ScalarFunctionExpr>()?;
        let [unit, time, rest @ ..] = call.args() else { return None };
        let (unit, tick) = (literal(unit)?, tick(&time.data_type(schema).ok()?)?);
        let nanoseconds = match call.name() {
            "date_trunc" => fixed_unit(&unit.try_as_str()??.to_lowercase())?,
            "date_bin" if *call.return_type() == time.data_type(schema).ok()? => {
                call_bucket("date_bin", unit, rest)
                    .filter(|&bucket| Some(bucket) == fixed_interval(unit) && bucket % tick == 0)?
            }
            _ => return None,
        };
        let width = nanoseconds / tick;
        floor(time, width.max(1), width.max(1))
    }

    /// Whether the expression has another value for each multiple of `step`.
    pub fn tells_apart(self, step: u64) -> bool {
        self.float_scale.is_none() && self.divisor <= step.into()
    }

    /// The values of `floor(column / divisor)` within the column's bounds. `None` if the expression
    /// may give one result for several of those.
    pub fn steps_within(self, bounds: &Bounds) -> Option<ValueSet> {
        let step = |bound: &Value, above: i128| match bound {
            Value::Int(int) => Value::Int((int - above).div_euclid(self.divisor) + above),
            other => other.clone(),
        };
        let steps = ValueSet::new([(step(&bounds.low, 0), step(&bounds.end, 1))]);
        let null = (bounds.nulls > 0).then(ValueSet::null);
        self.float_scale.is_none().then(|| ValueSet::union([steps].into_iter().chain(null)))
    }

    /// The column's values for which the expression is in `set`.
    pub fn preimage(self, set: ValueSet) -> ValueSet {
        if (self.divisor, self.factor, self.float_scale) == (1, 1, None) {
            return set;
        }
        let first_reaching = |value: &Value| match *value {
            Value::Int(int) => {
                let int = self.float_scale.map_or(int, |scale| first_reaching_float(int, scale));
                Value::Int((-(-int).div_euclid(self.factor)).saturating_mul(self.divisor))
            }
            ref other => other.clone(),
        };
        ValueSet::new(
            set.ranges().iter().map(|(low, end)| (first_reaching(low), first_reaching(end))),
        )
    }
}

/// The least digits that, cast to DOUBLE as Arrow does it, have at least the given rank.
fn first_reaching_float(rank: i128, scale: u32) -> i128 {
    let (mut low, mut high) = (-i128::MAX, i128::MAX);
    while low < high {
        let middle = (low >> 1) + (high >> 1) + (low & high & 1);
        if float_rank(middle as f64 / 10f64.powi(scale as i32)) < rank {
            low = middle + 1
        } else {
            high = middle
        }
    }
    low
}

/// The nanoseconds in a unit of time that always has the same length.
fn fixed_unit(name: &str) -> Option<i128> {
    match name {
        "second" => Some(SECOND),
        "minute" => Some(60 * SECOND),
        "hour" => Some(3600 * SECOND),
        "day" => Some(DAY),
        _ => None,
    }
}

/// A bound on the number of an expression's values that holds whatever its columns do.
pub fn max_values(expr: &PhysicalExprRef, schema: &Schema) -> Option<u128> {
    if expr.data_type(schema).ok()? == DataType::Boolean {
        return Some(3);
    }
    if let Some(case) = expr.downcast_ref::<CaseExpr>() {
        let results = case.when_then_expr().iter().map(|(_, then)| then).chain(case.else_expr());
        return results.map(|result| max_values(result, schema)).sum();
    }
    if let Some(remainder) =
        expr.downcast_ref::<BinaryExpr>().filter(|binary| *binary.op() == Operator::Modulo)
    {
        let divisor =
            literal(remainder.right()).filter(|divisor| divisor.data_type().is_integer())?;
        return Some(
            i64::try_from(divisor.cast_to(&DataType::Int64).ok()?).ok()?.unsigned_abs().into(),
        );
    }
    literal(expr).map(|_| 1)
}

/// For an expression of one timestamp column: a number of the column's units such that the
/// expression has one value from each multiple of it to the next.
pub fn time_bucket(expr: &PhysicalExprRef, schema: &Schema) -> Option<u64> {
    u64::try_from(bucket(expr, None, schema)?).ok().filter(|&width| width > 1)
}

/// `nanoseconds` is the bucket within which the expression's parent cannot tell times apart.
/// Returns 0 for an expression without a column.
fn bucket(expr: &PhysicalExprRef, nanoseconds: Option<i128>, schema: &Schema) -> Option<i128> {
    if let Some(column) = column(expr) {
        let (nanoseconds, tick) = (nanoseconds?, tick(schema.field(column).data_type())?);
        return (nanoseconds % tick == 0).then_some(nanoseconds / tick);
    }
    if let Some(cast) = expr.downcast_ref::<CastExpr>()
        && let from = cast.expr().data_type(schema).ok()?
        && tick(&from).is_some()
    {
        let kept = nanoseconds.filter(|_| cast_factor(&from, cast.cast_type()).is_some());
        return bucket(
            cast.expr(),
            if *cast.cast_type() == DataType::Date32 { Some(DAY) } else { kept },
            schema,
        );
    }
    if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>()
        && let [first, time, rest @ ..] = call.args()
        && let Some(first) = literal(first)
        && let Some(width) = call_bucket(call.name(), first, rest)
    {
        return bucket(time, Some(width), schema);
    }
    expr.children()
        .into_iter()
        .try_fold(0, |all, child| Some(gcd(all, bucket(child, None, schema)?)))
}

/// The nanoseconds in an interval without months.
pub fn fixed_interval(interval: &ScalarValue) -> Option<i128> {
    match *interval {
        ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano {
            months: 0,
            days,
            nanoseconds,
        })) => Some(i128::from(days) * DAY + i128::from(nanoseconds)),
        ScalarValue::IntervalDayTime(Some(IntervalDayTime { days, milliseconds })) => {
            Some(i128::from(days) * DAY + i128::from(milliseconds) * 1_000_000)
        }
        _ => None,
    }
}

fn call_bucket(function: &str, first: &ScalarValue, rest: &[PhysicalExprRef]) -> Option<i128> {
    if function == "date_bin" {
        let stride = fixed_interval(first)?;
        let origin = match rest.first().map(literal) {
            None => 0,
            Some(Some(ScalarValue::TimestampNanosecond(Some(origin), _))) => (*origin).into(),
            Some(_) => return None,
        };
        return (stride > 0).then(|| gcd(stride, origin));
    }
    let unit = first.try_as_str()??.to_lowercase();
    match (function, unit.as_str()) {
        ("date_trunc" | "date_part", "week" | "month" | "quarter" | "year")
        | ("date_part", "dow" | "isodow" | "doy") => Some(DAY),
        ("date_trunc", _) | ("date_part", "minute" | "hour" | "day") => fixed_unit(&unit),
        _ => None,
    }
}

fn gcd(a: i128, b: i128) -> i128 {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}
