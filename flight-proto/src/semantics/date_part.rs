//! `date_part` of a duration or an interval. DataFusion gives a duration's total in each unit, and
//! loses the fraction of a second from all but the shortest lengths.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array};
use arrow::compute::cast;
use arrow::compute::kernels::cast_utils::IntervalUnit as Unit;
use arrow::datatypes::{DataType, Decimal128Type, IntervalMonthDayNanoType, IntervalUnit};
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::{self, ColumnarValue, Expr, ExprSchemable, ScalarFunctionArgs, lit};

use super::scalar::map;
use super::{Scalar, calendar};
use crate::plan::shape::{DAY, tick};

const SECOND: i128 = 1_000_000_000;
const MINUTE: i128 = 60 * SECOND;
const HOUR: i128 = 60 * MINUTE;

/// One part of some months, days and nanoseconds.
type Part = fn(i128, i128, i128) -> f64;

/// What to evaluate in place of `call`, if that is `date_part` of a length of time.
pub(super) fn of_length(call: &Expr, schema: &DFSchema) -> Result<Option<Expr>> {
    let Expr::ScalarFunction(function) = call else { return Ok(None) };
    let [Expr::Literal(name, _), length] = &function.args[..] else { return Ok(None) };
    let name = name.try_as_str().flatten().unwrap_or_default();
    let name = name.trim_matches(['\'', '"']).to_lowercase();
    Ok(match length.get_type(schema)? {
        DataType::Duration(unit) if name == "epoch" => {
            let per_second = SECOND / tick(&DataType::Timestamp(unit, None)).unwrap_or(1);
            let units = logical_expr::cast(length.clone(), DataType::Int64);
            Some(logical_expr::cast(units, DataType::Float64) / lit(per_second as f64))
        }
        DataType::Duration(_) | DataType::Interval(_) if part(&name).is_some() => {
            let value = Scalar::LengthPart.call(vec![lit(name), length.clone()]);
            Some(logical_expr::cast(value, call.get_type(schema)?))
        }
        _ => None,
    })
}

fn part(name: &str) -> Option<Part> {
    if name == "epoch" {
        // As in PostgreSQL, a whole year has 365.25 days, and any other month 30.
        return Some(|months, days, time| {
            let total = months / 12 * (1461 * DAY / 4) + (months % 12 * 30 + days) * DAY + time;
            (total / SECOND) as f64 + (total % SECOND) as f64 / SECOND as f64
        });
    }
    Some(match name.parse().ok()? {
        Unit::Year => |months, _, _| (months / 12) as f64,
        Unit::Month => |months, _, _| (months % 12) as f64,
        Unit::Week => |_, days, _| (days / 7) as f64,
        Unit::Day => |_, days, _| days as f64,
        Unit::Hour => |_, _, time| (time / HOUR) as f64,
        Unit::Minute => |_, _, time| (time % HOUR / MINUTE) as f64,
        Unit::Second => |_, _, time| (time % MINUTE / SECOND) as f64,
        Unit::Millisecond => |_, _, time| (time % MINUTE / 1_000_000) as f64,
        Unit::Microsecond => |_, _, time| (time % MINUTE / 1_000) as f64,
        Unit::Nanosecond => |_, _, time| (time % MINUTE) as f64,
        _ => return None,
    })
}

/// A duration is whole days and the rest of a day, as a difference of timestamps is in PostgreSQL.
pub(super) fn length_part(call: &ScalarFunctionArgs) -> Result<ColumnarValue> {
    let named = match &call.args[0] {
        ColumnarValue::Scalar(name) => name.try_as_str().flatten().and_then(part),
        ColumnarValue::Array(_) => None,
    };
    let Some(part) = named else {
        return plan_err!("the part must be a unit's name, as a constant");
    };
    map(&call.args[1], |lengths| {
        let parts: Float64Array = match lengths.data_type() {
            DataType::Duration(_) => calendar::spans(lengths)?
                .as_primitive::<Decimal128Type>()
                .unary(|span| part(0, span / DAY, span % DAY)),
            _ => cast(lengths, &DataType::Interval(IntervalUnit::MonthDayNano))?
                .as_primitive::<IntervalMonthDayNanoType>()
                .unary(|of| part(of.months.into(), of.days.into(), of.nanoseconds.into())),
        };
        Ok(Arc::new(parts) as ArrayRef)
    })
}
