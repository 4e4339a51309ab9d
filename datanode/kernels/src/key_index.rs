//! Numbers the distinct keys of decoded rows, for merging groups across segments and nodes.
//!
//! With millions of keys every probe misses the CPU's caches. So each step runs over a whole batch,
//! whose misses overlap: find each row's number by its hash alone, and then check the keys.

use std::hash::BuildHasher;
use std::hint::select_unpredictable;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayBuilder, ArrayRef, AsArray, BinaryBuilder, Int64Array, Int64Builder, UInt32Array,
};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use arrow::error::ArrowError;
use arrow::util::bit_util::get_bit;
use foldhash::fast::RandomState;

use crate::column::extremes;
use crate::domain::each_integer_type;
use crate::encode::widen;
use crate::hash_slots::HashSlots;
use crate::simd::prefetch;

pub struct KeyIndex {
    types: Vec<DataType>,
    /// Each group's keys.
    columns: Vec<Stored>,
    slots: Slots,
    hasher: RandomState,
}

enum Stored {
    Ints(Int64Builder),
    Bytes(BinaryBuilder),
}

enum Slots {
    /// For one integer key in a narrow range.
    Dense(Window),
    Hashed(HashSlots),
}

/// For each key from `first` up: its group plus one, or zero.
#[derive(Default)]
struct Window {
    first: i64,
    numbers: Vec<u32>,
}

/// A window may have this many entries, and this many more for each group.
const FREE_ENTRIES: u64 = 1 << 22;
const ENTRIES_PER_GROUP: u64 = 16;
/// Arrow's offsets end at 2 GiB.
const MAX_STORED_BYTES: usize = 1 << 30;
const NULL_HASH: u64 = 0x9e37_79b9_7f4a_7c15;
const KEYS_AHEAD: usize = 16;

impl KeyIndex {
    /// `None` unless every key is text, binary, an exact number, a date, a time or a double, taken by its bits.
    pub fn new(types: Vec<DataType>) -> Option<Self> {
        let stored = |data_type: &DataType| match data_type {
            DataType::Utf8 | DataType::Binary => Some(Stored::Bytes(BinaryBuilder::new())),
            DataType::Boolean
            | DataType::Float64
            | DataType::Decimal128(..)
            | DataType::Date32
            | DataType::Timestamp(..) => Some(Stored::Ints(Int64Builder::new())),
            _ => data_type.is_integer().then(|| Stored::Ints(Int64Builder::new())),
        };
        let columns: Vec<_> = types.iter().map(stored).collect::<Option<_>>()?;
        let slots = match columns[..] {
            [] => return None,
            [Stored::Ints(_)] => Slots::Dense(Window::default()),
            _ => Slots::Hashed(HashSlots::new()),
        };
        Some(Self { types, columns, slots, hasher: RandomState::default() })
    }

    pub fn groups(&self) -> usize {
        match &self.columns[0] {
            Stored::Ints(ints) => ints.len(),
            Stored::Bytes(bytes) => bytes.len(),
        }
    }

    pub fn bytes(&self) -> usize {
        let slots = match &self.slots {
            Slots::Dense(window) => size_of_val(&*window.numbers),
            Slots::Hashed(hashed) => hashed.bytes(),
        };
        slots + self.columns.iter().map(Stored::bytes).sum::<usize>()
    }

