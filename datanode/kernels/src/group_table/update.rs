//! Adds a segment's rows to a table, each block in the cheapest of three ways.

use std::ops::Range;

use super::{COUNT_SHIFT, GroupTable, Measure, Place};
use crate::evaluate::Evaluator;
use crate::hash_slots::append_slots;
use crate::lanes::{Lane, Lanes, each_width, width_for};
use crate::mask::count_ones;
use crate::program::Op;
use crate::scatter::{self, Cells};
use crate::{BLOCK_ROWS, BLOCK_WORDS, Int, Mask, Program, SimdLevel, reduce};

/// Measures take turns over this many rows, whose groups then stay in the CPU's first cache.
const ROWS_PER_TURN: usize = 512;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    /// For each key, reduce every measure under the mask of its rows.
    Masked,
    /// For each key, move its rows' inputs together, and then compute and reduce only those.
    Split,
    /// Update each row's group in turn.
    Scattered,
}

/// What a row costs, in the time that a vector loop takes over one byte.
struct Costs {
    finding_key: f32,
    compacting: f32,
    computing: f32,
    reducing: f32,
    scattering: f32,
}

impl Costs {
    fn new(table: &GroupTable, program: &Program, key: Int) -> Self {
        const SCATTERED_UPDATE: f32 = 80.0;
        let results = table.places.iter().flat_map(|place| place.measure.nodes());
        let (nodes, mut inputs, mut computed) = (program.needed(results.chain([key.node])), 0, 0);
        for node in &nodes {
            match node.op {
                Op::Constant(_) => {}
                Op::Codes(_) => inputs += width_for(node.last),
                Op::Flags(_) => inputs += 2,
                _ => computed += width_for(node.last),
            }
        }
        let (mut reduced, mut updates) = (0, usize::from(table.packed.is_none()));
        for place in &table.places {
            let (bytes, words) = match place.measure {
                Measure::Sum(value) | Measure::Max(value) => (width_for(value.last), 1),
                Measure::FloatSum(_) => (8, 1),
                Measure::Moments { .. } => (16, 3),
                Measure::Distinct { .. } | Measure::Listed { .. } => (0, 0),
            };
            (reduced, updates) = (reduced + bytes, updates + words);
        }
        Self {
            finding_key: width_for(key.last) as f32,
            // Each compaction also starts every loop anew.
            compacting: 2.0 * inputs as f32 + 0.5 * nodes.len() as f32,
            computing: 2.0 * computed as f32,
            reducing: 1.5 * reduced as f32,
            scattering: updates as f32 * SCATTERED_UPDATE / SimdLevel::current().cost as f32,
        }
    }

    /// For a block whose keys span `keys` values, and of whose rows `share` count.
    fn cheapest(&self, keys: f32, share: f32) -> Way {
        let compacting = self.compacting * (16.0 * share).min(1.0);
        let masked = keys * (self.finding_key + self.reducing) + self.computing;
        let split =
            keys * (self.finding_key + compacting) + share * (self.computing + self.reducing);
        let scattered =
            if share < 1.0 { compacting } else { 0.0 } + share * (self.computing + self.scattering);
        match masked.min(split) {
            least if least > scattered => Way::Scattered,
            least if least == masked => Way::Masked,
            _ => Way::Split,
        }
    }
}

impl GroupTable {
    /// Adds the `rows` of a segment.
    pub fn update(&mut self, program: &mut Program, key: Int, measures: &[Measure], rows: &Mask) {
        let key = program.unit_steps(key);
        for (place, &measure) in self.places.iter_mut().zip(measures) {
            place.measure = match measure {
                Measure::Distinct { pair, codes } => {
                    Measure::Distinct { pair: program.unit_steps(pair), codes }
                }
                other => other,
            };
        }
        let lists = measures.iter().any(|measure| matches!(measure, Measure::Listed { .. }));
        let costs = (self.hashed.is_none() && !lists).then(|| Costs::new(self, program, key));
        let mut evaluator = Evaluator::new(program);
        let (mut slots, mut groups) = (Vec::new(), Vec::new());
        for (block, words) in rows.words.chunks(BLOCK_WORDS).enumerate() {
            let count = count_ones(words);
            if count == 0 {
                continue;
            }
            if let Some(marks) = &mut self.marks {
                evaluator.start_compacted(block, words, count);
                mark(&mut evaluator, key, count, &mut marks.words);
                continue;
            }
            let (low, high) = program.block_bounds(key.node, block);
            let share = count as f32 / (words.len() * 64) as f32;
            let way = costs
                .as_ref()
                .map_or(Way::Scattered, |costs| costs.cheapest((high - low) as f32 + 1.0, share));
            if way != Way::Scattered {
                evaluator.start(block, words.len() * 64);
                divide_by_key(&mut evaluator, key, (low, high), words, &mut groups);
                for group in &mut groups {
                    let mut rows = &mut group.rows[..words.len()];
                    if way == Way::Split {
                        evaluator.start_compacted(block, rows, group.count);
                        rows = Mask::fill(rows, group.count);
                    }
                    self.reduce_group(&mut evaluator, group.slot, rows, group.count);
                }
                if self.places.iter().all(|place| place.bitmap.is_empty()) {
                    continue;
                }
            }
            evaluator.start_compacted(block, words, count);
            self.mark_distinct(&mut evaluator, count);
            if way == Way::Scattered {
                self.scatter_block(&mut evaluator, key, count, &mut slots);
            }
        }
    }

