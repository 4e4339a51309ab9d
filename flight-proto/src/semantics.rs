//! Wingmate's SQL rules, where they differ from DataFusion's defaults.
//!
//! The frontend's analyzer rewrites each plan to use the functions here. Every node registers the
//! same functions, and the kernels take over an expression only where bounds prove the same result.

mod calendar;
mod checks;
mod correlation;
mod covariance;
mod date_part;
mod extreme;
mod fold;
mod intervals;
mod lists;
mod operands;
mod percentile;
mod regexp_replace;
mod scalar;
mod sets;
mod subqueries;
mod total;
mod variance;

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
pub use calendar::with_seconds;
pub use covariance::has_comoments;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::execution::config::SessionConfig;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionStateBuilder, TaskContext};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::resolve_grouping_function::ResolveGroupingFunction;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;
use datafusion_distributed::DistributedExt;
pub use scalar::{Scalar, canonical_floats, canonical_nans};
pub use sets::{has_sorted_sets, with_sorted_sets};
pub use total::Total;

use crate::plan::Codec;
use crate::transport::{Connections, Resolver};

/// The zone of `TIMESTAMP WITH TIME ZONE`.
pub const UTC: &str = "+00:00";

/// `TIMESTAMP`: microseconds, because nanoseconds end in the year 2262.
pub fn timestamp_type(zone: Option<Arc<str>>) -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, zone)
}

/// The settings of every session, on every node.
pub fn config(base: SessionConfig, connections: Arc<Connections>, memory: usize) -> SessionConfig {
    let mut config = base.with_target_partitions(1).with_create_default_catalog_and_schema(false);
    // A merge of spilled runs holds a few batches of each.
    config = config.with_batch_size((memory >> 17).clamp(256, 8192));
    let options = config.options_mut();
    options.execution.time_zone = Some(UTC.to_owned());
    // Each sort sets this aside before it reads a row.
    options.execution.sort_spill_reservation_bytes =
        options.execution.sort_spill_reservation_bytes.min(memory / 64);
    // Its two planners disagree on whether a nested CASE may be NULL. Results always may.
    options.execution.skip_physical_aggregate_schema_check = true;
    options.sql_parser.parse_float_as_decimal = true;
    options.sql_parser.collect_spans = true;
    options.sql_parser.map_string_types_to_utf8view = false;
    // It cuts the groups that a window function above it should see.
    options.optimizer.enable_topk_aggregation = false;
    // Their results would not reach the datanodes; as joins they do.
    options.optimizer.enable_physical_uncorrelated_scalar_subquery = false;
    // They would not cross between nodes. Placement connects our own to the scans.
    options.optimizer.enable_dynamic_filter_pushdown = false;
    options.optimizer.enable_join_dynamic_filter_pushdown = false;
    options.optimizer.enable_topk_dynamic_filter_pushdown = false;
    options.optimizer.enable_aggregate_dynamic_filter_pushdown = false;
    config
        .with_extension(Arc::clone(&connections))
        .with_distributed_user_codec(Codec)
        .with_distributed_channel_resolver(Resolver(connections))
}

/// A session with Wingmate's functions and rules.
pub fn session(config: SessionConfig) -> SessionStateBuilder {
    let mut builder = SessionStateBuilder::new().with_default_features().with_config(config);
    builder.scalar_functions().get_or_insert_default().extend(
        Scalar::functions().chain(calendar::functions()).chain([regexp_replace::function()]),
    );
    // Of two functions with one name, the later is kept.
    builder.aggregate_functions().get_or_insert_default().extend(
        total::functions()
            .chain(extreme::functions())
            .chain(variance::functions())
            .chain(covariance::functions())
            .chain([percentile::function()]),
    );
    builder.with_analyzer_rules(vec![
        Arc::new(ResolveGroupingFunction::new()),
        Arc::new(Rewrite {
            name: "operands",
            plan: operands::rewrite_plan,
            expr: operands::rewrite,
        }),
        Arc::new(TypeCoercion::new()),
        Arc::new(Rewrite {
            name: "subqueries",
            plan: subqueries::rewrite_plan,
            expr: subqueries::rewrite,
        }),
        Arc::new(Rewrite { name: "checks", plan: checks::rewrite_plan, expr: checks::rewrite }),
    ])
}

/// What a plan needs to run. Its functions are already resolved, and listing them all would take
/// longer than a short query.
pub fn bare_context(config: SessionConfig, runtime: Arc<RuntimeEnv>) -> Arc<TaskContext> {
    let (scalar, higher_order, aggregate, window) = Default::default();
    Arc::new(TaskContext::new(
        None,
        String::new(),
        config,
        scalar,
        higher_order,
        aggregate,
        window,
        runtime,
    ))
}

/// Rewrites each expression of a plan from the leaves up, and then each node. Columns keep their names.
#[derive(Debug)]
struct Rewrite {
    name: &'static str,
    plan: fn(LogicalPlan, &DFSchema) -> Result<LogicalPlan>,
    expr: fn(Expr, &DFSchema) -> Result<Expr>,
}

impl AnalyzerRule for Rewrite {
    fn name(&self) -> &str {
        self.name
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|plan| {
            let mut schema = merge_schema(&plan.inputs());
            if let LogicalPlan::TableScan(scan) = &plan {
                schema.merge(&DFSchema::try_from_qualified_schema(
                    scan.table_name.clone(),
                    &scan.source.schema(),
                )?);
            }
            let plan = rewrite_keeping_names(plan, |expr| {
                (self.expr)(expr, &schema).map(Transformed::yes)
            })?;
            (self.plan)(plan.data, &schema)?.recompute_schema().map(Transformed::yes)
        });
        Ok(rewritten?.data)
    }
}

/// Rewrites a node's expressions from the leaves up. The nodes above still find its columns.
pub fn rewrite_keeping_names(
    plan: LogicalPlan,
    rewrite: impl Fn(Expr) -> Result<Transformed<Expr>>,
) -> Result<Transformed<LogicalPlan>> {
    let names = NamePreserver::new(&plan);
    let column = |expr: Expr| {
        let name = names.save(&expr);
        Ok(expr.transform_up(&rewrite)?.update_data(|expr| name.restore(expr)))
    };
    plan.map_expressions(|expr| match expr {
        Expr::GroupingSet(_) => expr.map_children(column),
        _ => column(expr),
    })
}
