//! Updates each row's group in turn: the loops for more than a handful of groups.

use crate::filter::STREAM_AHEAD_BYTES;
use crate::lanes::Lane;
use crate::simd::{prefetch, vectorized};

/// One word of every group in a table.
pub(crate) struct Cells<'a> {
    /// Begins at the word of slot 0.
    pub words: &'a mut [u64],
    pub words_per_group: usize,
}

/// A table of more words than this misses the CPU's second cache, so its groups are prefetched.
const CACHED_WORDS: usize = 1 << 17;
const GROUPS_AHEAD: usize = 32;
/// Rows between two prefetches of the input, and in one unrolled loop.
const PIECE: usize = 16;

impl Cells<'_> {
    /// Calls `update` with the table, the index of each row's word, and its value.
    #[inline(always)]
    fn for_each<K: Lane, V: Lane>(
        self,
        slots: &[K],
        values: &[V],
        mut update: impl FnMut(&mut [u64], usize, V),
    ) {
        let Self { words, words_per_group } = self;
        let values = &values[..slots.len()];
        let ((slot_pieces, slot_rest), (value_pieces, value_rest)) =
            (slots.as_chunks::<PIECE>(), values.as_chunks::<PIECE>());
        for (piece, (piece_slots, values)) in slot_pieces.iter().zip(value_pieces).enumerate() {
            prefetch(piece_slots, STREAM_AHEAD_BYTES / size_of::<K>());
            prefetch(values, STREAM_AHEAD_BYTES / size_of::<V>());
            if words.len() > CACHED_WORDS
                && let Some(ahead) = slot_pieces.get(piece + GROUPS_AHEAD / PIECE)
            {
                for slot in ahead {
                    prefetch(words, slot.index() * words_per_group);
                }
            }
            for (slot, &value) in piece_slots.iter().zip(values) {
                update(words, slot.index() * words_per_group, value);
            }
        }
        for (slot, &value) in slot_rest.iter().zip(value_rest) {
            update(words, slot.index() * words_per_group, value);
        }
    }

    /// Adds `value * step + base`. A sum that would pass 2^64 is not stored: its index, the word
    /// and the addend go to `overflows`, and the word starts again from zero.
    #[inline(never)]
    pub(crate) fn add<K: Lane, V: Lane>(
        self,
        slots: &[K],
        values: &[V],
        (step, base): (u64, u64),
        overflows: &mut Vec<(usize, u64, u64)>,
    ) {
        #[cold]
        #[inline(never)]
        fn overflow(
            overflows: &mut Vec<(usize, u64, u64)>,
            index: usize,
            word: &mut u64,
            addend: u64,
        ) {
            overflows.push((index, std::mem::take(word).wrapping_sub(addend), addend));
        }
        self.for_each(slots, values, |words, index, value| {
            let addend = value.into().wrapping_mul(step).wrapping_add(base);
            let word = &mut words[index];
            let overflowed;
            (*word, overflowed) = word.overflowing_add(addend);
            if overflowed {
                overflow(overflows, index, word, addend);
            }
        });
    }

    /// Keeps the greatest `value * step + base`.
    #[inline(never)]
    pub(crate) fn max<K: Lane, V: Lane>(self, slots: &[K], values: &[V], (step, base): (u64, u64)) {
        self.for_each(slots, values, |words, index, value| {
            words[index] = words[index].max(value.into().wrapping_mul(step).wrapping_add(base));
        });
    }

    #[inline(never)]
    pub(crate) fn add_floats<K: Lane>(self, slots: &[K], bits: &[u64]) {
        self.for_each(slots, bits, |words, index, bits| {
            words[index] = (f64::from_bits(words[index]) + f64::from_bits(bits)).to_bits();
        });
    }

    /// Keeps four words for each group: the count of flagged rows, a centre, and the sums of the
    /// deviations from it and of their squares. The centre moves to the mean whenever the count
    /// doubles, which is as stable as Welford's method without its division for every row.
    #[inline(never)]
    pub(crate) fn add_moments<K: Lane>(self, slots: &[K], bits: &[u64], flags: &[u8]) {
        for ((slot, &bits), _) in slots.iter().zip(bits).zip(flags).filter(|(_, flag)| **flag != 0)
        {
            let words = &mut self.words[slot.index() * self.words_per_group..][..4];
            let count = words[0] + 1;
            let [mut centre, mut sum, mut squares] =
                [words[1], words[2], words[3]].map(f64::from_bits);
            if count == 1 {
                centre = f64::from_bits(bits);
            }
            let deviation = f64::from_bits(bits) - centre;
            sum += deviation;
            squares += deviation * deviation;
            if count.is_power_of_two() {
                let moved = (centre + sum / count as f64) - centre;
                squares += moved * (count as f64 * moved - 2.0 * sum);
                sum -= count as f64 * moved;
                centre += moved;
            }
            words.copy_from_slice(&[count, centre.to_bits(), sum.to_bits(), squares.to_bits()]);
        }
    }
}

/// Sets the bit `first + position` for each position.
pub(crate) fn set_bits<L: Lane>(bitmap: &mut [u64], first: usize, positions: &[L]) {
    vectorized!(_ => {
        for position in positions {
            let bit = first + position.index();
            bitmap[bit / 64] |= 1 << (bit % 64);
        }
    })
}
