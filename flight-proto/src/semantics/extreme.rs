//! `min` and `max`. DataFusion's grouped ones start from the largest finite float and cannot
//! compare NaN, and all of them compare intervals field by field. Everything else is left to them.

use std::cmp::Ordering;
use std::marker::PhantomData;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, PrimitiveArray};
use arrow::datatypes::{
    ArrowNativeTypeOp, ArrowPrimitiveType, DataType, Decimal128Type, FieldRef, Float32Type,
    Float64Type, IntervalDayTimeType, IntervalMonthDayNanoType, IntervalUnit,
};
use datafusion::common::Result;
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, ReversedUDAF, Signature,
};
use datafusion_functions_aggregate_common::aggregate::groups_accumulator::prim_op::PrimitiveGroupsAccumulator;

use super::calendar::spans;
use super::fold::{self, Fold};

#[derive(Debug, PartialEq, Eq, Hash)]
struct Extreme {
    builtin: Arc<AggregateUDF>,
    /// How a better value compares with the best so far.
    better: Ordering,
}

pub(super) fn functions() -> impl Iterator<Item = Arc<AggregateUDF>> {
    let max = Extreme { builtin: max_udaf(), better: Ordering::Greater };
    [min(), max.into()].into_iter().map(Arc::new)
}

pub(super) fn min() -> AggregateUDF {
    Extreme { builtin: min_udaf(), better: Ordering::Less }.into()
}

/// `$make` of the call's [`BySpan`], if it is of intervals with several fields; else `$otherwise`.
macro_rules! by_span {
    ($extreme:expr, $args:expr, $make:path, $otherwise:expr) => {
        match $args.return_type() {
            DataType::Interval(IntervalUnit::DayTime) => {
                Ok($make(BySpan::<IntervalDayTimeType>($extreme.better, PhantomData)))
            }
            DataType::Interval(IntervalUnit::MonthDayNano) => {
                Ok($make(BySpan::<IntervalMonthDayNanoType>($extreme.better, PhantomData)))
            }
            _ => $otherwise,
        }
    };
}

impl Extreme {
    fn floats<T: ArrowPrimitiveType + Send>(&self) -> Box<dyn GroupsAccumulator> {
        let better = self.better;
        let worst = if better == Ordering::Less {
            T::Native::MAX_TOTAL_ORDER
        } else {
            T::Native::MIN_TOTAL_ORDER
        };
        let keep_better = move |best: &mut T::Native, value: T::Native| {
            if value.compare(*best) == better {
                *best = value;
            }
        };
        Box::new(
            PrimitiveGroupsAccumulator::<T, _>::new(&T::DATA_TYPE, keep_better)
                .with_starting_value(worst),
        )
    }
}

impl AggregateUDFImpl for Extreme {
    fn name(&self) -> &str {
        self.builtin.name()
    }

    fn signature(&self) -> &Signature {
        self.builtin.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.builtin.coerce_types(types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.builtin.return_type(types)
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.builtin.state_fields(args)
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        by_span!(self, args, fold::single, self.builtin.accumulator(args))
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        by_span!(self, args, fold::sliding, self.builtin.create_sliding_accumulator(args))
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        matches!(
            args.return_type(),
            DataType::Interval(IntervalUnit::DayTime | IntervalUnit::MonthDayNano)
        ) || self.builtin.groups_accumulator_supported(args)
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        match args.return_type() {
            DataType::Float32 => Ok(self.floats::<Float32Type>()),
            DataType::Float64 => Ok(self.floats::<Float64Type>()),
            _ => by_span!(self, args, fold::grouped, self.builtin.create_groups_accumulator(args)),
        }
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }
}

/// The best interval by its span. Fields break ties, so that the order of the rows does not matter.
#[derive(Debug)]
struct BySpan<T>(Ordering, PhantomData<fn() -> T>);

impl<T: ArrowPrimitiveType<Native: Ord> + std::fmt::Debug> Fold for BySpan<T> {
    type Part = Option<(i128, T::Native)>;

    fn rows(&self, values: &[ArrayRef]) -> Result<impl Iterator<Item = Self::Part>> {
        let spans = spans(&values[0])?.as_primitive::<Decimal128Type>().clone();
        let intervals = values[0].as_primitive::<T>().iter().enumerate();
        Ok(intervals.map(move |(row, interval)| Some((spans.value(row), interval?))))
    }

    fn merge(&self, a: Self::Part, b: Self::Part) -> Self::Part {
        if a.is_none() || (b.is_some() && b.cmp(&a) == self.0) { b } else { a }
    }

    fn write_state(&self, parts: &[Self::Part]) -> Vec<ArrayRef> {
        let intervals = parts.iter().map(|part| part.map(|(_, interval)| interval));
        vec![Arc::new(PrimitiveArray::<T>::from_iter(intervals))]
    }

    fn read_state(&self, state: &[ArrayRef]) -> Result<impl Iterator<Item = Self::Part>> {
        self.rows(state)
    }

    fn results(&self, parts: &[Self::Part]) -> Result<ArrayRef> {
        Ok(self.write_state(parts).remove(0))
    }
}
