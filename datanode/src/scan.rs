//! Hands a scan's segments to its threads, each with the mask of the rows that pass the filter.

mod filter;
mod join_keys;
mod late_filter;
mod like;
mod numbers;
mod rows;
mod segment;
mod top;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use datafusion::execution::TaskContext;
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
pub use filter::code_set;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
pub use join_keys::{KeyCollector, SharedKeys};
pub use late_filter::LateFilter;
pub use numbers::{Number, Numbers, Value, rounding, scaled};
use parking_lot::Mutex;
pub use rows::{RowScan, decoded_rows};
use segment::Outline;
pub use segment::{Segment, columns_of, evaluate, evaluate_on, may_allocate};
use tokio::sync::OnceCell;
use top::{TopN, TopOfNumber, best_first};
use wingmate_flight_proto::Result;
use wingmate_flight_proto::file::Bounds;
use wingmate_flight_proto::plan::{Scan, shape};
use wingmate_flight_proto::prune::Condition;
use wingmate_flight_proto::ticket::ScanReport;
use wingmate_flight_proto::value::Value as Point;
use wingmate_kernels::Mask;

use crate::FILES_AT_ONCE;
use crate::files::{Files, OpenFile};

/// Against more values than this, a Bloom filter would hardly ever rule a segment out.
const MAX_BLOOM_PROBES: usize = 1000;

#[derive(Debug)]
pub struct Scanner {
    pub scan: Arc<Scan>,
    pub files: Arc<Files>,
    condition: Condition,
    /// The columns that the condition holds to a few values, and those values.
    points: Vec<(usize, Vec<Point>)>,
    join_keys: Vec<(usize, SharedKeys)>,
    late_filters: Mutex<Vec<Arc<LateFilter>>>,
    /// The column by which segments are read in order, and whether it descends.
    order: OnceLock<(usize, bool)>,
    top: OnceLock<TopN>,
    top_of_number: OnceLock<TopOfNumber>,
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
    /// The late filters, and their columns.
    late: (Condition, Vec<usize>),
    outline: Arc<Outline>,
}

#[derive(Debug)]
struct Candidate {
    file: Arc<OpenFile>,
    segment: usize,
}

impl Scanner {
    /// Without `kernels`, DataFusion evaluates the whole filter on decoded rows.
    pub fn new(
        files: Arc<Files>,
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
        let points = scan.filter.iter().flat_map(columns_of).filter_map(|column| {
            Some((column, condition.values_of(column).points(MAX_BLOOM_PROBES)?))
        });
        let points = points.collect();
        let report = Mutex::new(ScanReport { id: scan.part.id, ..ScanReport::default() });
        Self {
            scan,
            files,
            points,
            condition,
            join_keys,
            late_filters: Mutex::default(),
            order: OnceLock::new(),
            top: OnceLock::new(),
            top_of_number: OnceLock::new(),
            filter_columns,
            queue: OnceCell::new(),
            report,
        }
    }

    pub fn output_columns(&self) -> Vec<PhysicalExprRef> {
        let all = shape::columns(&self.scan.schema);
        self.scan.part.output.iter().map(|&column| Arc::clone(&all[column])).collect()
    }

    pub fn add_filter(&self, filter: LateFilter) {
        self.late_filters.lock().push(Arc::new(filter));
    }

    /// Only the first `rows` by `key` are wanted.
    pub fn limit_to(&self, key: PhysicalSortExpr, rows: usize) {
        self.begin_with(&key);
        let PhysicalSortExpr { expr: key, options: order } = key;
        match TopN::new(&key, order, rows, &self.scan.schema) {
            Some(top) => drop(self.top.set(top)),
            None => drop(self.top_of_number.set(TopOfNumber { key, order, rows })),
        }
    }

    /// Reads first the segments that come first by `key`. They set a bar that rules out other rows.
    pub fn begin_with(&self, key: &PhysicalSortExpr) {
        if let Some(column) = shape::compared_column(&key.expr) {
            self.order.get_or_init(|| (column, key.options.descending));
        }
    }

    pub fn report(&self) -> ScanReport {
        *self.report.lock()
    }

    /// The bounds of a column in each segment that the scan may read.
    pub async fn segment_bounds(
        &self,
        column: usize,
        context: &Arc<TaskContext>,
    ) -> Result<Option<Vec<&Bounds>>> {
        Ok(bounds_of(&self.queue(context).await?.all, column))
    }

