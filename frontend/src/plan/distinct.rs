//! Chooses how `count(DISTINCT x)` and its like are computed.
//!
//! Where they fit in memory, each datanode sends each group's set of values as its state. Otherwise
//! the pairs of a group and a value become the groups of an inner aggregate, which can be shuffled
//! and spilled.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, JoinConstraint, JoinType, NullEquality, Result, ScalarValue};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{
    Aggregate, Expr, ExprSchemable, Filter, Join, LogicalPlan, LogicalPlanBuilder, Projection,
    SubqueryAlias, col, lit, when,
};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use itertools::Itertools;
use wingmate_flight_proto::semantics::has_sorted_sets;

use super::Provider;
use super::estimate::Estimate;

pub const REPLACES: &str = "single_distinct_aggregation_to_group_by";

const MAX_HASHED_PAIRS: f64 = (1 << 21) as f64;
/// One thread unites all of a group's sorted sets, so with few groups they must not be larger.
const MAX_INTEGER_BYTES_PER_GROUP: f64 = (64 << 20) as f64;
const MAX_TEXT_BYTES_PER_GROUP: f64 = (16 << 20) as f64;
/// Arrow's offsets end at twice this.
const MAX_SORTED_BYTES: f64 = (1 << 30) as f64;
/// Sorted sets are held this many times over while they are sent and united.
const SORTED_COPIES: f64 = 12.0;
const SORTING_BYTES_PER_PAIR: f64 = 128.0;

#[derive(Debug)]
pub struct GroupManyDistinctValues {
    /// Sets cannot spill, so they must fit in a part of this.
    pub memory: usize,
}

impl GroupManyDistinctValues {
    fn has_many(&self, aggregate: &Aggregate, call: &AggregateFunction) -> bool {
        let (input, value) = (Estimate::of(&aggregate.input), &call.params.args[0]);
        let pairs = input.groups(aggregate.group_expr.iter().chain([value]));
        let Ok(data_type) = value.get_type(aggregate.input.schema()) else { return true };
        let is_sorted = call.func.name() == "count" && has_sorted_sets(&data_type);
        let group_bytes = if data_type.is_primitive() {
            MAX_INTEGER_BYTES_PER_GROUP
        } else {
            MAX_TEXT_BYTES_PER_GROUP
        };
        let (max_pairs, bytes_per_pair) = match stored_width(&aggregate.input, value) {
            Some(width) if is_sorted => (
                (group_bytes * input.groups(&aggregate.group_expr)).min(MAX_SORTED_BYTES) / width,
                SORTING_BYTES_PER_PAIR + SORTED_COPIES * width,
            ),
            _ => (MAX_HASHED_PAIRS, if data_type.is_primitive() { 256.0 } else { 2048.0 }),
        };
        pairs > max_pairs.min(self.memory as f64 / bytes_per_pair)
    }
}

/// About the bytes of a value, if its rows come straight from a table.
fn stored_width(plan: &LogicalPlan, value: &Expr) -> Option<f64> {
    let scan = match plan {
        LogicalPlan::TableScan(scan) => scan,
        LogicalPlan::Filter(Filter { input, .. })
        | LogicalPlan::Projection(Projection { input, .. })
        | LogicalPlan::SubqueryAlias(SubqueryAlias { input, .. }) => {
            let column = match (plan, value) {
                (LogicalPlan::Projection(projection), Expr::Column(column)) => {
                    projection.expr[plan.schema().maybe_index_of_column(column)?].clone().unalias()
                }
                (_, Expr::Column(column)) => input
                    .schema()
                    .qualified_field(plan.schema().maybe_index_of_column(column)?)
                    .into(),
                // Only the type of any other value matters.
                _ => lit(ScalarValue::try_from(value.get_type(plan.schema()).ok()?).ok()?),
            };
            return stored_width(input, &column);
        }
        _ => return None,
    };
    if value.get_type(plan.schema()).ok()?.is_primitive() {
        return Some(size_of::<i64>() as f64);
    }
    let access = Provider::of(scan)?.access(scan.projection.as_ref(), &scan.filters).ok()?;
    let column = access.output[plan.schema().maybe_index_of_column(value.try_as_col()?)?];
    Some(access.column_statistics(column)?.bytes as f64 / access.relation.rows().max(1) as f64)
}

