//! Chooses each column's encoding.

use std::hash::Hash;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::compute::take;

use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use foldhash::HashMap;

use crate::domain::each_integer_type;
use crate::{Column, Domain, Values, float_code};

/// A dictionary of numbers pays only while its codes are much narrower than the numbers.
const MAX_NUMBER_ENTRIES: usize = u16::MAX as usize;

impl Column {
    /// Encodes an array of any type. It must have fewer than 2^32 rows.
    pub fn encode(array: &ArrayRef) -> Result<Self, ArrowError> {
        let column = match numbers(array, MAX_NUMBER_ENTRIES.min(array.len() / 2))? {
            Some(column) => Some(column),
            None => match array.data_type() {
                DataType::Utf8 => {
                    let values = array.as_string::<i32>();
                    dictionary(array, usize::MAX, |row| values.value(row))?
                }
                DataType::Binary => {
                    let values = array.as_binary::<i32>();
                    dictionary(array, usize::MAX, |row| values.value(row))?
                }
                _ => each_integer_type!(array.data_type(), T => {
                    let values = array.as_primitive::<T>().values();
                    dictionary(array, usize::MAX, |row| widen(values[row]))?
                }, _ => None),
            },
        };
        Ok(column.unwrap_or_else(|| {
            let values = Values::Unordered(Arc::clone(array));
            let domain = Domain {
                nullable: false,
                ..domain(array, values, array.len().saturating_sub(1) as u64)
            };
            Self::new(domain, array.len(), 0..)
        }))
    }

    /// Encodes numbers without a dictionary. `None` for other types, and for integers that range,
    /// with NULL, over more than 64 bits.
    pub fn encode_numbers(array: &ArrayRef) -> Result<Option<Self>, ArrowError> {
        numbers(array, 0)
    }
}

fn numbers(array: &ArrayRef, max_entries: usize) -> Encoded {
    each_integer_type!(array.data_type(), T => {
        let values = array.as_primitive::<T>().values();
        integers(array, max_entries, |row| widen(values[row]))
    }, _ => match array.data_type() {
        Boolean => {
            let values = array.as_boolean().values();
            integers(array, max_entries, |row| values.value(row).into())
        }
        Float32 => {
            let values = array.as_primitive::<Float32Type>().values();
            floats(array, max_entries, |row| values[row].into())
        }
        Float64 => {
            let values = array.as_primitive::<Float64Type>().values();
            floats(array, max_entries, |row| values[row])
        }
        _ => Ok(None),
    })
}

pub(crate) fn widen(value: impl Into<i128>) -> i128 {
    value.into()
}

type Encoded = Result<Option<Column>, ArrowError>;

fn domain(array: &ArrayRef, values: Values, last: u64) -> Domain {
    Domain { data_type: array.data_type().clone(), values, nullable: array.null_count() > 0, last }
}

/// Each row's `value`, or `None` where the array is NULL.
fn each_row<T>(array: &ArrayRef, value: impl Fn(usize) -> T) -> impl Iterator<Item = Option<T>> {
    let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
    (0..array.len())
        .map(move |row| nulls.is_none_or(|nulls| nulls.is_valid(row)).then(|| value(row)))
}

fn integers(array: &ArrayRef, max_entries: usize, value: impl Fn(usize) -> i128 + Copy) -> Encoded {
    let valid = || each_row(array, value).flatten();
    let first = valid().next().unwrap_or(0);
    let (min, max) =
        valid().fold((first, first), |(min, max), value| (min.min(value), max.max(value)));
    let first_code = u64::from(array.null_count() > 0);
    let Some(span) =
        u64::try_from(max.abs_diff(min)).ok().filter(|&span| span <= u64::MAX - first_code)
    else {
        return Ok(None);
    };
    let offset = |value: i128| value.wrapping_sub(min) as u64;
    let mut step = span.max(1);
    for value in valid() {
        if step == 1 {
            break;
        }
        step = gcd(offset(value).into(), step.into()) as u64;
    }
    let last = span / step + first_code;
    // Scattered identifiers group by array index once they have a dictionary. Amounts and times
    // are computed with, which wants offsets.
    if array.data_type().is_integer()
        && last > (4 * array.len() as u64).max(u16::MAX.into())
        && let Some(column) = dictionary(array, max_entries, |row| offset(value(row)))?
    {
        return Ok(Some(column));
    }
    let base = min.wrapping_sub(i128::from(first_code * step));
    let code = |value| first_code + if step == 1 { offset(value) } else { offset(value) / step };
    let codes = each_row(array, value).map(|value| value.map_or(0, code));
    Ok(Some(Column::new(domain(array, Values::Steps { base, step }, last), array.len(), codes)))
}

fn floats(array: &ArrayRef, max_entries: usize, value: impl Fn(usize) -> f64) -> Encoded {
    let code = |row| float_code(value(row));
    Ok(dictionary(array, max_entries, code)?.or_else(|| {
        let codes = each_row(array, code).map(|code| code.unwrap_or(0));
        Some(Column::new(domain(array, Values::Floats, u64::MAX), array.len(), codes))
    }))
}

/// A sorted dictionary of the rows' keys, unless there are more than `max_entries`.
fn dictionary<K: Hash + Ord + Copy>(
    array: &ArrayRef,
    max_entries: usize,
    key: impl Fn(usize) -> K,
) -> Encoded {
    // Each row is first given the number of the first row with its key.
    let mut first_rows = HashMap::<Option<K>, u32>::default();
    let mut firsts = Vec::with_capacity(array.len());
    for (row, key) in each_row(array, key).enumerate() {
        firsts.push(*first_rows.entry(key).or_insert(row as u32));
        if first_rows.len() > max_entries {
            return Ok(None);
        }
    }
    let mut sorted = Vec::from_iter(first_rows);
    sorted.sort_unstable_by_key(|&(key, _)| key);
    let mut code_of_first = vec![0; array.len()];
    for (code, &(_, row)) in sorted.iter().enumerate() {
        code_of_first[row as usize] = code as u32;
    }
    let entries =
        take(array, &UInt32Array::from_iter_values(sorted.iter().map(|&(_, row)| row)), None)?;
    let domain = domain(array, Values::Dictionary(entries), sorted.len().saturating_sub(1) as u64);
    let codes = firsts.iter().map(|&first| code_of_first[first as usize].into());
    Ok(Some(Column::new(domain, array.len(), codes)))
}

pub(crate) fn gcd(mut a: u128, mut b: u128) -> u128 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}
