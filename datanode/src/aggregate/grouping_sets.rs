//! ROLLUP, CUBE and GROUPING SETS: the scan groups by all keys, and each set gets a copy of those states.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::{AggregateExec, PhysicalGroupBy, evaluate_group_by};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    ChildrenPropertiesMode, ExecutionPlan, ExecutionPlanProperties, ReplaceChildrenOptions,
};
use futures::{StreamExt, TryStreamExt, stream};
use wingmate_flight_proto::plan::{Node, Operator};

#[derive(Debug)]
pub struct ExpandSets {
    /// Over the key columns of the states.
    sets: PhysicalGroupBy,
    /// The aggregate over no rows, in which a set without keys still has its group.
    of_nothing: Arc<dyn ExecutionPlan>,
}

impl ExpandSets {
    /// The partial `aggregate`'s columns, without the one that numbers a row's set.
    pub fn input_schema(aggregate: &AggregateExec) -> SchemaRef {
        let (mut fields, group_by) = (aggregate.schema().fields().to_vec(), aggregate.group_expr());
        fields.drain(group_by.expr().len()..group_by.num_group_exprs());
        Arc::new(Schema::new(fields))
    }

    pub fn over(
        aggregate: &AggregateExec,
        states: Arc<dyn ExecutionPlan>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let group_by = aggregate.group_expr();
        if group_by.is_single() {
            return Ok(states);
        }
        let keys = group_by.expr().iter().enumerate();
        let keys = keys.map(|(at, (_, name))| (Arc::new(Column::new(name, at)) as _, name.clone()));
        let (nulls, groups) = (group_by.null_expr().to_vec(), group_by.groups().to_vec());
        let of_nothing = Arc::new(aggregate.clone()).replace_children(
            vec![Arc::new(EmptyExec::new(aggregate.input().schema()))],
            ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute),
        )?;
        let expand =
            Self { sets: PhysicalGroupBy::new(keys.collect(), nulls, groups, true), of_nothing };
        let partitions = states.output_partitioning().partition_count();
        Ok(Node::plan(expand, vec![states], aggregate.schema(), partitions))
    }
}

impl Operator for ExpandSets {
    const NAME: &str = "ExpandSets";

    fn execute(
        node: &Node<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (expand, schema) = (Arc::clone(&node.operator), node.schema());
        let of_nothing = expand.of_nothing.execute(0, Arc::clone(&context))?;
        let copies = node.inputs[0].execute(partition, context)?.map(move |states| {
            let (states, schema) = (states?, Arc::clone(&schema));
            let calls = states.columns()[expand.sets.expr().len()..].to_vec();
            let copy = move |keys| {
                RecordBatch::try_new(Arc::clone(&schema), [keys, calls.clone()].concat())
            };
            Result::<_>::Ok(
                stream::iter(evaluate_group_by(&expand.sets, &states)?).map(copy).err_into(),
            )
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            node.schema(),
            copies.try_flatten().chain(of_nothing),
        )))
    }
}
