//! Reduces the masked rows of a block to one number, a vector at a time. With a handful of groups,
//! one such pass for each group beats adding row by row.

use fearless_simd::{f64x8, prelude::*, u8x64};

use crate::filter::in_range;
use crate::lanes::Lane;
use crate::simd::{prefetch_next_block, vectorized};
use crate::{BLOCK_ROWS, Moments};

/// Writes to `out` the rows of `words` that hold `code`, and counts them.
pub(crate) fn rows_with_code<L: Lane>(
    lanes: &[L],
    code: u64,
    words: &[u64],
    out: &mut [u64],
) -> usize {
    vectorized!(simd => {
        let (code, mut count) = (code, 0);
        for ((rows, word), out) in lanes.as_chunks::<64>().0.iter().zip(words).zip(out) {
            *out = word & in_range(simd, rows, code, code);
            count += out.count_ones() as usize;
        }
        count
    })
}

/// Folds `state` over the vectors of `lanes`, in which the rows outside `words` read as `filler`.
#[inline(always)]
fn fold<S: Simd, L: Lane, T>(
    simd: S,
    lanes: &[L],
    words: &[u64],
    filler: L,
    mut state: T,
    step: impl Fn(T, L::Vector<S>) -> T,
) -> T {
    let width = L::Vector::<S>::LEN;
    let filler = L::Vector::<S>::splat(simd, filler);
    for (&word, rows) in words.iter().zip(lanes.as_chunks::<64>().0) {
        prefetch_next_block(rows);
        for first in (0..64).step_by(width) {
            let mask = <L::Vector<S> as SimdBase<S>>::Mask::from_bitmask(simd, word >> first);
            let vector = L::Vector::<S>::from_slice(simd, &rows[first..first + width]);
            state = step(state, mask.select(vector, filler));
        }
    }
    state
}

#[inline(always)]
fn sum_lanes<S: Simd, L: Lane>(vector: L::Vector<S>) -> u64 {
    let mut sum = 0;
    for &lane in vector.as_slice() {
        sum += lane.into();
    }
    sum
}

/// The sum of the codes in `words`, none of which exceeds `last`.
pub(crate) fn sum<L: Lane>(lanes: &[L], last: u64, words: &[u64]) -> u128 {
    vectorized!(simd => sum_vectors(simd, lanes, last, words))
}

#[inline(always)]
fn sum_vectors<S: Simd, L: Lane>(simd: S, lanes: &[L], last: u64, words: &[u64]) -> u128 {
    let adds_per_lane = BLOCK_ROWS / L::Vector::<S>::LEN;
    if last < (L::wrap(u64::MAX).into() / adds_per_lane as u64).min(u64::MAX / BLOCK_ROWS as u64) {
        let zero = L::Vector::<S>::splat(simd, L::ZERO);
        return sum_lanes::<S, L>(fold(
            simd,
            lanes,
            words,
            L::ZERO,
            zero,
            #[inline(always)]
            |sum, codes| sum + codes,
        ))
        .into();
    }
    // Read as wider lanes, the upper halves add up without overflow. The lower halves' sum is what
    // then remains of the wrapped sum of the whole lanes.
    let half = 4 * size_of::<L::Wider>() as u32;
    let zero = <L::Wider as Lane>::Vector::<S>::splat(simd, Lane::wrap(0));
    let (wrapped, upper) = fold(
        simd,
        lanes,
        words,
        L::ZERO,
        (zero, zero),
        #[inline(always)]
        |(wrapped, upper), codes| {
            let bytes: u8x64<S> = codes.to_bytes();
            let pairs = <L::Wider as Lane>::Vector::<S>::from_bytes(bytes);
            (wrapped + pairs, upper + (pairs >> half))
        },
    );
    let lower = sum_lanes::<S, L::Wider>(wrapped - (upper << half));
    let upper = u128::from(sum_lanes::<S, L::Wider>(upper));
    u128::from(lower) + if size_of::<L>() == 8 { upper << half } else { upper }
}

/// The greatest code in `words`, or else the least.
pub(crate) fn extreme<L: Lane>(lanes: &[L], greatest: bool, words: &[u64]) -> u64 {
    vectorized!(simd => extreme_of_vectors(simd, lanes, greatest, words))
}

#[inline(always)]
fn extreme_of_vectors<S: Simd, L: Lane>(
    simd: S,
    lanes: &[L],
    greatest: bool,
    words: &[u64],
) -> u64 {
    let filler = L::wrap(if greatest { 0 } else { u64::MAX });
    let start = L::Vector::<S>::splat(simd, filler);
    match greatest {
        true => fold(
            simd,
            lanes,
            words,
            filler,
            start,
            #[inline(always)]
            |best, codes| best.max(codes),
        )
        .reduce_max(),
        false => fold(
            simd,
            lanes,
            words,
            filler,
            start,
            #[inline(always)]
            |best, codes| best.min(codes),
        )
        .reduce_min(),
    }
    .into()
}

pub(crate) fn sum_floats(bits: &[u64], words: &[u64]) -> f64 {
    vectorized!(simd => sum_terms(simd, bits, words, 0.0, #[inline(always)] |floats| floats))
}

/// Of the `count` rows in `words`.
pub(crate) fn moments(bits: &[u64], words: &[u64], count: usize) -> Moments {
    // Deviations from one of the values are exact where the values are close, unlike their sum.
    let first = words
        .iter()
        .position(|&word| word != 0)
        .map_or(0, |word| word * 64 + words[word].trailing_zeros() as usize);
    let first = f64::from_bits(bits[first]);
    let mean = first
        + vectorized!(simd => sum_terms(simd, bits, words, first, #[inline(always)] |floats| floats - first))
            / count as f64;
    let squares = vectorized!(simd => sum_terms(simd, bits, words, mean, #[inline(always)] |floats| (floats - mean) * (floats - mean)));
    Moments { count: count as u64, mean, squares }
}

/// `term` must make zero of `filler`.
#[inline(always)]
fn sum_terms<S: Simd>(
    simd: S,
    bits: &[u64],
    words: &[u64],
    filler: f64,
    term: impl Fn(f64x8<S>) -> f64x8<S>,
) -> f64 {
    // Four sums in rotation, because an addition takes four times as long to finish as to start.
    let sums = [f64x8::splat(simd, 0.0); 4];
    let [a, b, c, d] = fold(
        simd,
        bits,
        words,
        filler.to_bits(),
        sums,
        #[inline(always)]
        |[a, b, c, d], bits| [b, c, d, a + term(f64x8::from_bits(bits))],
    );
    (a + b + c + d).reduce_sum()
}
