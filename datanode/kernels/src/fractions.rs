//! Doubles that were written with a few decimals, kept as the integers of their digits.

use std::borrow::Cow;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::Float64Type;

use crate::encode::integers;
use crate::lanes::{Codes, Lane, each_width};
use crate::simd::vectorized;
use crate::{BLOCK_ROWS, Column, Domain, Values};

const DENOMINATORS: [f64; 7] = [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6];
/// Fewer doubles are left as they are, so that a small table's sums round as its users expect.
const MIN_ROWS: usize = 1024;

/// A code stands for `(base + step * code) / denominator`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fractions {
    pub base: i64,
    pub step: i64,
    pub denominator: f64,
    /// The code of minus zero, which rounding leaves in signed data. Those above it count one less.
    pub minus_zero: Option<u64>,
}

impl Fractions {
    /// Numerators are smaller than this in magnitude.
    pub const MAX_NUMERATOR: i64 = 1 << 48;

    #[inline(always)]
    pub fn value(&self, code: u64) -> f64 {
        let steps = code - u64::from(self.minus_zero.is_some_and(|zero| code > zero));
        let value = (self.base + self.step * steps as i64) as f64 / self.denominator;
        if self.minus_zero == Some(code) { -0.0 } else { value }
    }
}

/// `None` unless every value is the double nearest to a short decimal, in a narrow range.
pub(crate) fn encode(array: &ArrayRef) -> Option<Column> {
    let floats = array.as_primitive_opt::<Float64Type>().filter(|_| array.len() >= MIN_ROWS)?;
    let mut values = Cow::from(&**floats.values());
    if let Some(nulls) = array.nulls() {
        (!nulls.inner()).set_indices().for_each(|row| values.to_mut()[row] = 0.0);
    }
    let mut numerators = Vec::with_capacity(values.len());
    let denominator = DENOMINATORS.into_iter().find(|&denominator| {
        numerators.clear();
        values.chunks(BLOCK_ROWS).all(|block| {
            let start = numerators.len();
            numerators.resize(start + block.len(), 0);
            scale_exactly(block, denominator, &mut numerators[start..])
        })
    })?;
    let mut column =
        integers(array, &numerators).filter(|column| column.domain.last < u32::MAX.into())?;
    let Values::Steps { base, step } = column.domain.values else { return None };
    let fractions =
        Fractions { base: base as i64, step: step as i64, denominator, minus_zero: None };
    let is_minus_zero = |value: &f64| value.to_bits() == (-0f64).to_bits();
    if base > 0 || !values.iter().any(is_minus_zero) {
        column.domain.values = Values::Fractions(fractions);
        return Some(column);
    }
    let zero = (-fractions.base / fractions.step) as u64;
    let codes = each_width!(Codes, &column.codes, lanes => {
        let moved = |(code, value)| Lane::index(code) as u32 + u32::from(Lane::index(code) as u64 >= zero && !is_minus_zero(value));
        Vec::from_iter(lanes.iter().copied().zip(values.iter()).map(moved))
    });
    let values = Values::Fractions(Fractions { minus_zero: Some(zero), ..fractions });
    Some(Column::new(
        Domain { values, last: column.domain.last + 1, ..column.domain },
        &codes,
        None,
        u64::from,
    ))
}

/// Whether each of the `numerators`, divided by `denominator`, gives its value back.
fn scale_exactly(values: &[f64], denominator: f64, numerators: &mut [i64]) -> bool {
    // Adding this rounds a double, and leaves the integer in its low bits.
    const ROUNDER: f64 = (3u64 << 51) as f64;
    vectorized!(_ => {
        let mut exact = true;
        for (&value, numerator) in values.iter().zip(&mut *numerators) {
            let shifted = value * denominator + ROUNDER;
            let whole = shifted - ROUNDER;
            *numerator = shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i64;
            exact &= (whole / denominator == value) & (whole.abs() < Fractions::MAX_NUMERATOR as f64);
        }
        exact
    })
}
