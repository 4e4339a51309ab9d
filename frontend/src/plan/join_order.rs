//! Orders inner joins by their estimates: always the connected pair with the smallest result next.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, JoinConstraint, JoinType, NullEquality, Result};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Join, LogicalPlan, Projection};
use itertools::Itertools;

use super::estimate::Estimate;

/// The search takes the cube of the number of tables. Larger joins keep their written order.
const MAX_TABLES: usize = 40;

/// A tree of inner joins, taken apart.
#[derive(Default)]
struct Graph<'a> {
    inputs: Vec<&'a LogicalPlan>,
    equalities: Vec<&'a (Expr, Expr)>,
    filters: Vec<&'a Expr>,
}

struct Part {
    plan: LogicalPlan,
    estimate: Estimate,
    columns: HashSet<Column>,
}

pub fn reorder(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let mut graph = Graph::default();
    if inner_join(&plan).is_some() {
        graph.add(&plan);
    }
    // Two inputs have only one order; and a name that two of them share could not be told apart.
    let names = graph.inputs.iter().flat_map(|input| input.schema().columns());
    let clash = |a: &Column, b: &Column| {
        a.name == b.name
            && (a.relation == b.relation || a.relation.is_none() || b.relation.is_none())
    };
    if !(3..=MAX_TABLES).contains(&graph.inputs.len())
        || names.tuple_combinations().any(|(a, b)| clash(&a, &b))
    {
        return plan.map_children(reorder);
    }
    let mut parts: Vec<_> = graph
        .inputs
        .iter()
        .map(|&input| Ok(Part::new(Estimate::of(input), reorder(input.clone())?.data)))
        .collect::<Result<_>>()?;
    while let Some((left, right)) = graph.next_pair(&parts) {
        let (right, left) = (parts.remove(right), parts.remove(left));
        parts.push(graph.join(left, right)?);
    }
    let columns = plan.schema().columns().into_iter().map(Expr::from).collect();
    Ok(Transformed::yes(LogicalPlan::Projection(Projection::try_new(
        columns,
        Arc::new(parts.remove(0).plan),
    )?)))
}

/// The inner join that `plan` is, under any projections that only drop columns.
fn inner_join(plan: &LogicalPlan) -> Option<&Join> {
    match plan {
        LogicalPlan::Projection(projection)
            if projection.expr.iter().all(|expr| matches!(expr, Expr::Column(_))) =>
        {
            inner_join(&projection.input)
        }
        LogicalPlan::Join(join)
            if join.join_type == JoinType::Inner
                && join.null_equality == NullEquality::NullEqualsNothing =>
        {
            Some(join).filter(|join| !join.filter.as_ref().is_some_and(Expr::is_volatile))
        }
        _ => None,
    }
}

impl Part {
    fn new(estimate: Estimate, plan: LogicalPlan) -> Self {
        Self { estimate, columns: plan.schema().columns().into_iter().collect(), plan }
    }

    fn has(&self, expr: &Expr) -> bool {
        expr.column_refs().iter().all(|column| self.columns.contains(column))
    }
}

impl<'a> Graph<'a> {
    fn add(&mut self, plan: &'a LogicalPlan) {
        let Some(join) = inner_join(plan) else { return self.inputs.push(plan) };
        self.add(&join.left);
        self.add(&join.right);
        self.equalities.extend(&join.on);
        self.filters.extend(join.filter.iter().flat_map(split_conjunction));
    }

    /// The equalities that have one side in each part, with `left`'s side first.
    fn keys(&self, left: &Part, right: &Part) -> Vec<(Expr, Expr)> {
        let oriented = self.equalities.iter().filter_map(|(a, b)| {
            [(a, b), (b, a)].into_iter().find(|(a, b)| left.has(a) && right.has(b))
        });
        oriented.map(|(a, b)| (a.clone(), b.clone())).collect()
    }

    fn next_pair(&self, parts: &[Part]) -> Option<(usize, usize)> {
        let cost = |&(left, right): &(usize, usize)| {
            let keys = self.keys(&parts[left], &parts[right]);
            (keys.is_empty(), parts[left].estimate.join(&parts[right].estimate, &keys).rows as u64)
        };
        (0..parts.len()).tuple_combinations().min_by_key(cost)
    }

    /// Joins two parts on every condition that they complete. The smaller is the build side.
    fn join(&mut self, a: Part, b: Part) -> Result<Part> {
        let (left, right) = if a.estimate.rows <= b.estimate.rows { (a, b) } else { (b, a) };
        let on = self.keys(&left, &right);
        let complete = |expr: &Expr| {
            expr.column_refs()
                .iter()
                .all(|column| left.columns.contains(column) || right.columns.contains(column))
        };
        let equalities = self.equalities.extract_if(.., |(a, b)| complete(a) && complete(b));
        let unkeyed = equalities.filter(|(a, b)| {
            !on.iter().any(|key| (&key.0, &key.1) == (a, b) || (&key.1, &key.0) == (a, b))
        });
        let filters = self.filters.extract_if(.., |filter| complete(filter)).cloned();
        let filter = conjunction(unkeyed.map(|(a, b)| a.clone().eq(b.clone())).chain(filters));
        let estimate = left.estimate.join(&right.estimate, &on);
        let (left, right) = (Arc::new(left.plan), Arc::new(right.plan));
        let join = Join::try_new(
            left,
            right,
            on,
            filter,
            JoinType::Inner,
            JoinConstraint::On,
            NullEquality::NullEqualsNothing,
            false,
        )?;
        Ok(Part::new(estimate, LogicalPlan::Join(join)))
    }
}
