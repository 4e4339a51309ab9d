//! The groups of the segments that share one layout.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::take_arrays;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use itertools::Itertools;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::prune::ValueSet;
use wingmate_kernels::{GroupTable, Int, Mask, Measure, Slots};

use super::Aggregates;
use super::bars::Bars;
use super::calls::{Binder, max_bitmap_bits};
use super::keys::{Key, KeyLayout};
use super::states::State;
use crate::BATCH_ROWS;
use crate::scan::{Numbers, Segment, code_set};

/// Indexing an array beats hashing while clearing and reading it cost less than the rows do.
const DENSE_WORDS_PER_ROW: u128 = 16;
const FREE_DENSE_WORDS: u128 = 1 << 14;
/// For a table that will last the whole scan, by all of its rows.
const LASTING_WORDS_PER_ROW: u128 = 8;
const MAX_LASTING_WORDS: u128 = 1 << 24;

/// A segment's keys and calls in the kernels' terms.
pub struct Binding<'a> {
    numbers: Numbers<'a>,
    key: Int,
    slots: Slots,
    measures: Vec<Measure>,
    layout: Layout,
}

#[derive(PartialEq)]
struct Layout {
    keys: KeyLayout,
    states: Vec<State>,
}

pub struct Table {
    aggregates: Arc<Aggregates>,
    layout: Layout,
    slots: Slots,
    groups: GroupTable,
    /// For the calls that DataFusion computes: each one's position and accumulator.
    decoded: Vec<(usize, Box<dyn GroupsAccumulator>)>,
    /// If each of those calls picks a group's first row in some order: the bars in those orders.
    bars: Option<Vec<Bars>>,
    /// Accumulators want groups numbered from 0 in order of appearance. By slot: that number plus one.
    group_numbers: Vec<u32>,
    numbered_groups: usize,
}

/// A table's groups, as batches of partial states.
#[derive(Default)]
pub struct Flushed {
    /// Groups that no other table can have.
    pub complete: Vec<RecordBatch>,
    pub partial: Vec<RecordBatch>,
    /// Whether no group appears twice in `partial`.
    pub unique: bool,
}

impl<'a> Binding<'a> {
    /// Stays as close to the `open` table's layout as the segment allows.
    pub fn new(
        aggregates: &Aggregates,
        segment: &'a Segment,
        rows: &'a Mask,
        open: Option<&Table>,
    ) -> Result<Self> {
        let previous = open.map(|table| &table.layout);
        let mut numbers = Numbers::new(segment, rows);
        let own_rows = rows.count() as u128;
        let all_rows = own_rows * segment.outline.segments_per_thread as u128;
        let mut bind = |previous, all_times| {
            let (keys, key, lasts) =
                KeyLayout::bind(&mut numbers, aggregates, previous, all_times)?;
            let slots = match open {
                Some(open) if open.slots != Slots::Hashed && open.layout.keys == keys => open.slots,
                _ => slots_for(
                    &keys,
                    aggregates.calls.len(),
                    own_rows,
                    if lasts { all_rows } else { 0 },
                ),
            };
            Result::<_>::Ok((keys, key, slots, lasts))
        };
        let (mut keys, mut key, mut slots, lasts) =
            bind(previous.map(|layout| &layout.keys), true)?;
        // An array for each segment's own times beats one hash table for all.
        if slots == Slots::Hashed
            && lasts
            && open.is_none_or(|open| open.slots != Slots::Hashed)
            && let (own_keys, own_key, own_slots @ (Slots::Dense(_) | Slots::Marked(_)), _) =
                bind(None, false)?
        {
            (keys, key, slots) = (own_keys, own_key, own_slots);
        }
        let rows = own_rows.max(all_rows / 4);
        let mut binder = Binder { numbers: &mut numbers, key, slots, rows, measures: Vec::new() };
        let calls = aggregates.calls.iter().enumerate();
        let states = calls
            .map(|(index, call)| binder.bind(call, previous.map(|layout| &layout.states[index])))
            .collect();
        let measures = binder.measures;
        Ok(Self { numbers, key, slots, measures, layout: Layout { keys, states } })
    }
}

/// `lasting_rows` are those of the whole scan, or none if the table will not last.
fn slots_for(keys: &KeyLayout, calls: usize, rows: u128, lasting_rows: u128) -> Slots {
    let (size, words) = (keys.size(), keys.size() * calls.max(1) as u128);
    let dense_words = (DENSE_WORDS_PER_ROW * rows)
        .max(MAX_LASTING_WORDS.min(LASTING_WORDS_PER_ROW * lasting_rows));
    if calls == 0 && size > FREE_DENSE_WORDS && size <= max_bitmap_bits(rows.max(lasting_rows / 4))
    {
        Slots::Marked(size as usize)
    } else if words <= FREE_DENSE_WORDS + dense_words {
        Slots::Dense(size as usize)
    } else {
        Slots::Hashed
    }
}

impl Table {
    pub fn accepts(&self, binding: &Binding) -> bool {
        self.slots == binding.slots
            && self.layout == binding.layout
            && self.groups.accepts(&binding.measures)
    }

