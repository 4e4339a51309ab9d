//! The scalar functions that the analyzer puts in place of DataFusion's unchecked operators.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, Datum};
use arrow::compute::kernels::numeric;
use arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DataType, Decimal128Type, Field, FieldRef, Float32Type, Float64Type,
    Int64Type,
};
use arrow::error::ArrowError;
use datafusion::common::{Result, ScalarValue, exec_err, internal_err, plan_err};
use datafusion::logical_expr::type_coercion::binary::BinaryTypeCoercer;
use datafusion::logical_expr::{
    ColumnarValue, Expr, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility,
};
use datafusion::physical_expr_common::datum::apply;

use super::{UTC, calendar, date_part, timestamp_type};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    /// Integer and decimal arithmetic that fails on overflow.
    Add,
    Subtract,
    Multiply,
    Negate,
    /// The argument, with one NaN and one zero. The optimiser cannot see through it, so it also
    /// shields expressions of any type from the rewrites that would change their meaning.
    Canonical,
    /// The argument, which must not be zero.
    Divisor,
    /// A scalar subquery's value, given its number of rows, which must not exceed one.
    OnlyRow,
    /// `timezone(zone, timestamp)`, which is `timestamp AT TIME ZONE zone`.
    Timezone,
    /// `cast_as(cast, type)` is just the cast, under a name that includes the type.
    NamedCast,
    /// The nanoseconds in an interval or a duration, with 30 days to a month.
    Span,
    /// `length_part(name, length)` is `date_part` of an interval or a duration, as a DOUBLE.
    LengthPart,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Function(Scalar, Signature);

static FUNCTIONS: LazyLock<[Arc<ScalarUDF>; 11]> = LazyLock::new(|| {
    use Scalar::*;
    [
        (Add, 2),
        (Subtract, 2),
        (Multiply, 2),
        (Negate, 1),
        (Canonical, 1),
        (Divisor, 1),
        (OnlyRow, 2),
        (Timezone, 2),
        (NamedCast, 2),
        (Span, 1),
        (LengthPart, 2),
    ]
    .map(|(scalar, arguments)| {
        Arc::new(Function(scalar, Signature::any(arguments, Volatility::Immutable)).into())
    })
});