    /// The slot of each of `rows`, which have been added.
    pub fn slots_of(&mut self, program: &mut Program, key: Int, rows: &Mask) -> Vec<u32> {
        let (key, mut slots) = (program.unit_steps(key), Vec::with_capacity(rows.count()));
        let mut evaluator = Evaluator::new(program);
        for (block, words) in rows.words.chunks(BLOCK_WORDS).enumerate() {
            if let count @ 1.. = count_ones(words) {
                evaluator.start_compacted(block, words, count);
                append_slots(self.hashed.as_mut(), &mut evaluator, key, count, &mut slots);
            }
        }
        slots
    }

    fn mark_distinct(&mut self, evaluator: &mut Evaluator, count: usize) {
        for place in &mut self.places {
            if let Measure::Distinct { pair, .. } = place.measure {
                mark(evaluator, pair, count, &mut place.bitmap);
            }
        }
    }

    fn reduce_group(&mut self, evaluator: &mut Evaluator, slot: usize, rows: &[u64], count: usize) {
        let mut packed_sum = 0;
        for index in 0..self.places.len() {
            let Place { measure, word, base, .. } = self.places[index];
            let cell = slot * self.words_per_group + word;
            compute(evaluator, measure);
            match measure {
                Measure::Sum(value) => {
                    let codes = each_width!(Lanes, evaluator.lanes(value.node), lanes => reduce::sum(lanes, value.last, rows));
                    let sum =
                        (codes as i128 * value.step + count as i128 * (value.base - base)) as u128;
                    match u64::try_from(sum + u128::from(self.words[cell])) {
                        _ if word == 0 => packed_sum = sum,
                        Ok(total) => self.words[cell] = total,
                        Err(_) => self.overflow(slot)[word] += sum,
                    }
                }
                Measure::Max(value) => {
                    let code = each_width!(Lanes, evaluator.lanes(value.node), lanes => {
                        reduce::extreme(lanes, value.step > 0, rows)
                    });
                    let kept = value.base + value.step * i128::from(code) - base;
                    self.words[cell] = self.words[cell].max(kept as u64);
                }
                Measure::FloatSum(value) => {
                    let sum = reduce::sum_floats(evaluator.lanes(value.0).float_bits(), rows);
                    self.words[cell] = (f64::from_bits(self.words[cell]) + sum).to_bits();
                }
                Measure::Moments { value, flags } => {
                    let mut flagged = [0; BLOCK_WORDS];
                    let (rows, count) = match flags.step {
                        0 => (rows, count),
                        _ => {
                            let count = reduce::rows_with_code(
                                evaluator.lanes(flags.node).flags(),
                                1,
                                rows,
                                &mut flagged,
                            );
                            (&flagged[..rows.len()], count)
                        }
                    };
                    if count > 0 {
                        reduce::moments(evaluator.lanes(value.0).float_bits(), rows, count)
                            .add_to(&mut self.words[cell..]);
                    }
                }
                Measure::Distinct { .. } | Measure::Listed { .. } => {}
            }
        }
        let first = slot * self.words_per_group;
        let added = ((count as u128) << self.count_shift()) + packed_sum;
        match u64::try_from(added + u128::from(self.words[first])) {
            Ok(total) => self.words[first] = total,
            Err(_) => self.overflow_packed(slot, count as u128, packed_sum),
        }
    }

    fn scatter_block(
        &mut self,
        evaluator: &mut Evaluator,
        key: Int,
        count: usize,
        slots: &mut Vec<u32>,
    ) {
        evaluator.compute(key.node);
        self.places.iter().for_each(|place| compute(evaluator, place.measure));
        let codes = evaluator.lanes(key.node).first(count);
        let (lanes, first_slot) = match &mut self.hashed {
            None => (codes, key.base as usize),
            Some(hashed) => {
                slots.clear();
                each_width!(Lanes, codes, codes => hashed.assign(codes, key.base as u64, slots));
                self.words.resize(hashed.keys.len() * self.words_per_group, 0);
                (Lanes::U32(slots), 0)
            }
        };
        let step = if self.words_per_group > 1 { ROWS_PER_TURN } else { BLOCK_ROWS };
        each_width!(Lanes, lanes, lanes => {
            for start in (0..count).step_by(step) {
                self.scatter(evaluator, lanes, first_slot, start..count.min(start + step));
            }
            for place in &mut self.places {
                if let Measure::Listed { code, flags, .. } = place.measure {
                    each_width!(Lanes, evaluator.lanes(code.node), codes => {
                        place.lists.add((lanes, first_slot), (codes, code), flags_of(evaluator, flags))
                    });
                }
            }
        });
    }

