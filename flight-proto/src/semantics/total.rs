//! `sum` and `avg`. Partial sums are wide enough never to overflow, so only the result must fit
//! its type, however the rows were divided.

mod accumulators;

use std::sync::Arc;

pub(super) use accumulators::counted_rows;
use accumulators::{Distinct, Groups, Single, Sliding, Summer};
use arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType, Decimal128Type, Decimal256Type,
    Field, FieldRef, Float64Type,
};
use datafusion::common::{Result, not_impl_err, plan_err};
use datafusion::functions_aggregate::average::avg_udaf;
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, ReversedUDAF, Signature,
    Volatility,
};

/// The state of `sum` is one column: the sum, or NULL if no value was seen. `avg` adds a BIGINT
/// count. The sum is a DOUBLE for floats, and otherwise a decimal with the argument's scale.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Total {
    pub average: bool,
    signature: Signature,
}

pub(super) fn functions() -> impl Iterator<Item = Arc<AggregateUDF>> {
    let total =
        |average| Total { average, signature: Signature::user_defined(Volatility::Immutable) };
    [false, true].into_iter().map(move |average| Arc::new(total(average).into()))
}

/// The type of a partial sum, with room for at least 10^16 values. `None` for lengths of time.
fn state_type(argument: &DataType) -> Option<DataType> {
    match *argument {
        DataType::Float64 => Some(DataType::Float64),
        DataType::Int64 => Some(DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0)),
        DataType::Decimal128(..=22, scale) => {
            Some(DataType::Decimal128(DECIMAL128_MAX_PRECISION, scale))
        }
        DataType::Decimal128(_, scale) | DataType::Decimal256(_, scale) => {
            Some(DataType::Decimal256(DECIMAL256_MAX_PRECISION, scale))
        }
        _ => None,
    }
}

/// Boxes `$make`, given the `Summer` for the call; or leaves the call to DataFusion's `$method`.
macro_rules! accumulate {
    ($total:expr, $args:expr, $method:ident, $summer:ident => $make:expr) => {{
        let (average, result) = ($total.average, $args.return_type().clone());
        match state_type($args.expr_fields[0].data_type()) {
            Some(state @ DataType::Float64) => {
                let $summer = Summer::<Float64Type>::new(state, result, average);
                Ok(Box::new($make))
            }
            Some(state @ DataType::Decimal128(..)) => {
                let $summer = Summer::<Decimal128Type>::new(state, result, average);
                Ok(Box::new($make))
            }
            Some(state) => {
                let $summer = Summer::<Decimal256Type>::new(state, result, average);
                Ok(Box::new($make))
            }
            None => $total.builtin().$method($args),
        }
    }};
}

impl Total {
    pub fn of(function: &AggregateUDF) -> Option<&Self> {
        function.inner().downcast_ref()
    }

    fn builtin(&self) -> Arc<AggregateUDF> {
        if self.average { avg_udaf() } else { sum_udaf() }
    }
}

impl AggregateUDFImpl for Total {
    fn name(&self) -> &str {
        if self.average { "avg" } else { "sum" }
    }

    fn aliases(&self) -> &[String] {
        static MEAN: std::sync::LazyLock<[String; 1]> =
            std::sync::LazyLock::new(|| ["mean".to_owned()]);
        if self.average { &*MEAN } else { &[] }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        use DataType::*;
        Ok(vec![match types {
            [UInt64] => Decimal128(20, 0),
            [Null] => Int64,
            [Decimal32(precision, scale) | Decimal64(precision, scale)] => {
                Decimal128(*precision, *scale)
            }
            [Dictionary(_, values)] => return self.coerce_types(std::slice::from_ref(values)),
            [number] if number.is_integer() => Int64,
            [number] if number.is_floating() => Float64,
            [kept @ (Decimal128(..) | Decimal256(..) | Duration(_))] => kept.clone(),
            [kept @ Interval(_)] if !self.average => kept.clone(),
            _ => return plan_err!("{} takes one number", self.name()),
        }])
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(match self.coerce_types(types)?.remove(0) {
            number if self.average && number.is_numeric() => DataType::Float64,
            DataType::Decimal128(_, scale) => DataType::Decimal128(DECIMAL128_MAX_PRECISION, scale),
            DataType::Decimal256(_, scale) => DataType::Decimal256(DECIMAL256_MAX_PRECISION, scale),
            other => other,
        })
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let Some(state) = state_type(args.input_fields[0].data_type()) else {
            return self.builtin().state_fields(args);
        };
        let field = |name, data_type| {
            Arc::new(Field::new(format_state_name(args.name, name), data_type, true))
        };
        if args.is_distinct {
            return Ok(vec![field("values", DataType::new_list(state, true))]);
        }
        Ok([field("sum", state)]
            .into_iter()
            .chain(self.average.then(|| field("count", DataType::Int64)))
            .collect())
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        match args.is_distinct {
            true => accumulate!(self, args, accumulator, summer => Distinct::new(summer)),
            false => accumulate!(self, args, accumulator, summer => Single(Groups::new(summer))),
        }
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        if args.is_distinct {
            return not_impl_err!("{}(DISTINCT) over a moving window", self.name());
        }
        accumulate!(self, args, create_sliding_accumulator, summer => Sliding::new(summer))
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        !args.is_distinct && state_type(args.expr_fields[0].data_type()).is_some()
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        accumulate!(self, args, create_groups_accumulator, summer => Groups::new(summer))
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }
}
