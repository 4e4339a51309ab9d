//! Updates each row's group in turn: the loops for more than a handful of groups.

use std::ops::Range;

use crate::Moments;
use crate::lanes::Lane;
use crate::simd::{prefetch, prefetch_next_block, vectorized};

/// One word of every group in a table.
pub(crate) struct Cells<'a> {
    /// Begins at the word of slot 0, and has fewer than 2^32 words.
    pub words: &'a mut [u64],
    pub words_per_group: usize,
    /// Those to add, from a multiple of 64.
    pub rows: Range<usize>,
}

/// A table of more words than this misses the CPU's second cache, so its groups are prefetched.
const CACHED_WORDS: usize = 1 << 17;
const PIECE: usize = 64;

impl Cells<'_> {
    /// Calls `update` with each row's word, its index, and `value * step + base`. The multiplications
    /// are done a piece ahead in vectors, which leaves five instructions for each row.
    #[inline(always)]
    fn for_each<K: Lane, V: Lane>(
        self,
        slots: &[K],
        values: &[V],
        (step, base): (u64, u64),
        mut update: impl FnMut(&mut u64, usize, u64),
    ) {
        let Self { words, words_per_group, rows } = self;
        let index = |slot: K| (slot.into() as u32).wrapping_mul(words_per_group as u32);
        let amount = |value: V| value.into().wrapping_mul(step).wrapping_add(base);
        let (slot_pieces, value_pieces) =
            (slots.as_chunks::<PIECE>().0, values.as_chunks::<PIECE>().0);
        let (pieces, rest) =
            (rows.start / PIECE..rows.end / PIECE, rows.end / PIECE * PIECE..rows.end);
        vectorized!(_ => {
            let words = &mut *words;
            let (mut indices, mut amounts) = ([0; PIECE], [0; PIECE]);
            for piece in pieces.clone() {
                let (slots, values) = (&slot_pieces[piece], &value_pieces[piece]);
                prefetch_next_block(slots);
                prefetch_next_block(values);
                for row in 0..PIECE {
                    (indices[row], amounts[row]) = (index(slots[row]), amount(values[row]));
                }
                let ahead = slot_pieces.get(piece + 1).filter(|_| words.len() > CACHED_WORDS);
                for first in (0..PIECE).step_by(4) {
                    if let Some(ahead) = ahead {
                        for &slot in &ahead[first..first + 4] {
                            prefetch(words, index(slot) as usize);
                        }
                    }
                    // Spelled out, because the compiler will not unroll a loop with a call in it.
                    update(&mut words[indices[first] as usize], indices[first] as usize, amounts[first]);
                    update(&mut words[indices[first + 1] as usize], indices[first + 1] as usize, amounts[first + 1]);
                    update(&mut words[indices[first + 2] as usize], indices[first + 2] as usize, amounts[first + 2]);
                    update(&mut words[indices[first + 3] as usize], indices[first + 3] as usize, amounts[first + 3]);
                }
            }
        });
        for (&slot, &value) in slots[rest.clone()].iter().zip(&values[rest]) {
            update(&mut words[index(slot) as usize], index(slot) as usize, amount(value));
        }
    }

    /// Adds `value * step + base`. A sum that would pass 2^64 is not stored: its index, the word
    /// and the addend go to `overflows`, and the word starts again from zero.
    pub(crate) fn add<K: Lane, V: Lane>(
        self,
        slots: &[K],
        values: &[V],
        scale: (u64, u64),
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
        self.for_each(
            slots,
            values,
            scale,
            #[inline(always)]
            |word, index, addend| {
                let overflowed;
                (*word, overflowed) = word.overflowing_add(addend);
                if overflowed {
                    overflow(overflows, index, word, addend);
                }
            },
        );
    }

    /// Keeps the greatest `value * step + base`.
    pub(crate) fn max<K: Lane, V: Lane>(self, slots: &[K], values: &[V], scale: (u64, u64)) {
        // In a table this small a group has many rows, few of which raise it, so the branch is foreseen.
        if self.words.len() <= 2 * CACHED_WORDS {
            return self.for_each(
                slots,
                values,
                scale,
                #[inline(always)]
                |word, _, value| {
                    if value > *word {
                        *word = value
                    }
                },
            );
        }
        self.for_each(
            slots,
            values,
            scale,
            #[inline(always)]
            |word, _, value| *word = value.max(*word),
        );
    }

    pub(crate) fn add_floats<K: Lane>(self, slots: &[K], bits: &[u64]) {
        self.for_each(
            slots,
            bits,
            (1, 0),
            #[inline(always)]
            |word, _, bits| *word = (f64::from_bits(*word) + f64::from_bits(bits)).to_bits(),
        );
    }

    pub(crate) fn add_moments<K: Lane>(self, slots: &[K], bits: &[u64], flags: &[u8]) {
        let Self { words, words_per_group, rows } = self;
        let flagged = bits[rows.clone()].iter().zip(&flags[rows.clone()]);
        for (slot, (&bits, _)) in
            slots[rows].iter().zip(flagged).filter(|(_, (_, flag))| **flag != 0)
        {
            Moments::add_one(&mut words[slot.index() * words_per_group..], f64::from_bits(bits));
        }
    }
}

/// Sets the bit `first + position` for each position.
pub(crate) fn set_bits<L: Lane>(bitmap: &mut [u64], first: usize, positions: &[L]) {
    vectorized!(_ => {
        let (bitmap, first) = (&mut *bitmap, first);
        for position in positions {
            let bit = first + position.index();
            bitmap[bit / 64] |= 1 << (bit % 64);
        }
    })
}
