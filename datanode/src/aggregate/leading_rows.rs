//! A scan that drops the rows which cannot be among the first few of their group.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::ExecutionPlan;
use futures::stream;
use tokio::sync::OnceCell;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::plan::{Node, Operator};
use wingmate_kernels::{Mask, Slots};

use super::bars::Bars;
use super::keys::KeyLayout;
use super::shared::SharedDictionaries;
use super::{Aggregates, MAX_PARTIAL_BYTES, reservation};
use crate::scan::{Numbers, Scanner, Segment, decoded_rows};

/// Keys index an array of up to this many ranks for each row of a segment.
const DENSE_RANKS_PER_ROW: u128 = 8;
const HASHED_WORDS_PER_GROUP: usize = 4;

#[derive(Debug)]
pub struct LeadingRows {
    scanner: Arc<Scanner>,
    /// The keys, and no calls.
    groups: Aggregates,
    order: PhysicalSortExpr,
    wanted: usize,
    dictionaries: OnceCell<SharedDictionaries>,
}

impl LeadingRows {
    pub fn new(
        scanner: Arc<Scanner>,
        keys: Vec<PhysicalExprRef>,
        order: PhysicalSortExpr,
        wanted: usize,
    ) -> Self {
        scanner.begin_with(&order);
        let groups =
            Aggregates { keys, calls: Vec::new(), state_schema: Arc::new(Schema::empty()) };
        Self { scanner, groups, order, wanted, dictionaries: OnceCell::new() }
    }
}

impl Operator for LeadingRows {
    const NAME: &str = "LeadingRows";

    fn execute(
        node: &Node<Self>,
        _: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::common::Result<SendableRecordBatchStream> {
        let (scan, memory) = (Arc::clone(&node.operator), reservation::<Self>(&context));
        let thread = Thread { scan, context, memory, bars: None };
        let segments = stream::try_unfold(thread, async |mut thread| {
            Ok(thread.next().await?.map(|segment| (segment, thread)))
        });
        Ok(decoded_rows(&node.operator.scanner, node.schema(), segments))
    }
}

struct Thread {
    scan: Arc<LeadingRows>,
    context: Arc<TaskContext>,
    memory: MemoryReservation,
    bars: Option<(KeyLayout, Bars)>,
}

impl Thread {
    async fn next(&mut self) -> Result<Option<(Segment, Mask)>> {
        let scan = Arc::clone(&self.scan);
        let find = || SharedDictionaries::find(&scan.scanner, &scan.groups, &self.memory);
        let dictionaries = scan.dictionaries.get_or_try_init(find).await?;
        let Some((mut segment, rows)) = scan.scanner.next(&self.context).await? else {
            return Ok(None);
        };
        dictionaries.recode(&mut segment, &rows);
        let leading = self.leading(&segment, &rows)?;
        Ok(Some((segment, leading.unwrap_or(rows))))
    }

    /// `None` if the order has no codes, or the bars do not fit in memory.
    fn leading(&mut self, segment: &Segment, rows: &Mask) -> Result<Option<Mask>> {
        let LeadingRows { groups, order, wanted, .. } = &*self.scan;
        let (mut numbers, count) = (Numbers::new(segment, rows), rows.count() as u128);
        let previous = self.bars.as_ref().map(|(layout, _)| layout);
        let (layout, key, _) = KeyLayout::bind(&mut numbers, groups, previous, true)?;
        self.bars.take_if(|(held, bars)| *held != layout || bars.bytes() > MAX_PARTIAL_BYTES);
        let (slots, new_groups) = match layout.size() {
            size if size * *wanted as u128 <= DENSE_RANKS_PER_ROW * count => {
                (Slots::Dense(size as usize), size)
            }
            size => (Slots::Hashed, size.min(count)),
        };
        let held = self.bars.as_ref().map_or(0, |(_, bars)| bars.bytes());
        let added = size_of::<u64>() * new_groups as usize * (wanted + HASHED_WORDS_PER_GROUP);
        if added > MAX_PARTIAL_BYTES || self.memory.try_resize(held + added).is_err() {
            self.bars = None;
            self.memory.free();
            return Ok(None);
        }
        let (_, bars) =
            self.bars.get_or_insert_with(|| (layout, Bars::new(order.clone(), slots, *wanted)));
        Ok(bars.reaching(&mut numbers, key))
    }
}
