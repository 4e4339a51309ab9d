//! A sort that keeps thousands of rows, as under a deep OFFSET. DataFusion's heap takes a microsecond
//! for each row that enters it, so here rows are collected, and now and then the best are selected.

use std::fmt;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{filter_record_batch, interleave_record_batch};
use arrow::row::{OwnedRow, Row, RowConverter, Rows, SortField};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use wingmate_flight_proto::plan::{Node, Operator};
use wingmate_flight_proto::transport::batch_bytes;

use crate::BATCH_ROWS;

const MIN_ROWS: usize = 1000;
/// Selecting copies the rows that it keeps, and lists all.
const COPIES: usize = 2;
const SELECTION_BYTES_PER_ROW: usize = 24;

#[derive(Debug)]
pub struct FirstRows {
    order: LexOrdering,
    rows: usize,
}

impl FirstRows {
    pub fn replacing(sort: &SortExec) -> Option<Arc<dyn ExecutionPlan>> {
        let (input, rows) = (sort.input(), sort.fetch().filter(|&rows| rows >= MIN_ROWS)?);
        let is_flat = sort.schema().fields().iter().all(|field| !field.data_type().is_nested());
        let partitions = input.output_partitioning().partition_count();
        let first = Self { order: sort.expr().clone(), rows };
        (is_flat && (sort.preserve_partitioning() || partitions == 1))
            .then(|| Node::plan(first, vec![Arc::clone(input)], sort.schema(), partitions))
    }

    /// For rows that do not fit in memory. Only a sort without a limit spills.
    fn by_spilling(
        &self,
        rows: SendableRecordBatchStream,
        context: Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let schema = rows.schema();
        let rest = Node::plan(Rest(Mutex::new(Some(rows))), Vec::new(), schema, 1);
        let sorted = Arc::new(SortExec::new(self.order.clone(), rest));
        Ok(LocalLimitExec::new(sorted, self.rows).execute(0, context)?.boxed())
    }
}

/// A stream that has begun, as the input of a plan.
struct Rest(Mutex<Option<SendableRecordBatchStream>>);

impl fmt::Debug for Rest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(Self::NAME)
    }
}

impl Operator for Rest {
    const NAME: &str = "Rest";

    fn execute(
        node: &Node<Self>,
        _: usize,
        _: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        node.operator
            .0
            .lock()
            .take()
            .ok_or_else(|| internal_datafusion_err!("a stream is read twice"))
    }
}

impl Operator for FirstRows {
    const NAME: &str = "FirstRows";

    fn execute(
        node: &Node<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let memory = MemoryConsumer::new(Self::NAME).register(context.memory_pool());
        let (mut input, schema) =
            (node.inputs[0].execute(partition, Arc::clone(&context))?, node.schema());
        let fields =
            node.operator.order.iter().map(|key| {
                Ok(SortField::new_with_options(key.expr.data_type(&schema)?, key.options))
            });
        let converter = RowConverter::new(fields.collect::<Result<_>>()?)?;
        let mut held = Held {
            wanted: Arc::clone(&node.operator),
            converter,
            batches: Vec::new(),
            rows: 0,
            bytes: 0,
            bar: None,
        };
        let first = async move {
            while let Some(batch) = input.try_next().await? {
                held.add(batch)?;
                if held.rows / 2 >= held.wanted.rows {
                    held.select(false)?;
                    tokio::task::yield_now().await;
                }
                if memory
                    .try_resize(COPIES * held.bytes + SELECTION_BYTES_PER_ROW * held.rows)
                    .is_err()
                {
                    let (wanted, schema) = (Arc::clone(&held.wanted), input.schema());
                    let rest = held.into_stream().chain(input);
                    return wanted.by_spilling(
                        Box::pin(RecordBatchStreamAdapter::new(schema, rest)),
                        context,
                    );
                }
            }
            held.select(true)?;
            Ok(held.into_stream().map(move |batch| (batch, &memory).0).boxed())
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, stream::once(first).try_flatten())))
    }
}

struct Held {
    wanted: Arc<FirstRows>,
    converter: RowConverter,
    /// Each with its rows' keys.
    batches: Vec<(RecordBatch, Rows)>,
    rows: usize,
    bytes: usize,
    /// Enough rows have this key or a lesser one.
    bar: Option<OwnedRow>,
}

impl Held {
    fn into_stream(self) -> impl Stream<Item = Result<RecordBatch>> {
        stream::iter(self.batches.into_iter().map(|(batch, _)| Ok(batch)))
    }

    fn add(&mut self, batch: RecordBatch) -> Result<()> {
        let keys =
            self.wanted.order.iter().map(|key| Ok(key.evaluate_to_sort_column(&batch)?.values));
        let keys = self.converter.convert_columns(&keys.collect::<Result<Vec<_>>>()?)?;
        let beats = |key: &Row| self.bar.as_ref().is_none_or(|bar| *key < bar.row());
        let passing = BooleanArray::from_iter(keys.iter().map(|key| beats(&key)));
        if passing.has_true() {
            self.hold(
                filter_record_batch(&batch, &passing)?,
                keys.iter().zip(passing.values()).filter(|pair| pair.1).map(|pair| pair.0),
            );
        }
        Ok(())
    }

    fn hold<'a>(&mut self, batch: RecordBatch, rows: impl Iterator<Item = Row<'a>>) {
        let mut keys = self.converter.empty_rows(batch.num_rows(), 0);
        rows.for_each(|row| keys.push(row));
        self.rows += batch.num_rows();
        self.bytes += batch_bytes(&batch) + keys.size();
        self.batches.push((batch, keys));
    }

    fn select(&mut self, sorted: bool) -> Result<()> {
        let (batches, keys): (Vec<_>, Vec<_>) = self.batches.drain(..).unzip();
        let mut best = Vec::with_capacity(self.rows);
        for (keys, batch) in keys.iter().zip(0u32..) {
            best.extend(keys.iter().zip(0u32..).map(|(key, row)| (key.data(), batch, row)));
        }
        let key_of = |&(_, batch, row): &(_, u32, u32)| keys[batch as usize].row(row as usize);
        if best.len() > self.wanted.rows {
            self.bar = Some(key_of(best.select_nth_unstable(self.wanted.rows - 1).1).owned());
            best.truncate(self.wanted.rows);
        }
        if sorted {
            best.sort_unstable();
        }
        (self.rows, self.bytes) = (0, 0);
        for piece in best.chunks(BATCH_ROWS) {
            let rows =
                Vec::from_iter(piece.iter().map(|&(_, batch, row)| (batch as usize, row as usize)));
            self.hold(
                interleave_record_batch(&Vec::from_iter(&batches), &rows)?,
                piece.iter().map(key_of),
            );
        }
        Ok(())
    }
}
