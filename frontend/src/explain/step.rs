//! One line for each of DataFusion's operators.

use datafusion::common::JoinType;
use datafusion::common::ScalarValue;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::{Partitioning, PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::utils::{JoinFilter, JoinOnRef};
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec};
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use itertools::Itertools;
use wingmate_flight_proto::plan::shape;

use super::expr::{name, sql};
use crate::place::Plan;

/// `None` for a step that only renames columns or moves rows between threads.
pub fn describe(plan: &Plan) -> Option<String> {
    let limit = plan.fetch().map_or(String::new(), |rows| format!(", keeping the first {rows}"));
    if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
        let step = match aggregate.mode() {
            AggregateMode::Partial => "Partial",
            AggregateMode::PartialReduce => return None,
            _ => "Final",
        };
        let calls = aggregate
            .aggr_expr()
            .iter()
            .zip(aggregate.filter_expr())
            .map(|(function, filter)| call(function, filter.as_ref()))
            .join(", ");
        let keys = list(&aggregate.group_expr().input_exprs());
        let parts = [calls, if keys.is_empty() { keys } else { format!("by {keys}") }];
        return Some(format!(
            "{step} aggregate: {}",
            parts.iter().filter(|part| !part.is_empty()).join(" ")
        ));
    }
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        let computed = Vec::from_iter(
            projection
                .expr()
                .iter()
                .map(|item| item.expr.clone())
                // Placement leaves NULL in the columns that nothing reads any more.
                .filter(|expr| !shape::literal(expr).is_some_and(ScalarValue::is_null))
                .filter(|expr| shape::column(expr).is_none()),
        );
        return (!computed.is_empty()).then(|| format!("Compute {}", list(&computed)));
    }
    if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        return Some(format!("Filter: {}{limit}", sql(filter.predicate())));
    }
    if let Some(sort) = plan.downcast_ref::<SortExec>() {
        return Some(format!("Sort by {}{limit}", order(sort.expr())));
    }
    if let Some(merge) = plan.downcast_ref::<SortPreservingMergeExec>() {
        return Some(format!("Merge in order of {}{limit}", order(merge.expr())));
    }
    if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        let join = join_on(*join.join_type(), join.on(), join.filter());
        return Some(format!("Hash {join}; the first input is the build side"));
    }
    if let Some(join) = plan.downcast_ref::<SortMergeJoinExec>() {
        let join = join_on(join.join_type(), join.on(), join.filter().as_ref());
        return Some(format!("Merge {join}; a hash table would not fit in memory"));
    }
    if let Some(join) = plan.downcast_ref::<NestedLoopJoinExec>() {
        let join = join_on(*join.join_type(), &[], join.filter());
        return Some(format!("Nested-loop {join}; the first input is the build side"));
    }
    if let Some(skipping) = plan.downcast_ref::<GlobalLimitExec>().filter(|limit| limit.skip() > 0)
    {
        return Some(format!("Skip {} rows{limit}", skipping.skip()));
    }
    Some(match plan.name() {
        "GlobalLimitExec" | "LocalLimitExec" | "CoalescePartitionsExec" => {
            let rows = plan.fetch()?;
            format!("Limit to {rows} {}", if rows == 1 { "row" } else { "rows" })
        }
        "RepartitionExec" | "BroadcastExec" | "CollectKeys" | "Unordered" => return None,
        "BoundedWindowAggExec" | "WindowAggExec" => {
            let (schema, inputs) = (plan.schema(), plan.children()[0].schema().fields().len());
            format!(
                "Window: {}",
                schema.fields()[inputs..].iter().map(|field| name(field.name())).join(", ")
            )
        }
        "Nominate" => "Hold the groups, and name the leading ones".to_owned(),
        "Contenders" => "Release the groups that can be among the first".to_owned(),
        "Leading" => "Keep the rows that can be among the first of their partition".to_owned(),
        "Replay" => "Evaluate once for all references".to_owned(),
        "CrossJoinExec" => "Cross join".to_owned(),
        "UnionExec" => "Union all".to_owned(),
        "EmptyExec" => "No rows".to_owned(),
        "PlaceholderRowExec" => "One row".to_owned(),
        "DataSourceExec" => "Constant rows".to_owned(),
        "LazyMemoryExec" => "Generate a series".to_owned(),
        other => other.trim_end_matches("Exec").to_owned(),
    })
}

pub fn shuffle_keys(boundary: &Plan) -> String {
    match boundary.output_partitioning() {
        Partitioning::Hash(keys, _) => list(keys),
        other => other.to_string(),
    }
}

fn call(function: &AggregateFunctionExpr, filter: Option<&PhysicalExprRef>) -> String {
    let (name, arguments) = (function.fun().name(), list(&function.expressions()));
    let arguments = if (name, arguments.as_str()) == ("count", "1") { "*" } else { &arguments };
    let filter = filter.map_or(String::new(), |filter| format!(" FILTER (WHERE {})", sql(filter)));
    let distinct = if function.is_distinct() { "DISTINCT " } else { "" };
    let by = match function.order_bys() {
        [] => String::new(),
        keys => format!(" ORDER BY {}", order(keys)),
    };
    format!("{name}({distinct}{arguments}{by}){filter}")
}

fn list(exprs: &[PhysicalExprRef]) -> String {
    exprs.iter().map(sql).join(", ")
}

fn order(keys: &[PhysicalSortExpr]) -> String {
    keys.iter()
        .map(|key| {
            format!("{}{}", sql(&key.expr), if key.options.descending { " DESC" } else { "" })
        })
        .join(", ")
}

fn join_on(kind: JoinType, keys: JoinOnRef, filter: Option<&JoinFilter>) -> String {
    let keys = keys.iter().map(|(left, right)| format!("{} = {}", sql(left), sql(right)));
    let conditions = Vec::from_iter(keys.chain(filter.map(|filter| sql(filter.expression()))));
    let kind = kind.to_string().to_lowercase().replace("left", "left ").replace("right", "right ");
    let on = if conditions.is_empty() {
        String::new()
    } else {
        format!(" on {}", conditions.join(" AND "))
    };
    format!("join ({}){on}", kind.trim_end())
}
