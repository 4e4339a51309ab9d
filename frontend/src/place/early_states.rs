//! Aggregation below joins: a large table is grouped by what the joins read of it, and its partial
//! states go through them in the place of its rows.
//!
//! A state that a join repeats or drops counts just as its rows would. The states are further
//! columns after the scan's own, so no operator on the way has to renumber any.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::{JoinSide, JoinType, ScalarValue};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{UnKnownColumn, lit};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy};
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use wingmate_flight_proto::plan::operator;
use wingmate_flight_proto::plan::shape::{columns, substitute};

use super::groups::estimated_groups;
use super::infallible::never_fails;
use super::{PlacedScan, Plan, estimated_rows, projected};

/// Joining and merging a state takes about as long as joining and adding this many rows.
const MIN_ROWS_PER_STATE: f64 = 8.0;
/// These have one form of state, with GROUP BY and without.
const FUNCTIONS: [&str; 11] = [
    "count",
    "sum",
    "avg",
    "min",
    "max",
    "bool_and",
    "bool_or",
    "var",
    "var_pop",
    "stddev",
    "stddev_pop",
];

/// The states of `partial` over the placed `input`, with a group in any number of rows. `None`
/// unless its arguments come from the scan that probes the joins, and that has few groups.
pub(super) fn below_joins(partial: &AggregateExec, input: &Plan, nodes: usize) -> Option<Plan> {
    let (scan, sources) = probing_scan(input).filter(|_| partial.group_expr().is_single())?;
    // Rows that a join drops may hold values that an expression refuses.
    let on_scan = |expr: &PhysicalExprRef| {
        substitute(expr, &sources).ok().filter(|expr| never_fails(expr, scan))
    };
    let calls = partial.aggr_expr().iter().map(|call| {
        let arguments = call.expressions().iter().map(on_scan).collect::<Option<_>>()?;
        let is_known = FUNCTIONS.contains(&call.fun().name()) && call.order_bys().is_empty();
        call.with_new_expressions(arguments, Vec::new()).filter(|_| is_known).map(Arc::new)
    });
    let calls: Vec<_> = calls.collect::<Option<_>>()?;
    let filters = partial.filter_expr().iter();
    let filters = filters
        .map(|filter| filter.as_ref().map_or(Some(None), |filter| on_scan(filter).map(Some)));
    let filters: Vec<_> = filters.collect::<Option<_>>()?;
    let keys =
        Some(partial.group_expr().input_exprs()).filter(|keys| !keys.iter().any(is_volatile))?;
    let early_keys = Vec::from_iter(keys.iter().map(on_scan));
    let late_keys = keys.iter().zip(&early_keys).filter(|(_, early)| early.is_none());

    let states_of = |kept: Vec<PhysicalExprRef>| {
        // A group holds both zeros, which a later expression could tell apart.
        let is_exact = |column: &PhysicalExprRef| {
            column.data_type(&scan.schema()).is_ok_and(|it| !it.is_floating() && !it.is_nested())
        };
        let kept = Some(kept).filter(|kept| kept.iter().all(is_exact))?;
        let keys = kept.into_iter().chain(early_keys.iter().flatten().cloned());
        let keys = PhysicalGroupBy::new_single(
            keys.map(|key| (Arc::clone(&key), key.to_string())).collect(),
        );
        let (rows, schema) = (Arc::clone(scan), scan.schema());
        let states =
            AggregateExec::try_new(AggregateMode::Partial, keys, calls, filters, rows, schema)
                .ok()?;
        let is_worthwhile =
            estimated_groups(&states) * nodes as f64 * MIN_ROWS_PER_STATE < estimated_rows(scan);
        is_worthwhile.then(|| Arc::new(states) as Plan)
    };
    let joined = with_states(input, used_by(late_keys.map(|(key, _)| key)), states_of)?;
    let mut added = columns(&joined.schema()).into_iter().skip(input.schema().fields().len());
    let keys = keys
        .into_iter()
        .zip(&early_keys)
        .map(|(key, early)| if early.is_some() { added.next() } else { Some(key) });
    let outputs = keys.collect::<Option<Vec<_>>>()?.into_iter().chain(added);
    let names =
        partial.schema().fields().iter().map(|field| field.name().clone()).collect::<Vec<_>>();
    Some(Arc::new(ProjectionExec::try_new(Vec::from_iter(outputs.zip(names)), joined).ok()?))
}

