//! The accumulators of an aggregate whose rows can be summed up in parts: for groups, for all rows,
//! and for a moving window.

use std::fmt::Debug;

use arrow::array::{ArrayRef, BooleanArray};
use arrow::buffer::NullBuffer;
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};

use super::total::counted_rows;

pub(super) trait Fold: Debug + Send + Sync + 'static {
    /// What is kept of some rows. The default is that of none.
    type Part: Copy + Debug + Default + Send + Sync;

    /// Each row as a part. Those with a NULL are left out later.
    fn rows(&self, values: &[ArrayRef]) -> Result<impl Iterator<Item = Self::Part>>;

    fn merge(&self, a: Self::Part, b: Self::Part) -> Self::Part;

    fn write_state(&self, parts: &[Self::Part]) -> Vec<ArrayRef>;

    fn read_state(&self, state: &[ArrayRef]) -> Result<impl Iterator<Item = Self::Part>>;

    fn results(&self, parts: &[Self::Part]) -> Result<ArrayRef>;

    /// Each row as a part, which is empty if the row has a NULL or fails the filter.
    fn counted(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<impl Iterator<Item = Self::Part>> {
        let counted = values[1..].iter().fold(counted_rows(&values[0], filter), |rows, column| {
            NullBuffer::union(rows.as_ref(), column.nulls())
        });
        Ok(self.rows(values)?.enumerate().map(move |(row, part)| {
            let counts = counted.as_ref().is_none_or(|rows| rows.is_valid(row));
            if counts { part } else { Default::default() }
        }))
    }

    fn result(&self, part: Self::Part) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.results(&[part])?, 0)
    }
}

pub(super) fn grouped(fold: impl Fold) -> Box<dyn GroupsAccumulator> {
    Box::new(Grouped { fold, parts: Vec::new() })
}

pub(super) fn single(fold: impl Fold) -> Box<dyn Accumulator> {
    Box::new(Single { fold, part: Default::default() })
}

pub(super) fn sliding(fold: impl Fold) -> Box<dyn Accumulator> {
    let (leaving, entered, all_entered) = Default::default();
    Box::new(Sliding { fold, leaving, entered, all_entered })
}

struct Grouped<F: Fold> {
    fold: F,
    parts: Vec<F::Part>,
}

impl<F: Fold> GroupsAccumulator for Grouped<F> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.parts.resize(total, Default::default());
        for (row, &group) in self.fold.counted(values, filter)?.zip(groups) {
            self.parts[group] = self.fold.merge(self.parts[group], row);
        }
        Ok(())
    }

    fn merge_batch(&mut self, state: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.parts.resize(total, Default::default());
        for (part, &group) in self.fold.read_state(state)?.zip(groups) {
            self.parts[group] = self.fold.merge(self.parts[group], part);
        }
        Ok(())
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(self.fold.write_state(&emit.take_needed(&mut self.parts)))
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        self.fold.results(&emit.take_needed(&mut self.parts))
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        Ok(self.fold.write_state(&Vec::from_iter(self.fold.counted(values, filter)?)))
    }

    fn size(&self) -> usize {
        self.parts.capacity() * size_of::<F::Part>()
    }
}

#[derive(Debug)]
struct Single<F: Fold> {
    fold: F,
    part: F::Part,
}

impl<F: Fold> Accumulator for Single<F> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.part = self.fold.counted(values, None)?.fold(self.part, |a, b| self.fold.merge(a, b));
        Ok(())
    }

    fn merge_batch(&mut self, state: &[ArrayRef]) -> Result<()> {
        self.part = self.fold.read_state(state)?.fold(self.part, |a, b| self.fold.merge(a, b));
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let state = self.fold.write_state(&[self.part]);
        state.iter().map(|column| ScalarValue::try_from_array(column, 0)).collect()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.fold.result(self.part)
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

/// A queue of two stacks, which only ever merges, so a row that has left the window leaves no trace.
#[derive(Debug)]
struct Sliding<F: Fold> {
    fold: F,
    /// For each of the older rows, oldest last: it, merged with the newer ones among them.
    leaving: Vec<F::Part>,
    entered: Vec<F::Part>,
    all_entered: F::Part,
}

impl<F: Fold> Sliding<F> {
    fn all_leaving(&self) -> F::Part {
        self.leaving.last().copied().unwrap_or_default()
    }
}

impl<F: Fold> Accumulator for Sliding<F> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for row in self.fold.counted(values, None)? {
            self.entered.push(row);
            self.all_entered = self.fold.merge(self.all_entered, row);
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for _ in 0..values[0].len() {
            if self.leaving.is_empty() {
                while let Some(row) = self.entered.pop() {
                    self.leaving.push(self.fold.merge(self.all_leaving(), row));
                }
                self.all_entered = Default::default();
            }
            self.leaving.pop();
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.fold.result(self.fold.merge(self.all_leaving(), self.all_entered))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        internal_err!("a moving window has no partial state")
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        self.state().map(drop)
    }

    fn size(&self) -> usize {
        size_of::<Self>()
            + (self.leaving.capacity() + self.entered.capacity()) * size_of::<F::Part>()
    }
}
