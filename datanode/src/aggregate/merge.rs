//! The final aggregate after a shuffle, for one integer key: by array index while the keys allow.

use std::sync::Arc;

use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::{StreamExt, TryStreamExt, stream};
use wingmate_flight_proto::plan::{Node, Operator};

use super::Aggregates;
use super::dense_groups::Groups;
use super::roll_up::RollUp;

#[derive(Debug)]
pub struct MergeGroups(Arc<Aggregates>);

impl MergeGroups {
    pub fn replacing(aggregate: &AggregateExec) -> Option<Arc<dyn ExecutionPlan>> {
        let input = aggregate.input();
        if aggregate.group_expr().expr().len() != 1
            || !Groups::indexes(input.schema().field(0).data_type())
        {
            return None;
        }
        let merge = Self(Arc::new(
            Aggregates::new(aggregate, input.schema(), |expr| Ok(Arc::clone(expr))).ok()?,
        ));
        Some(Node::plan(
            merge,
            vec![Arc::clone(input)],
            aggregate.schema(),
            input.output_partitioning().partition_count(),
        ))
    }
}

impl Operator for MergeGroups {
    const NAME: &str = "MergeGroups";

    fn execute(
        node: &Node<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::common::Result<SendableRecordBatchStream> {
        let memory = MemoryConsumer::new(Self::NAME).register(context.memory_pool());
        let mut input = node.inputs[0].execute(partition, context)?;
        let (mut roll_up, schema) = (RollUp::new(Arc::clone(&node.operator.0)), node.schema());
        let merged = async move {
            while let Some(batch) = input.try_next().await? {
                if batch.num_rows() > 0 {
                    roll_up.add(vec![batch], false)?;
                    memory.try_resize(roll_up.bytes())?;
                }
            }
            datafusion::common::Result::<_>::Ok(stream::iter(roll_up.drain(Some(&schema))?).map(Ok))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            node.schema(),
            stream::once(merged).try_flatten(),
        )))
    }
}
