//! Variance and standard deviation. DataFusion merges two means by a weighted sum, which rounds even
//! when they are equal: a constant would have a spread that depends on how its rows were divided.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Float64Array, UInt64Array};
use arrow::datatypes::{DataType, FieldRef, Float64Type, UInt64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::stddev::{stddev_pop_udaf, stddev_udaf};
use datafusion::functions_aggregate::variance::{var_pop_udaf, var_samp_udaf};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature,
};

use super::scalar::canonical_nan;
use super::total::counted_rows;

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
        Ok(Box::new(Groups { function: self.clone(), moments: vec![Moments::default()] }))
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.builtin.create_sliding_accumulator(args)
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        !args.is_distinct
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Groups { function: self.clone(), moments: Vec::new() }))
    }
}

/// The three columns of DataFusion's state.
#[derive(Clone, Copy, Debug, Default)]
struct Moments {
    count: u64,
    mean: f64,
    squares: f64,
}

impl Moments {
    fn of(value: f64) -> Self {
        Self { count: 1, mean: value, squares: if value.is_finite() { 0.0 } else { f64::NAN } }
    }

    fn add(&mut self, other: Self) {
        if self.count == 0 {
            *self = other;
        } else if other.count > 0 {
            let (gap, share) =
                (other.mean - self.mean, other.count as f64 / (self.count + other.count) as f64);
            self.squares += other.squares + gap * gap * share * self.count as f64;
            (self.mean, self.count) = (self.mean + gap * share, self.count + other.count);
        }
    }
}

#[derive(Debug)]
struct Groups {
    function: Spread,
    moments: Vec<Moments>,
}

impl Groups {
    fn result(&self, moments: &Moments) -> Option<f64> {
        let degrees =
            moments.count.checked_sub(self.function.lost_degrees).filter(|&degrees| degrees > 0)?;
        let variance = moments.squares / degrees as f64;
        Some(canonical_nan(if self.function.root { variance.sqrt() } else { variance }))
    }
}

fn each_row(values: &[ArrayRef], filter: Option<&BooleanArray>) -> impl Iterator<Item = Moments> {
    let counted = counted_rows(&values[0], filter);
    let values = values[0].as_primitive::<Float64Type>().values().iter().enumerate();
    values.map(move |(row, &value)| {
        if counted.as_ref().is_none_or(|rows| rows.is_valid(row)) {
            Moments::of(value)
        } else {
            Moments::default()
        }
    })
}

fn each_state(state: &[ArrayRef]) -> impl Iterator<Item = Moments> {
    let floats = |column: usize| state[column].as_primitive::<Float64Type>().values();
    let counts = state[0].as_primitive::<UInt64Type>().values();
    itertools::izip!(counts, floats(1), floats(2)).map(|(&count, &mean, &squares)| Moments {
        count,
        mean,
        squares,
    })
}

fn state_of(moments: &[Moments]) -> Vec<ArrayRef> {
    vec![
        Arc::new(UInt64Array::from_iter_values(moments.iter().map(|group| group.count))),
        Arc::new(Float64Array::from_iter_values(moments.iter().map(|group| group.mean))),
        Arc::new(Float64Array::from_iter_values(moments.iter().map(|group| group.squares))),
    ]
}

impl GroupsAccumulator for Groups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.moments.resize(total, Moments::default());
        each_row(values, filter).zip(groups).for_each(|(row, &group)| self.moments[group].add(row));
        Ok(())
    }

    fn merge_batch(&mut self, state: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.moments.resize(total, Moments::default());
        each_state(state).zip(groups).for_each(|(part, &group)| self.moments[group].add(part));
        Ok(())
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(state_of(&emit.take_needed(&mut self.moments)))
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        Ok(Arc::new(Float64Array::from_iter(
            emit.take_needed(&mut self.moments).iter().map(|group| self.result(group)),
        )))
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        Ok(state_of(&Vec::from_iter(each_row(values, filter))))
    }

    fn size(&self) -> usize {
        self.moments.capacity() * size_of::<Moments>()
    }
}

/// For one group.
impl Accumulator for Groups {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        each_row(values, None).for_each(|row| self.moments[0].add(row));
        Ok(())
    }

    fn merge_batch(&mut self, state: &[ArrayRef]) -> Result<()> {
        each_state(state).for_each(|part| self.moments[0].add(part));
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        state_of(&self.moments)
            .iter()
            .map(|column| ScalarValue::try_from_array(column, 0))
            .collect()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.result(&self.moments[0]).into())
    }

    fn size(&self) -> usize {
        size_of::<Self>() + size_of::<Moments>()
    }
}
