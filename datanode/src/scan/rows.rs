//! Returns a scan's rows as Arrow batches, decoding only those that passed.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{Stream, TryStreamExt, stream};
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
        let scanner = &node.operator.0;
        let segments =
            stream::try_unfold((Arc::clone(scanner), context), async |(scanner, context)| {
                Ok(scanner.next(&context).await?.map(|segment| (segment, (scanner, context))))
            });
        Ok(decoded_rows(scanner, node.schema(), segments))
    }
}

/// The scan's output columns, in the given rows of each segment.
pub fn decoded_rows(
    scanner: &Scanner,
    schema: SchemaRef,
    segments: impl Stream<Item = Result<(Segment, Mask)>> + Send + 'static,
) -> SendableRecordBatchStream {
    let (scan, output) = (Arc::clone(&scanner.scan), Arc::clone(&schema));
    let batches = segments.map_ok(move |(segment, mut pending)| {
        let (scan, schema) = (Arc::clone(&scan), Arc::clone(&schema));
        let pieces = std::iter::repeat_with(move || pending.pop_front(BATCH_ROWS));
        stream::iter(pieces.take_while(|rows| !rows.is_empty()).map(move |rows| {
            let columns =
                scan.part.output.iter().map(|&column| segment.column(column).decode(&rows));
            let columns = columns.collect::<Result<_, _>>()?;
            let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
            Result::<_>::Ok(RecordBatch::try_new_with_options(
                Arc::clone(&schema),
                columns,
                &options,
            )?)
        }))
    });
    let batches = Box::pin(batches.try_flatten().err_into());
    Box::pin(cooperative(RecordBatchStreamAdapter::new(output, batches)))
}
