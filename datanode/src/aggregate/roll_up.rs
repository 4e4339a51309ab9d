//! Merges batches of partial states by their keys.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use wingmate_flight_proto::Result;

use super::groups::Groups;
use super::{Aggregates, Call};
use crate::BATCH_ROWS;

pub struct RollUp {
    aggregates: Arc<Aggregates>,
    /// The first batches, if no group is twice among them. Often no others follow.
    unmerged: Vec<RecordBatch>,
    merged: Option<Merged>,
    /// The states that were added since the last [`Self::drain`].
    pub added: usize,
}

struct Merged {
    groups: Groups,
    accumulators: Vec<Box<dyn GroupsAccumulator>>,
}

impl Merged {
    fn begun<'a>(merged: &'a mut Option<Self>, aggregates: &Aggregates) -> Result<&'a mut Self> {
        let Aggregates { keys, calls, state_schema } = aggregates;
        Ok(match merged {
            Some(merged) => merged,
            empty => empty.insert(Self {
                groups: Groups::new(state_schema.project(&Vec::from_iter(0..keys.len()))?)?,
                accumulators: calls.iter().map(Call::accumulator).collect::<Result<_, _>>()?,
            }),
        })
    }
}

impl RollUp {
    pub fn new(aggregates: Arc<Aggregates>) -> Self {
        Self { aggregates, unmerged: Vec::new(), merged: None, added: 0 }
    }

    /// `unique` says that no group appears twice in `batches`.
    pub fn add(&mut self, batches: Vec<RecordBatch>, unique: bool) -> Result<()> {
        let first = self.added == 0;
        self.added += batches.iter().map(RecordBatch::num_rows).sum::<usize>();
        if batches.is_empty() || (first && unique) {
            self.unmerged.extend(batches);
            return Ok(());
        }
        let Aggregates { keys, calls, .. } = &*self.aggregates;
        let merged = Merged::begun(&mut self.merged, &self.aggregates)?;
        let mut numbers = Vec::new();
        for batch in self.unmerged.drain(..).chain(batches).filter(|batch| batch.num_rows() > 0) {
            merged.groups.intern(&batch.columns()[..keys.len()], batch.num_rows(), &mut numbers)?;
            for (call, accumulator) in calls.iter().zip(&mut merged.accumulators) {
                accumulator.merge_batch(
                    &batch.columns()[call.state.clone()],
                    &numbers,
                    merged.groups.len(),
                )?;
            }
        }
        Ok(())
    }

    /// Adds rows of the aggregate's input, to a roll-up that gets no states.
    pub fn add_rows(&mut self, rows: &RecordBatch) -> Result<()> {
        let Aggregates { keys, calls, .. } = &*self.aggregates;
        let (merged, mut numbers) =
            (Merged::begun(&mut self.merged, &self.aggregates)?, Vec::new());
        let keys = keys.iter().map(|key| key.evaluate(rows)?.into_array(rows.num_rows()));
        merged.groups.intern(
            &keys.collect::<Result<Vec<_>, _>>()?,
            rows.num_rows(),
            &mut numbers,
        )?;
        for (call, accumulator) in calls.iter().zip(&mut merged.accumulators) {
            call.update(&mut **accumulator, rows, &numbers, merged.groups.len())?;
        }
        Ok(())
    }

    pub fn groups(&self) -> usize {
        self.merged.as_ref().map_or(self.added, |merged| merged.groups.len())
    }

    pub fn bytes(&self) -> usize {
        let unmerged = self.unmerged.iter().map(RecordBatch::get_array_memory_size);
        let merged = self.merged.iter().flat_map(|merged| {
            merged.accumulators.iter().map(|state| state.size()).chain([merged.groups.bytes()])
        });
        unmerged.chain(merged).sum()
    }

    /// Takes out every group, once: its state, or with a `result` schema its final values.
    pub fn drain(&mut self, result: Option<&SchemaRef>) -> Result<Vec<RecordBatch>> {
        self.added = 0;
        let Some(mut merged) = self.merged.take().filter(|merged| merged.groups.len() > 0) else {
            let batches = self.unmerged.drain(..);
            return batches
                .map(|batch| {
                    result.map_or(Ok(batch.clone()), |schema| {
                        finish(&self.aggregates, &batch, schema)
                    })
                })
                .collect();
        };
        let mut columns = merged.groups.finish()?;
        for accumulator in &mut merged.accumulators {
            match result {
                Some(_) => columns.push(accumulator.evaluate(EmitTo::All)?),
                None => columns.extend(accumulator.state(EmitTo::All)?),
            }
        }
        let all = RecordBatch::try_new(
            Arc::clone(result.unwrap_or(&self.aggregates.state_schema)),
            columns,
        )?;
        Ok((0..all.num_rows())
            .step_by(BATCH_ROWS)
            .map(|start| all.slice(start, BATCH_ROWS.min(all.num_rows() - start)))
            .collect())
    }
}

/// The final values of groups whose states are complete.
pub fn finish(
    aggregates: &Aggregates,
    states: &RecordBatch,
    result: &SchemaRef,
) -> Result<RecordBatch> {
    let mut columns: Vec<ArrayRef> = states.columns()[..aggregates.keys.len()].to_vec();
    let groups = Vec::from_iter(0..states.num_rows());
    for call in &aggregates.calls {
        // For these a state of the result's type is the result. A float sum's NaN may need its sign fixed.
        if let [state] = &states.columns()[call.state.clone()]
            && matches!(call.function.fun().name(), "count" | "sum" | "min" | "max")
            && state.data_type() == call.function.field().data_type()
            && !state.data_type().is_floating()
        {
            columns.push(Arc::clone(state));
            continue;
        }
        if let Some(sets) =
            states.column(call.state.start).as_list_opt::<i32>().filter(|_| call.counts_distinct())
        {
            columns.push(Arc::new(Int64Array::from_iter_values(
                sets.offsets().lengths().map(|size| size as i64),
            )));
            continue;
        }
        let mut accumulator = call.accumulator()?;
        accumulator.merge_batch(&states.columns()[call.state.clone()], &groups, groups.len())?;
        columns.push(accumulator.evaluate(EmitTo::All)?);
    }
    Ok(RecordBatch::try_new(Arc::clone(result), columns)?)
}
