//! Running totals for each group, kept across segments.
//!
//! A group is a few adjacent 64-bit words, so that a row costs one cache miss at most. The first
//! word counts rows in its top bits and holds one narrow sum below them: the usual `count` and
//! `sum` are then a single addition. What overflows a word moves to a 128-bit side table.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::evaluate::Evaluator;
use crate::hash_slots::HashSlots;
use crate::lanes::{Lane, Lanes, each_width, width_for};
use crate::mask::{count_ones, set_bits};
use crate::scatter::{self, Cells};
use crate::{BLOCK_ROWS, BLOCK_WORDS, Float, Int, Mask, Program, SimdLevel, reduce};

/// How a key finds its group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slots {
    /// The key, below this number, is the index.
    Dense(usize),
    Hashed,
}

/// What to total for each group, besides its rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Measure {
    Sum(Int),
    Max(Int),
    FloatSum(Float),
    /// The [`Moments`] of the rows whose flag is 1.
    Moments {
        value: Float,
        flags: Int,
    },
    /// Which codes occur, in a dense table. `pair` is `key * codes + code`.
    Distinct {
        pair: Int,
        codes: usize,
    },
}

pub struct Moments {
    pub count: u64,
    pub mean: f64,
    /// The sum of the squared deviations from the mean.
    pub squares: f64,
}

/// Where and how a measure is kept.
struct Place {
    measure: Measure,
    word: usize,
    /// Integers are kept as `value - base`, which is below `2^bits`.
    base: i128,
    bits: u32,
    bitmap: Vec<u64>,
}

pub struct GroupTable {
    hashed: Option<HashSlots>,
    words: Vec<u64>,
    words_per_group: usize,
    places: Vec<Place>,
    /// The measure that shares the first word with the count.
    packed: Option<usize>,
    /// By slot: what overflowed each word, and then the count.
    overflowed: BTreeMap<usize, Vec<u128>>,
}

/// The count's 12 bits leave room for 2^12 values of 40 bits.
const COUNT_SHIFT: u32 = 52;
const PACKED_BITS: u32 = 40;

impl Place {
    /// Integers get 16 times their present range, so that later segments fit the same table.
    fn new(measure: Measure) -> Self {
        let (mut base, mut bits) = (0, 64);
        if let Measure::Sum(value) | Measure::Max(value) = measure {
            let (low, high) = value.bounds();
            if matches!(measure, Measure::Sum(_)) {
                bits = (128 - (high - low).leading_zeros() + 4).clamp(PACKED_BITS, 64);
            }
            base = low - ((1 << bits) - 1 - (high - low)).max(0) / 2;
        }
        Self { measure, word: 0, base, bits, bitmap: Vec::new() }
    }

    fn accepts(&self, measure: &Measure) -> bool {
        use Measure::*;
        match (self.measure, measure) {
            (Sum(_), Sum(value)) | (Max(_), Max(value)) => {
                let (low, high) = value.bounds();
                self.base <= low && high - self.base < 1 << self.bits
            }
            (FloatSum(_), FloatSum(_)) | (Moments { .. }, Moments { .. }) => true,
            (Distinct { codes: held, .. }, Distinct { codes, .. }) => held == *codes,
            _ => false,
        }
    }

    /// The step and base that turn `value`'s codes into what is kept, modulo 2^64.
    fn scale(&self, value: Int) -> (u64, u64) {
        (value.step as u64, (value.base - self.base) as u64)
    }
}

impl Measure {
    /// Whether a table can hold the measure at all: an integer must range over at most 64 bits.
    pub fn is_supported(&self) -> bool {
        Place::new(*self).accepts(self)
    }

    /// Bytes that a pass over one row reads, if the measure has a masked reduction.
    fn reduced_bytes(&self) -> Option<usize> {
        match self {
            Self::Sum(value) | Self::Max(value) => Some(width_for(value.last)),
            Self::FloatSum(_) => Some(8),
            Self::Moments { .. } | Self::Distinct { .. } => None,
        }
    }
}

