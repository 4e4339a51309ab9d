//! Numbers the groups of decoded keys: by array index for one integer key in a narrow range, and
//! otherwise by DataFusion's hash tables.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::{cast, max, min};
use arrow::datatypes::{DataType, Int64Type, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;

/// The array may have this many entries, and this many more for each group.
const FREE_ENTRIES: u64 = 1 << 22;
const ENTRIES_PER_GROUP: u64 = 16;

pub enum Groups {
    /// No keys.
    One,
    Dense(Dense),
    Hashed(Box<dyn GroupValues>),
}

pub struct Dense {
    schema: SchemaRef,
    /// For each key from `first` up: its group plus one, or zero.
    numbers: Vec<u32>,
    first: i64,
    keys: Vec<i64>,
}

impl Groups {
    pub fn new(keys: Schema) -> Result<Self> {
        Ok(match &keys.fields()[..] {
            [] => Self::One,
            [key] if Self::indexes(key.data_type()) => Self::Dense(Dense {
                schema: Arc::new(keys),
                numbers: Vec::new(),
                first: 0,
                keys: Vec::new(),
            }),
            _ => Self::Hashed(new_group_values(Arc::new(keys), &GroupOrdering::None)?),
        })
    }

    pub fn indexes(key: &DataType) -> bool {
        (key.is_integer() && *key != DataType::UInt64) || *key == DataType::Date32
    }

    /// Sets `groups` to the number of each row's group.
    pub fn intern(
        &mut self,
        keys: &[ArrayRef],
        rows: usize,
        groups: &mut Vec<usize>,
    ) -> Result<()> {
        match self {
            Self::One => *groups = vec![0; rows],
            Self::Hashed(hashed) => hashed.intern(keys, groups)?,
            Self::Dense(dense) => {
                if dense
                    .intern(cast(&keys[0], &DataType::Int64)?.as_primitive::<Int64Type>(), groups)
                    .is_none()
                {
                    let mut hashed =
                        new_group_values(Arc::clone(&dense.schema), &GroupOrdering::None)?;
                    hashed.intern(&self.emit()?, groups)?;
                    hashed.intern(keys, groups)?;
                    *self = Self::Hashed(hashed);
                }
            }
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        match self {
            Self::One => 1,
            Self::Dense(dense) => dense.keys.len(),
            Self::Hashed(hashed) => hashed.len(),
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::One => 0,
            Self::Dense(dense) => size_of_val(&*dense.numbers) + size_of_val(&*dense.keys),
            Self::Hashed(hashed) => hashed.size(),
        }
    }

    /// Takes out the keys, in the order of their groups.
    pub fn emit(&mut self) -> Result<Vec<ArrayRef>> {
        match self {
            Self::One => Ok(Vec::new()),
            Self::Dense(dense) => Ok(vec![cast(
                &Int64Array::from(std::mem::take(&mut dense.keys)),
                dense.schema.field(0).data_type(),
            )?]),
            Self::Hashed(hashed) => hashed.emit(EmitTo::All),
        }
    }
}

impl Dense {
    /// `None`, with nothing changed, if the keys hold NULL or are too scattered.
    fn intern(&mut self, keys: &Int64Array, groups: &mut Vec<usize>) -> Option<()> {
        if keys.null_count() > 0 {
            return None;
        }
        self.cover(min(keys)?, max(keys)?)?;
        groups.clear();
        groups.extend(keys.values().iter().map(|&key| {
            let number = &mut self.numbers[(key - self.first) as usize];
            if *number == 0 {
                self.keys.push(key);
                *number = self.keys.len() as u32;
            }
            *number as usize - 1
        }));
        Some(())
    }

    /// Widens the array to hold `low..=high`, at least doubling it so that growth stays linear.
    fn cover(&mut self, low: i64, high: i64) -> Option<()> {
        let held = self.numbers.len() as i64;
        let start = if held == 0 { low } else { self.first };
        let (first, end) = (low.min(start), high.checked_add(1)?.max(start + held));
        if end.abs_diff(first)
            > (FREE_ENTRIES + ENTRIES_PER_GROUP * self.keys.len() as u64).max(held as u64)
        {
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
