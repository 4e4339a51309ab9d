//! Sets of values, as ranges.

use crate::value::Value;

/// Half-open ranges, ascending, with gaps between them. NULL is the lowest point of the order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ValueSet {
    ranges: Vec<(Value, Value)>,
}

impl ValueSet {
    /// From ranges in any order, which may overlap or be empty.
    pub fn new(ranges: impl IntoIterator<Item = (Value, Value)>) -> Self {
        let mut sorted = Vec::from_iter(ranges.into_iter().filter(|(low, end)| low < end));
        sorted.sort();
        let mut ranges: Vec<(Value, Value)> = Vec::new();
        for (low, end) in sorted {
            match ranges.last_mut() {
                Some(last) if low <= last.1 => last.1 = end.max(last.1.clone()),
                _ => ranges.push((low, end)),
            }
        }
        Self { ranges }
    }

    pub fn null() -> Self {
        Self::new([(Value::Null, Value::Lowest)])
    }

    pub fn ranges(&self) -> &[(Value, Value)] {
        &self.ranges
    }

    pub fn union(sets: impl IntoIterator<Item = Self>) -> Self {
        Self::new(sets.into_iter().flat_map(|set| set.ranges))
    }

    pub fn intersection(sets: impl IntoIterator<Item = Self>) -> Self {
        Self::union(sets.into_iter().map(Self::complement)).complement()
    }

    /// Everything else, NULL included.
    pub fn complement(self) -> Self {
        let (lows, ends): (Vec<_>, Vec<_>) = self.ranges.into_iter().unzip();
        Self::new(
            [Value::Null].into_iter().chain(ends).zip(lows.into_iter().chain([Value::Highest])),
        )
    }

    pub fn overlaps(&self, low: &Value, end: &Value) -> bool {
        let first = self.ranges.partition_point(|range| range.1 <= *low);
        low < end && self.ranges.get(first).is_some_and(|range| range.0 < *end)
    }

    pub fn has_null(&self) -> bool {
        self.ranges.first().is_some_and(|range| range.0 == Value::Null)
    }

    /// The values one by one, if there are at most `limit`.
    pub fn points(&self, limit: usize) -> Option<Vec<Value>> {
        let mut points = Vec::new();
        for (low, end) in &self.ranges {
            match (low, end) {
                (Value::Int(low), Value::Int(end)) if end.abs_diff(*low) <= limit as u128 => {
                    points.extend((*low..*end).map(Value::Int))
                }
                _ if low.next() == *end => points.push(low.clone()),
                _ => return None,
            }
            if points.len() > limit {
                return None;
            }
        }
        Some(points)
    }
}
