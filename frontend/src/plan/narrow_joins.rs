//! Lets an inner nested-loop join return only the columns that are read of it. Once DataFusion has
//! pushed parts of its filter down it no longer would, and could not become a filter of a scan.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{JoinType, Result};
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::NestedLoopJoinExec;
use datafusion::physical_plan::projection::{ProjectionExec, remove_unnecessary_projections};

#[derive(Debug)]
pub(super) struct NarrowJoins;

impl PhysicalOptimizerRule for NarrowJoins {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan.transform_down(|plan| match is_over_inner_join(&plan) {
            true => remove_unnecessary_projections(plan),
            false => Ok(Transformed::no(plan)),
        })
        .data()
    }

    fn name(&self) -> &str {
        "narrow_joins"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn is_over_inner_join(plan: &Arc<dyn ExecutionPlan>) -> bool {
    match plan.downcast_ref::<ProjectionExec>() {
        Some(projection) => is_over_inner_join(projection.input()),
        None => plan
            .downcast_ref::<NestedLoopJoinExec>()
            .is_some_and(|join| *join.join_type() == JoinType::Inner),
    }
}