impl OptimizerRule for GroupManyDistinctValues {
    fn name(&self) -> &str {
        "group_many_distinct_values"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    /// Each such call gets a branch of its own, the other calls share one, and the branches are
    /// joined on the keys.
    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Aggregate(aggregate) = &plan else { return Ok(Transformed::no(plan)) };
        let has_many = |call: &AggregateFunction| self.has_many(aggregate, call);
        let calls = aggregate.aggr_expr.iter().map(|call| call.clone().unalias()).enumerate();
        let (large, others): (Vec<_>, Vec<_>) =
            calls.partition_map(|(position, call)| match call {
                Expr::AggregateFunction(call) if is_simple_distinct(&call) && has_many(&call) => {
                    itertools::Either::Left((position, call))
                }
                other => itertools::Either::Right((position, other)),
            });
        let grouping_sets =
            aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_)));
        if large.is_empty()
            || grouping_sets
            || (aggregate.aggr_expr.len() > 1 && !gives_same_rows_again(&plan)?)
        {
            return Ok(Transformed::no(plan));
        }
        let prefix = config.alias_generator().next("distinct");
        let names = Names { prefix, keys: aggregate.group_expr.len() };
        let mut branches = Vec::new();
        for (position, call) in large {
            branches.push(by_inner_groups(
                aggregate,
                call,
                names.keys(branches.len()),
                names.call(position),
            )?);
        }
        if !others.is_empty() {
            let keys = aggregate
                .group_expr
                .iter()
                .zip(names.keys(branches.len()))
                .map(|(key, name)| key.clone().unalias().alias(name));
            let calls = others.into_iter().map(|(position, call)| call.alias(names.call(position)));
            branches.push(aggregate_of(
                Arc::clone(&aggregate.input),
                keys.collect(),
                calls.collect(),
            )?);
        }
        let mut joined = branches.remove(0);
        for (branch, number) in branches.into_iter().zip(1..) {
            let on = names
                .keys(0)
                .into_iter()
                .map(col)
                .zip(names.keys(number).into_iter().map(col))
                .collect();
            let (left, right) = (Arc::new(joined), Arc::new(branch));
            joined = LogicalPlan::Join(Join::try_new(
                left,
                right,
                on,
                None,
                JoinType::Inner,
                JoinConstraint::On,
                NullEquality::NullEqualsNull,
                false,
            )?);
        }
        let results = names
            .keys(0)
            .into_iter()
            .chain((0..aggregate.aggr_expr.len()).map(|position| names.call(position)));
        let restored =
            results.zip(plan.schema().columns()).map(|(result, Column { relation, name, .. })| {
                col(result).alias_qualified(relation, name)
            });
        Ok(Transformed::yes(LogicalPlanBuilder::from(joined).project(restored)?.build()?))
    }
}

struct Names {
    prefix: String,
    keys: usize,
}

impl Names {
    fn keys(&self, branch: usize) -> Vec<String> {
        (0..self.keys).map(|key| format!("{}_{branch}_key_{key}", self.prefix)).collect()
    }

    fn call(&self, position: usize) -> String {
        format!("{}_result_{position}", self.prefix)
    }
}

/// These ignore NULL, so a row that a FILTER leaves out can stand as one.
fn is_simple_distinct(call: &AggregateFunction) -> bool {
    call.params.distinct
        && call.params.args.len() == 1
        && matches!(call.func.name(), "count" | "sum" | "avg")
}

fn gives_same_rows_again(plan: &LogicalPlan) -> Result<bool> {
    let varies = |plan: &LogicalPlan| {
        Ok(plan.expressions().iter().any(Expr::is_volatile)
            || matches!(
                plan,
                LogicalPlan::Window(_) | LogicalPlan::Limit(_) | LogicalPlan::Sort(_)
            ))
    };
    Ok(!plan.exists(varies)?)
}

fn by_inner_groups(
    aggregate: &Aggregate,
    mut call: AggregateFunction,
    keys: Vec<String>,
    result: String,
) -> Result<LogicalPlan> {
    let value_name = format!("{result}_value");
    let mut value = std::mem::replace(&mut call.params.args[0], col(&value_name));
    if let Some(filter) = call.params.filter.take() {
        value = when(*filter, value).end()?;
    }
    call.params.distinct = false;
    call.params.order_by.clear();
    let pairs =
        aggregate.group_expr.iter().zip(&keys).map(|(key, name)| key.clone().unalias().alias(name));
    let pairs = aggregate_of(
        Arc::clone(&aggregate.input),
        pairs.chain([value.alias(value_name)]).collect(),
        Vec::new(),
    )?;
    aggregate_of(
        Arc::new(pairs),
        keys.into_iter().map(col).collect(),
        vec![Expr::AggregateFunction(call).alias(result)],
    )
}

fn aggregate_of(input: Arc<LogicalPlan>, keys: Vec<Expr>, calls: Vec<Expr>) -> Result<LogicalPlan> {
    Aggregate::try_new(input, keys, calls).map(LogicalPlan::Aggregate)
}