impl Scalar {
    pub(super) fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
        FUNCTIONS.iter().cloned()
    }

    pub fn of(function: &ScalarUDF) -> Option<Self> {
        function.inner().downcast_ref::<Function>().map(|function| function.0)
    }

    pub fn call(self, arguments: Vec<Expr>) -> Expr {
        FUNCTIONS[self as usize].call(arguments)
    }

    /// The SQL operator that the function stands for.
    pub fn operator(self) -> Option<Operator> {
        match self {
            Self::Add => Some(Operator::Plus),
            Self::Subtract => Some(Operator::Minus),
            Self::Multiply => Some(Operator::Multiply),
            _ => None,
        }
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        match self.0 {
            Scalar::Add => "checked_add",
            Scalar::Subtract => "checked_subtract",
            Scalar::Multiply => "checked_multiply",
            Scalar::Negate => "checked_negate",
            Scalar::Canonical => "canonical",
            Scalar::Divisor => "checked_divisor",
            Scalar::OnlyRow => "only_row",
            Scalar::Timezone => "timezone",
            Scalar::NamedCast => "cast_as",
            Scalar::Span => "span",
            Scalar::LengthPart => "length_part",
        }
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        internal_err!("the return field is given instead")
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let data_type = match (self.0.operator(), args.arg_fields) {
            (Some(op), [a, b]) => {
                BinaryTypeCoercer::new(a.data_type(), &op, b.data_type()).get_result_type()?
            }
            (None, [_, time]) if self.0 == Scalar::Timezone => timestamp_type(
                (!matches!(time.data_type(), DataType::Timestamp(_, Some(_)))).then(|| UTC.into()),
            ),
            _ if self.0 == Scalar::Span => DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0),
            _ if self.0 == Scalar::LengthPart => DataType::Float64,
            (None, [first, ..]) => first.data_type().clone(),
            _ => return plan_err!("{} has the wrong number of arguments", self.name()),
        };
        Ok(Arc::new(Field::new(
            self.name(),
            data_type,
            args.arg_fields.iter().any(|field| field.is_nullable()),
        )))
    }

    fn is_strict(&self) -> bool {
        self.0 != Scalar::OnlyRow
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        type Kernel = fn(&dyn Datum, &dyn Datum) -> Result<ArrayRef, ArrowError>;
        let arithmetic = |kernel: Kernel| {
            apply(&call.args[0], &call.args[1], |a, b| within_precision(kernel(a, b)?))
        };
        match self.0 {
            Scalar::Add => arithmetic(numeric::add),
            Scalar::Subtract => arithmetic(numeric::sub),
            Scalar::Multiply => arithmetic(numeric::mul),
            Scalar::Negate => map(&call.args[0], |array| Ok(numeric::neg(array)?)),
            Scalar::Canonical => map(&call.args[0], |array| Ok(canonical_floats(array))),
            Scalar::Divisor => {
                map(&call.args[0], |array| match array.as_primitive_opt::<Float64Type>() {
                    Some(floats) if floats.iter().any(|float| float == Some(0.0)) => {
                        Err(ArrowError::DivideByZero.into())
                    }
                    _ => Ok(Arc::clone(array)),
                })
            }
            Scalar::OnlyRow => {
                let rows = call.args[1].to_array(1)?;
                if rows
                    .as_primitive_opt::<Int64Type>()
                    .is_some_and(|rows| rows.iter().any(|rows| rows > Some(1)))
                {
                    return exec_err!("a subquery used as a value returned more than one row");
                }
                Ok(call.args[0].clone())
            }
            Scalar::Timezone => calendar::at_time_zone(&call),
            Scalar::Span => map(&call.args[0], calendar::spans),
            Scalar::LengthPart => date_part::length_part(&call),
            Scalar::NamedCast => Ok(call.args[0].clone()),
        }
    }
}

pub(super) fn map(
    value: &ColumnarValue,
    function: impl Fn(&ArrayRef) -> Result<ArrayRef>,
) -> Result<ColumnarValue> {
    Ok(match value {
        ColumnarValue::Array(array) => function(array)?.into(),
        ColumnarValue::Scalar(scalar) => {
            ScalarValue::try_from_array(&function(&scalar.to_array()?)?, 0)?.into()
        }
    })
}

/// Arrow checks only that a decimal fits 128 bits, which hold a little more than 38 digits.
fn within_precision(array: ArrayRef) -> Result<ArrayRef, ArrowError> {
    if let Some(decimals) = array
        .as_primitive_opt::<Decimal128Type>()
        .filter(|decimals| decimals.precision() == DECIMAL128_MAX_PRECISION)
        && decimals.validate_decimal_precision(DECIMAL128_MAX_PRECISION).is_err()
    {
        return Err(ArrowError::ArithmeticOverflow(
            "the result has more than 38 digits".to_owned(),
        ));
    }
    Ok(array)
}

/// Arrow orders floats by their bits, which would put a NaN with its sign set below every number.
pub(super) fn canonical_nan(float: f64) -> f64 {
    if float.is_nan() { f64::NAN.abs() } else { float }
}

/// The array with every NaN made the one that sorts above infinity.
pub fn canonical_nans(array: &ArrayRef) -> ArrayRef {
    map_floats(array, canonical_nan)
}

/// The array with one NaN and one zero.
pub fn canonical_floats(array: &ArrayRef) -> ArrayRef {
    map_floats(array, |float| canonical_nan(float) + 0.0)
}

fn map_floats(array: &ArrayRef, function: impl Fn(f64) -> f64) -> ArrayRef {
    match array.data_type() {
        DataType::Float32 => Arc::new(
            array
                .as_primitive::<Float32Type>()
                .unary::<_, Float32Type>(|float| function(float.into()) as f32),
        ),
        DataType::Float64 => {
            Arc::new(array.as_primitive::<Float64Type>().unary::<_, Float64Type>(function))
        }
        _ => Arc::clone(array),
    }
}
