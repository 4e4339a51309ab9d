//! The functions of numbers that the kernels compute just as DataFusion does.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, CaseExpr, IsNullExpr, NegativeExpr, lit};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use wingmate_flight_proto::plan::shape;
use wingmate_kernels::{FloatOp, Function, Rounding};

use super::{Number, Numbers, Value, is_shallow};

/// These take a call for each row, so a table of their results is better where a column has few codes.
const SLOW_FUNCTIONS: [(&str, Function); 6] = [
    ("ln", Function::Ln),
    ("log2", Function::Log2),
    ("log10", Function::Log10),
    ("exp", Function::Exp),
    ("sin", Function::Sin),
    ("cos", Function::Cos),
];

/// How a call rounds a double: the way, what is rounded to a whole number, and what that is then divided by.
pub fn rounding(expr: &PhysicalExprRef) -> Option<(Rounding, PhysicalExprRef, f64)> {
    let call = expr.downcast_ref::<ScalarFunctionExpr>()?;
    let (operand, digits) = call.args().split_first()?;
    let digits = match digits.first().map(shape::literal) {
        None => 0,
        Some(Some(&ScalarValue::Int32(Some(digits)))) => digits,
        Some(_) => return None,
    };
    let rounding = match (call.name(), digits) {
        ("floor", 0) => Rounding::Down,
        ("ceil", 0) => Rounding::Up,
        ("trunc", 0) => Rounding::TowardZero,
        ("round", _) => Rounding::Nearest,
        _ => return None,
    };
    let factor = 10f64.powi(digits);
    (*call.return_type() == DataType::Float64)
        .then(|| (rounding, scaled(Arc::clone(operand), Operator::Multiply, factor), factor))
}

/// A double, multiplied or divided by a constant.
pub fn scaled(value: PhysicalExprRef, op: Operator, factor: f64) -> PhysicalExprRef {
    if factor == 1.0 { value } else { Arc::new(BinaryExpr::new(value, op, lit(factor))) }
}

fn binary(left: &PhysicalExprRef, op: Operator, right: &PhysicalExprRef) -> PhysicalExprRef {
    Arc::new(BinaryExpr::new(Arc::clone(left), op, Arc::clone(right)))
}

impl Numbers<'_> {
    pub(super) fn function(
        &mut self,
        expr: &PhysicalExprRef,
        data_type: &DataType,
    ) -> Option<Number> {
        let is_double = *data_type == DataType::Float64;
        if let Some(negative) = expr.downcast_ref::<NegativeExpr>().filter(|_| is_double) {
            return self.of(&binary(negative.arg(), Operator::Multiply, &lit(-1.0)));
        }
        if let Some((rounding, operand, factor)) = rounding(expr) {
            let (whole, factor) = (
                self.apply(Function::Round(rounding), &operand)?,
                self.program.float_constant(factor),
            );
            let value =
                Value::Float(self.program.float_op(FloatOp::Divide, whole.float()?, factor));
            return Some(Number { value, ..whole });
        }
        let call = expr.downcast_ref::<ScalarFunctionExpr>()?;
        match (call.name(), call.args()) {
            ("abs", [operand]) if is_double => self.apply(Function::Abs, operand),
            ("abs", [operand]) => self.magnitude(operand),
            ("sqrt", [operand]) if is_double => {
                let (value, rows) = (self.of(operand)?.float()?, self.rows);
                // The root of a negative number is an error.
                let has_root = |[low, _]: &[f64; 2]| *low >= 0.0;
                self.program.float_bounds(value, rows, has_root).filter(has_root)?;
                self.apply(Function::Sqrt, operand)
            }
            ("power", [base, exponent])
                if is_double && shape::literal(exponent)? == &2.0.into() =>
            {
                self.of(&binary(base, Operator::Multiply, base))
            }
            (name @ ("greatest" | "least"), [a, b]) if is_shallow(expr) => {
                let beats = binary(a, if name == "least" { Operator::Lt } else { Operator::Gt }, b);
                let is_alone: PhysicalExprRef = Arc::new(IsNullExpr::new(Arc::clone(b)));
                let first = vec![(binary(&is_alone, Operator::Or, &beats), Arc::clone(a))];
                self.case(&CaseExpr::try_new(None, first, Some(Arc::clone(b))).ok()?, data_type)
            }
            (name, [operand]) if is_double => {
                let (_, function) = SLOW_FUNCTIONS.into_iter().find(|(known, _)| *known == name)?;
                self.looked_up(expr).or_else(|| self.apply(function, operand))
            }
            _ => None,
        }
    }

    fn apply(&mut self, function: Function, operand: &PhysicalExprRef) -> Option<Number> {
        let number = self.of(operand)?;
        Some(Number {
            value: Value::Float(self.program.function(function, number.float()?)),
            ..number
        })
    }

    fn magnitude(&mut self, operand: &PhysicalExprRef) -> Option<Number> {
        let number = self.of(operand)?;
        let (value, mut negative) = (number.int()?, self.rows.clone());
        self.program.keep(value, &[(i128::MIN, -1)], &mut negative);
        let magnitude = self.program.select(&Arc::new(negative), value.affine(-1, 0)?, value)?;
        Some(Number { value: Value::Int(magnitude), ..number })
    }
}