impl GroupTable {
    pub fn new(slots: Slots, measures: &[Measure]) -> Self {
        let mut places = Vec::from_iter(measures.iter().copied().map(Place::new));
        let packed = places.iter().position(|place| place.bits == PACKED_BITS);
        let (groups, hashed) = match slots {
            Slots::Dense(groups) => (groups, None),
            Slots::Hashed => (0, Some(HashSlots::new())),
        };
        let mut words_per_group = 1;
        for (_, place) in places.iter_mut().enumerate().filter(|(index, _)| Some(*index) != packed)
        {
            place.word = words_per_group;
            match place.measure {
                Measure::Moments { .. } => words_per_group += 4,
                Measure::Distinct { codes, .. } => {
                    place.bitmap = vec![0; (groups * codes).div_ceil(64)]
                }
                _ => words_per_group += 1,
            }
        }
        let words = vec![0; groups * words_per_group];
        Self { hashed, words, words_per_group, places, packed, overflowed: BTreeMap::new() }
    }

    /// Whether another segment's measures can be added to this table.
    pub fn accepts(&self, measures: &[Measure]) -> bool {
        self.places.len() == measures.len()
            && self.places.iter().zip(measures).all(|(place, measure)| place.accepts(measure))
    }

    pub fn bytes(&self) -> usize {
        let bitmaps: usize = self.places.iter().map(|place| place.bitmap.len()).sum();
        8 * (self.words.capacity() + bitmaps) + self.hashed.as_ref().map_or(0, HashSlots::bytes)
    }

    /// Adds the `rows` of a segment. If `row_slots` is given, each row's slot is appended to it.
    pub fn update(
        &mut self,
        program: &mut Program,
        key: Int,
        measures: &[Measure],
        rows: &Mask,
        mut row_slots: Option<&mut Vec<u32>>,
    ) {
        let key = program.unit_steps(key);
        for (place, &measure) in self.places.iter_mut().zip(measures) {
            place.measure = match measure {
                Measure::Distinct { pair, codes } => {
                    Measure::Distinct { pair: program.unit_steps(pair), codes }
                }
                other => other,
            };
        }
        let max_reduced_keys = if row_slots.is_some() { 0 } else { self.max_reduced_keys(key) };
        let needs_every_row = measures.iter().any(|measure| measure.reduced_bytes().is_none());
        let mut evaluator = Evaluator::new(program);
        let mut slots = Vec::new();
        for (block, words) in rows.words.chunks(BLOCK_WORDS).enumerate() {
            let count = count_ones(words);
            if count == 0 {
                continue;
            }
            let (low, high) = program.block_bounds(key.node, block);
            let few_keys = high - low < max_reduced_keys;
            let masked = few_keys && !needs_every_row && count > BLOCK_ROWS / 8;
            if masked || count == words.len() * 64 {
                evaluator.start(block, words.len() * 64);
            } else {
                evaluator.start_compacted(block, words, count);
            }
            if few_keys {
                let compacted;
                let words = if masked || count == words.len() * 64 {
                    words
                } else {
                    compacted = Mask::all(count);
                    &compacted.words
                };
                self.reduce_block(&mut evaluator, key, (low, high), words);
                if !needs_every_row {
                    continue;
                }
            }
            evaluator.compute(key.node);
            for index in 0..self.places.len() {
                compute(&mut evaluator, self.places[index].measure);
            }
            let codes = evaluator.lanes(key.node).first(count);
            let (lanes, first_slot) = match &mut self.hashed {
                None => (codes, key.base as usize),
                Some(hashed) => {
                    slots.clear();
                    each_width!(Lanes, codes, codes => hashed.assign(codes, key.base as u64, &mut slots));
                    self.words.resize(hashed.keys.len() * self.words_per_group, 0);
                    (Lanes::U32(&slots), 0)
                }
            };
            each_width!(Lanes, lanes, lanes => {
                self.scatter_block(&evaluator, lanes, first_slot, few_keys);
                if let Some(row_slots) = &mut row_slots {
                    row_slots.extend(lanes.iter().map(|slot| (first_slot + slot.index()) as u32));
                }
            });
        }
    }

    /// The number of keys in a block up to which a masked pass for each is the faster way.
    fn max_reduced_keys(&self, key: Int) -> u64 {
        /// Bytes that masked passes get through in the time of one scattered update.
        const SCATTER_BYTES: usize = 72;
        let reduced = || self.places.iter().filter_map(|place| place.measure.reduced_bytes());
        let scatters = 1 + reduced().count() - usize::from(self.packed.is_some());
        let bytes = width_for(key.last) + reduced().sum::<usize>() * 3 / 2;
        match self.hashed {
            Some(_) => 0,
            None => (scatters * SCATTER_BYTES / (bytes * SimdLevel::current().cost)).max(1) as u64,
        }
    }

