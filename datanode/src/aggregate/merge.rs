//! The final aggregate after a shuffle, for keys that the kernels' index takes.

use std::sync::Arc;

use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::{StreamExt, TryStreamExt, stream};
use wingmate_flight_proto::plan::{Node, Operator};

use super::roll_up::RollUp;
use super::spill::Spill;
use super::{Aggregates, reservation};

#[derive(Debug)]
pub struct MergeGroups {
    aggregates: Arc<Aggregates>,
    last: AggregateExec,
}

impl MergeGroups {
    pub fn replacing(aggregate: &AggregateExec) -> Option<Arc<dyn ExecutionPlan>> {
        let input = aggregate.input();
        let merge = Self {
            aggregates: Aggregates::indexed(aggregate, input.schema())?,
            last: aggregate.clone(),
        };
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
        let memory = reservation::<Self>(&context);
        let mut input = node.inputs[0].execute(partition, Arc::clone(&context))?;
        let (mut roll_up, schema) =
            (RollUp::new(Arc::clone(&node.operator.aggregates)), node.schema());
        let spill = Spill::new(&node.operator.last);
        let merged = async move {
            while let Some(batch) = input.try_next().await? {
                roll_up.add(vec![batch], false)?;
                if memory.try_resize(roll_up.bytes()).is_err() {
                    spill.add(&roll_up.drain(None)?, &context)?;
                    memory.free();
                }
            }
            datafusion::common::Result::<_>::Ok(match spill.is_empty() {
                // The groups stay counted until the last is read.
                true => stream::iter(roll_up.drain(Some(&schema))?)
                    .map(move |batch| (Ok(batch), &memory).0)
                    .boxed(),
                false => spill.finish(roll_up.drain(None)?, context)?.boxed(),
            })
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            node.schema(),
            stream::once(merged).try_flatten(),
        )))
    }
}