    fn scatter<K: Lane>(
        &mut self,
        evaluator: &Evaluator,
        slots: &[K],
        first_slot: usize,
        rows: Range<usize>,
    ) {
        let (words_per_group, one_row) = (self.words_per_group, 1 << self.count_shift());
        let first = first_slot * words_per_group;
        let mut overflows = Vec::new();
        if self.packed.is_none() {
            // A count of 64 bits never overflows.
            let cells =
                Cells { words: &mut self.words[first..], words_per_group, rows: rows.clone() };
            cells.add(slots, slots, (0, one_row), &mut overflows);
        }
        for index in 0..self.places.len() {
            let place = &self.places[index];
            let word = place.word;
            let cells = Cells {
                words: &mut self.words[first + word..],
                words_per_group,
                rows: rows.clone(),
            };
            match place.measure {
                Measure::Sum(value) => {
                    let (step, base) = place.scale(value);
                    let scale = (step, base.wrapping_add(if word == 0 { one_row } else { 0 }));
                    each_width!(Lanes, evaluator.lanes(value.node), values => cells.add(slots, values, scale, &mut overflows));
                }
                Measure::Max(value) => {
                    each_width!(Lanes, evaluator.lanes(value.node), values => cells.max(slots, values, place.scale(value)))
                }
                Measure::FloatSum(value) => {
                    cells.add_floats(slots, evaluator.lanes(value.0).float_bits())
                }
                Measure::Moments { value, flags } => {
                    let floats = evaluator.lanes(value.0).float_bits();
                    cells.add_moments(slots, floats, flags_of(evaluator, flags));
                }
                Measure::Distinct { .. } | Measure::Listed { .. } => {}
            }
            for (cell, held, addend) in overflows.drain(..) {
                let slot = first_slot + cell / words_per_group;
                for amount in [held, addend] {
                    match word {
                        0 => self.overflow_packed(
                            slot,
                            (amount >> COUNT_SHIFT).into(),
                            (amount % one_row).into(),
                        ),
                        _ => self.overflow(slot)[word] += u128::from(amount),
                    }
                }
            }
        }
    }

    fn overflow(&mut self, slot: usize) -> &mut [u128] {
        self.overflowed.entry(slot).or_insert_with(|| vec![0; self.words_per_group + 1])
    }

    fn overflow_packed(&mut self, slot: usize, count: u128, sum: u128) {
        if let [first, .., counted] = self.overflow(slot) {
            *first += sum;
            *counted += count;
        }
    }
}

/// Sets the bit at each of the first `count` rows' `position`.
fn mark(evaluator: &mut Evaluator, position: Int, count: usize, bitmap: &mut [u64]) {
    evaluator.compute(position.node);
    each_width!(Lanes, evaluator.lanes(position.node).first(count), positions => {
        scatter::set_bits(bitmap, position.base as usize, positions)
    })
}

/// One key's rows in a block.
struct Group {
    slot: usize,
    count: usize,
    rows: [u64; BLOCK_WORDS],
}

/// The keys from `low` to `high` that occur among the rows of `words`. A block with one key is not read.
fn divide_by_key(
    evaluator: &mut Evaluator,
    key: Int,
    (low, high): (u64, u64),
    words: &[u64],
    groups: &mut Vec<Group>,
) {
    groups.clear();
    for code in low..=high {
        let mut rows = [0; BLOCK_WORDS];
        let count = if low == high {
            rows[..words.len()].copy_from_slice(words);
            count_ones(words)
        } else {
            evaluator.compute(key.node);
            each_width!(Lanes, evaluator.lanes(key.node), lanes => reduce::rows_with_code(lanes, code, words, &mut rows))
        };
        if count > 0 {
            groups.push(Group { slot: key.base as usize + code as usize, count, rows });
        }
    }
}

/// A bitmap's positions are computed apart, on all of a block's rows.
fn compute(evaluator: &mut Evaluator, measure: Measure) {
    if !matches!(measure, Measure::Distinct { .. }) {
        measure.nodes().into_iter().for_each(|node| evaluator.compute(node));
    }
}

fn flags_of<'a>(evaluator: &'a Evaluator, flags: Int) -> &'a [u8] {
    if flags.step == 0 { &[1; BLOCK_ROWS] } else { evaluator.lanes(flags.node).flags() }
}
