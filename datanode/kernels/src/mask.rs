//! One bit for each row of a segment.

use arrow::buffer::BooleanBuffer;

use crate::BLOCK_WORDS;
use crate::simd::vectorized;

/// A set of rows. Bits past the last row are always clear.
#[derive(Clone, Debug, PartialEq)]
pub struct Mask {
    pub(crate) words: Vec<u64>,
}

impl Mask {
    pub fn all(rows: usize) -> Self {
        let mut words = vec![0; rows.div_ceil(64)];
        Self::fill(&mut words, rows);
        Self { words }
    }

    /// The `rows` of a longer run whose bits in `words` are clear, or lie past their end.
    pub fn all_except(words: &[u64], rows: std::ops::Range<usize>) -> Self {
        let mut mask = Self::all(rows.len());
        for (first, own) in rows.step_by(64).zip(&mut mask.words) {
            *own &= !word_at(words, first);
        }
        mask
    }

    /// Sets the first `rows` bits, and returns the words that hold them.
    pub(crate) fn fill(words: &mut [u64], rows: usize) -> &mut [u64] {
        let words = &mut words[..rows.div_ceil(64)];
        words.fill(u64::MAX);
        if let Some(last) = words.last_mut() {
            *last >>= rows.next_multiple_of(64) - rows;
        }
        words
    }

    pub fn count(&self) -> usize {
        count_ones(&self.words)
    }

    pub fn is_empty(&self) -> bool {
        self.words.chunks(BLOCK_WORDS).all(is_clear)
    }

    pub fn clear(&mut self) {
        self.words.fill(0);
    }

    pub fn intersect(&mut self, other: &Self) {
        self.words.iter_mut().zip(&other.words).for_each(|(word, other)| *word &= other);
    }

    pub fn unite(&mut self, other: &Self) {
        self.words.iter_mut().zip(&other.words).for_each(|(word, other)| *word |= other);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.words.iter_mut().zip(&other.words).for_each(|(word, other)| *word &= !other);
    }

    /// Removes the first rows of the set and returns their numbers: all of them, or whole words
    /// until there are at least `rows`.
    pub fn pop_front(&mut self, rows: usize) -> Vec<u32> {
        let mut popped = Vec::with_capacity(rows.min(self.words.len() * 64) + 64);
        let start = self.words.chunks(BLOCK_WORDS).take_while(|block| is_clear(block)).count();
        for (index, word) in self.words.iter_mut().enumerate().skip(start * BLOCK_WORDS) {
            let first = index as u32 * 64;
            match std::mem::take(word) {
                u64::MAX => popped.extend(first..first + 64),
                word => popped.extend(set_bits(word).map(|bit| first + bit as u32)),
            }
            if popped.len() >= rows {
                break;
            }
        }
        popped
    }

    /// Removes each of `rows` whose entry in `keep` is false.
    pub fn retain(&mut self, rows: &[u32], keep: &BooleanBuffer) {
        for (&row, keep) in rows.iter().zip(keep) {
            self.words[row as usize / 64] &= !(u64::from(!keep) << (row % 64));
        }
    }

    pub(crate) fn block(&self, block: usize) -> &[u64] {
        let words = &self.words[block * BLOCK_WORDS..];
        &words[..words.len().min(BLOCK_WORDS)]
    }
}

/// The 64 bits from `first` on. Those past the end are clear.
#[inline(always)]
pub(crate) fn word_at(words: &[u64], first: usize) -> u64 {
    let word = |index: usize| u128::from(words.get(index).copied().unwrap_or(0));
    ((word(first / 64 + 1) << 64 | word(first / 64)) >> (first % 64)) as u64
}

pub(crate) fn count_ones(words: &[u64]) -> usize {
    vectorized!(_ => {
        let mut count = 0;
        for word in words {
            count += word.count_ones() as usize;
        }
        count
    })
}

#[inline(always)]
pub(crate) fn is_clear(words: &[u64]) -> bool {
    words.first().is_none_or(|&first| first == 0)
        && words.iter().fold(0, |any, word| any | word) == 0
}

/// The positions of a word's ones, lowest first.
#[inline(always)]
pub(crate) fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    (0..word.count_ones()).map(move |_| {
        let bit = word.trailing_zeros() as usize;
        word &= word - 1;
        bit
    })
}
