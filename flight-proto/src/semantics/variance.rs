//! Variance and standard deviation. DataFusion merges two means by a weighted sum, which rounds even
//! when they are equal: a constant would have a spread that depends on how its rows were divided.
//! In a moving window it subtracts the rows that leave, and with a large one all other digits.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, UInt64Array};
use arrow::datatypes::{DataType, FieldRef, Float64Type, UInt64Type};
use datafusion::common::Result;
use datafusion::functions_aggregate::stddev::{stddev_pop_udaf, stddev_udaf};
use datafusion::functions_aggregate::variance::{var_pop_udaf, var_samp_udaf};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, Signature,
};

use super::fold::{self, Fold};
use super::scalar::canonical_nan;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Spread {
    builtin: Arc<AggregateUDF>,
    /// 1 for a sample, 0 for a population.
    lost_degrees: u64,
    root: bool,
}

pub(super) fn functions() -> impl Iterator<Item = Arc<AggregateUDF>> {
    let all = [
        (var_samp_udaf(), 1, false),
        (var_pop_udaf(), 0, false),
        (stddev_udaf(), 1, true),
        (stddev_pop_udaf(), 0, true),
    ];
    all.into_iter().map(|(builtin, lost_degrees, root)| {
        Arc::new(Spread { builtin, lost_degrees, root }.into())
    })
}

impl AggregateUDFImpl for Spread {
    fn name(&self) -> &str {
        self.builtin.name()
    }

    fn aliases(&self) -> &[String] {
        self.builtin.aliases()
    }

    fn signature(&self) -> &Signature {
        self.builtin.signature()
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float64)
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.builtin.state_fields(args)
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        if args.is_distinct {
            return self.builtin.accumulator(args);
        }
        Ok(fold::single(self.clone()))
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        if args.is_distinct {
            return self.builtin.create_sliding_accumulator(args);
        }
        Ok(fold::sliding(self.clone()))
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        !args.is_distinct
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(fold::grouped(self.clone()))
    }
}

/// A mean as one of its values and the distance from that, so that a large offset in all the values
/// takes no digits from their deviations.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Mean {
    pub origin: f64,
    pub offset: f64,
}

impl Mean {
    pub fn of(value: f64) -> Self {
        Self { origin: value, offset: 0.0 }
    }

    pub fn value(self) -> f64 {
        self.origin + self.offset
    }

    pub fn gap_to(self, other: Self) -> f64 {
        (other.origin - self.origin) + (other.offset - self.offset)
    }

    /// The mean of both, if `other` has this share of the rows.
    pub fn towards(self, other: Self, share: f64) -> Self {
        match self.gap_to(other) {
            gap if gap.is_finite() => Self { offset: self.offset + gap * share, ..self },
            _ => Self::of(self.value() * (1.0 - share) + other.value() * share),
        }
    }
}

/// The three columns of DataFusion's state.
#[derive(Clone, Copy, Debug, Default)]
struct Moments {
    count: u64,
    mean: Mean,
    squares: f64,
}

impl Fold for Spread {
    type Part = Moments;

    fn rows(&self, values: &[ArrayRef]) -> Result<impl Iterator<Item = Moments>> {
        Ok(values[0].as_primitive::<Float64Type>().values().iter().map(|&value| Moments {
            count: 1,
            mean: Mean::of(value),
            squares: if value.is_finite() { 0.0 } else { f64::NAN },
        }))
    }

    fn merge(&self, a: Moments, b: Moments) -> Moments {
        if a.count == 0 || b.count == 0 {
            return if a.count == 0 { b } else { a };
        }
        let (count, gap) = (a.count + b.count, a.mean.gap_to(b.mean));
        let share = b.count as f64 / count as f64;
        let squares = a.squares + b.squares + gap * gap * share * a.count as f64;
        Moments { count, mean: a.mean.towards(b.mean, share), squares }
    }

    fn write_state(&self, parts: &[Moments]) -> Vec<ArrayRef> {
        vec![
            Arc::new(UInt64Array::from_iter_values(parts.iter().map(|part| part.count))),
            Arc::new(Float64Array::from_iter_values(parts.iter().map(|part| part.mean.value()))),
            Arc::new(Float64Array::from_iter_values(parts.iter().map(|part| part.squares))),
        ]
    }

    fn read_state(&self, state: &[ArrayRef]) -> Result<impl Iterator<Item = Moments>> {
        let floats = |column: usize| state[column].as_primitive::<Float64Type>().values();
        let counts = state[0].as_primitive::<UInt64Type>().values();
        Ok(itertools::izip!(counts, floats(1), floats(2))
            .map(|(&count, &mean, &squares)| Moments { count, mean: Mean::of(mean), squares }))
    }

    fn results(&self, parts: &[Moments]) -> Result<ArrayRef> {
        let result = |part: &Moments| {
            let degrees =
                part.count.checked_sub(self.lost_degrees).filter(|&degrees| degrees > 0)?;
            let variance = part.squares / degrees as f64;
            Some(canonical_nan(if self.root { variance.sqrt() } else { variance }))
        };
        Ok(Arc::new(Float64Array::from_iter(parts.iter().map(result))))
    }
}
