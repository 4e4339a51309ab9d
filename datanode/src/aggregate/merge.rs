//! The final aggregate after a shuffle, for keys that the kernels' index takes.

use std::sync::Arc;

use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::{StreamExt, TryStreamExt, stream};
use wingmate_flight_proto::plan::{Node, Operator};

use wingmate_kernels::KeyIndex;

use super::Aggregates;
use super::roll_up::RollUp;

#[derive(Debug)]
pub struct MergeGroups(Arc<Aggregates>);

impl MergeGroups {
    pub fn replacing(aggregate: &AggregateExec) -> Option<Arc<dyn ExecutionPlan>> {
        let input = aggregate.input();
        let (schema, keys) = (input.schema(), aggregate.group_expr().num_group_exprs());
        KeyIndex::new(schema.fields()[..keys].iter().map(|key| key.data_type().clone()).collect())?;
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
                roll_up.add(vec![batch], false)?;
                memory.try_resize(roll_up.bytes())?;
            }
            datafusion::common::Result::<_>::Ok(stream::iter(roll_up.drain(Some(&schema))?).map(Ok))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            node.schema(),
            stream::once(merged).try_flatten(),
        )))
    }
}
