//! Hands a scan's segments to its threads, each with the mask of the rows that pass the filter.

mod filter;
mod join_keys;
mod numbers;
mod rows;
mod segment;
mod top;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
pub use filter::code_set;
pub use join_keys::{KeyCollector, SharedKeys};
pub use numbers::{Number, Numbers, Value};
use parking_lot::Mutex;
pub use rows::RowScan;
pub use segment::{Segment, columns_of, evaluate};
use tokio::sync::OnceCell;
pub use top::TopN;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::file::{Bounds, FileRef};
use wingmate_flight_proto::plan::Scan;
use wingmate_flight_proto::prune::Condition;
use wingmate_flight_proto::ticket::ScanReport;
use wingmate_kernels::Mask;

use crate::storage::{Footer, Storage};

#[derive(Debug)]
pub struct Scanner {
    pub scan: Arc<Scan>,
    storage: Arc<Storage>,
    condition: Condition,
    join_keys: Vec<(usize, SharedKeys)>,
    top: OnceLock<TopN>,
    /// The columns that decide which rows pass. The others are read only if some do.
    filter_columns: Vec<usize>,
    queue: OnceCell<Queue>,
    report: Mutex<ScanReport>,
}

#[derive(Debug)]
struct Queue {
    /// The segments that their bounds do not rule out.
    all: Vec<Candidate>,
    waiting: Mutex<VecDeque<usize>>,
}

#[derive(Debug)]
struct Candidate {
    file: FileRef,
    footer: Arc<Footer>,
    segment: usize,
}

impl Scanner {
    /// Without `kernels`, DataFusion evaluates the whole filter on decoded rows.
    pub fn new(
        storage: Arc<Storage>,
        scan: Arc<Scan>,
        mut join_keys: Vec<(usize, SharedKeys)>,
        kernels: bool,
    ) -> Self {
        let condition = match &scan.filter {
            None => Condition::ALWAYS,
            Some(filter) if kernels => Condition::new(filter, &scan.schema),
            Some(filter) => Condition::Is { expr: Arc::clone(filter), expected: true },
        };
        join_keys.retain(|_| kernels);
        let filter_columns = scan
            .filter
            .iter()
            .flat_map(columns_of)
            .chain(join_keys.iter().map(|(column, _)| *column))
            .collect();
        let report = Mutex::new(ScanReport { id: scan.part.id, ..ScanReport::default() });
        Self {
            scan,
            storage,
            condition,
            join_keys,
            top: OnceLock::new(),
            filter_columns,
            queue: OnceCell::new(),
            report,
        }
    }

    pub fn output_columns(&self) -> Vec<PhysicalExprRef> {
        let column = |&index: &usize| {
            Arc::new(Column::new(self.scan.schema.field(index).name(), index)) as _
        };
        self.scan.part.output.iter().map(column).collect()
    }

    pub fn limit_to(&self, top: TopN) {
        self.top.get_or_init(|| top);
    }

    pub fn report(&self) -> ScanReport {
        *self.report.lock()
    }

    /// The bounds of a column in each segment that the scan may read.
    pub async fn segment_bounds(&self, column: usize) -> Result<Option<Vec<&Bounds>>> {
        Ok(self.queue().await?.all.iter().map(|candidate| self.bounds(candidate, column)).collect())
    }

    /// The next segment with rows that pass, holding the output columns.
    pub async fn next(&self) -> Result<Option<(Segment, Mask)>> {
        let queue = self.queue().await?;
        loop {
            // Lets the thread answer other calls, and notice that this one was cancelled.
            tokio::task::yield_now().await;
            let Some(index) = queue.waiting.lock().pop_front() else { return Ok(None) };
            let candidate = &queue.all[index];
            let best_rows = self.top.get().map_or(Condition::ALWAYS, TopN::condition);
            if !self.may_hold(&best_rows, candidate) {
                self.report.lock().segments_pruned += 1;
                continue;
            }
            let mut segment = Segment::new(
                Arc::clone(&self.scan.schema),
                candidate.footer.segments[candidate.segment].rows,
            );
            let mut mask = Mask::all(segment.rows);
            // The bar of a top-N goes first, as it rules out most blocks by their bounds alone.
            if let Some(top) = self.top.get() {
                self.load(candidate, &mut segment, &[top.column]).await?;
                filter::keep(&best_rows, &segment, &mut mask)?;
            }
            self.load(candidate, &mut segment, &self.filter_columns).await?;
            self.filter(&segment, &mut mask)?;
            if let Some(top) = self.top.get() {
                top.narrow(&segment, &mut mask)?;
            }
            if !mask.is_empty() {
                self.load(candidate, &mut segment, &self.scan.part.output).await?;
                return Ok(Some((segment, mask)));
            }
        }
    }

    fn filter(&self, segment: &Segment, mask: &mut Mask) -> Result<()> {
        let read = mask.count();
        filter::keep(&self.condition, segment, mask)?;
        let (filtered, mut joined) = (mask.count(), None);
        for (column, keys) in &self.join_keys {
            if let Some(Some(keys)) = keys.get() {
                keys.keep(segment.column(*column), mask);
                joined = Some(mask.count());
            }
        }
        let mut report = self.report.lock();
        report.rows_read += read as u64;
        report.removed_by_filter += (read - filtered) as u64;
        report.removed_by_joins += joined.map_or(0, |joined| filtered - joined) as u64;
        Ok(())
    }

    async fn load(
        &self,
        candidate: &Candidate,
        segment: &mut Segment,
        columns: &[usize],
    ) -> Result<()> {
        for &column in columns {
            if !segment.has(column) {
                let (id, data_type) =
                    (self.scan.part.column_ids[column], self.scan.schema.field(column).data_type());
                segment.set(
                    column,
                    self.storage
                        .column(
                            &candidate.file,
                            &candidate.footer,
                            candidate.segment,
                            id,
                            data_type,
                        )
                        .await?,
                );
            }
        }
        Ok(())
    }

    async fn queue(&self) -> Result<&Queue> {
        let list = async || {
            let mut all = Vec::new();
            for &file in &self.scan.part.files {
                let footer = self.storage.footer(&file).await?;
                all.extend((0..footer.segments.len()).map(|segment| Candidate {
                    file,
                    footer: Arc::clone(&footer),
                    segment,
                }));
            }
            let listed = all.len();
            all.retain(|candidate| self.may_hold(&self.condition, candidate));
            self.report.lock().segments_pruned += (listed - all.len()) as u64;
            if let Some(top) = self.top.get() {
                all.sort_by(|a, b| {
                    top.best_first(self.bounds(a, top.column), self.bounds(b, top.column))
                });
            }
            Ok(Queue { waiting: Mutex::new((0..all.len()).collect()), all })
        };
        self.queue.get_or_try_init(list).await
    }

    fn bounds<'a>(&self, candidate: &'a Candidate, column: usize) -> Option<&'a Bounds> {
        candidate.footer.segments[candidate.segment]
            .chunk(self.scan.part.column_ids[column])?
            .bounds
            .as_ref()
    }

    fn may_hold(&self, condition: &Condition, candidate: &Candidate) -> bool {
        condition.may_hold(&|column| self.bounds(candidate, column).map(Into::into))
    }
}
