//! Gathers the keys of a join's build side, for a scan on its probe side to filter by.

use std::sync::{Arc, OnceLock};
use std::task::ready;

use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, stream};
use wingmate_flight_proto::plan::{Node, Operator};
use wingmate_kernels::KeySet;

/// Set once the build side is complete. The join reads its probe side only after that.
pub type SharedKeys = Arc<OnceLock<Option<KeySet>>>;

/// Its input has one partition.
#[derive(Debug)]
pub struct KeyCollector {
    pub column: usize,
    pub keys: SharedKeys,
}

impl Operator for KeyCollector {
    const NAME: &str = "KeyCollector";

    fn execute(
        node: &Node<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let collector = Arc::clone(&node.operator);
        let mut input = node.inputs[0].execute(partition, context)?;
        let mut arrays = Vec::new();
        let batches = stream::poll_fn(move |task| {
            let batch = ready!(input.poll_next_unpin(task));
            match &batch {
                Some(Ok(batch)) => arrays.push(Arc::clone(batch.column(collector.column))),
                Some(Err(_)) => drop(collector.keys.set(None)),
                None => drop(collector.keys.set(KeySet::new(&std::mem::take(&mut arrays)))),
            }
            batch.into()
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(node.schema(), batches)))
    }
}
