//! Translates numeric expressions into the kernels' arithmetic, for one segment.
//!
//! A translation exists only where the segment's bounds prove that no row can overflow or fail.
//! Otherwise the caller has DataFusion evaluate the rows, and raise what errors they hold.

mod functions;
mod times;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::Array;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{BinaryExpr, CaseExpr, CastExpr, not};
use datafusion::physical_expr_common::physical_expr::is_volatile;
pub use functions::{rounding, scaled};
use wingmate_flight_proto::plan::shape::{self, cast_factor, scalar_call, scale};
use wingmate_flight_proto::prune::Condition;
use wingmate_flight_proto::semantics::Scalar;
use wingmate_flight_proto::value::{self, float_of_rank, integer_range};
use wingmate_kernels::{Column, Domain, Float, FloatOp, Int, Mask, Program, Values};

use super::{Segment, columns_of, filter};

#[derive(Clone, Copy)]
pub enum Value {
    /// A value as its type stores it: a decimal's digits, a timestamp's units.
    Int(Int),
    Float(Float),
}

#[derive(Clone)]
pub struct Number {
    /// Arbitrary, but within its bounds, where the number is NULL.
    pub value: Value,
    /// The rows where it is not NULL; `None` for all.
    pub valid: Option<Arc<Mask>>,
}

impl Number {
    pub fn int(&self) -> Option<Int> {
        if let Value::Int(int) = self.value { Some(int) } else { None }
    }

    pub fn float(&self) -> Option<Float> {
        if let Value::Float(float) = self.value { Some(float) } else { None }
    }
}

pub struct Numbers<'a> {
    pub program: Program,
    pub segment: &'a Segment,
    /// The rows that matter. Masks say nothing about the others.
    pub rows: &'a Mask,
    numbers: HashMap<PhysicalExprRef, Option<Number>>,
    conditions: Vec<(PhysicalExprRef, Arc<Mask>)>,
}

impl<'a> Numbers<'a> {
    pub fn new(segment: &'a Segment, rows: &'a Mask) -> Self {
        Self {
            program: Program::default(),
            segment,
            rows,
            numbers: HashMap::new(),
            conditions: Vec::new(),
        }
    }

    pub fn of(&mut self, expr: &PhysicalExprRef) -> Option<Number> {
        if is_volatile(expr) {
            return None;
        }
        if let Some(known) = self.numbers.get(expr) {
            return known.clone();
        }
        let number = self.computed(expr).or_else(|| self.looked_up(expr));
        self.numbers.insert(Arc::clone(expr), number.clone());
        number
    }

    /// The rows where a predicate is true; `None` if it fails, or may differ each time it is asked.
    pub fn mask(&mut self, predicate: &PhysicalExprRef) -> Option<Arc<Mask>> {
        if is_volatile(predicate) {
            return None;
        }
        if let Some((_, known)) = self.conditions.iter().find(|(known, _)| known == predicate) {
            return Some(Arc::clone(known));
        }
        let mut mask = self.rows.clone();
        filter::keep(&Condition::new(predicate, &self.segment.schema), self.segment, &mut mask)
            .ok()?;
        let mask = Arc::new(mask);
        self.conditions.push((Arc::clone(predicate), Arc::clone(&mask)));
        Some(mask)
    }

    /// The rows in both; `None` stands for all.
    pub fn both(a: Option<Arc<Mask>>, b: Option<Arc<Mask>>) -> Option<Arc<Mask>> {
        match (a, b) {
            (Some(mut a), Some(b)) if !Arc::ptr_eq(&a, &b) => {
                Arc::make_mut(&mut a).intersect(&b);
                Some(a)
            }
            (a, b) => a.or(b),
        }
    }

    /// A column that is stored as numbers, not as a dictionary.
    pub fn column(&mut self, column: &Arc<Column>) -> Option<Number> {
        let codes = self.program.codes(column);
        Some(Number {
            value: self.decoded(codes, column.domain())?,
            valid: column.valid().cloned(),
        })
    }

