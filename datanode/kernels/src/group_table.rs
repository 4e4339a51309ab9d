//! Running totals for each group, kept across segments.
//!
//! A group is a few adjacent 64-bit words, so that a row costs one cache miss at most. The first
//! word counts rows in its top bits and holds one narrow sum below them: the usual `count` and
//! `sum` are then a single addition. What overflows a word moves to a 128-bit side table.

mod lists;
mod update;

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use lists::{Lists, append_distinct};

use crate::hash_slots::HashSlots;
use crate::mask::{set_bits, word_at};
use crate::{Float, Int, Mask, Moments};

/// How a key finds its group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slots {
    /// The key, below this number, is the index.
    Dense(usize),
    Hashed,
    /// As `Dense`, but a group is one bit: there are no measures and no counts.
    Marked(usize),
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
    /// The codes of the rows whose flag is 1: all of them, or each once.
    Listed {
        code: Int,
        flags: Int,
        distinct: bool,
    },
}

/// Where and how a measure is kept.
struct Place {
    measure: Measure,
    word: usize,
    /// Integers are kept as `value - base`, which is below `2^bits`.
    base: i128,
    bits: u32,
    bitmap: Vec<u64>,
    lists: Lists,
}

pub struct GroupTable {
    hashed: Option<HashSlots>,
    marks: Option<Mask>,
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
        Self { measure, word: 0, base, bits, bitmap: Vec::new(), lists: Lists::default() }
    }

    fn accepts(&self, measure: &Measure) -> bool {
        use Measure::*;
        match (self.measure, measure) {
            (Sum(_), Sum(value)) | (Max(_), Max(value)) => {
                let (low, high) = value.bounds();
                self.base <= low && high - self.base < 1 << self.bits
            }
            (FloatSum(_), FloatSum(_)) | (Moments { .. }, Moments { .. }) => true,
            (Listed { distinct: held, .. }, Listed { distinct, .. }) => held == *distinct,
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
    /// The nodes that it reads.
    fn nodes(self) -> [usize; 2] {
        match self {
            Self::Sum(value) | Self::Max(value) | Self::Distinct { pair: value, .. } => {
                [value.node, 0]
            }
            Self::FloatSum(value) => [value.0, 0],
            Self::Moments { value, flags } => [value.0, flags.node],
            Self::Listed { code, flags, .. } => [code.node, flags.node],
        }
    }

    /// Whether a table can hold the measure at all: an integer must range over at most 64 bits.
    pub fn is_supported(&self) -> bool {
        Place::new(*self).accepts(self)
    }
}

impl GroupTable {
    pub fn new(slots: Slots, measures: &[Measure]) -> Self {
        let mut places = Vec::from_iter(measures.iter().copied().map(Place::new));
        let packed = places.iter().position(|place| place.bits == PACKED_BITS);
        let (groups, hashed, marks) = match slots {
            Slots::Dense(groups) => (groups, None, None),
            Slots::Hashed => (0, Some(HashSlots::new()), None),
            Slots::Marked(groups) => (0, None, Some(Mask { words: vec![0; groups.div_ceil(64)] })),
        };
        let mut words_per_group = 1;
        for (_, place) in places.iter_mut().enumerate().filter(|(index, _)| Some(*index) != packed)
        {
            place.word = words_per_group;
            match place.measure {
                Measure::Distinct { codes, .. } => {
                    place.bitmap = vec![0; (groups * codes).div_ceil(64)]
                }
                Measure::Listed { .. } => {}
                Measure::Moments { .. } => words_per_group += Moments::WORDS,
                _ => words_per_group += 1,
            }
        }
        let words = vec![0; groups * words_per_group];
        Self { hashed, marks, words, words_per_group, places, packed, overflowed: BTreeMap::new() }
    }

    /// Whether another segment's measures can be added to this table.
    pub fn accepts(&self, measures: &[Measure]) -> bool {
        self.places.len() == measures.len()
            && self.places.iter().zip(measures).all(|(place, measure)| place.accepts(measure))
    }

    pub fn bytes(&self) -> usize {
        let bitmaps: usize = self.places.iter().map(|place| place.bitmap.len()).sum();
        let overflowed = self.overflowed.len() * (2 * self.words_per_group + 8);
        let marks = self.marks.as_ref().map_or(0, |marks| marks.words.len());
        8 * (self.words.capacity() + marks + bitmaps + overflowed)
            + self.hashed.as_ref().map_or(0, HashSlots::bytes)
            + self.places.iter().map(|place| place.lists.bytes()).sum::<usize>()
    }

    fn count_shift(&self) -> u32 {
        if self.packed.is_some() { COUNT_SHIFT } else { 0 }
    }
}

/// Reading the totals. Each method takes ascending slots from [`Self::occupied`].
impl GroupTable {
    /// Ends the adding of rows.
    pub fn close(&mut self) {
        for place in &mut self.places {
            if let Measure::Listed { .. } = place.measure {
                place.lists.sort(self.words.len() / self.words_per_group);
            }
        }
    }

    /// The slots that have rows, ascending, about `rows` at a time. Each piece is found only when it
    /// is asked for, so that its groups are still in the CPU's caches when they are read.
    pub fn occupied(&self, rows: usize) -> impl Iterator<Item = Vec<u32>> {
        const STEP: usize = 1024;
        let marks = self.marks.as_ref().map_or(&[][..], |marks| &marks.words);
        let end = self.words.len() / self.words_per_group;
        let mut starts = (0..end.max(64 * marks.len())).step_by(STEP);
        std::iter::from_fn(move || {
            let mut slots = Vec::new();
            while slots.len() < rows
                && let Some(start) = starts.next()
            {
                match self.marks {
                    Some(_) => find_marked(marks, start..start + STEP, &mut slots),
                    None => self.find_occupied(start..end.min(start + STEP), &mut slots),
                }
            }
            Some(slots).filter(|slots| !slots.is_empty())
        })
    }

    fn find_occupied(&self, among: Range<usize>, slots: &mut Vec<u32>) {
        let (first, mut count) = (slots.len(), 0);
        slots.resize(first + among.len(), 0);
        let (found, words) =
            (&mut slots[first..], &self.words[among.start * self.words_per_group..]);
        for (slot, &word) in among.clone().zip(words.iter().step_by(self.words_per_group)) {
            found[count] = slot as u32;
            count += usize::from(word != 0);
        }
        slots.truncate(first + count);
        let overflowed = self.overflowed.range(among).map(|(&slot, _)| slot);
        let emptied = overflowed.filter(|slot| self.words[slot * self.words_per_group] == 0);
        slots.extend(emptied.map(|slot| slot as u32));
        if slots.len() > first + count {
            slots[first..].sort();
        }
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
        let first = |slot: u32| slot as usize * self.words_per_group + self.places[measure].word;
        slots.iter().map(|&slot| Moments::read(&self.words[first(slot)..])).collect()
    }

    /// Appends to `out` the codes in `among` that a [`Measure::Distinct`] or [`Measure::Listed`] has
    /// seen in one slot. Distinct ones are ascending.
    pub fn codes(&self, measure: usize, slot: u32, among: RangeInclusive<u64>, out: &mut Vec<u64>) {
        let (Place { measure, bitmap, lists, .. }, slot) = (&self.places[measure], slot as usize);
        match *measure {
            Measure::Listed { distinct: true, .. } => {
                append_distinct(lists.of(slot), *among.end(), out)
            }
            Measure::Listed { .. } => out.extend_from_slice(lists.of(slot)),
            Measure::Distinct { codes, .. } => {
                for first in among.clone().step_by(64) {
                    let bit = slot * codes + first as usize;
                    let wanted = u64::MAX >> 63u64.saturating_sub(among.end() - first);
                    let word = word_at(bitmap, bit) & wanted;
                    out.extend(set_bits(word).map(|bit| first + bit as u64));
                }
            }
            _ => {}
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

fn find_marked(marks: &[u64], among: Range<usize>, slots: &mut Vec<u32>) {
    for (&word, first) in marks[among.start / 64..].iter().zip(among.step_by(64)) {
        slots.extend(set_bits(word).map(|bit| (first + bit) as u32));
    }
}
