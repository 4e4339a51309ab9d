//! Narrows a mask to the rows whose codes are in a set.

use arrow::buffer::BooleanBuffer;
use arrow::util::bit_util::get_bit;
use fearless_simd::{prelude::*, u8x64};

use crate::column::bounds;
use crate::evaluate::Evaluator;
use crate::lanes::{Lane, Lanes, each_width};
use crate::mask::{count_ones, is_clear, set_bits};
use crate::simd::{prefetch_next_block, vectorized};
use crate::{BLOCK_WORDS, Column, Int, Mask, Program};

/// A set of codes, as ascending inclusive ranges with gaps between them.
#[derive(Debug, Default)]
pub struct CodeSet {
    ranges: Vec<(u64, u64)>,
}

/// Comparing with each range beats a lookup while ranges times lane bytes stay below this.
const MAX_COMPARED_BYTES: usize = 32;
/// The largest code for which membership is a lookup in a table, not a binary search.
const MAX_TABLE_CODE: u64 = 1 << 22;
const MAX_BYTE_TABLE: usize = 1 << 16;

impl CodeSet {
    /// From half-open ranges in ascending order, which may be empty or touch.
    pub fn from_ranges(ranges: impl IntoIterator<Item = (u128, u128)>) -> Self {
        let mut set = Self::default();
        for (start, end) in ranges.into_iter().filter(|(start, end)| start < end) {
            let (first, last) = (start as u64, (end - 1) as u64);
            match set.ranges.last_mut() {
                Some((_, previous)) if u128::from(*previous) + 1 >= start => *previous = last,
                _ => set.ranges.push((first, last)),
            }
        }
        set
    }

    /// The positions of the true entries.
    pub fn from_table(table: &BooleanBuffer) -> Self {
        Self::from_ranges(table.set_slices().map(|(start, end)| (start as u128, end as u128)))
    }

    /// The ranges that overlap `low..=high`.
    pub fn overlapping(&self, low: u64, high: u64) -> &[(u64, u64)] {
        let from = &self.ranges[self.ranges.partition_point(|range| range.1 < low)..];
        &from[..from.partition_point(|range| range.0 <= high)]
    }

    fn table(&self, last: u64) -> Vec<bool> {
        let mut table = vec![false; last as usize + 1];
        for &(low, high) in self.overlapping(0, last) {
            table[low as usize..=high.min(last) as usize].fill(true);
        }
        table
    }
}

impl Column {
    /// Removes from `mask` the rows whose code is not in `set`. A block is read only if its bounds
    /// lie neither wholly inside the set nor wholly outside.
    pub fn keep(&self, set: &CodeSet, mask: &mut Mask) {
        let last = self.domain().last;
        match (self.valid(), set.overlapping(0, last)) {
            (Some(valid), [(0, 0)]) => return mask.subtract(valid),
            (Some(valid), &[(1, end)]) if end >= last => return mask.intersect(valid),
            _ => {}
        }
        let mut table = None;
        for (block, words) in mask.words.chunks_mut(BLOCK_WORDS).enumerate() {
            let (low, high) = self.block_bounds[block];
            match set.overlapping(low, high) {
                [] => words.fill(0),
                &[(first, last)] if first <= low && high <= last => {}
                _ if is_clear(words) => {}
                ranges => each_width!(Lanes, self.block(block), lanes => {
                    if ranges.len() * size_of_val(&lanes[0]) <= MAX_COMPARED_BYTES {
                        vectorized!(simd => keep_ranges(simd, lanes, ranges, high, words))
                    } else if last <= MAX_TABLE_CODE {
                        let table = table.get_or_insert_with(|| set.table(last));
                        keep_each(lanes, words, |code| table[code as usize])
                    } else {
                        keep_each(lanes, words, |code| !set.overlapping(code, code).is_empty())
                    }
                }),
            }
        }
    }

    /// Removes from `mask` the rows whose code is outside `low..=high` or fails `test`.
    pub(crate) fn keep_tested(
        &self,
        (low, high): (u64, u64),
        mask: &mut Mask,
        test: impl Fn(u64) -> bool + Copy,
    ) {
        for (block, words) in mask.words.chunks_mut(BLOCK_WORDS).enumerate() {
            let bounds = self.block_bounds[block];
            if bounds.1 < low || high < bounds.0 {
                words.fill(0);
            } else {
                each_width!(Lanes, self.block(block), lanes => keep_each(lanes, words, test));
            }
        }
    }

