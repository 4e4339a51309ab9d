//! Returns a scan's rows as Arrow batches, decoding only those that passed.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{TryStreamExt, stream};
use wingmate_flight_proto::Result;
use wingmate_flight_proto::plan::{Node, Operator};
use wingmate_kernels::Mask;

use super::{Scanner, Segment};
use crate::BATCH_ROWS;

#[derive(Debug)]
pub struct RowScan(pub Arc<Scanner>);

impl Operator for RowScan {
    const NAME: &str = "RowScan";

    fn execute(
        node: &Node<Self>,
        _: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::common::Result<SendableRecordBatchStream> {
        let reader = Reader {
            scanner: Arc::clone(&node.operator.0),
            context,
            schema: node.schema(),
            current: None,
        };
        let batches = stream::try_unfold(reader, async |mut reader| {
            Result::<_>::Ok(reader.next().await?.map(|batch| (batch, reader)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(node.schema(), batches.err_into())))
    }
}

struct Reader {
    scanner: Arc<Scanner>,
    context: Arc<TaskContext>,
    schema: SchemaRef,
    /// A segment, and those of its rows that are still to be returned.
    current: Option<(Segment, Mask)>,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        tokio::task::consume_budget().await;
        loop {
            if let Some((segment, mask)) = &mut self.current
                && let rows @ [_, ..] = mask.pop_front(BATCH_ROWS).as_slice()
            {
                let columns = self
                    .scanner
                    .scan
                    .part
                    .output
                    .iter()
                    .map(|&column| segment.column(column).decode(rows));
                let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
                return Ok(Some(RecordBatch::try_new_with_options(
                    Arc::clone(&self.schema),
                    columns.collect::<Result<_, _>>()?,
                    &options,
                )?));
            }
            self.current = self.scanner.next(&self.context).await?;
            if self.current.is_none() {
                return Ok(None);
            }
        }
    }
}
