//! `count(DISTINCT x)` of text, integers and times. DataFusion gives each group a hash table.
//!
//! Here a state is a sorted list, as the kernels make it. Rust's stable sort finds such runs and
//! only merges them.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryBuilder, Int64Array, new_empty_array};
use arrow::datatypes::{DataType, FieldRef, Int64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature,
};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;

use super::lists::{Lists, Run, Runs, Summary};

/// Whether distinct values of the type are kept as sorted lists.
pub fn has_sorted_sets(data_type: &DataType) -> bool {
    use DataType::*;
    matches!(data_type, Utf8 | Binary | Date32 | Timestamp(..)) || data_type.is_signed_integer()
}

/// The plan with this function in its top node. In a ticket it is DataFusion's again, by its name.
pub fn with_sorted_sets(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let Some(aggregate) = plan.downcast_ref::<AggregateExec>() else { return Ok(plan) };
    let input = aggregate.input_schema();
    let replaced = |call: &Arc<AggregateFunctionExpr>| match &call.expressions()[..] {
        [argument]
            if call.is_distinct()
                && call.fun().name() == "count"
                && has_sorted_sets(&argument.data_type(&input)?) =>
        {
            let function = Arc::new(CountSets(call.fun().clone()).into());
            let sets = AggregateExprBuilder::new(function, call.expressions()).distinct();
            sets.schema(Arc::clone(&input)).alias(call.name()).build().map(Arc::new)
        }
        _ => Ok(Arc::clone(call)),
    };
    let calls = aggregate.aggr_expr().iter().map(replaced).collect::<Result<Vec<_>>>()?;
    Ok(Arc::new(aggregate.with_new_aggr_exprs(calls)))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct CountSets(AggregateUDF);

impl AggregateUDFImpl for CountSets {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn is_nullable(&self) -> bool {
        self.0.is_nullable()
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.0.state_fields(args)
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let mut sets = sets(&args);
        // The group is there even without rows.
        Accumulator::update_batch(&mut sets, &[new_empty_array(argument(&args))])?;
        Ok(Box::new(sets))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(sets(&args)))
    }
}

fn argument<'a>(args: &'a AccumulatorArgs) -> &'a DataType {
    args.expr_fields[0].data_type()
}

fn sets(args: &AccumulatorArgs) -> Lists<Sets> {
    let (sets, kept) = match argument(args).is_primitive() {
        true => (Sets::Ints, DataType::Int64),
        false => (Sets::Bytes, DataType::Binary),
    };
    Lists::new(sets, argument(args).clone(), kept)
}

#[derive(Debug)]
enum Sets {
    Ints,
    Bytes,
}

impl Summary for Sets {
    const SHRINKS: bool = true;

    fn unite(&self, runs: &Runs) -> Result<(Vec<usize>, ArrayRef)> {
        Ok(match self {
            Self::Ints => {
                let mut all = Vec::new();
                let sizes = unions(runs, ints(runs), Some(|set: &[_]| all.extend_from_slice(set)));
                (sizes, Arc::new(Int64Array::from(all)))
            }
            Self::Bytes => {
                let mut all = BinaryBuilder::new();
                let keep = |set: &[&[u8]]| set.iter().for_each(|value| all.append_value(value));
                (unions(runs, bytes(runs), Some(keep)), Arc::new(all.finish()))
            }
        })
    }

    fn results(&self, runs: &Runs) -> Result<ArrayRef> {
        let sizes = match self {
            Self::Ints => unions(runs, ints(runs), None::<fn(&[_])>),
            Self::Bytes => unions(runs, bytes(runs), None::<fn(&[_])>),
        };
        Ok(Arc::new(Int64Array::from_iter_values(sizes.into_iter().map(|size| size as i64))))
    }
}

fn ints(runs: &Runs) -> impl Fn(Run, &mut Vec<i64>) {
    let arrays = Vec::from_iter(runs.arrays.iter().map(AsArray::as_primitive::<Int64Type>));
    move |run, out| out.extend_from_slice(&arrays[run.array as usize].values()[run.rows()])
}

fn bytes<'a>(runs: &'a Runs) -> impl Fn(Run, &mut Vec<&'a [u8]>) {
    let arrays = Vec::from_iter(runs.arrays.iter().map(AsArray::as_binary::<i32>));
    move |run, out| out.extend(run.rows().map(|row| arrays[run.array as usize].value(row)))
}

/// The size of each group's set, which `keep` is given. Each run is strictly ascending.
fn unions<T: Ord>(
    runs: &Runs,
    read: impl Fn(Run, &mut Vec<T>),
    mut keep: Option<impl FnMut(&[T])>,
) -> Vec<usize> {
    let mut set = Vec::new();
    runs.map(|runs| {
        if let ([only], None) = (runs, &keep) {
            return only.rows().len();
        }
        set.clear();
        set.reserve(runs.iter().map(|run| run.rows().len()).sum());
        runs.iter().for_each(|&run| read(run, &mut set));
        if let ([first, _], None) = (runs, &keep) {
            let (first, second) = set.split_at(first.rows().len());
            return set.len() - common(first, second);
        }
        if runs.len() > 1 {
            set.sort();
            set.dedup();
        }
        keep.iter_mut().for_each(|keep| keep(&set));
        set.len()
    })
}

/// The number of values that are in both.
fn common<T: Ord>(first: &[T], second: &[T]) -> usize {
    debug_assert!([first, second].iter().all(|set| set.is_sorted_by(|a, b| a < b)));
    let (mut a, mut b, mut common) = (0, 0, 0);
    while a < first.len() && b < second.len() {
        let order = first[a].cmp(&second[b]);
        common += usize::from(order.is_eq());
        a += usize::from(order.is_le());
        b += usize::from(order.is_ge());
    }
    common
}

/// For one group.
impl Accumulator for Lists<Sets> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        GroupsAccumulator::update_batch(self, values, &vec![0; values[0].len()], None, 1)
    }

    fn merge_batch(&mut self, state: &[ArrayRef]) -> Result<()> {
        GroupsAccumulator::merge_batch(self, state, &vec![0; state[0].len()], 1)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let state = GroupsAccumulator::state(self, EmitTo::All)?;
        Ok(vec![ScalarValue::try_from_array(&state[0], 0)?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&GroupsAccumulator::evaluate(self, EmitTo::All)?, 0)
    }

    fn size(&self) -> usize {
        GroupsAccumulator::size(self)
    }
}
