//! The running state of `sum` and `avg`: for groups, distinct values and moving windows.

use std::collections::HashSet;
use std::fmt::Debug;
use std::marker::PhantomData;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, PrimitiveArray,
};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{
    ArrowNativeTypeOp, ArrowPrimitiveType, DataType, Decimal128Type, Float64Type, Int64Type,
};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{DataFusionError, Result, ScalarValue, exec_datafusion_err};
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use datafusion_functions_aggregate_common::utils::Hashable;

use crate::semantics::lists::each_list;
use crate::semantics::scalar::{canonical_nan, canonical_nans};

pub(super) trait Number: ArrowPrimitiveType + Debug + Send + Sync {}
impl<T: ArrowPrimitiveType + Debug + Send + Sync> Number for T {}

/// Converts between the argument, the partial sum of type `T`, and the result.
#[derive(Debug)]
pub(super) struct Summer<T> {
    state: DataType,
    result: DataType,
    average: bool,
    number: PhantomData<T>,
}

/// A sum and the number of its values.
type Tally<T> = (<T as ArrowPrimitiveType>::Native, i64);

fn add<T: Number>(a: Tally<T>, b: Tally<T>) -> Result<Tally<T>> {
    Ok((a.0.add_checked(b.0)?, a.1 + b.1))
}

impl<T: Number> Summer<T> {
    pub fn new(state: DataType, result: DataType, average: bool) -> Self {
        Self { state, result, average, number: PhantomData }
    }

    fn widen(&self, values: &ArrayRef) -> Result<PrimitiveArray<T>> {
        let widened: ArrayRef =
            match (values.as_primitive_opt::<T>(), values.as_primitive_opt::<Int64Type>()) {
                (Some(_), _) => Arc::clone(values),
                (_, Some(ints)) => Arc::new(ints.unary::<_, Decimal128Type>(i128::from)),
                _ => cast(values, &self.state)?,
            };
        Ok(widened.as_primitive::<T>().clone().with_data_type(self.state.clone()))
    }

    fn state(&self, sums: Vec<T::Native>, counts: Vec<i64>) -> Vec<ArrayRef> {
        let seen =
            NullBuffer::new(BooleanBuffer::collect_bool(counts.len(), |group| counts[group] > 0));
        let sums =
            PrimitiveArray::<T>::new(sums.into(), Some(seen).filter(|seen| seen.null_count() > 0));
        let mut state: Vec<ArrayRef> = vec![Arc::new(sums.with_data_type(self.state.clone()))];
        state.extend(self.average.then(|| Arc::new(Int64Array::from(counts)) as ArrayRef));
        state
    }

    fn overflow(&self) -> DataFusionError {
        exec_datafusion_err!("arithmetic overflow: a sum does not fit {}", self.result)
    }

    fn finish(&self, state: &[ArrayRef]) -> Result<ArrayRef> {
        let sums = &state[0];
        if self.average {
            let sums = cast(sums, &DataType::Float64)?;
            let (sums, counts) =
                (sums.as_primitive::<Float64Type>(), state[1].as_primitive::<Int64Type>());
            let means = sums
                .values()
                .iter()
                .zip(counts.values())
                .map(|(sum, &count)| canonical_nan(sum / count as f64));
            return Ok(Arc::new(Float64Array::new(means.collect(), sums.nulls().cloned())));
        }
        match sums.as_primitive_opt::<Decimal128Type>() {
            Some(sums) if self.result == DataType::Int64 => Ok(Arc::new(
                sums.try_unary::<_, Int64Type, _>(i64::try_from).map_err(|_| self.overflow())?,
            )),
            _ if self.state == self.result => Ok(canonical_nans(sums)),
            _ => cast_with_options(
                sums,
                &self.result,
                &CastOptions { safe: false, ..CastOptions::default() },
            )
            .map_err(|_| self.overflow()),
        }
    }

    fn finish_one(&self, (sum, count): Tally<T>) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.finish(&self.state(vec![sum], vec![count]))?, 0)
    }
}

#[derive(Debug)]
pub(super) struct Groups<T: Number> {
    summer: Summer<T>,
    sums: Vec<T::Native>,
    counts: Vec<i64>,
}

impl<T: Number> Groups<T> {
    pub fn new(summer: Summer<T>) -> Self {
        Self { summer, sums: Vec::new(), counts: Vec::new() }
    }

    /// Adds the `rows`, each of which is the sum of `counts` values, or of one.
    fn add(
        &mut self,
        sums: &[T::Native],
        counts: Option<&[i64]>,
        rows: Option<NullBuffer>,
        groups: &[usize],
        total: usize,
    ) -> Result<()> {
        self.sums.resize(total, T::Native::ZERO);
        self.counts.resize(total, 0);
        // One flag for the batch keeps the loop short, so that its cache misses overlap.
        let (held_sums, held_counts) = (&mut *self.sums, &mut *self.counts);
        let mut overflowed = false;
        let rows = rows.filter(|rows| rows.null_count() > 0);
        for (row, (&sum, &group)) in sums.iter().zip(groups).enumerate() {
            if rows.as_ref().is_none_or(|rows| rows.is_valid(row)) {
                match held_sums[group].add_checked(sum) {
                    Ok(sum) => held_sums[group] = sum,
                    Err(_) => overflowed = true,
                }
                held_counts[group] += counts.map_or(1, |counts| counts[row]);
            }
        }
        if overflowed { Err(self.summer.overflow()) } else { Ok(()) }
    }
}

