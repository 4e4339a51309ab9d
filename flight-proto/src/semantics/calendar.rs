//! `date_trunc` and `date_bin` for every year. DataFusion's work in nanoseconds, which reach only
//! from 1677 to 2262.

use std::sync::Arc;

use arrow::array::{AsArray, TimestampMicrosecondArray};
use arrow::datatypes::{DataType, FieldRef, TimeUnit, TimestampMicrosecondType};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err};
use datafusion::functions::datetime::{date_bin, date_trunc};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

use crate::plan::shape::fixed_interval;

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
