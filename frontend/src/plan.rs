//! Turns a query into a plan for one stream, in which each table is a pruned [`Access`].

mod access;
mod distinct;
mod estimate;
mod guards;
mod join_order;
mod narrow_joins;
mod selectivity;
mod shared;
mod window_keys;

use std::sync::Arc;

pub use access::{Access, Provider};
use datafusion::common::Result as PlanResult;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::SessionState;
use datafusion::execution::config::SessionConfig;
use datafusion::logical_expr::{Expr, LogicalPlan, Volatility};
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::{Optimizer, OptimizerRule};
use datafusion::physical_optimizer::join_selection::JoinSelection;
use datafusion::physical_optimizer::projection_pushdown::ProjectionPushdown;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::sql::sqlparser::ast::Query;
use wingmate_flight_proto::transport::Connections;
use wingmate_flight_proto::{Result, semantics};

use crate::sql::{Binder, name_clash};

/// Built once: it takes longer than planning a query.
pub fn session(connections: Arc<Connections>, memory: usize) -> SessionState {
    let logical = Optimizer::new().rules.into_iter().map(|rule| match rule.name() {
        distinct::REPLACES => Arc::new(distinct::GroupManyDistinctValues { memory })
            as Arc<dyn OptimizerRule + Send + Sync>,
        _ => guards::guarded(rule),
    });
    // Placement does the rest: it partitions, sorts where an operator needs it, and pushes limits down.
    semantics::session(semantics::config(SessionConfig::new(), connections, memory))
        .with_optimizer_rules(logical.collect())
        .with_physical_optimizer_rules(vec![
            Arc::new(JoinSelection::new()),
            Arc::new(narrow_joins::NarrowJoins),
            Arc::new(ProjectionPushdown::new()),
        ])
        .build()
}

/// The plan, and whether it may run again.
pub async fn query(binder: &Binder, query: &Query) -> Result<(Arc<dyn ExecutionPlan>, bool)> {
    let query = &binder.with_equal_parameters_merged(query);
    let plan = |query| async move {
        let logical = analyzed(binder, query)?;
        let reusable = is_reusable(&logical)?;
        Ok((optimize(binder, logical).await?, reusable))
    };
    Ok(name_clash::avoiding(query, plan).await?)
}

/// The plan before it is optimised, which is enough to tell the result's types.
pub fn logical(binder: &Binder, query: &Query) -> PlanResult<LogicalPlan> {
    let query = &binder.with_equal_parameters_merged(query);
    name_clash::avoiding_now(query, |query| analyzed(binder, query))
}

fn analyzed(binder: &Binder, query: Query) -> PlanResult<LogicalPlan> {
    binder.analyzed(shared::share(binder, binder.unanalyzed(query)?)?)
}

async fn optimize(binder: &Binder, plan: LogicalPlan) -> PlanResult<Arc<dyn ExecutionPlan>> {
    let plan = binder.state().optimizer().optimize(plan, binder, |_, _| {})?;
    guards::refuse_subqueries(&plan)?;
    let ordered = join_order::reorder(plan)?;
    let plan = match ordered.transformed {
        true => Optimizer::with_rules(vec![Arc::new(OptimizeProjections::new())]).optimize(
            ordered.data,
            binder,
            |_, _| {},
        )?,
        false => ordered.data,
    };
    let plan = plan.transform_up(window_keys::as_columns)?.data;
    let plan = plan.transform_up(guards::without_repeated_keys)?.data;
    DefaultPhysicalPlanner::default().create_physical_plan(&plan, binder.state()).await
}

/// Whether the physical plan may run again. Optimising freezes `now()` into it, and a recursive
/// or shared query keeps state between its nodes.
fn is_reusable(plan: &LogicalPlan) -> PlanResult<bool> {
    let is_stable = |expr: &Expr| {
        Ok(
            matches!(expr, Expr::ScalarFunction(call) if call.func.signature().volatility == Volatility::Stable),
        )
    };
    let mut reusable = true;
    plan.apply_with_subqueries(|plan| {
        // A table function's arguments were evaluated when it was resolved.
        let opaque = matches!(plan, LogicalPlan::RecursiveQuery(_))
            || matches!(plan, LogicalPlan::TableScan(scan) if Provider::of(scan).is_none());
        reusable &= !opaque;
        plan.apply_expressions(|expr| {
            reusable &= !expr.exists(is_stable)?;
            Ok(TreeNodeRecursion::Continue)
        })
    })?;
    Ok(reusable)
}
