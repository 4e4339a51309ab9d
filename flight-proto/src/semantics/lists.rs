//! The state of an aggregate that needs all of a group's values: a list for each group.
//!
//! Values stay in the arrays that they came in until the result is due.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{cast, filter};
use arrow::datatypes::{DataType, Field};
use datafusion::common::{Result, internal_err};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};

use super::total::counted_rows;
use crate::transport::array_bytes;

/// Less than this is not worth uniting early.
const MIN_UNITED_BYTES: usize = 8 << 20;

/// What an aggregate makes of its lists.
pub(super) trait Summary: Debug + Send + Sync + 'static {
    /// Whether uniting a group's lists can make them shorter.
    const SHRINKS: bool;

    /// Each group's number of values, and those values.
    fn unite(&self, runs: &Runs) -> Result<(Vec<usize>, ArrayRef)>;

    fn results(&self, runs: &Runs) -> Result<ArrayRef>;
}

/// Some of a group's values, none of them NULL.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Run {
    group: u32,
    pub array: u32,
    start: u32,
    end: u32,
}

impl Run {
    pub fn rows(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

#[derive(Debug, Default)]
pub(super) struct Runs {
    pub arrays: Vec<ArrayRef>,
    runs: Vec<Run>,
    groups: usize,
    bytes: usize,
}

impl Runs {
    pub fn values(&self) -> usize {
        self.runs.iter().map(|run| run.rows().len()).sum()
    }

    /// Calls `summarize` with each group's runs.
    pub fn map<T>(&self, mut summarize: impl FnMut(&[Run]) -> T) -> Vec<T> {
        let mut ends = vec![0; self.groups + 1];
        self.runs.iter().for_each(|run| ends[run.group as usize + 1] += 1);
        (1..ends.len()).for_each(|group| ends[group] += ends[group - 1]);
        let mut sorted = vec![Run::default(); self.runs.len()];
        for &run in &self.runs {
            let end = &mut ends[run.group as usize];
            sorted[*end] = run;
            *end += 1;
        }
        let mut start = 0;
        let runs = |&end: &usize| &sorted[std::mem::replace(&mut start, end)..end];
        ends[..self.groups].iter().map(runs).map(&mut summarize).collect()
    }

    fn add(&mut self, values: ArrayRef, lengths: impl Iterator<Item = (usize, usize)>) {
        let (array, mut end) = (self.arrays.len() as u32, 0);
        self.runs.extend(lengths.filter(|&(_, length)| length > 0).map(|(group, length)| {
            let start = end;
            end += length as u32;
            Run { group: group as u32, array, start, end }
        }));
        self.bytes += array_bytes(&values);
        self.arrays.push(values);
    }

    fn bytes(&self) -> usize {
        self.bytes + size_of_val(&*self.runs)
    }
}

#[derive(Debug)]
pub(super) struct Lists<S> {
    summary: S,
    /// The type of the state's values, and that which the summary reads.
    item: DataType,
    kept: DataType,
    runs: Runs,
    united_bytes: usize,
}

impl<S: Summary> Lists<S> {
    pub fn new(summary: S, item: DataType, kept: DataType) -> Self {
        Self { summary, item, kept, runs: Runs::default(), united_bytes: 0 }
    }

    fn unite(&mut self) -> Result<()> {
        let (lengths, values) = self.summary.unite(&self.runs)?;
        self.runs = Runs { groups: self.runs.groups, ..Runs::default() };
        self.runs.add(values, lengths.into_iter().enumerate());
        self.united_bytes = self.runs.bytes();
        Ok(())
    }

    fn take(&mut self, emit: EmitTo) -> Result<Runs> {
        let mut taken = std::mem::take(&mut self.runs);
        self.united_bytes = 0;
        if let EmitTo::First(first) = emit {
            let rest = taken.runs.extract_if(.., |run| run.group as usize >= first);
            let runs = rest.map(|run| Run { group: run.group - first as u32, ..run }).collect();
            let (arrays, groups) = (taken.arrays.clone(), taken.groups - first);
            (self.runs, taken.groups) = (Runs { arrays, runs, groups, bytes: 0 }, first);
            self.unite()?;
        }
        Ok(taken)
    }

    fn list(&self, lengths: Vec<usize>, values: &ArrayRef) -> Result<Vec<ArrayRef>> {
        let item = Arc::new(Field::new_list_field(self.item.clone(), true));
        let offsets = OffsetBuffer::from_lengths(lengths);
        Ok(vec![Arc::new(ListArray::try_new(item, offsets, cast(values, &self.item)?, None)?)])
    }
}

/// The values of the lists that are not NULL.
pub(super) fn each_list(state: &[ArrayRef]) -> impl Iterator<Item = ArrayRef> {
    state[0].as_list::<i32>().iter().flatten()
}

impl<S: Summary> GroupsAccumulator for Lists<S> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        passing: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.merge_batch(&self.convert_to_state(values, passing)?, groups, total)
    }

    fn merge_batch(&mut self, state: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        let (lists, offsets) = (state[0].as_list::<i32>(), state[0].as_list::<i32>().offsets());
        let (start, end) = (offsets[0] as usize, offsets[lists.len()] as usize);
        let values = cast(&lists.values().slice(start, end - start), &self.kept)?;
        if values.null_count() > 0 {
            return internal_err!("a list of values holds NULL");
        }
        self.runs.groups = total;
        self.runs.add(values, groups.iter().copied().zip(offsets.lengths()));
        if S::SHRINKS && self.runs.bytes() > MIN_UNITED_BYTES.max(4 * self.united_bytes) {
            self.unite()?;
        }
        Ok(())
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        let runs = self.take(emit)?;
        let (lengths, values) = self.summary.unite(&runs)?;
        self.list(lengths, &values)
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let runs = self.take(emit)?;
        self.summary.results(&runs)
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        passing: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        let Some(rows) = counted_rows(&values[0], passing) else {
            return self.list(vec![1; values[0].len()], &values[0]);
        };
        let lengths = rows.iter().map(usize::from).collect();
        self.list(lengths, &filter(&values[0], &rows.into_inner().into())?)
    }

    /// With the copies that uniting makes.
    fn size(&self) -> usize {
        3 * self.runs.bytes()
    }
}
