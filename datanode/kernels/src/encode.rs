//! Chooses each column's encoding.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal64Array};
use arrow::datatypes::{ArrowNativeType, DataType};
use arrow::error::ArrowError;

use crate::column::extremes;
use crate::dictionary::Dictionary;
use crate::domain::each_integer_type;
use crate::simd::vectorized;
use crate::{BLOCK_ROWS, Column, Domain, Values, float_code, fractions};

/// A dictionary of numbers pays only while its codes are much narrower than the numbers.
const MAX_NUMBER_ENTRIES: usize = u16::MAX as usize;

impl Column {
    /// Encodes an array of any type. It must have fewer than 2^32 rows.
    pub fn encode(array: &ArrayRef) -> Result<Self, ArrowError> {
        let data_type = array.data_type();
        if let Some(fractions) = fractions::encode(array) {
            return match fractions.domain().last > u16::MAX.into() {
                true => fractions.with_dictionary(u8::MAX.into()),
                false => Ok(fractions),
            };
        }
        if let Some(numbers) = Self::encode_numbers(array) {
            return match data_type.is_floating() || numbers.is_scattered() {
                true => numbers.with_dictionary(MAX_NUMBER_ENTRIES.min(array.len() / 2)),
                false => Ok(numbers),
            };
        }
        let is_integer = each_integer_type!(data_type, _T => true, _ => false);
        if is_integer || matches!(data_type, DataType::Utf8 | DataType::Binary) {
            return Ok(Dictionary::of(array)?.into_column());
        }
        let values = Values::Unordered(Arc::clone(array));
        let last = array.len().saturating_sub(1) as u64;
        let domain = Domain { nullable: false, ..domain(array, values, last) };
        Ok(Self::new(domain, &Vec::from_iter(0..array.len() as u32), None, u64::from))
    }

    /// Encodes numbers without a dictionary. `None` for other types, and for integers that range,
    /// with NULL, over more than 64 bits.
    pub fn encode_numbers(array: &ArrayRef) -> Option<Self> {
        each_integer_type!(array.data_type(), T => {
            integers(array, array.as_primitive::<T>().values())
        }, _ => match array.data_type() {
            Boolean => integers(array, &Vec::from_iter(array.as_boolean().values().iter().map(u8::from))),
            Float32 => Some(floats(array, array.as_primitive::<Float32Type>().values())),
            Float64 => Some(floats(array, array.as_primitive::<Float64Type>().values())),
            _ => None,
        })
    }

    /// The column that their 128-bit form would give, for half the work.
    pub fn encode_decimals(decimals: &Decimal64Array) -> Option<Self> {
        let mut column = integers(&(Arc::new(decimals.clone()) as ArrayRef), decimals.values())?;
        column.domain.data_type = DataType::Decimal128(decimals.precision(), decimals.scale());
        Some(column)
    }

    /// Whether the values are identifiers too far apart to index an array, as they can once they
    /// have a dictionary. Amounts and times are computed with, which wants offsets.
    pub fn is_scattered(&self) -> bool {
        let Domain { data_type, last, .. } = self.domain();
        data_type.is_integer() && *last > (4 * self.rows() as u64).max(u16::MAX.into())
    }
}

pub(crate) fn widen(value: impl Into<i128>) -> i128 {
    value.into()
}

fn domain(array: &ArrayRef, values: Values, last: u64) -> Domain {
    Domain { data_type: array.data_type().clone(), values, nullable: array.null_count() > 0, last }
}

pub(crate) fn integers<N: ArrowNativeType + Ord + Into<i128>>(
    array: &ArrayRef,
    values: &[N],
) -> Option<Column> {
    let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
    let mut values = Cow::from(values);
    if let Some(nulls) = nulls {
        // A NULL's place holds anything, which must not widen the range.
        let (stand_in, values) =
            (nulls.valid_indices().next().map(|row| values[row]), values.to_mut());
        (!nulls.inner()).set_indices().for_each(|row| values[row] = stand_in.unwrap_or_default());
    }
    let [min, max] = extremes(&values).unwrap_or_default().map(widen);
    let first_code = u64::from(nulls.is_some());
    let span =
        u64::try_from(max.abs_diff(min)).ok().filter(|&span| span <= u64::MAX - first_code)?;
    let offset = move |value: N| (widen(value) as u64).wrapping_sub(min as u64);
    let step = Step::common(&values, offset, span.max(1));
    let base = min.wrapping_sub(i128::from(first_code * step.size));
    let domain =
        domain(array, Values::Steps { base, step: step.size }, span / step.size + first_code);
    Some(Column::new(domain, &values, nulls, move |value| {
        first_code + step.quotient(offset(value))
    }))
}

fn floats<F: Copy + Into<f64>>(array: &ArrayRef, values: &[F]) -> Column {
    let code = |value: F| float_code(value.into());
    Column::new(domain(array, Values::Floats, u64::MAX), values, array.nulls(), code)
}

/// Divides its multiples by a multiplication, which unlike a division works in vectors.
#[derive(Clone, Copy)]
struct Step {
    size: u64,
    /// Of the size's odd part, modulo 2^64.
    inverse: u64,
    twos: u32,
}

impl Step {
    fn new(size: u64) -> Self {
        let (twos, odd) = (size.trailing_zeros(), size >> size.trailing_zeros());
        // Newton's method, which doubles the bits that are right.
        let refine = |guess: u64, _| guess.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(guess)));
        Self { size, inverse: (0..5).fold(odd, refine), twos }
    }

    /// The greatest divisor of `span` that divides every offset.
    fn common<N: Copy>(values: &[N], offset: impl Fn(N) -> u64 + Copy, span: u64) -> Self {
        let mut step = Self::new(span);
        for block in values.chunks(BLOCK_ROWS) {
            let limit = |step: Self| u64::MAX / step.size;
            let greatest = |step: Self| {
                vectorized!(_ => {
                    let mut greatest = 0;
                    for &value in block {
                        greatest = step.quotient(offset(value)).max(greatest);
                    }
                    greatest
                })
            };
            while step.size > 1 && greatest(step) > limit(step) {
                let misfit =
                    block.iter().map(|&value| offset(value)).find(|offset| offset % step.size != 0);
                step = Self::new(gcd(misfit.unwrap_or(1).into(), step.size.into()) as u64);
            }
        }
        step
    }

    /// Above `u64::MAX / size` for a number that is no multiple.
    #[inline(always)]
    fn quotient(self, multiple: u64) -> u64 {
        multiple.wrapping_mul(self.inverse).rotate_right(self.twos)
    }
}

pub(crate) fn gcd(mut a: u128, mut b: u128) -> u128 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}
