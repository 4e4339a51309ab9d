//! The keys of a join's build side, as a filter for the scan of its other side.

use std::hash::BuildHasher;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::BooleanBuffer;
use foldhash::fast::FixedState;

use crate::domain::each_integer_type;
use crate::encode::widen;
use crate::{Column, Mask, Values};

/// A set that holds every given key, and few others. It never holds NULL.
#[derive(Debug)]
pub struct KeySet {
    /// The bounds of the keys. Text stands here as its hash.
    min: i128,
    max: i128,
    /// One bit for each number from `min` to `max`; otherwise a Bloom filter.
    exact: bool,
    words: Vec<u64>,
}

/// An exact bitmap this small stays in the CPU's caches however few keys it has.
const FREE_BITMAP_BITS: u128 = 1 << 23;
/// With three bits set in one word, about one other key in a hundred passes.
const BLOOM_BITS_PER_KEY: usize = 16;
/// With this many rows for each code, the codes are tested instead.
const ROWS_PER_LISTED_CODE: usize = 8;

impl KeySet {
    /// `None` unless the arrays hold integers, decimals, dates, timestamps or text.
    pub fn new(arrays: &[ArrayRef]) -> Option<Self> {
        let mut keys = Vec::new();
        for array in arrays {
            keys.extend(numbers(array)?.into_iter().flatten());
        }
        let min = keys.iter().copied().min().unwrap_or(0);
        let max = keys.iter().copied().max().unwrap_or(0);
        let exact = max.abs_diff(min) < FREE_BITMAP_BITS.max(64 * keys.len() as u128);
        let words = match exact {
            true => max.abs_diff(min) as usize / 64 + 1,
            false => (keys.len() * BLOOM_BITS_PER_KEY / 64).next_power_of_two(),
        };
        let mut set = Self { min, max, exact, words: vec![0; words] };
        for key in keys {
            let (word, bits) = set.locate(key.wrapping_sub(min) as u64);
            set.words[word] |= bits;
        }
        Some(set)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.words)
    }

    #[inline(always)]
    fn locate(&self, offset: u64) -> (usize, u64) {
        if self.exact {
            return (offset as usize / 64, 1 << (offset % 64));
        }
        let hash = FixedState::default().hash_one(offset);
        let bits = 1 << (hash >> 58) | 1 << (hash >> 52 & 63) | 1 << (hash >> 46 & 63);
        (hash as usize & (self.words.len() - 1), bits)
    }

    /// Whether the key `min + offset`, modulo 2^64, may be in the set.
    #[inline(always)]
    fn holds(&self, offset: u64) -> bool {
        let (word, bits) = self.locate(offset);
        self.words.get(word).is_some_and(|word| word & bits == bits)
    }

    /// Removes from `mask` most rows of `column` whose value is not in the set.
    pub fn keep(&self, column: &Column, mask: &mut Mask) {
        let domain = column.domain();
        match &domain.values {
            &Values::Steps { base, step } => {
                let code = |value: i128| {
                    let code = value.saturating_sub(base).div_euclid(step.into());
                    code.clamp(0, domain.last.into()) as u64
                };
                let start = base.wrapping_sub(self.min) as u64;
                let test = |code: u64| self.holds(code.wrapping_mul(step).wrapping_add(start));
                if (domain.last as usize) < mask.count() / ROWS_PER_LISTED_CODE {
                    let table = BooleanBuffer::collect_bool(domain.last as usize + 1, |code| {
                        test(code as u64)
                    });
                    return column.keep_entries(&table, mask);
                }
                column.keep_tested((code(self.min), code(self.max)), mask, test);
            }
            Values::Dictionary(entries) => {
                if let Some(keys) = numbers(entries) {
                    let held = |key: i128| self.holds(key.wrapping_sub(self.min) as u64);
                    let table =
                        BooleanBuffer::from_iter(keys.into_iter().map(|key| key.is_some_and(held)));
                    column.keep_entries(&table, mask);
                }
            }
            Values::Fractions(_) | Values::Floats | Values::Unordered(_) => {}
        }
    }
}

fn numbers(array: &ArrayRef) -> Option<Vec<Option<i128>>> {
    each_integer_type!(array.data_type(), T => {
        Some(array.as_primitive::<T>().iter().map(|key| key.map(widen)).collect())
    }, _ => {
        let hash = |text: &str| FixedState::default().hash_one(text).into();
        Some(array.as_string_opt::<i32>()?.iter().map(|key| key.map(hash)).collect())
    })
}