    /// Each row's group, in order of first appearance. `None` if two keys have one 64-bit hash, a
    /// decimal needs more bits, or the text is too much; the index is then good only for [`Self::finish`].
    pub fn intern(&mut self, keys: &[ArrayRef]) -> Result<Option<Vec<u32>>, ArrowError> {
        let mut decimals = keys.iter().filter_map(|key| key.as_primitive_opt::<Decimal128Type>());
        if decimals.any(|key| key.values().iter().any(|&digits| i64::try_from(digits).is_err())) {
            return Ok(None);
        }
        let keys =
            keys.iter().zip(&self.columns).map(|(key, stored)| convert(key, &stored.data_type()));
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        let known = self.groups();
        let mut groups = Vec::with_capacity(keys[0].len());
        if let (Slots::Dense(window), Stored::Ints(stored)) = (&mut self.slots, &self.columns[0])
            && window.assign(keys[0].as_primitive(), known, &mut groups).is_none()
        {
            let mut hashed = HashSlots::new();
            hashed.assign(
                &Vec::from_iter(stored.values_slice().iter().map(|&key| key as u64)),
                0,
                &mut Vec::new(),
            );
            self.slots = Slots::Hashed(hashed);
        }
        let hashes = matches!(self.slots, Slots::Hashed(_)).then(|| self.hashes(&keys));
        if let (Slots::Hashed(hashed), Some(hashes)) = (&mut self.slots, &hashes) {
            hashed.assign(hashes, 0, &mut groups);
        }
        let (mut new_rows, mut new) = (vec![0; groups.len() + 1], 0);
        for (row, &group) in groups.iter().enumerate() {
            new_rows[new] = row as u32;
            new += usize::from(group as usize == known + new);
        }
        new_rows.truncate(new);
        let new_rows = UInt32Array::from(new_rows);
        for (stored, key) in self.columns.iter_mut().zip(&keys) {
            stored.append(&if new == key.len() {
                Arc::clone(key)
            } else {
                take(key, &new_rows, None)?
            })?;
        }
        // One integer is its own hash.
        let exact = matches!(&self.columns[..], [Stored::Ints(ints)] if ints.validity_slice().is_none() && keys[0].null_count() == 0);
        let sound = |(stored, key): (&Stored, &ArrayRef)| {
            // A row that began a group is its key.
            stored.bytes() < MAX_STORED_BYTES && (new == key.len() || stored.equals(key, &groups))
        };
        Ok((exact || self.columns.iter().zip(&keys).all(sound)).then_some(groups))
    }

    /// The keys, in the order of their groups.
    pub fn finish(self) -> Result<Vec<ArrayRef>, ArrowError> {
        let columns = self.columns.into_iter().map(|stored| match stored {
            Stored::Ints(mut ints) => Arc::new(ints.finish()) as ArrayRef,
            Stored::Bytes(mut bytes) => Arc::new(bytes.finish()),
        });
        columns.zip(&self.types).map(|(column, data_type)| convert(&column, data_type)).collect()
    }

    fn hashes(&self, keys: &[ArrayRef]) -> Vec<u64> {
        let words = |key: &ArrayRef| {
            let mut words: Vec<u64> = match key.as_primitive_opt::<Int64Type>() {
                Some(ints) => ints.values().iter().map(|&int| int as u64).collect(),
                None => {
                    key.as_binary::<i32>().iter().map(|bytes| self.hasher.hash_one(bytes)).collect()
                }
            };
            key.nulls().iter().for_each(|valid| {
                (!valid.inner()).set_indices().for_each(|row| words[row] = NULL_HASH)
            });
            words
        };
        let mut hashes = words(&keys[0]);
        for key in &keys[1..] {
            hashes
                .iter_mut()
                .zip(words(key))
                .for_each(|(hash, word)| *hash = self.hasher.hash_one((*hash, word)));
        }
        hashes
    }
}

/// A cast to or from the stored types. Integers keep their low bits, which needs no check.
fn convert(keys: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    match keys.as_primitive_opt::<Int64Type>() {
        _ if keys.data_type() == to => Ok(Arc::clone(keys)),
        Some(bits) if *to == DataType::Float64 => {
            Ok(Arc::new(bits.unary::<_, Float64Type>(|bits| f64::from_bits(bits as u64))))
        }
        None if *keys.data_type() == DataType::Float64 => {
            let floats = keys.as_primitive::<Float64Type>();
            Ok(Arc::new(floats.unary::<_, Int64Type>(|float| float.to_bits() as i64)))
        }
        Some(ints) => each_integer_type!(to, T => {
            Ok(Arc::new(ints.unary::<_, T>(|int| int as _).with_data_type(to.clone())))
        }, _ => cast(keys, to)),
        None => each_integer_type!(keys.data_type(), T => {
            Ok(Arc::new(keys.as_primitive::<T>().unary::<_, Int64Type>(|int| widen(int) as i64)))
        }, _ => cast(keys, to)),
    }
}

