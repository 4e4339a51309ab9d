//! Arithmetic on times whose days all have the same length, which is that of their counts of units.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use wingmate_flight_proto::plan::shape::{self, cast_factor, fixed_interval, scalar_call};
use wingmate_flight_proto::semantics::Scalar;
use wingmate_kernels::Int;

use super::{Number, Numbers, Value};

/// The calendar fails for times further than about this many seconds from 1970.
const MAX_SECONDS: i128 = 1 << 42;

fn nanoseconds_in(unit: &DataType) -> Option<i128> {
    let nanoseconds = DataType::Timestamp(TimeUnit::Nanosecond, None);
    match unit {
        DataType::Duration(unit) => cast_factor(&DataType::Timestamp(*unit, None), &nanoseconds),
        DataType::Timestamp(..) | DataType::Date32 => cast_factor(unit, &nanoseconds),
        _ => None,
    }
}

impl Numbers<'_> {
    pub(super) fn time(&mut self, expr: &PhysicalExprRef, data_type: &DataType) -> Option<Number> {
        if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
            return self.moved(binary, data_type);
        }
        if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            return match (self.type_of(cast.expr())?, data_type) {
                (DataType::Duration(_), DataType::Int64) => self.of(cast.expr()),
                (from @ DataType::Timestamp(..), DataType::Date32) => {
                    let day = cast_factor(data_type, &from)?.try_into().ok()?;
                    let (time, _, number) = self.units(cast.expr())?;
                    Some(Number { value: Value::Int(self.program.divide(time, day)?), ..number })
                }
                _ => None,
            };
        }
        if let Some((Scalar::Span, [duration])) = scalar_call(expr) {
            let (units, nanoseconds, number) = self.units(duration)?;
            return Some(Number { value: Value::Int(units.affine(nanoseconds, 0)?), ..number });
        }
        let call = expr.downcast_ref::<ScalarFunctionExpr>()?;
        let ("date_part", [part, time]) = (call.name(), call.args()) else { return None };
        let is_epoch = shape::literal(part)?.try_as_str()??.eq_ignore_ascii_case("epoch");
        if !is_epoch || !matches!(self.type_of(time)?, DataType::Timestamp(..)) {
            return None;
        }
        let (units, nanoseconds, number) = self.units(time)?;
        let seconds = self.program.int_to_float(units, 1e9 / nanoseconds as f64)?;
        Some(Number { value: Value::Float(seconds), ..number })
    }

    /// A timestamp plus or minus a constant interval, or minus another timestamp.
    fn moved(&mut self, binary: &BinaryExpr, data_type: &DataType) -> Option<Number> {
        let sign = match (binary.op(), data_type) {
            (Operator::Plus, DataType::Timestamp(..)) => 1,
            (Operator::Minus, DataType::Timestamp(..) | DataType::Duration(_)) => -1,
            _ => return None,
        };
        let (time, nanoseconds, left) = self.units(binary.left())?;
        nanoseconds_in(data_type).filter(|&unit| unit == nanoseconds)?;
        if let Some(interval) = shape::literal(binary.right()).and_then(fixed_interval) {
            let is_near = interval.abs() < MAX_SECONDS * 500_000_000 && interval % nanoseconds == 0;
            let value =
                Value::Int(time.affine(1, sign * interval / nanoseconds).filter(|_| is_near)?);
            return Some(Number { value, ..left });
        }
        let (other, _, right) =
            self.units(binary.right()).filter(|other| other.1 == nanoseconds)?;
        let value = Value::Int(self.program.add(time, other.affine(sign, 0)?)?);
        Some(Number { value, valid: Self::both(left.valid, right.valid) })
    }

    /// A time's count of units, and the nanoseconds in one.
    fn units(&mut self, expr: &PhysicalExprRef) -> Option<(Int, i128, Number)> {
        let (nanoseconds, number) = (nanoseconds_in(&self.type_of(expr)?)?, self.of(expr)?);
        let (units, limit) = (number.int()?, MAX_SECONDS * 1_000_000_000 / nanoseconds);
        (-limit < units.bounds().0 && units.bounds().1 < limit).then_some((
            units,
            nanoseconds,
            number,
        ))
    }
}