    /// The next segment with rows that pass, holding the output columns.
    pub async fn next(&self, context: &Arc<TaskContext>) -> Result<Option<(Segment, Mask)>> {
        let queue = self.queue(context).await?;
        loop {
            // Lets the thread answer other calls, and notice that this one was cancelled.
            tokio::task::yield_now().await;
            let Some(index) = queue.waiting.lock().pop_front() else { return Ok(None) };
            let candidate = &queue.all[index];
            let best_rows = self.top.get().map_or(Condition::ALWAYS, TopN::condition);
            if !candidate.may_hold(&best_rows) || !self.may_have_points(candidate).await? {
                self.report.lock().segments_pruned += 1;
                continue;
            }
            let rows = candidate.file.rows(candidate.segment);
            let mut segment =
                Segment::new(Arc::clone(&self.scan.schema), rows, Arc::clone(&queue.outline));
            let mut mask = candidate.file.mask(candidate.segment);
            // The bar of a top-N goes first, as it rules out most blocks by their bounds alone.
            if let Some(top) = self.top.get() {
                candidate.load(&mut segment, &[top.column]).await?;
                filter::keep(&best_rows, &segment, &mut mask)?;
            }
            candidate.load(&mut segment, &self.filter_columns).await?;
            candidate.load(&mut segment, &queue.late.1).await?;
            self.filter(&queue.late.0, &segment, &mut mask)?;
            if let Some(top) = self.top.get() {
                top.narrow(&segment, &mut mask)?;
            }
            if !mask.is_empty() {
                candidate.load(&mut segment, &self.scan.part.output).await?;
                self.top_of_number.get().and_then(|top| top.narrow(&segment, &mut mask));
                return Ok(Some((segment, mask)));
            }
        }
    }

    fn filter(&self, late: &Condition, segment: &Segment, mask: &mut Mask) -> Result<()> {
        let read = mask.count();
        filter::keep(&self.condition, segment, mask)?;
        let filtered = mask.count();
        filter::keep(late, segment, mask)?;
        for (column, keys) in &self.join_keys {
            if let Some(Some(keys)) = keys.get() {
                keys.keep(segment.column(*column), mask);
            }
        }
        let mut report = self.report.lock();
        report.rows_read += read as u64;
        report.removed_by_filter += (read - filtered) as u64;
        report.removed_by_joins += (filtered - mask.count()) as u64;
        Ok(())
    }

    async fn late_condition(&self, context: &Arc<TaskContext>) -> Result<(Condition, Vec<usize>)> {
        let (filters, mut parts, mut columns) =
            (self.late_filters.lock().clone(), Vec::new(), Vec::new());
        for filter in filters {
            let filter = filter.resolve(&self.scan.schema, Arc::clone(context)).await?;
            parts.push(Condition::new(&filter, &self.scan.schema));
            columns.extend(columns_of(&filter));
        }
        Ok((Condition::All(parts), columns))
    }

    async fn may_have_points(&self, candidate: &Candidate) -> Result<bool> {
        for (column, values) in &self.points {
            if !candidate.file.may_have(candidate.segment, *column, values).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn queue(&self, context: &Arc<TaskContext>) -> Result<&Queue> {
        let list = async || {
            let late = self.late_condition(context).await?;
            let open = |file| OpenFile::open(Arc::clone(&self.files), Arc::clone(&self.scan), file);
            let files =
                stream::iter(self.scan.part.files.clone()).map(open).buffered(FILES_AT_ONCE);
            let mut all = Vec::new();
            for file in files.map_ok(Arc::new).try_collect::<Vec<_>>().await? {
                all.extend(
                    (0..file.segments())
                        .map(|segment| Candidate { file: Arc::clone(&file), segment }),
                );
            }
            let listed = all.len();
            all.retain(|candidate| {
                candidate.may_hold(&self.condition) && candidate.may_hold(&late.0)
            });
            self.report.lock().segments_pruned += (listed - all.len()) as u64;
            if let Some(&(column, descending)) = self.order.get() {
                all.sort_by(|a, b| best_first(a.bounds(column), b.bounds(column), descending));
            }
            let bounds = (0..self.scan.schema.fields().len())
                .map(|column| Some(Bounds::union(bounds_of(&all, column)?.into_iter())));
            let segments_per_thread = all.len().div_ceil(self.scan.part.threads.max(1));
            let outline = Arc::new(Outline { segments_per_thread, bounds: bounds.collect() });
            Ok(Queue { waiting: Mutex::new((0..all.len()).collect()), late, all, outline })
        };
        self.queue.get_or_try_init(list).await
    }
}

fn bounds_of(candidates: &[Candidate], column: usize) -> Option<Vec<&Bounds>> {
    candidates.iter().map(|candidate| candidate.bounds(column)).collect()
}

impl Candidate {
    /// Columns that are not cached are fetched side by side.
    async fn load(&self, segment: &mut Segment, columns: &[usize]) -> Result<()> {
        let missing =
            Vec::from_iter(columns.iter().copied().filter(|&column| !segment.has(column)).unique());
        let loads =
            Vec::from_iter(missing.iter().map(|&column| self.file.column(self.segment, column)));
        for (column, encoded) in missing.into_iter().zip(try_join_all(loads).await?) {
            segment.set(column, encoded);
        }
        Ok(())
    }

    fn bounds(&self, column: usize) -> Option<&Bounds> {
        self.file.bounds(self.segment, column)
    }

    fn may_hold(&self, condition: &Condition) -> bool {
        condition.may_hold(&|column| self.bounds(column).map(Into::into))
    }
}