/// The scan under the probe sides of joins, and each of `plan`'s columns in terms of its.
fn probing_scan(plan: &Plan) -> Option<(&Plan, Vec<PhysicalExprRef>)> {
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        let (scan, inputs) = probing_scan(projection.input())?;
        let outputs = projection
            .expr()
            .iter()
            .map(|item| substitute(&item.expr, &inputs).ok().filter(|output| !is_volatile(output)));
        // Projections that each use a column twice would double its expression every time.
        let is_plain = |item: &PhysicalExprRef| item.children().is_empty();
        return inputs.iter().all(is_plain).then_some((scan, outputs.collect::<Option<_>>()?));
    }
    let Some(join) = plan.downcast_ref::<HashJoinExec>() else {
        return operator::<PlacedScan>(plan).map(|_| (plan, columns(&plan.schema())));
    };
    let (scan, probe) = probing_scan(join.right())?;
    let unknown: PhysicalExprRef = Arc::new(UnKnownColumn::new("built"));
    let all = [vec![unknown; built_columns(join)?], probe].concat();
    let outputs = projected(join.projection.as_deref(), all.len()).into_iter().flatten();
    Some((scan, outputs.map(|column| Arc::clone(&all[column])).collect()))
}

/// The columns that precede the probe side's. `None` if the join can pad those with NULL.
fn built_columns(join: &HashJoinExec) -> Option<usize> {
    let keys = join.on().iter().map(|(_, key)| key);
    let varies = keys.chain(join.filter().map(|filter| filter.expression())).any(is_volatile);
    match join.join_type() {
        _ if join.null_aware || varies || join.fetch().is_some() => None,
        JoinType::Inner | JoinType::Right => Some(join.left().schema().fields().len()),
        JoinType::RightSemi | JoinType::RightAnti => Some(0),
        _ => None,
    }
}

fn used_by<'a>(exprs: impl Iterator<Item = &'a PhysicalExprRef>) -> BTreeSet<usize> {
    exprs.flat_map(collect_columns).map(|column| column.index()).collect()
}

/// `plan`, whose columns may be NULL unless they are `needed`, and then further columns: those that
/// `states_of` returns after the scan's columns that it is told to keep.
fn with_states(
    plan: &Plan,
    needed: BTreeSet<usize>,
    states_of: impl FnOnce(Vec<PhysicalExprRef>) -> Option<Plan>,
) -> Option<Plan> {
    if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        let (built, probed) = (built_columns(join)?, join.right().schema().fields().len());
        let outputs = Vec::from_iter(
            projected(join.projection.as_deref(), built + probed).into_iter().flatten(),
        );
        let mut read = used_by(join.on().iter().map(|(_, key)| key));
        read.extend(needed.iter().filter_map(|&column| outputs[column].checked_sub(built)));
        let filtered = join.filter().into_iter().flat_map(|filter| filter.column_indices());
        read.extend(
            filtered.filter(|column| column.side == JoinSide::Right).map(|column| column.index),
        );
        let probe = with_states(join.right(), read, states_of)?;
        let added = built + probed..built + probe.schema().fields().len();
        let join = join.builder().with_projection(Some(outputs.into_iter().chain(added).collect()));
        return join
            .with_new_children(vec![Arc::clone(plan.children()[0]), probe])
            .ok()?
            .recompute_properties()
            .build_exec()
            .ok();
    }
    let schema = plan.schema();
    let (input, kept, first_added) = match plan.downcast_ref::<ProjectionExec>() {
        Some(projection) => {
            let kept = Vec::from_iter(
                needed.iter().map(|&column| Arc::clone(&projection.expr()[column].expr)),
            );
            let input = with_states(projection.input(), used_by(kept.iter()), states_of)?;
            (input, kept, projection.input().schema().fields().len())
        }
        None => {
            let all = columns(&schema);
            let states =
                states_of(needed.iter().map(|&column| Arc::clone(&all[column])).collect())?;
            let kept = columns(&states.schema())[..needed.len()].to_vec();
            (states, kept, needed.len())
        }
    };
    let (mut kept, mut outputs) = (kept.into_iter(), Vec::new());
    for (column, field) in schema.fields().iter().enumerate() {
        let null = || Some(lit(ScalarValue::try_from(field.data_type()).ok()?));
        outputs.push((
            if needed.contains(&column) { kept.next() } else { null() }?,
            field.name().clone(),
        ));
    }
    let added = columns(&input.schema())
        .into_iter()
        .zip(input.schema().fields().to_vec())
        .skip(first_added);
    outputs.extend(added.map(|(column, field)| (column, field.name().clone())));
    Some(Arc::new(ProjectionExec::try_new(outputs, input).ok()?))
}
