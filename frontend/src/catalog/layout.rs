//! How rows are divided into cells: by range, and within each range by shard.

use std::sync::OnceLock;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use wingmate_flight_proto::file::{ColumnId, StoreId};
use wingmate_flight_proto::prune::{Condition, Extent};
use wingmate_flight_proto::value::Value;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Layout {
    pub id: Uuid,
    /// The id of the table's own layout.
    pub table: Uuid,
    /// The columns in each file.
    pub columns: Vec<ColumnId>,
    pub ranges: Option<Ranges>,
    pub shards: Option<Shards>,
    /// Every datanode holds every file.
    pub replicated: bool,
    /// The order of rows in each file: a column, and whether it descends.
    pub sort: Vec<(ColumnId, bool)>,
    /// The store of each cell. Without ranges or shards it is empty, and files go to any store.
    pub homes: Vec<StoreId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Ranges {
    pub columns: Vec<ColumnId>,
    pub partitions: Vec<Partition>,
    #[serde(skip)]
    boxes: OnceLock<Vec<Vec<KeyBox>>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Partition {
    pub name: String,
    /// It holds the keys below this one, down to the previous partition's.
    pub below: Vec<Value>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Shards {
    pub columns: Vec<ColumnId>,
    pub count: u32,
}

/// A half-open range for each of the first key columns; the others are free.
type KeyBox = Vec<(Value, Value)>;

/// Past this many routing keys, a filter is sure to reach every shard anyway.
const MAX_ROUTED_KEYS: usize = 100_000;

impl Layout {
    pub fn cells(&self) -> usize {
        self.ranges.as_ref().map_or(1, |ranges| ranges.partitions.len()) * self.shard_count()
    }

    fn shard_count(&self) -> usize {
        self.shards.as_ref().map_or(1, |shards| shards.count as usize)
    }

    /// The range columns and then the routing columns: together they decide a row's cell.
    pub fn key_columns(&self) -> impl Iterator<Item = ColumnId> {
        let ranges = self.ranges.iter().flat_map(|ranges| &ranges.columns);
        ranges.chain(self.shards.iter().flat_map(|shards| &shards.columns)).copied()
    }

    /// The cell of a row with these values in [`Self::key_columns`], unless it is above every range.
    pub fn cell_of(&self, key: &[Value<&[u8]>]) -> Option<u32> {
        let (range_key, routing_key) =
            key.split_at(self.ranges.as_ref().map_or(0, |ranges| ranges.columns.len()));
        let range =
            self.ranges.as_ref().map_or(Some(0), |ranges| ranges.partition_of(range_key))?;
        Some((range * self.shard_count() + self.shard_of(routing_key.iter().copied())) as u32)
    }

    fn shard_of<'a>(&self, key: impl Iterator<Item = Value<&'a [u8]>>) -> usize {
        (key.fold(0, |hash, value| value.hash(hash)) % self.shard_count() as u64) as usize
    }

    pub fn cell_name(&self, cell: u32) -> Option<String> {
        let (range, shard) =
            (cell as usize / self.shard_count(), cell as usize % self.shard_count());
        let range = self.ranges.as_ref().map(|ranges| ranges.partitions[range].name.clone());
        let names = range
            .into_iter()
            .chain(self.shards.as_ref().map(|_| format!("shard {shard}")))
            .join("/");
        (!names.is_empty()).then_some(names)
    }

    /// For messages.
    pub fn describe_cell(&self, cell: u32, table: &str) -> String {
        self.cell_name(cell).map_or_else(
            || format!("part of table {table:?}"),
            |name| format!("partition {name} of table {table:?}"),
        )
    }

    /// Whether equal keys fall into the same cell of both layouts.
    pub fn divides_like(&self, other: &Self) -> bool {
        fn bounds(layout: &Layout) -> impl Iterator<Item = &Vec<Value>> {
            layout
                .ranges
                .iter()
                .flat_map(|ranges| &ranges.partitions)
                .map(|partition| &partition.below)
        }
        let shards = |layout: &Self| {
            layout.shards.as_ref().map(|shards| (shards.columns.len(), shards.count))
        };
        shards(self) == shards(other) && bounds(self).eq(bounds(other))
    }

    /// For each cell, whether a row in it can meet the condition. `position` finds a column among
    /// the condition's.
    pub fn cells_meeting(
        &self,
        condition: &Condition,
        position: impl Fn(ColumnId) -> Option<usize>,
    ) -> Vec<bool> {
        let ranges = self.ranges.as_ref().map_or(vec![true], |ranges| {
            let positions = Vec::from_iter(ranges.columns.iter().map(|&id| position(id)));
            let may_hold = |key_box: &KeyBox| {
                condition.may_hold(&|column| {
                    let (low, end) =
                        key_box.get(positions.iter().position(|&key| key == Some(column))?)?;
                    Some(Extent { low, end, null: false })
                })
            };
            ranges.boxes().iter().map(|boxes| boxes.iter().any(may_hold)).collect()
        });
        let shards = self
            .shards_meeting(condition, position)
            .unwrap_or_else(|| vec![true; self.shard_count()]);
        ranges
            .into_iter()
            .flat_map(|range| shards.iter().map(move |&shard| range && shard))
            .collect()
    }

    fn shards_meeting(
        &self,
        condition: &Condition,
        position: impl Fn(ColumnId) -> Option<usize>,
    ) -> Option<Vec<bool>> {
        let points = |&id: &ColumnId| condition.values_of(position(id)?).points(MAX_ROUTED_KEYS);
        let columns: Vec<_> =
            self.shards.as_ref()?.columns.iter().map(points).collect::<Option<_>>()?;
        columns.iter().try_fold(1usize, |keys, points| {
            keys.checked_mul(points.len()).filter(|&keys| keys <= MAX_ROUTED_KEYS)
        })?;
        let mut reached = vec![false; self.shard_count()];
        for key in columns.iter().multi_cartesian_product() {
            reached[self.shard_of(key.into_iter().map(Value::borrowed))] = true;
        }
        Some(reached)
    }
}

impl Ranges {
    pub fn new(columns: Vec<ColumnId>, partitions: Vec<Partition>) -> Self {
        Self { columns, partitions, boxes: OnceLock::new() }
    }

    fn partition_of(&self, key: &[Value<&[u8]>]) -> Option<usize> {
        let passed = |partition: &Partition| {
            partition.below.iter().map(Value::borrowed).le(key.iter().copied())
        };
        Some(self.partitions.partition_point(passed)).filter(|&index| index < self.partitions.len())
    }

    /// Each partition as a union of boxes, because a range of tuples is not one box.
    fn boxes(&self) -> &[Vec<KeyBox>] {
        self.boxes.get_or_init(|| {
            let first = vec![Value::Null; self.columns.len()];
            let bounds = [&first]
                .into_iter()
                .chain(self.partitions.iter().map(|partition| &partition.below));
            bounds.tuple_windows().map(|(low, end)| boxes_between(low, end)).collect()
        })
    }
}

fn boxes_between(low: &[Value], end: &[Value]) -> Vec<KeyBox> {
    let last = low.len() - 1;
    // The tuples that agree with `bound` before `column`, and have `column` in `range`.
    let agreeing = |bound: &[Value], column: usize, range: (Value, Value)| {
        Vec::from_iter(
            bound[..column].iter().map(|value| (value.clone(), value.next())).chain([range]),
        )
    };
    let above_low =
        |column: usize| if column == last { low[column].clone() } else { low[column].next() };
    let split = low.iter().zip(end).position(|(low, end)| low != end).unwrap_or(last);
    let mut boxes = vec![agreeing(low, split, (above_low(split), end[split].clone()))];
    for column in split + 1..=last {
        boxes.push(agreeing(low, column, (above_low(column), Value::Highest)));
        boxes.push(agreeing(end, column, (Value::Null, end[column].clone())));
    }
    boxes.retain(|key_box| key_box.iter().all(|(low, end)| low < end));
    boxes
}