/// The rows that have a value and pass the filter.
pub fn counted_rows(values: &dyn Array, filter: Option<&BooleanArray>) -> Option<NullBuffer> {
    let passing = filter.and_then(|filter| {
        NullBuffer::union(Some(&filter.values().clone().into()), filter.nulls())
    });
    NullBuffer::union(values.nulls(), passing.as_ref())
}

impl<T: Number> GroupsAccumulator for Groups<T> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        let values = self.summer.widen(&values[0])?;
        self.add(values.values(), None, counted_rows(&values, filter), groups, total)
    }

    fn merge_batch(&mut self, state: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        let counts = state.get(1).map(|counts| &**counts.as_primitive::<Int64Type>().values());
        self.add(
            state[0].as_primitive::<T>().values(),
            counts,
            state[0].nulls().cloned(),
            groups,
            total,
        )
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(self.summer.state(emit.take_needed(&mut self.sums), emit.take_needed(&mut self.counts)))
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let state = self.state(emit)?;
        self.summer.finish(&state)
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        let values = self.summer.widen(&values[0])?;
        let counts = match counted_rows(&values, filter) {
            Some(rows) => rows.iter().map(i64::from).collect(),
            None => vec![1; values.len()],
        };
        Ok(self.summer.state(values.values().to_vec(), counts))
    }

    fn size(&self) -> usize {
        self.sums.capacity() * size_of::<T::Native>() + self.counts.capacity() * size_of::<i64>()
    }
}

/// One group.
#[derive(Debug)]
pub(super) struct Single<T: Number>(pub Groups<T>);

impl<T: Number> Single<T> {
    fn tally(&self) -> Tally<T> {
        (
            self.0.sums.first().copied().unwrap_or_default(),
            self.0.counts.first().copied().unwrap_or_default(),
        )
    }
}

impl<T: Number> Accumulator for Single<T> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.update_batch(values, &vec![0; values[0].len()], None, 1)
    }

    fn merge_batch(&mut self, state: &[ArrayRef]) -> Result<()> {
        self.0.merge_batch(state, &vec![0; state[0].len()], 1)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let (sum, count) = self.tally();
        self.0
            .summer
            .state(vec![sum], vec![count])
            .iter()
            .map(|array| ScalarValue::try_from_array(array, 0))
            .collect()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.0.summer.finish_one(self.tally())
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.0.size()
    }
}

#[derive(Debug)]
pub(super) struct Distinct<T: Number> {
    summer: Summer<T>,
    values: HashSet<Hashable<T::Native>>,
}

impl<T: Number> Distinct<T> {
    pub fn new(summer: Summer<T>) -> Self {
        Self { summer, values: HashSet::new() }
    }
}

impl<T: Number> Accumulator for Distinct<T> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.values.extend(self.summer.widen(&values[0])?.iter().flatten().map(Hashable));
        Ok(())
    }

    fn merge_batch(&mut self, state: &[ArrayRef]) -> Result<()> {
        each_list(state).try_for_each(|values| self.update_batch(&[values]))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let values = PrimitiveArray::<T>::from_iter_values(self.values.iter().map(|value| value.0));
        let values = Arc::new(values.with_data_type(self.summer.state.clone()));
        Ok(vec![SingleRowListArrayBuilder::new(values).build_list_scalar()])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let tally = self
            .values
            .iter()
            .try_fold(Default::default(), |tally, value| add::<T>(tally, (value.0, 1)))?;
        self.summer.finish_one(tally)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.values.capacity() * size_of::<T::Native>()
    }
}

/// A queue of two stacks, which never subtracts: a huge or infinite float that has left the window
/// would otherwise spoil every later sum.
#[derive(Debug)]
pub(super) struct Sliding<T: Number> {
    summer: Summer<T>,
    /// For each of the older rows, oldest last: the tally of it and the newer ones among them.
    leaving: Vec<Tally<T>>,
    entered: Vec<Tally<T>>,
    entered_tally: Tally<T>,
}

impl<T: Number> Sliding<T> {
    pub fn new(summer: Summer<T>) -> Self {
        Self { summer, leaving: Vec::new(), entered: Vec::new(), entered_tally: Default::default() }
    }

    fn leaving_tally(&self) -> Tally<T> {
        self.leaving.last().copied().unwrap_or_default()
    }
}

impl<T: Number> Accumulator for Sliding<T> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for value in &self.summer.widen(&values[0])? {
            let row = (value.unwrap_or_default(), value.is_some().into());
            self.entered.push(row);
            self.entered_tally = add::<T>(self.entered_tally, row)?;
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for _ in 0..values[0].len() {
            if self.leaving.is_empty() {
                while let Some(row) = self.entered.pop() {
                    self.leaving.push(add::<T>(self.leaving_tally(), row)?);
                }
                self.entered_tally = Default::default();
            }
            self.leaving.pop();
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.summer.finish_one(add::<T>(self.leaving_tally(), self.entered_tally)?)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        datafusion::common::internal_err!("a window's sum has no partial state")
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        self.state().map(drop)
    }

    fn size(&self) -> usize {
        size_of::<Self>()
            + (self.leaving.capacity() + self.entered.capacity()) * size_of::<Tally<T>>()
    }
}