    /// Removes from `mask` the rows whose code has a false entry in `table`.
    pub fn keep_entries(&self, table: &BooleanBuffer, mask: &mut Mask) {
        if table.set_slices().nth(MAX_COMPARED_BYTES).is_none() {
            return self.keep(&CodeSet::from_table(table), mask);
        }
        // Bytes are faster to look up, while they are few enough to stay in the CPU's caches.
        if table.len() <= MAX_BYTE_TABLE.min(mask.count()) {
            let table = Vec::from_iter(table);
            return self.keep_tested((0, u64::MAX), mask, |code| table[code as usize]);
        }
        let (bits, offset) = (table.values(), table.offset());
        self.keep_tested((0, u64::MAX), mask, |code| get_bit(bits, offset + code as usize));
    }
}

impl Column {
    /// The `n`th greatest, or least, code among the rows of `mask` that are not NULL.
    pub fn nth_best(&self, n: usize, greatest: bool, mask: &Mask) -> Option<u64> {
        let rank = |code: u64| if greatest { !code } else { code };
        let mut blocks = Vec::from_iter(self.block_bounds.iter().enumerate());
        blocks.sort_by_key(|(_, (low, high))| rank(*low).min(rank(*high)));
        let mut wanted = (u64::from(self.domain().nullable), u64::MAX);
        let (mut ranks, mut nth) = (Vec::new(), None);
        for (block, &(low, high)) in blocks {
            let range = (low.max(wanted.0), high.min(wanted.1));
            let cannot_raise = range.0 > range.1 || nth == Some(if greatest { high } else { low });
            if cannot_raise || is_clear(mask.block(block)) {
                continue;
            }
            let mut words = mask.block(block).to_vec();
            each_width!(Lanes, self.block(block), lanes => {
                vectorized!(simd => keep_ranges(simd, lanes, &[range], high, &mut words));
                for (&word, rows) in words.iter().zip(lanes.chunks(64)) {
                    ranks.extend(set_bits(word).map(|bit| rank(rows[bit].index() as u64)));
                }
            });
            // Selecting only once the ranks have doubled keeps a large `n` linear.
            if ranks.len() >= 2 * n {
                let code = rank(keep_least(&mut ranks, n)?);
                nth = Some(code);
                wanted = if greatest { (code, wanted.1) } else { (wanted.0, code) };
            }
        }
        keep_least(&mut ranks, n).map(rank)
    }
}

/// Keeps the `n` least, and returns the greatest of them.
fn keep_least(ranks: &mut Vec<u64>, n: usize) -> Option<u64> {
    let last = n.checked_sub(1).filter(|&last| last < ranks.len())?;
    let nth = *ranks.select_nth_unstable(last).1;
    ranks.truncate(n);
    Some(nth)
}

impl Program {
    /// The least and greatest code of a 64-bit node among the rows of `mask`, if it has any.
    pub(crate) fn extremes(&self, node: usize, mask: &Mask) -> Option<[u64; 2]> {
        let (mut low, mut high) = (u64::MAX, 0);
        let mut evaluator = Evaluator::new(self);
        for (block, words) in mask.words.chunks(BLOCK_WORDS).enumerate() {
            let count = count_ones(words);
            if count > 0 {
                evaluator.start_compacted(block, words, count);
                evaluator.compute(node);
                let codes = &evaluator.lanes(node).float_bits()[..count];
                let block = bounds(codes);
                (low, high) = (low.min(block.0), high.max(block.1));
            }
        }
        (low <= high).then_some([low, high])
    }