impl Stored {
    fn data_type(&self) -> DataType {
        if matches!(self, Self::Ints(_)) { DataType::Int64 } else { DataType::Binary }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Ints(ints) => size_of_val(ints.values_slice()),
            Self::Bytes(bytes) => bytes.values_slice().len() + size_of_val(bytes.offsets_slice()),
        }
    }

    fn append(&mut self, keys: &ArrayRef) -> Result<(), ArrowError> {
        match self {
            Self::Ints(stored) => stored.append_array(keys.as_primitive()),
            Self::Bytes(stored) => stored.append_array(keys.as_binary())?,
        }
        Ok(())
    }

    /// Whether each row's key is that of its group.
    fn equals(&self, keys: &ArrayRef, groups: &[u32]) -> bool {
        let (valid, same_values) = match self {
            Self::Ints(stored) => {
                let (values, keys) = (stored.values_slice(), keys.as_primitive::<Int64Type>());
                let same = keys.iter().zip(groups).fold(true, |same, (key, &group)| {
                    same & key.is_none_or(|key| values[group as usize] == key)
                });
                (stored.validity_slice(), same)
            }
            Self::Bytes(stored) => {
                let (values, offsets) = (stored.values_slice(), stored.offsets_slice());
                let spans = Vec::from_iter(groups.iter().map(|&group| {
                    offsets[group as usize] as usize..offsets[group as usize + 1] as usize
                }));
                let same = keys.as_binary::<i32>().iter().enumerate().all(|(row, key)| {
                    spans.get(row + KEYS_AHEAD).inspect(|ahead| prefetch(values, ahead.start));
                    key.is_none_or(|key| values[spans[row].clone()] == *key)
                });
                (stored.validity_slice(), same)
            }
        };
        let same_nulls = match valid {
            Some(valid) => groups
                .iter()
                .enumerate()
                .all(|(row, &group)| get_bit(valid, group as usize) == keys.is_valid(row)),
            None => keys.null_count() == 0,
        };
        same_values && same_nulls
    }
}

impl Window {
    /// `None`, with nothing changed, if the keys hold NULL or are too scattered.
    fn assign(&mut self, keys: &Int64Array, known: usize, groups: &mut Vec<u32>) -> Option<()> {
        if keys.null_count() > 0 {
            return None;
        }
        let [low, high] = extremes(keys.values())?;
        self.cover(low, high, known as u64)?;
        groups.resize(keys.len(), 0);
        let (numbers, first, mut next) = (&mut *self.numbers, self.first, known as u32 + 1);
        for (&key, group) in keys.values().iter().zip(groups) {
            let number = &mut numbers[(key - first) as usize];
            let is_new = *number == 0;
            *number = select_unpredictable(is_new, next, *number);
            next += u32::from(is_new);
            *group = *number - 1;
        }
        Some(())
    }

    /// Widens the window to hold `low..=high`, at least doubling it so that growth stays linear.
    fn cover(&mut self, low: i64, high: i64, groups: u64) -> Option<()> {
        let held = self.numbers.len() as i64;
        let start = if held == 0 { low } else { self.first };
        let (first, end) = (low.min(start), high.checked_add(1)?.max(start + held));
        if end.abs_diff(first) > (FREE_ENTRIES + ENTRIES_PER_GROUP * groups).max(held as u64) {
            return None;
        }
        if end - first > held {
            let first = if first < start { first.checked_sub(held)? } else { first };
            let end = if end > start + held { end.checked_add(held)? } else { end };
            let mut numbers = vec![0; (end - first) as usize];
            numbers[(start - first) as usize..][..held as usize].copy_from_slice(&self.numbers);
            (self.numbers, self.first) = (numbers, first);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_with_one_hash_are_never_taken_for_one_group() {
        let mut index = KeyIndex::new(vec![DataType::Int64]).unwrap();
        let mut intern = |keys: &[Option<i64>]| {
            index.intern(&[Arc::new(Int64Array::from(keys.to_vec()))]).unwrap()
        };
        assert_eq!(intern(&[Some(5), Some(-3), Some(5)]), Some(vec![0, 1, 0]));
        assert_eq!(intern(&[None, Some(i64::MIN), Some(-3), None]), Some(vec![2, 3, 1, 2]));
        assert_eq!(intern(&[Some(NULL_HASH as i64)]), None);
    }
}
