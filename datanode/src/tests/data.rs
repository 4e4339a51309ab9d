//! Random segments whose columns take every encoding and lane width.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Date32Array, Decimal128Array, Float64Array, Int32Array, Int64Array,
    RecordBatch, StringArray, TimestampMicrosecondArray,
};
use fastrand::Rng;

/// Sizes around a mask word and a block.
const SEGMENT_ROWS: [usize; 6] = [1, 63, 65, 700, 4096, 4097];

/// How one column's numbers are drawn.
#[derive(Clone, Copy)]
struct Shape {
    base: i64,
    step: i64,
    distinct: i64,
    sorted: bool,
    nulls: f64,
}

impl Shape {
    /// Values stay below `limit` in magnitude.
    fn new(random: &mut Rng, limit: i64) -> Self {
        let distinct = random
            .choice([1, 2, 7, 100, 256, 257, 3000, 70_000, 1 << 33, i64::MAX])
            .unwrap()
            .min(limit / 2);
        let step = random.choice([1, 1, 3, 100, 1_000_003]).unwrap().min(limit / 2 / distinct);
        let base = random.choice([0, 0, -5, 1000, -limit / 2, limit / 3]).unwrap();
        Self {
            base,
            step,
            distinct,
            sorted: random.u8(..4) == 0,
            nulls: random.choice([0.0, 0.0, 0.0, 0.05, 0.9, 1.0]).unwrap(),
        }
    }

    fn values(self, random: &mut Rng, rows: usize) -> Vec<Option<i64>> {
        let mut values =
            Vec::from_iter((0..rows).map(|_| self.base + self.step * random.i64(0..self.distinct)));
        if self.sorted {
            values.sort_unstable();
        }
        values.into_iter().map(|value| (random.f64() >= self.nulls).then_some(value)).collect()
    }
}

/// Most columns keep their shape from one segment to the next, so that tables are shared as well as flushed.
pub fn segments(random: &mut Rng) -> Vec<RecordBatch> {
    const LIMITS: [i64; 11] = [
        14,
        1 << 31,
        1 << 40,
        i64::MAX,
        10i64.pow(14),
        1 << 30,
        1 << 22,
        40_000,
        1 << 48,
        4,
        1 << 24,
    ];
    let mut shapes = LIMITS.map(|limit| Shape::new(random, limit));
    let mut sizes = random.choose_multiple(SEGMENT_ROWS, 3);
    sizes.push(13_000);
    random.shuffle(&mut sizes);
    let mut next_id = 0;
    let mut segment = |rows: usize| {
        for (shape, limit) in shapes.iter_mut().zip(LIMITS) {
            if random.u8(..6) == 0 {
                *shape = Shape::new(random, limit);
            }
        }
        let mut column = |index: usize| shapes[index].values(random, rows).into_iter();
        let float = |int: i64| match int {
            1 => -0.0,
            2 => f64::NAN,
            3 => f64::INFINITY,
            _ => int as f64 / 8.0,
        };
        // Runs of three rows, one of which may span two segments.
        let ids = Int64Array::from_iter_values((next_id..next_id + rows as i64).map(|id| id / 3));
        next_id += rows as i64;
        let columns: [(_, ArrayRef); 12] = [
            ("id", Arc::new(ids)),
            (
                "few",
                Arc::new(Int32Array::from_iter(
                    column(0).map(|value| value.map(|value| value as i32)),
                )),
            ),
            (
                "i",
                Arc::new(Int32Array::from_iter(
                    column(1).map(|value| value.map(|value| value as i32)),
                )),
            ),
            ("j", Arc::new(Int64Array::from_iter(column(2)))),
            ("wide", Arc::new(Int64Array::from_iter(column(3)))),
            (
                "price",
                Arc::new(
                    Decimal128Array::from_iter(column(4).map(|value| value.map(i128::from)))
                        .with_precision_and_scale(15, 2)
                        .unwrap(),
                ),
            ),
            ("x", Arc::new(Float64Array::from_iter(column(5).map(|value| value.map(float))))),
            (
                "y",
                Arc::new(Float64Array::from_iter(column(10).map(|value| {
                    value.map(|cents| if cents == 1 { -0.0 } else { cents as f64 / 100.0 })
                }))),
            ),
            (
                "s",
                Arc::new(StringArray::from_iter(
                    column(6).map(|value| value.map(|value| format!("{}é{value}", value % 3))),
                )),
            ),
            (
                "day",
                Arc::new(Date32Array::from_iter(
                    column(7).map(|value| value.map(|value| value as i32)),
                )),
            ),
            ("ts", Arc::new(TimestampMicrosecondArray::from_iter(column(8)))),
            (
                "flag",
                Arc::new(BooleanArray::from_iter(
                    column(9).map(|value| value.map(|value| value % 2 == 0)),
                )),
            ),
        ];
        RecordBatch::try_from_iter_with_nullable(columns.map(|(name, column)| (name, column, true)))
            .unwrap()
    };
    sizes.into_iter().map(&mut segment).collect()
}