    /// Adds a segment to `open`, which must accept it, or else to a new table.
    pub fn add(open: Option<Self>, aggregates: &Arc<Aggregates>, binding: Binding) -> Result<Self> {
        let Binding { mut numbers, key, slots, measures, layout } = binding;
        let mut table = match open {
            Some(table) => table,
            None => {
                let decoded =
                    layout.states.iter().enumerate().filter(|(_, state)| **state == State::Decoded);
                let decoded: Vec<_> = decoded
                    .map(|(call, _)| Ok((call, aggregates.calls[call].accumulator()?)))
                    .collect::<Result<_>>()?;
                let orders = decoded.iter().map(|(call, _)| aggregates.calls[*call].picks.clone());
                let bars = orders.unique().map(|order| Some(Bars::new(order?, slots, 1))).collect();
                let (aggregates, groups) =
                    (Arc::clone(aggregates), GroupTable::new(slots, &measures));
                Self {
                    aggregates,
                    layout,
                    slots,
                    groups,
                    decoded,
                    bars,
                    group_numbers: Vec::new(),
                    numbered_groups: 0,
                }
            }
        };
        table.groups.update(&mut numbers.program, key, &measures, numbers.rows);
        if !table.decoded.is_empty() {
            let rows = table.picked_rows(&mut numbers, key).unwrap_or_else(|| numbers.rows.clone());
            let row_slots = table.groups.slots_of(&mut numbers.program, key, &rows);
            table.accumulate_decoded(numbers.segment, rows, &row_slots)?;
        }
        Ok(table)
    }

    /// The rows that some call may pick. A group that is new to the table has at least one.
    fn picked_rows(&mut self, numbers: &mut Numbers, key: Int) -> Option<Mask> {
        let masks = self.bars.as_mut()?.iter_mut().map(|bars| bars.reaching(numbers, key));
        masks.collect::<Option<Vec<_>>>()?.into_iter().reduce(|mut all, rows| {
            all.unite(&rows);
            all
        })
    }

    pub fn bytes(&self) -> usize {
        let accumulators: usize =
            self.decoded.iter().map(|(_, accumulator)| accumulator.size()).sum();
        let bars: usize = self.bars.iter().flatten().map(Bars::bytes).sum();
        self.groups.bytes() + accumulators + bars + size_of_val(&*self.group_numbers)
    }

    fn accumulate_decoded(
        &mut self,
        segment: &Segment,
        mut pending: Mask,
        mut row_slots: &[u32],
    ) -> Result<()> {
        let slots = row_slots.iter().max().map_or(0, |&slot| slot as usize + 1);
        self.group_numbers.resize(slots.max(self.group_numbers.len()), 0);
        while let rows @ [_, ..] = pending.pop_front(BATCH_ROWS).as_slice() {
            let groups = Vec::from_iter(row_slots[..rows.len()].iter().map(|&slot| {
                let number = &mut self.group_numbers[slot as usize];
                if *number == 0 {
                    self.numbered_groups += 1;
                    *number = self.numbered_groups as u32;
                }
                *number as usize - 1
            }));
            row_slots = &row_slots[rows.len()..];
            let calls = self.decoded.iter().map(|(call, _)| &self.aggregates.calls[*call]);
            let batch = segment
                .decode(calls.flat_map(|call| call.arguments.iter().chain(&call.filter)), rows)?;
            for (call, accumulator) in &mut self.decoded {
                self.aggregates.calls[*call].update(
                    &mut **accumulator,
                    &batch,
                    &groups,
                    self.numbered_groups,
                )?;
            }
        }
        Ok(())
    }

    /// `shared` names a key, and those of its values that occur in more than one segment.
    pub fn flush(mut self, shared: Option<&(usize, ValueSet)>) -> Result<Flushed> {
        let decoded =
            self.decoded.iter_mut().map(|(_, accumulator)| accumulator.state(EmitTo::All));
        let decoded = decoded.collect::<Result<Vec<_>, _>>()?;
        let keys = &self.layout.keys;
        let shared =
            shared.filter(|_| keys.is_unique()).and_then(|(key, values)| match keys.keys[*key] {
                Key::Part(part) => Some((part, code_set(&keys.parts[part], values))),
                _ => None,
            });
        let mut flushed = Flushed { unique: keys.is_unique(), ..Flushed::default() };
        self.groups.close();
        for slots in self.groups.occupied(BATCH_ROWS) {
            let slots = &slots[..];
            let Some((part, shared)) = &shared else {
                flushed.partial.push(self.batch(slots, &decoded)?);
                continue;
            };
            let codes = keys.codes(*part, &self.groups.keys(slots));
            let (low, high) = codes
                .iter()
                .fold((u64::MAX, 0), |(low, high), &code| (low.min(code), high.max(code)));
            let (mut complete, mut partial) = (slots.to_vec(), Vec::new());
            if !shared.overlapping(low, high).is_empty() {
                let mut codes = codes.into_iter();
                partial.extend(complete.extract_if(.., |_| {
                    codes.next().is_some_and(|code| !shared.overlapping(code, code).is_empty())
                }));
            }
            for (slots, batches) in
                [(complete, &mut flushed.complete), (partial, &mut flushed.partial)]
            {
                if !slots.is_empty() {
                    batches.push(self.batch(&slots, &decoded)?);
                }
            }
        }
        Ok(flushed)
    }

    fn batch(&self, slots: &[u32], decoded: &[Vec<ArrayRef>]) -> Result<RecordBatch> {
        let Aggregates { keys, calls, state_schema } = &*self.aggregates;
        let mut columns = self.layout.keys.decode(keys, &self.groups.keys(slots))?;
        let counts =
            Int64Array::from(self.groups.counts(if calls.is_empty() { &[] } else { slots }));
        let mut decoded = decoded.iter();
        for (state, call) in self.layout.states.iter().zip(calls) {
            columns.extend(match (*state == State::Decoded).then(|| decoded.next()).flatten() {
                Some(states) => {
                    let groups = slots.iter().map(|&slot| self.group_numbers[slot as usize] - 1);
                    take_arrays(states, &UInt32Array::from_iter_values(groups), None)?
                }
                None => state.read(
                    &self.groups,
                    slots,
                    &counts,
                    &state_schema.fields()[call.state.clone()],
                )?,
            });
        }
        Ok(RecordBatch::try_new(Arc::clone(state_schema), columns)?)
    }
}
