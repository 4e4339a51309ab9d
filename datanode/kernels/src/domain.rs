//! What codes stand for, and the way back from codes to Arrow values.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float32Array, Float64Array, PrimitiveArray,
    StringArray, UInt64Array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::take;
use arrow::datatypes::DataType;
use arrow::error::ArrowError;

use crate::Fractions;
use crate::simd::prefetch;

/// The meaning of the codes `0..=last`.
#[derive(Clone, Debug, PartialEq)]
pub struct Domain {
    pub data_type: DataType,
    pub values: Values,
    /// Code 0 is NULL. Sorting lowest, it needs no mask of its own in a filter or a key.
    pub nullable: bool,
    pub last: u64,
}

#[derive(Clone, Debug)]
pub enum Values {
    /// `base + step * code`: booleans, integers, decimals, dates and times.
    Steps {
        base: i128,
        step: u64,
    },
    Fractions(Fractions),
    /// See [`float_code`].
    Floats,
    /// The entry at the code's position. Entries are distinct and ascending.
    Dictionary(ArrayRef),
    /// The value at the code's position, for types that the kernels cannot order. Values may
    /// repeat or be NULL.
    Unordered(ArrayRef),
}

impl PartialEq for Values {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Steps { base, step }, Self::Steps { base: b, step: s }) => {
                (base, step) == (b, s)
            }
            (Self::Fractions(a), Self::Fractions(b)) => a == b,
            (Self::Floats, Self::Floats) => true,
            (Self::Dictionary(a), Self::Dictionary(b)) => Arc::ptr_eq(a, b) || a == b,
            (Self::Unordered(a), Self::Unordered(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }
}

/// Expands `$body` with `$arrow` as the Arrow type of an integer-like `$data_type`.
macro_rules! each_integer_type {
    ($data_type:expr, $arrow:ident => $body:expr, _ => $other:expr) => {{
        use arrow::datatypes::{DataType::*, TimeUnit::*, *};
        each_integer_type!(@match $data_type, $arrow, $body, $other,
            Int8 => Int8Type, Int16 => Int16Type, Int32 => Int32Type, Int64 => Int64Type,
            UInt8 => UInt8Type, UInt16 => UInt16Type, UInt32 => UInt32Type, UInt64 => UInt64Type,
            Decimal128(..) => Decimal128Type, Date32 => Date32Type, Date64 => Date64Type,
            Timestamp(Second, _) => TimestampSecondType,
            Timestamp(Millisecond, _) => TimestampMillisecondType,
            Timestamp(Microsecond, _) => TimestampMicrosecondType,
            Timestamp(Nanosecond, _) => TimestampNanosecondType)
    }};
    (@match $data_type:expr, $arrow:ident, $body:expr, $other:expr, $($pattern:pat => $type:ty),*) => {
        match $data_type {
            $($pattern => {
                type $arrow = $type;
                $body
            })*
            _ => $other,
        }
    };
}
pub(crate) use each_integer_type;

impl Domain {
    /// The values that `codes` stand for.
    pub fn decode(&self, codes: Vec<u64>) -> Result<ArrayRef, ArrowError> {
        let nulls = || {
            let valid = || BooleanBuffer::collect_bool(codes.len(), |row| codes[row] != 0);
            self.nullable.then(|| NullBuffer::new(valid())).filter(|nulls| nulls.null_count() > 0)
        };
        let floats = || codes.iter().map(|&code| float_from_code(code));
        Ok(match (&self.values, &self.data_type) {
            (Values::Dictionary(entries) | Values::Unordered(entries), _) => {
                entries.as_string_opt().inspect(|texts| prefetch_texts(texts, &codes));
                take(entries, &UInt64Array::from(codes), None)?
            }
            (Values::Floats, DataType::Float32) => {
                Arc::new(Float32Array::new(floats().map(|value| value as f32).collect(), nulls()))
            }
            (Values::Floats, _) => Arc::new(Float64Array::new(floats().collect(), nulls())),
            (Values::Fractions(fractions), _) => Arc::new(Float64Array::new(
                codes.iter().map(|&code| fractions.value(code)).collect(),
                nulls(),
            )),
            (&Values::Steps { base, step }, data_type) => {
                let value =
                    |code: u64| base.wrapping_add((u128::from(code) * u128::from(step)) as i128);
                each_integer_type!(data_type, T => {
                    let values = codes.iter().map(|&code| value(code) as _).collect();
                    Arc::new(PrimitiveArray::<T>::new(values, nulls()).with_data_type(data_type.clone()))
                }, _ => {
                    let values = BooleanBuffer::collect_bool(codes.len(), |row| value(codes[row]) != 0);
                    Arc::new(BooleanArray::new(values, nulls()))
                })
            }
        })
    }

    /// Every value, in the order of the codes, if there are at most `limit`.
    pub fn entries(&self, limit: usize) -> Option<ArrayRef> {
        match &self.values {
            _ if self.last >= limit as u64 => None,
            Values::Dictionary(entries) => Some(Arc::clone(entries)),
            Values::Steps { .. } | Values::Fractions(_) => {
                self.decode((0..=self.last).collect()).ok()
            }
            Values::Floats | Values::Unordered(_) => None,
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        match &self.values {
            Values::Dictionary(entries) | Values::Unordered(entries) => {
                entries.get_array_memory_size()
            }
            Values::Steps { .. } | Values::Fractions(_) | Values::Floats => 0,
        }
    }
}

/// Arrow copies one text at a time, and in a large dictionary would wait for memory at each.
fn prefetch_texts(texts: &StringArray, codes: &[u64]) {
    const CACHED_BYTES: usize = 1 << 20;
    if texts.value_data().len() > CACHED_BYTES && !codes.is_sorted() {
        let starts = codes.iter().filter_map(|&code| texts.value_offsets().get(code as usize));
        starts.for_each(|&start| prefetch(texts.value_data(), start as usize));
    }
}

/// A code that sorts as SQL sorts floats: every NaN is one value, above infinity. The two zeros
/// keep codes of their own, side by side. No float has code 0.
#[inline(always)]
pub fn float_code(value: f64) -> u64 {
    let bits = if value.is_nan() { f64::NAN.abs() } else { value }.to_bits();
    bits ^ ((bits as i64 >> 63) as u64 | 1 << 63)
}

#[inline(always)]
pub fn float_from_code(code: u64) -> f64 {
    f64::from_bits(code ^ ((!code as i64 >> 63) as u64 | 1 << 63))
}
