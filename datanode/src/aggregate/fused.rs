//! The operator that scans, filters and aggregates. Each of its partitions is one thread.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::file::Bounds;
use wingmate_flight_proto::plan::{Node, Operator, shape};
use wingmate_flight_proto::prune::ValueSet;
use wingmate_flight_proto::value::Value;
use wingmate_kernels::Mask;

use super::roll_up::{RollUp, finish};
use super::shared::SharedDictionaries;
use super::spill::Spill;
use super::table::{Binding, Table};
use super::{Aggregates, MAX_PARTIAL_BYTES, reservation};
use crate::scan::{Scanner, Segment};

/// More states than this are not worth merging while the other threads wait.
const MAX_SHARED_GROUPS: usize = 1 << 16;
const MAX_SHARED_BYTES: usize = 4 << 20;
/// After this many states, merging stops once most of a table's groups are new: the final
/// aggregate would only do the same work again.
const TRIAL_STATES: usize = 1 << 20;
const MAX_NEW_SHARE: f64 = 0.5;
/// It stops sooner if nearly all are, as when each segment has its own hours.
const MIN_DISJOINT_STATES: usize = 1 << 17;
const DISJOINT_SHARE: f64 = 0.95;

pub struct AggregateScan {
    scanner: Arc<Scanner>,
    aggregates: Arc<Aggregates>,
    /// Set if the output is final values, not partial states.
    result: Option<(SchemaRef, Arc<Spill>)>,
    shared_keys: OnceCell<Option<(usize, ValueSet)>>,
    dictionaries: OnceCell<SharedDictionaries>,
    /// By thread: the most partial states that one group can have among those that it returned.
    repeats: Mutex<HashMap<usize, f64>>,
    /// The groups of the threads that have finished, and the number of those still at work.
    finished: Mutex<(RollUp, usize)>,
}

impl AggregateScan {
    pub fn new(scanner: Arc<Scanner>, aggregates: Aggregates) -> Self {
        aggregates.calls.iter().flat_map(|call| &call.picks).for_each(|by| scanner.begin_with(by));
        Self::with_result(scanner, Arc::new(aggregates), None)
    }

    /// The same aggregation, together with the final aggregate that follows it on this node.
    pub fn completed(&self, last: &AggregateExec) -> Self {
        let result = (last.schema(), Spill::new(last));
        Self::with_result(Arc::clone(&self.scanner), Arc::clone(&self.aggregates), Some(result))
    }

    fn with_result(
        scanner: Arc<Scanner>,
        aggregates: Arc<Aggregates>,
        result: Option<(SchemaRef, Arc<Spill>)>,
    ) -> Self {
        let finished = Mutex::new((RollUp::new(Arc::clone(&aggregates)), 0));
        let (shared_keys, dictionaries, repeats) = Default::default();
        Self { scanner, aggregates, result, shared_keys, dictionaries, repeats, finished }
    }

    pub fn repeats(&self, partition: usize) -> f64 {
        self.repeats.lock().get(&partition).copied().unwrap_or(0.0)
    }

    async fn find_dictionaries(&self, memory: &MemoryReservation) -> Result<SharedDictionaries> {
        match self.shared_keys.get() {
            Some(None) => SharedDictionaries::find(&self.scanner, &self.aggregates, memory).await,
            // Groups that each lie in one segment gain nothing by them.
            _ => Ok(SharedDictionaries::default()),
        }
    }

    /// A key on which the segments hardly overlap, as when it leads the sort order, and the values
    /// where they do. A group with any other value lies in one segment, and needs no merging.
    async fn find_shared_keys(
        &self,
        context: &Arc<TaskContext>,
    ) -> Result<Option<(usize, ValueSet)>> {
        for (key, expr) in self.aggregates.keys.iter().enumerate().filter(|_| self.result.is_some())
        {
            let Some(column) = shape::column(expr) else { continue };
            let Some(bounds) = self.scanner.segment_bounds(column, context).await? else {
                continue;
            };
            let shared = overlaps(bounds.clone());
            let own = shared.clone().complement();
            if 2 * bounds.iter().filter(|bounds| own.overlaps(&bounds.low, &bounds.end)).count()
                > bounds.len()
            {
                return Ok(Some((key, shared)));
            }
        }
        Ok(None)
    }
}

/// NULL, and the values that are within two or more of the bounds.
fn overlaps(mut bounds: Vec<&Bounds>) -> ValueSet {
    bounds.sort_by_key(|bounds| &bounds.low);
    let mut reached = &Value::Lowest;
    let ranges = bounds.into_iter().map(|bounds| {
        let overlap = (bounds.low.clone(), reached.min(&bounds.end).clone());
        reached = reached.max(&bounds.end);
        overlap
    });
    ValueSet::union([ValueSet::new(ranges), ValueSet::null()])
}

impl std::fmt::Debug for AggregateScan {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.aggregates.fmt(f)
    }
}

impl Operator for AggregateScan {
    const NAME: &str = "AggregateScan";

