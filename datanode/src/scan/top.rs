//! Under `ORDER BY key ... LIMIT n`, drops the rows that `n` others already beat on that key.

use std::cmp::Ordering;

use arrow::compute::SortOptions;
use arrow::datatypes::Schema;
use datafusion::physical_expr::PhysicalExprRef;
use parking_lot::Mutex;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::file::Bounds;
use wingmate_flight_proto::plan::shape;
use wingmate_flight_proto::prune::{Condition, ValueSet};
use wingmate_flight_proto::value::{Value, is_ordered};
use wingmate_kernels::Mask;

use super::{Numbers, Segment, filter};
use crate::SEGMENT_ROWS;

/// For a key that is computed, and so has no bounds to skip by.
#[derive(Debug)]
pub struct TopOfNumber {
    pub key: PhysicalExprRef,
    pub order: SortOptions,
    pub rows: usize,
}

impl TopOfNumber {
    pub fn narrow(&self, segment: &Segment, mask: &mut Mask) -> Option<()> {
        let all = mask.clone();
        let mut numbers = Numbers::new(segment, &all);
        let number = (self.rows < SEGMENT_ROWS / 16).then(|| numbers.of(&self.key))??;
        let program = &mut numbers.program;
        let value = number.int().or_else(|| {
            let value = program.with_one_zero(number.float()?);
            Some(program.float_to_code(value))
        })?;
        let mut nulls = all.clone();
        number.valid.iter().for_each(|valid| mask.intersect(valid));
        nulls.subtract(mask);
        if !program.keep_best(value, self.rows, self.order.descending, mask)
            || self.order.nulls_first
        {
            mask.unite(&nulls);
        }
        Some(())
    }
}

/// For a key that is a column.
#[derive(Debug)]
pub struct TopN {
    pub column: usize,
    order: SortOptions,
    rows: usize,
    /// The values that can still be among the first rows. Ties stay, for the later sort keys.
    contenders: Mutex<ValueSet>,
}

impl TopN {
    pub fn new(
        key: &PhysicalExprRef,
        order: SortOptions,
        rows: usize,
        schema: &Schema,
    ) -> Option<Self> {
        let column = shape::compared_column(key)?;
        let worthwhile = rows < SEGMENT_ROWS / 2 && is_ordered(schema.field(column).data_type());
        worthwhile.then(|| Self {
            column,
            order,
            rows,
            contenders: Mutex::new(ValueSet::default().complement()),
        })
    }

    pub fn condition(&self) -> Condition {
        Condition::In { column: self.column, values: self.contenders.lock().clone() }
    }

    pub fn narrow(&self, segment: &Segment, mask: &mut Mask) -> Result<()> {
        let column = segment.column(self.column);
        let Some(code) = column.nth_best(self.rows, self.order.descending, mask) else {
            return Ok(());
        };
        let Some(bar) = Value::at(&column.domain().decode(vec![code])?, 0) else { return Ok(()) };
        let reaching =
            if self.order.descending { (bar, Value::Highest) } else { (Value::Lowest, bar.next()) };
        let reaching = ValueSet::union(
            [ValueSet::new([reaching])]
                .into_iter()
                .chain(self.order.nulls_first.then(ValueSet::null)),
        );
        {
            let mut contenders = self.contenders.lock();
            *contenders = ValueSet::intersection([std::mem::take(&mut *contenders), reaching]);
        }
        filter::keep(&self.condition(), segment, mask)
    }
}

/// Orders segments by their bounds.
pub fn best_first(a: Option<&Bounds>, b: Option<&Bounds>, descending: bool) -> Ordering {
    match descending {
        true => b.map(|bounds| &bounds.end).cmp(&a.map(|bounds| &bounds.end)),
        false => a.map(|bounds| &bounds.low).cmp(&b.map(|bounds| &bounds.low)),
    }
}
