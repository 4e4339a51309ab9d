//! Dates, times and intervals, where DataFusion's rules fail: `date_trunc` and `date_bin` outside
//! the years 1677 to 2262 that nanoseconds reach, changes of clock, and the order of intervals.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::array::{ArrayRef, AsArray, Decimal128Array, TimestampMicrosecondArray};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DataType, FieldRef, Int64Type, IntervalMonthDayNano,
    IntervalMonthDayNanoType, IntervalUnit, TimeUnit, TimestampMicrosecondType,
};
use chrono::{DateTime, Days, Offset, TimeZone};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, plan_err};
use datafusion::functions::datetime::{date_bin, date_trunc};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

use super::scalar::map;
use super::{UTC, timestamp_type};
use crate::plan::shape::{DAY, fixed_interval, tick};

const STRICT: CastOptions =
    CastOptions { safe: false, format_options: arrow::util::display::FormatOptions::new() };

/// After 400 years the calendar repeats, weekdays and all.
const CYCLE_MICROSECONDS: i64 = 146_097 * 86_400_000_000;
/// Times this far from 1970 can still be truncated within the range of nanoseconds.
const REACH_MICROSECONDS: u64 = 280 * 365 * 86_400_000_000;

#[derive(Debug, PartialEq, Eq, Hash)]
struct AnyYear(Arc<ScalarUDF>);

pub(super) fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    [date_trunc(), date_bin()].into_iter().map(|builtin| Arc::new(AnyYear(builtin).into()))
}

impl ScalarUDFImpl for AnyYear {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        self.0.return_field_from_args(args)
    }

    /// Moves each far time into reach by whole periods of the function, and its result back.
    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let data_type = call.args[1].data_type();
        if !matches!(data_type, DataType::Timestamp(TimeUnit::Microsecond, _)) {
            return self.0.invoke_with_args(call);
        }
        let times = call.args[1].to_array(call.number_rows)?;
        let times = times.as_primitive::<TimestampMicrosecondType>();
        if times.values().iter().all(|time| time.unsigned_abs() < REACH_MICROSECONDS) {
            return self.0.invoke_with_args(call);
        }
        let out_of_range =
            || exec_datafusion_err!("{} overflows for a time this far from 1970", self.name());
        let period = period(&call.args[0]);
        let shifts: TimestampMicrosecondArray = times.try_unary(|time| match period {
            _ if time.unsigned_abs() < REACH_MICROSECONDS => Ok(0),
            Some(period) => (time.saturating_add(period / 2).div_euclid(period))
                .checked_mul(period)
                .ok_or_else(out_of_range),
            None => Err(out_of_range()),
        })?;
        let shift = |times: &TimestampMicrosecondArray, by: fn(i64, i64) -> i64| {
            let shifted: TimestampMicrosecondArray = arrow::compute::binary(times, &shifts, by)?;
            Result::<_>::Ok(ColumnarValue::Array(Arc::new(
                shifted.with_data_type(data_type.clone()),
            )))
        };
        call.args[1] = shift(times, i64::saturating_sub)?;
        shift(
            self.0.invoke_with_args(call)?.into_array(times.len())?.as_primitive(),
            i64::saturating_add,
        )
    }
}

/// A time after which the function's results repeat, given its unit or its stride.
fn period(first: &ColumnarValue) -> Option<i64> {
    let ColumnarValue::Scalar(first) = first else { return None };
    match first {
        ScalarValue::IntervalMonthDayNano(Some(stride)) if stride.months > 0 => {
            (4800 % stride.months == 0).then_some(CYCLE_MICROSECONDS)
        }
        // As microseconds, a stride of nanoseconds that is not whole is a thousand strides.
        _ => match fixed_interval(first) {
            Some(stride) => i64::try_from(if stride % 1000 == 0 { stride / 1000 } else { stride })
                .ok()
                .filter(|stride| (1..=CYCLE_MICROSECONDS).contains(stride)),
            None => Some(CYCLE_MICROSECONDS),
        },
    }
}

/// A timestamp's text, with `:00` added if it stops after the minutes, which Arrow does not read.
pub fn with_seconds(text: &str) -> Cow<'_, str> {
    match text.split_at_checked("2000-01-01 00:00".len()) {
        Some((minutes, zone)) if minutes.as_bytes()[13] == b':' && !zone.starts_with(':') => {
            format!("{minutes}:00{zone}").into()
        }
        _ => text.into(),
    }
}

/// As in PostgreSQL: an instant becomes the zone's wall-clock time, and a wall-clock time an instant.
/// One that the clocks repeat or skip is read as the later of the two that it could be.
pub(super) fn at_time_zone(call: &ScalarFunctionArgs) -> Result<ColumnarValue> {
    let ColumnarValue::Scalar(ScalarValue::Utf8(Some(zone))) = &call.args[0] else {
        return plan_err!("the zone of AT TIME ZONE must be a text constant");
    };
    let zone: Tz = zone.parse()?;
    let to_instant = *call.return_type() != timestamp_type(None);
    let shifted = |microseconds: i64| {
        let time = DateTime::from_timestamp_micros(microseconds)?.naive_utc();
        if !to_instant {
            return Some(microseconds + offset_microseconds(zone.offset_from_utc_datetime(&time)));
        }
        let day_before =
            || Some(zone.offset_from_utc_datetime(&time.checked_sub_days(Days::new(1))?));
        Some(
            microseconds
                - offset_microseconds(
                    zone.offset_from_local_datetime(&time).latest().or_else(day_before)?,
                ),
        )
    };
    map(&call.args[1], |times| {
        let times =
            cast_with_options(times, &timestamp_type((!to_instant).then(|| UTC.into())), &STRICT)?;
        let out_of_range =
            || exec_datafusion_err!("AT TIME ZONE overflows for a time this far from 1970");
        let times: TimestampMicrosecondArray = times
            .as_primitive::<TimestampMicrosecondType>()
            .try_unary(|time| shifted(time).ok_or_else(out_of_range))?;
        Ok(Arc::new(times.with_data_type(call.return_type().clone())))
    })
}

fn offset_microseconds(offset: impl Offset) -> i64 {
    i64::from(offset.fix().local_minus_utc()) * 1_000_000
}

pub(super) fn spans(lengths: &ArrayRef) -> Result<ArrayRef> {
    let spans: Decimal128Array = match lengths.data_type() {
        // As an interval, a duration of more than 292 years would overflow.
        DataType::Duration(unit) => {
            let nanoseconds = tick(&DataType::Timestamp(*unit, None)).unwrap_or(1);
            cast(lengths, &DataType::Int64)?
                .as_primitive::<Int64Type>()
                .unary(|units| i128::from(units) * nanoseconds)
        }
        _ => {
            let intervals = cast_with_options(
                lengths,
                &DataType::Interval(IntervalUnit::MonthDayNano),
                &STRICT,
            )?;
            let days = |length: IntervalMonthDayNano| {
                i128::from(length.months) * 30 + i128::from(length.days)
            };
            intervals
                .as_primitive::<IntervalMonthDayNanoType>()
                .unary(|length| days(length) * DAY + i128::from(length.nanoseconds))
        }
    };
    Ok(Arc::new(spans.with_precision_and_scale(DECIMAL128_MAX_PRECISION, 0)?))
}