    fn execute(
        node: &Node<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::common::Result<SendableRecordBatchStream> {
        let thread = Thread {
            scan: Arc::clone(&node.operator),
            partition,
            memory: reservation::<Self>(&context),
            context,
            phase: Phase::Idle,
            table: None,
            roll_up: RollUp::new(Arc::clone(&node.operator.aggregates)),
            merging: true,
            ready: VecDeque::new(),
        };
        let batches = stream::try_unfold(thread, async |mut thread| {
            Result::<_>::Ok(thread.next().await?.map(|batch| (batch, thread)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(node.schema(), batches.err_into())))
    }
}

enum Phase {
    Idle,
    Scanning,
    /// Returning groups that were spilled.
    Merging(SendableRecordBatchStream),
    Done,
}

struct Thread {
    scan: Arc<AggregateScan>,
    partition: usize,
    memory: MemoryReservation,
    context: Arc<TaskContext>,
    phase: Phase,
    table: Option<Table>,
    roll_up: RollUp,
    merging: bool,
    ready: VecDeque<RecordBatch>,
}

impl Thread {
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        while self.ready.is_empty() {
            match &mut self.phase {
                Phase::Idle => {
                    self.scan
                        .shared_keys
                        .get_or_try_init(|| self.scan.find_shared_keys(&self.context))
                        .await?;
                    self.scan
                        .dictionaries
                        .get_or_try_init(|| self.scan.find_dictionaries(&self.memory))
                        .await?;
                    self.scan.finished.lock().1 += 1;
                    self.phase = Phase::Scanning;
                }
                Phase::Scanning => match self.scan.scanner.next(&self.context).await? {
                    Some((segment, rows)) => self.add(segment, &rows)?,
                    None => self.finish()?,
                },
                Phase::Merging(groups) => return Ok(groups.try_next().await?),
                Phase::Done => break,
            }
        }
        Ok(self.ready.pop_front())
    }

    /// `unique` says that no group is twice among the batches.
    fn send(&mut self, batches: Vec<RecordBatch>, unique: bool) {
        if !batches.is_empty() {
            *self.scan.repeats.lock().entry(self.partition).or_default() +=
                if unique { 1.0 } else { f64::INFINITY };
        }
        self.ready.extend(batches);
    }

    fn add(&mut self, mut segment: Segment, rows: &Mask) -> Result<()> {
        if let Some(dictionaries) = self.scan.dictionaries.get() {
            dictionaries.recode(&mut segment, rows);
        }
        let binding = Binding::new(&self.scan.aggregates, &segment, rows, self.table.as_ref())?;
        if self
            .table
            .as_ref()
            .is_some_and(|table| !table.accepts(&binding) || table.bytes() > MAX_PARTIAL_BYTES)
        {
            self.flush()?;
        }
        let table = Table::add(self.table.take(), &self.scan.aggregates, binding)?;
        let bytes = table.bytes() + self.roll_up.bytes();
        self.table = Some(table);
        if self.memory.try_resize(bytes).is_err() {
            self.flush()?;
            self.release()?;
        }
        Ok(())
    }

    /// Frees memory: partial states are sent on, and those of a whole aggregate are spilled.
    fn release(&mut self) -> Result<()> {
        let states = self.roll_up.drain(None)?;
        match &self.scan.result {
            Some((_, spill)) => spill.add(&states, &self.context)?,
            None => self.send(states, true),
        }
        self.memory.free();
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let Some(table) = self.table.take() else { return Ok(()) };
        // A roll-up would hold no more groups than this table did.
        self.merging &= table.bytes() <= MAX_PARTIAL_BYTES;
        let flushed = table.flush(self.scan.shared_keys.get().and_then(Option::as_ref))?;
        if let Some((result, _)) = &self.scan.result {
            for states in &flushed.complete {
                self.ready.push_back(finish(&self.scan.aggregates, states, result)?);
            }
            return self.roll_up.add(flushed.partial, flushed.unique);
        }
        if !self.merging {
            self.send(flushed.partial, flushed.unique);
            return Ok(());
        }
        let (states, groups) = (self.roll_up.added, self.roll_up.groups());
        self.roll_up.add(flushed.partial, flushed.unique)?;
        let new_share = self.roll_up.groups().saturating_sub(groups) as f64
            / (self.roll_up.added - states) as f64;
        let is_disjoint = states >= MIN_DISJOINT_STATES && new_share > DISJOINT_SHARE;
        self.merging = !is_disjoint && (states < TRIAL_STATES || new_share < MAX_NEW_SHARE);
        if !self.merging || self.roll_up.bytes() > MAX_PARTIAL_BYTES {
            let states = self.roll_up.drain(None)?;
            self.send(states, true);
        }
        Ok(())
    }

    /// The last thread to finish returns the groups of all.
    fn finish(&mut self) -> Result<()> {
        self.phase = Phase::Done;
        self.flush()?;
        if self.memory.try_resize(self.roll_up.bytes()).is_err() {
            self.release()?;
        }
        let large =
            self.roll_up.groups() > MAX_SHARED_GROUPS || self.roll_up.bytes() > MAX_SHARED_BYTES;
        let alone = self.scan.result.is_none() && large;
        let mut own = self.roll_up.drain(None)?;
        if alone {
            self.send(std::mem::take(&mut own), true);
        }
        let scan = Arc::clone(&self.scan);
        let (all, working) = &mut *scan.finished.lock();
        all.add(own, true)?;
        *working -= 1;
        match &scan.result {
            _ if *working > 0 => {}
            Some((_, spill)) if !spill.is_empty() => {
                self.phase =
                    Phase::Merging(spill.finish(all.drain(None)?, Arc::clone(&self.context))?);
                self.memory.free();
            }
            result => self.send(all.drain(result.as_ref().map(|(schema, _)| schema))?, true),
        }
        Ok(())
    }
}
