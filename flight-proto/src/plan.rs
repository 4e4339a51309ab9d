//! The plan nodes that travel in tickets, and what both sides read from expressions.

mod breathe;
mod codec;
mod contenders;
mod leading;
mod meter;
mod node;
mod scan;
mod shallow;
pub mod shape;

use std::sync::Arc;

pub use codec::{Codec, decode_plan, encode_plan};
pub use contenders::{Amount, Contenders, Nominate, Ranking};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{
    ChildrenPropertiesMode, ExecutionPlan, ExecutionPlanProperties, ReplaceChildrenOptions,
};
pub use leading::Leading;
pub use node::{Node, Operator, Unordered, operator};
pub use scan::{CollectKeys, KeyFilter, Scan, ScanFile, ScanPart, Source};

/// The plan, with what its top node needs to share a server's threads and memory with other queries.
pub fn restrained(
    plan: Arc<dyn ExecutionPlan>,
) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
    if plan.is::<RepartitionExec>()
        && plan.children()[0].output_partitioning().partition_count() > 1
    {
        // With two inputs that spill at once it waits for ever (apache/datafusion#24883).
        let one = Arc::new(CoalescePartitionsExec::new(Arc::clone(plan.children()[0])));
        return plan.replace_children(
            vec![one],
            ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute),
        );
    }
    match plan.name().ends_with("WindowAggExec") {
        true => Ok(Node::over(meter::Meter, plan)),
        false => breathe::breathing(plan),
    }
}