    /// Removes from `mask` most of the rows that `n` others beat, by a greater or lesser `value`.
    /// Returns whether it set such a bar, which takes twice as many rows.
    pub fn keep_best(&self, value: Int, n: usize, greatest: bool, mask: &mut Mask) -> bool {
        let greatest = greatest == (value.step > 0);
        let rank = |code: u64| if greatest { !code } else { code };
        let (mut evaluator, mut ranks, mut wanted) = (Evaluator::new(self), Vec::new(), None);
        for (block, words) in mask.words.chunks_mut(BLOCK_WORDS).enumerate() {
            if is_clear(words) {
                continue;
            }
            evaluator.start(block, words.len() * 64);
            evaluator.compute(value.node);
            each_width!(Lanes, evaluator.lanes(value.node), lanes => {
                let narrow = |wanted, words: &mut [u64]| vectorized!(simd => keep_ranges(simd, lanes, &[wanted], value.last, words));
                wanted.inspect(|&wanted| narrow(wanted, words));
                for (&word, rows) in words.iter().zip(lanes.chunks(64)) {
                    ranks.extend(set_bits(word).map(|bit| rank(rows[bit].index() as u64)));
                }
                if let Some(nth) = (ranks.len() >= 2 * n).then(|| keep_least(&mut ranks, n)).flatten() {
                    narrow(*wanted.insert(if greatest { (rank(nth), u64::MAX) } else { (0, nth) }), words);
                }
            });
        }
        wanted.is_some()
    }

    /// Removes from `mask` the rows where `value` is in none of the inclusive, ascending `ranges`.
    pub fn keep(&self, value: Int, ranges: &[(i128, i128)], mask: &mut Mask) {
        let mut codes =
            Vec::from_iter(ranges.iter().map(|&(low, high)| value.codes_between(low, high)));
        codes.sort_unstable();
        let set = CodeSet::from_ranges(codes);
        let mut evaluator = Evaluator::new(self);
        for (block, words) in mask.words.chunks_mut(BLOCK_WORDS).enumerate() {
            if !is_clear(words) {
                evaluator.start(block, words.len() * 64);
                evaluator.compute(value.node);
                each_width!(Lanes, evaluator.lanes(value.node), lanes => {
                    vectorized!(simd => keep_ranges(simd, lanes, &set.ranges, value.last, words))
                });
            }
        }
    }
}

/// No code exceeds `last`, and no range begins above it.
#[inline(always)]
fn keep_ranges<S: Simd, L: Lane>(
    simd: S,
    lanes: &[L],
    ranges: &[(u64, u64)],
    last: u64,
    words: &mut [u64],
) {
    if let &[(low, high)] = ranges {
        for (word, rows) in words.iter_mut().zip(lanes.as_chunks::<64>().0) {
            *word &= in_range(simd, rows, low, high.min(last));
        }
        return;
    }
    for (word, rows) in words.iter_mut().zip(lanes.as_chunks::<64>().0) {
        let mut any = 0;
        for &(low, high) in ranges {
            any |= in_range(simd, rows, low, high.min(last));
        }
        *word &= any;
    }
}

/// A bit for each of 64 codes: whether it is in `low..=high`.
#[inline(always)]
pub(crate) fn in_range<S: Simd, L: Lane>(simd: S, rows: &[L; 64], low: u64, high: u64) -> u64 {
    let lanes = L::Vector::<S>::LEN;
    let mut bits = 0;
    prefetch_next_block(rows);
    for first in (0..64).step_by(lanes) {
        // Codes below `low` wrap around to large ones, so one comparison tests both ends.
        let offsets = L::Vector::<S>::from_slice(simd, &rows[first..first + lanes]) - L::wrap(low);
        bits |= offsets.simd_le(L::wrap(high - low)).to_bitmask() << first;
    }
    bits
}

fn keep_each<L: Lane>(lanes: &[L], words: &mut [u64], test: impl Fn(u64) -> bool) {
    // With more of a word's rows than this, testing all beats finding each.
    const MAX_PICKED_ROWS: u32 = 24;
    vectorized!(simd => {
        for (word, rows) in words.iter_mut().zip(lanes.as_chunks::<64>().0) {
            prefetch_next_block(rows);
            if word.count_ones() > MAX_PICKED_ROWS {
                let mut flags = [0; 64];
                for (flag, &code) in flags.iter_mut().zip(rows) {
                    *flag = u8::from(test(code.into()));
                }
                *word &= u8x64::from_slice(simd, &flags).simd_eq(1).to_bitmask();
            } else {
                let mut kept = 0;
                for bit in set_bits(*word) {
                    kept |= u64::from(test(rows[bit % 64].into())) << bit;
                }
                *word = kept;
            }
        }
    })
}