    fn reduce_block(
        &mut self,
        evaluator: &mut Evaluator,
        key: Int,
        (low, high): (u64, u64),
        words: &[u64],
    ) {
        let mut group_words = [0; BLOCK_WORDS];
        for code in low..=high {
            let (rows, count) = if low == high {
                (words, count_ones(words))
            } else {
                evaluator.compute(key.node);
                let count = each_width!(Lanes, evaluator.lanes(key.node), lanes => {
                    reduce::rows_with_code(lanes, code, words, &mut group_words)
                });
                (&group_words[..words.len()], count)
            };
            if count > 0 {
                self.reduce_group(evaluator, key.base as usize + code as usize, rows, count);
            }
        }
    }

    fn reduce_group(&mut self, evaluator: &mut Evaluator, slot: usize, rows: &[u64], count: usize) {
        let mut packed_sum = 0;
        for index in 0..self.places.len() {
            let Place { measure, word, base, .. } = self.places[index];
            let cell = slot * self.words_per_group + word;
            if measure.reduced_bytes().is_some() {
                compute(evaluator, measure);
            }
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
                    let code = each_width!(Lanes, evaluator.lanes(value.node), lanes => reduce::extreme(lanes, value.step > 0, rows));
                    let kept = value.base + value.step * i128::from(code) - base;
                    self.words[cell] = self.words[cell].max(kept as u64);
                }
                Measure::FloatSum(value) => {
                    let sum = reduce::sum_floats(evaluator.lanes(value.0).float_bits(), rows);
                    self.words[cell] = (f64::from_bits(self.words[cell]) + sum).to_bits();
                }
                Measure::Moments { .. } | Measure::Distinct { .. } => {}
            }
        }
        let first = slot * self.words_per_group;
        match u64::try_from(
            ((count as u128) << self.count_shift()) + packed_sum + u128::from(self.words[first]),
        ) {
            Ok(total) => self.words[first] = total,
            Err(_) => self.overflow_packed(slot, count as u128, packed_sum),
        }
    }

    /// With `reduced`, the measures that have a masked reduction are already done.
    fn scatter_block<K: Lane>(
        &mut self,
        evaluator: &Evaluator,
        slots: &[K],
        first_slot: usize,
        reduced: bool,
    ) {
        let (words_per_group, one_row) = (self.words_per_group, 1 << self.count_shift());
        let first = first_slot * words_per_group;
        let mut overflows = Vec::new();
        if !reduced && self.packed.is_none() {
            Cells { words: &mut self.words[first..], words_per_group }.add(
                slots,
                slots,
                (0, one_row),
                &mut overflows,
            );
        }
        for index in 0..self.places.len() {
            let place = &mut self.places[index];
            let word = if place.bitmap.is_empty() { place.word } else { 0 };
            let cells = Cells { words: &mut self.words[first + word..], words_per_group };
            match place.measure {
                Measure::Moments { value, flags } => {
                    let ones = [1; BLOCK_ROWS];
                    let flags =
                        if flags.step == 0 { &ones } else { evaluator.lanes(flags.node).flags() };
                    cells.add_moments(slots, evaluator.lanes(value.0).float_bits(), flags);
                }
                Measure::Distinct { pair, .. } => {
                    each_width!(Lanes, evaluator.lanes(pair.node).first(slots.len()), pairs => {
                        scatter::set_bits(&mut place.bitmap, pair.base as usize, pairs)
                    })
                }
                _ if reduced => {}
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
            }
            // Unpacked counts have 64 bits and cannot overflow, so these are all this measure's.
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

    fn count_shift(&self) -> u32 {
        if self.packed.is_some() { COUNT_SHIFT } else { 0 }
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

/// Reading the totals. Each method takes ascending slots from [`Self::occupied`].
impl GroupTable {
    /// The slots that have rows, ascending.
    pub fn occupied(&self) -> Vec<u32> {
        let mut slots = vec![0; self.words.len() / self.words_per_group + 1];
        let mut count = 0;
        for (slot, &first) in self.words.iter().step_by(self.words_per_group).enumerate() {
            slots[count] = slot as u32;
            count += usize::from(first != 0);
        }
        slots.truncate(count);
        let emptied =
            self.overflowed.keys().filter(|&slot| self.words[slot * self.words_per_group] == 0);
        slots.extend(emptied.map(|&slot| slot as u32));
        if slots.len() > count {
            slots.sort();
        }
        slots
    }

    pub fn keys(&self, slots: &[u32]) -> Vec<u64> {
        match &self.hashed {
            Some(hashed) => slots.iter().map(|&slot| hashed.keys[slot as usize]).collect(),
            None => slots.iter().map(|&slot| slot.into()).collect(),
        }
    }

    pub fn counts(&self, slots: &[u32]) -> Vec<i64> {
        let shift = self.count_shift();
        let mut counts = Vec::from_iter(self.column(slots, 0).map(|word| (word >> shift) as i64));
        for (group, overflowed) in self.overflowed_among(slots) {
            counts[group] += overflowed[self.words_per_group] as i64;
        }
        counts
    }

    /// The totals of a [`Measure::Sum`] or [`Measure::Max`], given the groups' counts.
    pub fn ints(&self, measure: usize, slots: &[u32], counts: &[i64]) -> Vec<i128> {
        let &Place { measure, word, base, .. } = &self.places[measure];
        if matches!(measure, Measure::Max(_)) {
            return self.column(slots, word).map(|kept| base + i128::from(kept)).collect();
        }
        let own_bits = if word == 0 { (1 << COUNT_SHIFT) - 1 } else { u64::MAX };
        let sum =
            |(kept, &count): (u64, &i64)| base * i128::from(count) + i128::from(kept & own_bits);
        let mut sums = Vec::from_iter(self.column(slots, word).zip(counts).map(sum));
        for (group, overflowed) in self.overflowed_among(slots) {
            sums[group] += overflowed[word] as i128;
        }
        sums
    }

    pub fn floats(&self, measure: usize, slots: &[u32]) -> Vec<f64> {
        self.column(slots, self.places[measure].word).map(f64::from_bits).collect()
    }

    pub fn moments(&self, measure: usize, slots: &[u32]) -> Vec<Moments> {
        let of = |&slot: &u32| {
            let words =
                &self.words[slot as usize * self.words_per_group + self.places[measure].word..];
            let [centre, sum, squares] = [words[1], words[2], words[3]].map(f64::from_bits);
            let shift = sum / words[0].max(1) as f64;
            let squares = squares - sum * shift;
            Moments {
                count: words[0],
                mean: centre + shift,
                squares: if squares < 0.0 { 0.0 } else { squares },
            }
        };
        slots.iter().map(of).collect()
    }

    /// Appends to `out` the codes in `among` that a [`Measure::Distinct`] has seen in one slot.
    pub fn distinct_codes(
        &self,
        measure: usize,
        slot: u32,
        among: Range<usize>,
        out: &mut Vec<u64>,
    ) {
        let Place { measure: Measure::Distinct { codes, .. }, bitmap, .. } = &self.places[measure]
        else {
            return;
        };
        let start = slot as usize * codes;
        let wanted = start + among.start..start + among.end;
        for (index, &word) in
            bitmap.iter().enumerate().take(wanted.end.div_ceil(64)).skip(start / 64)
        {
            let bits =
                set_bits(word).map(|bit| index * 64 + bit).filter(|bit| wanted.contains(bit));
            out.extend(bits.map(|bit| (bit - start) as u64));
        }
    }

    fn column(&self, slots: &[u32], word: usize) -> impl Iterator<Item = u64> {
        slots.iter().map(move |&slot| self.words[slot as usize * self.words_per_group + word])
    }

    /// Those of `slots` that overflowed, by their position.
    fn overflowed_among(&self, slots: &[u32]) -> impl Iterator<Item = (usize, &[u128])> {
        let range = slots.first().map_or(0, |&slot| slot as usize)
            ..slots.last().map_or(0, |&slot| slot as usize + 1);
        self.overflowed.range(range).filter_map(|(&slot, totals)| {
            Some((slots.binary_search(&(slot as u32)).ok()?, &**totals))
        })
    }
}

fn compute(evaluator: &mut Evaluator, measure: Measure) {
    match measure {
        Measure::Sum(value) | Measure::Max(value) | Measure::Distinct { pair: value, .. } => {
            evaluator.compute(value.node)
        }
        Measure::FloatSum(value) => evaluator.compute(value.0),
        Measure::Moments { value, flags } => {
            evaluator.compute(value.0);
            evaluator.compute(flags.node);
        }
    }
}
