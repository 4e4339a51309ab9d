//! A comparison with a subquery's one row, in the form that a datanode makes a filter of its scan.

use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::joins::NestedLoopJoinExec;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;

use super::{Plan, projected};

/// The join of the placed `inputs` as a semi-join with the first row, if that is all that it does.
pub(super) fn as_filter(plan: &Plan, [row, probe]: &[Plan; 2]) -> Option<Plan> {
    let join = plan.downcast_ref::<NestedLoopJoinExec>()?;
    if *join.join_type() != JoinType::Inner || !is_one_row(join.left()) {
        return None;
    }
    let outputs = projected(join.projection().as_deref(), plan.schema().fields().len());
    let outputs =
        outputs.into_iter().map(|column| column?.checked_sub(row.schema().fields().len()));
    let (row, filter) = (Arc::new(LocalLimitExec::new(Arc::clone(row), 1)), join.filter().cloned());
    let outputs = Some(outputs.collect::<Option<_>>()?);
    Some(Arc::new(
        NestedLoopJoinExec::try_new(row, Arc::clone(probe), filter, &JoinType::RightSemi, outputs)
            .ok()?,
    ))
}

fn is_one_row(plan: &Plan) -> bool {
    match plan.downcast_ref::<AggregateExec>() {
        Some(last) => {
            *last.mode() == AggregateMode::Final && last.group_expr().is_true_no_grouping()
        }
        None => plan.is::<ProjectionExec>() && is_one_row(plan.children()[0]),
    }
}
