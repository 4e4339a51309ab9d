//! Chooses how `count(DISTINCT x)` and its like are computed.

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::single_distinct_to_groupby::SingleDistinctToGroupBy;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::estimate::Estimate;

pub const REPLACES: &str = "single_distinct_aggregation_to_group_by";

/// Up to this many pairs of a group and a value, each datanode sends each group's set as its state.
const MAX_PAIRS_IN_STATES: f64 = (1 << 21) as f64;

/// With more, the pairs become the groups of an inner aggregate, which can be shuffled.
#[derive(Debug)]
pub struct GroupManyDistinctValues;

impl OptimizerRule for GroupManyDistinctValues {
    fn name(&self) -> &str {
        "group_many_distinct_values"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Aggregate(aggregate) = &plan else { return Ok(Transformed::no(plan)) };
        let values = aggregate.aggr_expr.iter().find_map(|call| match call {
            Expr::AggregateFunction(call) if call.params.distinct => Some(&call.params.args),
            _ => None,
        });
        let pairs = |values| {
            Estimate::of(&aggregate.input).groups(aggregate.group_expr.iter().chain(values))
        };
        if values.is_some_and(|values| pairs(values) > MAX_PAIRS_IN_STATES) {
            return SingleDistinctToGroupBy::new().rewrite(plan, config);
        }
        Ok(Transformed::no(plan))
    }
}
