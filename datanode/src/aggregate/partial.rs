//! The partial aggregate of rows that come from a join or another aggregate, not from a scan.

use std::sync::Arc;

use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::{StreamExt, TryStreamExt, stream};
use wingmate_flight_proto::Result;
use wingmate_flight_proto::plan::{Node, Operator};

use super::roll_up::RollUp;
use super::{Aggregates, MAX_PARTIAL_BYTES, reservation};

#[derive(Debug)]
pub struct GroupRows(Arc<Aggregates>);

impl GroupRows {
    pub fn replacing(aggregate: &AggregateExec) -> Option<Arc<dyn ExecutionPlan>> {
        let (input, schema) = (Arc::clone(aggregate.input()), aggregate.schema());
        let partitions = input.output_partitioning().partition_count();
        Some(Node::plan(
            Self(Aggregates::indexed(aggregate, aggregate.schema())?),
            vec![input],
            schema,
            partitions,
        ))
    }
}

impl Operator for GroupRows {
    const NAME: &str = "GroupRows";

    fn execute(
        node: &Node<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::common::Result<SendableRecordBatchStream> {
        let memory = reservation::<Self>(&context);
        let mut roll_up = RollUp::new(Arc::clone(&node.operator.0));
        let input = node.inputs[0]
            .execute(partition, context)?
            .map_ok(Some)
            .chain(stream::iter([Ok(None)]));
        let states = input.map(move |rows| {
            let sends = match rows? {
                Some(rows) if rows.num_rows() == 0 => false,
                Some(rows) => {
                    roll_up.add_rows(&rows)?;
                    let bytes = roll_up.bytes();
                    bytes > MAX_PARTIAL_BYTES || memory.try_resize(bytes).is_err()
                }
                None => true,
            };
            // What is sent stays counted until the next rows are asked for.
            let states = if sends { roll_up.drain(None)? } else { Vec::new() };
            Result::<_>::Ok(stream::iter(states).map(Result::<_>::Ok))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(node.schema(), states.try_flatten().err_into())))
    }
}