    /// An expression that is arithmetic at its top.
    pub fn computed(&mut self, expr: &PhysicalExprRef) -> Option<Number> {
        if let Some(column) = shape::column(expr) {
            return self.column(self.segment.column(column));
        }
        let data_type = self.type_of(expr)?;
        let number = if let Some(constant) = shape::literal(expr) {
            self.constant(constant)?
        } else if let Some(time) = self.time(expr, &data_type) {
            time
        } else if data_type == DataType::Boolean {
            self.predicate(expr)?
        } else if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            self.cast(cast.expr(), &data_type)?
        } else if let Some(case) =
            expr.downcast_ref::<CaseExpr>().filter(|case| case.expr().is_none())
        {
            self.case(case, &data_type)?
        } else if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
            self.binary(binary, &data_type)?
        } else if let Some((function, arguments)) = scalar_call(expr) {
            self.call(function, arguments, &data_type)?
        } else {
            self.function(expr, &data_type)?
        };
        let fits = |int: Int| {
            let is_duration = matches!(data_type, DataType::Duration(_));
            integer_range(if is_duration { &DataType::Int64 } else { &data_type })
                .is_some_and(|(min, max)| min <= int.bounds().0 && int.bounds().1 <= max)
        };
        number.int().is_none_or(fits).then_some(number)
    }

    /// Any expression of one column that has far fewer codes than rows.
    fn looked_up(&mut self, expr: &PhysicalExprRef) -> Option<Number> {
        let (column, results) = self.segment.tabulate(expr, self.rows.count())?;
        let table = Arc::new(Column::encode_numbers(&results)?);
        let codes = self.program.lookup(column, &table);
        let valid = results.nulls().filter(|nulls| nulls.null_count() > 0).map(|valid| {
            let mut mask = self.rows.clone();
            column.keep_entries(valid.inner(), &mut mask);
            Arc::new(mask)
        });
        Some(Number { value: self.decoded(codes, table.domain())?, valid })
    }

    fn decoded(&mut self, codes: Int, domain: &Domain) -> Option<Value> {
        match domain.values {
            Values::Steps { base, step } => codes.affine(step.into(), base).map(Value::Int),
            Values::Fractions(fractions) => {
                self.program.fractions_to_float(codes, fractions).map(Value::Float)
            }
            Values::Floats => Some(Value::Float(self.program.code_to_float(codes))),
            Values::Dictionary(_) | Values::Unordered(_) => None,
        }
    }

    fn type_of(&self, expr: &PhysicalExprRef) -> Option<DataType> {
        expr.data_type(&self.segment.schema).ok()
    }

    fn constant(&mut self, constant: &ScalarValue) -> Option<Number> {
        let (int, valid) = match value::Value::of_scalar(constant)? {
            value::Value::Int(int) => (int, None),
            value::Value::Null => {
                let mut none = self.rows.clone();
                none.clear();
                (0, Some(Arc::new(none)))
            }
            _ => return None,
        };
        let value = match *constant {
            ScalarValue::Float64(Some(float)) => Value::Float(self.program.float_constant(float)),
            _ if constant.data_type().is_floating() => {
                Value::Float(self.program.float_constant(float_of_rank(int)))
            }
            _ => Value::Int(Int::constant(int)?),
        };
        Some(Number { value, valid })
    }

    fn predicate(&mut self, expr: &PhysicalExprRef) -> Option<Number> {
        let (holds, mut valid) = (is_shallow(expr).then(|| self.mask(expr))??, None);
        if expr.nullable(&self.segment.schema).ok()? {
            let mut decided = Mask::clone(&*self.mask(&not(Arc::clone(expr)).ok()?)?);
            decided.unite(&holds);
            valid = (decided != *self.rows).then(|| Arc::new(decided));
        }
        Some(Number { value: Value::Int(self.program.flags(&holds)), valid })
    }

    fn cast(&mut self, operand: &PhysicalExprRef, to: &DataType) -> Option<Number> {
        let from = self.type_of(operand)?;
        let factor = if from == DataType::Boolean && to.is_integer() {
            Some(1)
        } else {
            cast_factor(&from, to)
        };
        if factor.is_none() && *to != DataType::Float64 {
            return None;
        }
        let number = self.of(operand)?;
        let value = match (number.value, factor) {
            (Value::Int(int), Some(factor)) => Value::Int(int.affine(factor, 0)?),
            (Value::Int(int), None) => {
                Value::Float(self.program.int_to_float(int, 10f64.powi(scale(&from)? as i32))?)
            }
            (float, _) => float,
        };
        Some(Number { value, ..number })
    }

    fn case(&mut self, case: &CaseExpr, data_type: &DataType) -> Option<Number> {
        let mut result = match case.else_expr() {
            Some(otherwise) => self.of(otherwise)?,
            None => self.constant(&ScalarValue::try_new_null(data_type).ok()?)?,
        };
        for (when, then) in case.when_then_expr().iter().rev() {
            let (then, when) = (self.of(then)?, self.mask(when)?);
            result.value = match (then.value, result.value) {
                (Value::Int(then), Value::Int(otherwise)) => {
                    Value::Int(self.program.select(&when, then, otherwise)?)
                }
                (Value::Float(then), Value::Float(otherwise)) => {
                    Value::Float(self.program.select_float(&when, then, otherwise))
                }
                _ => return None,
            };
            if then.valid.is_some() || result.valid.is_some() {
                let mut valid = result.valid.as_deref().unwrap_or(self.rows).clone();
                valid.subtract(&when);
                valid.unite(&*Self::both(Some(when), then.valid)?);
                result.valid = Some(Arc::new(valid));
            }
        }
        Some(result)
    }

    fn binary(&mut self, binary: &BinaryExpr, data_type: &DataType) -> Option<Number> {
        let op = match binary.op() {
            Operator::Plus => FloatOp::Add,
            Operator::Minus => FloatOp::Subtract,
            Operator::Multiply => FloatOp::Multiply,
            Operator::Divide | Operator::Modulo if data_type.is_integer() => {
                return self.divide(binary);
            }
            Operator::Divide => FloatOp::Divide,
            _ => return None,
        };
        if *data_type != DataType::Float64
            || (op == FloatOp::Divide && self.loses_sign(binary.right()))
        {
            return None;
        }
        let (left, right) = (self.of(binary.left())?, self.of(binary.right())?);
        let value = Value::Float(self.program.float_op(op, left.float()?, right.float()?));
        Some(Number { value, valid: Self::both(left.valid, right.valid) })
    }

    /// Whether it may be minus zero where the kernels have zero. That changes a quotient.
    fn loses_sign(&self, expr: &PhysicalExprRef) -> bool {
        let has_minus_zero = |column| matches!(self.segment.column(column).domain().values, Values::Fractions(fractions) if fractions.minus_zero.is_some());
        !matches!(scalar_call(expr), Some((Scalar::Canonical, _)))
            && columns_of(expr).into_iter().any(has_minus_zero)
    }

    /// By a positive constant. SQL rounds toward zero and the kernels down, so not below zero.
    fn divide(&mut self, binary: &BinaryExpr) -> Option<Number> {
        let value::Value::Int(divisor) = value::Value::of_scalar(shape::literal(binary.right())?)?
        else {
            return None;
        };
        let number = self.of(binary.left())?;
        let dividend = number.int().filter(|dividend| dividend.bounds().0 >= 0)?;
        let result = match binary.op() {
            Operator::Divide => self.program.divide(dividend, divisor.try_into().ok()?)?,
            _ => self.program.remainder(dividend, divisor.try_into().ok()?)?,
        };
        Some(Number { value: Value::Int(result), ..number })
    }

    fn call(
        &mut self,
        function: Scalar,
        arguments: &[PhysicalExprRef],
        data_type: &DataType,
    ) -> Option<Number> {
        match (function, arguments) {
            (Scalar::Canonical, [operand]) => {
                let number = self.of(operand)?;
                let Some(float) = number.float() else { return Some(number) };
                Some(Number { value: Value::Float(self.program.with_one_zero(float)), ..number })
            }
            (Scalar::Negate, [operand]) => {
                let number = self.of(operand)?;
                Some(Number { value: Value::Int(number.int()?.affine(-1, 0)?), ..number })
            }
            (Scalar::Add | Scalar::Subtract | Scalar::Multiply, [left, right]) => {
                let (a, b) = (self.of(left)?, self.of(right)?);
                let result = if function == Scalar::Multiply {
                    self.program.multiply(a.int()?, b.int()?)?
                } else {
                    let factor = |operand| cast_factor(&self.type_of(operand)?, data_type);
                    let sign = if function == Scalar::Add { 1 } else { -1 };
                    let (a, b) = (
                        a.int()?.affine(factor(left)?, 0)?,
                        b.int()?.affine(sign * factor(right)?, 0)?,
                    );
                    self.program.add(a, b)?
                };
                Some(Number { value: Value::Int(result), valid: Self::both(a.valid, b.valid) })
            }
            _ => None,
        }
    }
}

/// Whether it may be translated twice over, which doubles the work at each level that does so.
fn is_shallow(expr: &PhysicalExprRef) -> bool {
    fn fits(expr: &PhysicalExprRef, levels: usize) -> bool {
        levels > 0 && expr.children().into_iter().all(|child| fits(child, levels - 1))
    }
    fits(expr, 8)
}
