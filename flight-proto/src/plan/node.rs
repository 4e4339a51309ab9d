//! Makes a DataFusion plan node of an [`Operator`], so that each one states only what is its own.

use std::fmt::{self, Debug};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExprRef};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs,
};

pub trait Operator: Debug + Send + Sync + Sized + 'static {
    const NAME: &str;

    /// An operator that only describes work, to be replaced before the plan runs, leaves this out.
    fn execute(
        node: &Node<Self>,
        _partition: usize,
        _context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        internal_err!("{} cannot run here", node.name())
    }

    fn statistics(&self) -> Option<Statistics> {
        None
    }
}

#[derive(Debug)]
pub struct Node<O> {
    pub operator: Arc<O>,
    pub inputs: Vec<Arc<dyn ExecutionPlan>>,
    properties: Arc<PlanProperties>,
}

impl<O: Operator> Node<O> {
    /// A node that promises nothing about its rows' order or partitioning.
    pub fn plan(
        operator: O,
        inputs: Vec<Arc<dyn ExecutionPlan>>,
        schema: SchemaRef,
        partitions: usize,
    ) -> Arc<dyn ExecutionPlan> {
        let (equivalences, partitioning) =
            (EquivalenceProperties::new(schema), Partitioning::UnknownPartitioning(partitions));
        let properties = PlanProperties::new(
            equivalences,
            partitioning,
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Arc::new(Self { operator: Arc::new(operator), inputs, properties: Arc::new(properties) })
    }

    /// A node that passes its input's rows on as they come.
    pub fn over(operator: O, input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self {
            operator: Arc::new(operator),
            properties: Arc::clone(input.properties()),
            inputs: vec![input],
        })
    }
}

/// The operator of `plan`'s top node, if it is an `O`.
pub fn operator<O: Operator>(plan: &Arc<dyn ExecutionPlan>) -> Option<&Arc<O>> {
    plan.downcast_ref::<Node<O>>().map(|node| &node.operator)
}

impl<O: Operator> DisplayAs for Node<O> {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(O::NAME)
    }
}

impl<O: Operator> ExecutionPlan for Node<O> {
    fn name(&self) -> &str {
        O::NAME
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.inputs.iter().collect()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        inputs: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self {
            operator: Arc::clone(&self.operator),
            inputs,
            properties: Arc::clone(&self.properties),
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        O::execute(self, partition, context)
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(Arc::new(
            self.operator.statistics().unwrap_or_else(|| Statistics::new_unknown(&self.schema())),
        ))
    }
}

/// Passes rows on, but promises no order. A shuffle or broadcast would claim its input's order
/// while it interleaves several inputs.
#[derive(Debug)]
pub struct Unordered;

impl Unordered {
    pub fn over(input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        let (schema, partitions) =
            (input.schema(), input.properties().partitioning.partition_count());
        Node::plan(Self, vec![input], schema, partitions)
    }
}

impl Operator for Unordered {
    const NAME: &str = "Unordered";

    fn execute(
        node: &Node<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        node.inputs[0].execute(partition, context)
    }
}
