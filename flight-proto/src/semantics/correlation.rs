//! Refuses the correlated subqueries that DataFusion would turn into a join with other answers.
//! It lifts the correlated filter to the top of the subquery, past whatever lies between.

use datafusion::common::{JoinType, Result, not_impl_err};
use datafusion::logical_expr::{Expr, LogicalPlan, SkipType};

/// `tested` is for EXISTS, IN, ANY and ALL, which unlike a scalar subquery are not mended for the
/// one row that an aggregate makes of none. Returns whether the plan refers to the outer query.
pub(super) fn check(plan: &LogicalPlan, tested: bool) -> Result<bool> {
    let correlated: Vec<bool> =
        plan.inputs().into_iter().map(|input| check(input, tested)).collect::<Result<_>>()?;
    if !correlated.contains(&true) {
        return Ok(plan.expressions().iter().any(Expr::contains_outer));
    }
    let obstacle = match plan {
        LogicalPlan::Window(_) => "a window function",
        LogicalPlan::Limit(limit) if !matches!(limit.get_skip_type()?, SkipType::Literal(0)) => {
            "OFFSET"
        }
        LogicalPlan::Aggregate(aggregate)
            if aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) =>
        {
            "grouping sets"
        }
        LogicalPlan::Aggregate(aggregate) if tested && aggregate.group_expr.is_empty() => {
            "an aggregate without GROUP BY"
        }
        LogicalPlan::Join(join) => match (join.join_type, &correlated[..]) {
            (JoinType::Inner, _)
            | (JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti, [true, false])
            | (JoinType::Right, [false, true]) => return Ok(true),
            _ => "an outer join",
        },
        _ => return Ok(true),
    };
    not_impl_err!("a subquery with {obstacle} above its reference to the outer query")
}
