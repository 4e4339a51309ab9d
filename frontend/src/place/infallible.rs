//! Which expressions can be evaluated on every row of a scan without an error.

use arrow::datatypes::{DataType, Schema, TimeUnit};
use datafusion::common::{ScalarValue, Statistics};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::*;
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use wingmate_flight_proto::plan::shape;
use wingmate_flight_proto::semantics::Scalar;

use super::{Plan, statistics};

pub(super) fn never_fails(expr: &PhysicalExprRef, scan: &Plan) -> bool {
    statistics(scan).is_some_and(|stats| Rows { schema: &scan.schema(), stats: &stats }.take(expr))
}

struct Rows<'a> {
    schema: &'a Schema,
    stats: &'a Statistics,
}

impl Rows<'_> {
    fn take(&self, expr: &PhysicalExprRef) -> bool {
        self.take_last_step(expr).unwrap_or(false)
            && expr.children().into_iter().all(|child| self.take(child))
    }

    fn take_last_step(&self, expr: &PhysicalExprRef) -> Option<bool> {
        let to = expr.data_type(self.schema).ok()?;
        if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>() {
            return Some(match Scalar::of(call.fun()) {
                Some(Scalar::Canonical) => true,
                Some(_) => self.magnitude(expr)? < capacity(&to)?,
                None => matches!(call.name(), "date_trunc" | "date_bin" | "date_part"),
            });
        }
        if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            let from = cast.expr().data_type(self.schema).ok()?;
            // Nanoseconds end in 2262, before the 9999 that often stands for "never".
            let is_narrow = matches!(to, DataType::Timestamp(TimeUnit::Nanosecond, _));
            return Some(
                shape::is_widening(&from, &to).is_some()
                    || (from.is_numeric() && to.is_floating())
                    || (from.is_temporal() && to.is_temporal() && !is_narrow),
            );
        }
        if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
            let op = binary.op();
            let compares =
                op.swap().is_some() && !binary.left().data_type(self.schema).ok()?.is_nested();
            return Some(
                compares || to.is_floating() || matches!(op, Operator::And | Operator::Or),
            );
        }
        Some(
            expr.is::<Column>()
                || expr.is::<Literal>()
                || expr.is::<CaseExpr>()
                || expr.is::<InListExpr>()
                || expr.is::<NotExpr>()
                || expr.is::<IsNullExpr>()
                || expr.is::<IsNotNullExpr>(),
        )
    }

    /// No value of a number is further from zero.
    fn magnitude(&self, expr: &PhysicalExprRef) -> Option<f64> {
        let of = |value: &ScalarValue| {
            f64::try_from(value.cast_to(&DataType::Float64).ok()?).ok().map(f64::abs)
        };
        if let Some(column) = expr.downcast_ref::<Column>() {
            let bounds = &self.stats.column_statistics[column.index()];
            return Some(
                of(bounds.min_value.get_value()?)?.max(of(bounds.max_value.get_value()?)?),
            );
        }
        if let Some(constant) = expr.downcast_ref::<Literal>() {
            return of(constant.value());
        }
        let operands = expr.children().into_iter().map(|operand| self.magnitude(operand));
        match expr.downcast_ref::<ScalarFunctionExpr>().map(|call| Scalar::of(call.fun())) {
            Some(Some(Scalar::Add | Scalar::Subtract | Scalar::Negate)) => operands.sum(),
            Some(Some(Scalar::Multiply)) => operands.product(),
            None if expr.is::<CastExpr>() => operands.sum(),
            _ => None,
        }
    }
}

/// A signed exact type holds this magnitude, with room for the rounding of floats.
fn capacity(data_type: &DataType) -> Option<f64> {
    let limit = match *data_type {
        DataType::Decimal128(precision, scale) => 10f64.powi(precision as i32 - scale as i32),
        _ if data_type.is_signed_integer() => {
            2f64.powi(8 * data_type.primitive_width()? as i32 - 1)
        }
        _ => return None,
    };
    Some(limit * 0.99)
}
