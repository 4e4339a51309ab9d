//! Under `ORDER BY an aggregate LIMIT n`, shuffles only the groups that can be among the first.

use std::sync::Arc;

use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::BinaryExpr;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::plan::shape::{self, compared_column};
use wingmate_flight_proto::plan::{Amount, Contenders, Node, Nominate, Ranking};

use super::stage::partitions;
use super::{Placed, Placer, Plan, Site};

const MAX_WANTED_GROUPS: usize = 10_000;

/// The final aggregate whose groups a sort ranks by one of its calls, and how.
pub(super) fn ranked(sort: &SortExec) -> Option<(Plan, Ranking)> {
    let first = sort.expr().first();
    let groups = sort.fetch().filter(|&groups| groups <= MAX_WANTED_GROUPS)?;
    let (mut plan, mut column) = (sort.input(), compared_column(&first.expr)?);
    while !plan.is::<AggregateExec>() {
        column = match plan.downcast_ref::<ProjectionExec>() {
            Some(projection) => compared_column(&projection.expr()[column].expr)?,
            None if first.options.descending => keeps_the_greatest(plan.downcast_ref()?, column)?,
            None => return None,
        };
        plan = plan.children()[0];
    }
    let last = plan.downcast_ref::<AggregateExec>()?;
    let keys = last.group_expr().num_group_exprs();
    let (earlier, [call, ..]) = last.aggr_expr().split_at(column.checked_sub(keys)?) else {
        return None;
    };
    let states = earlier.iter().map(|call| Some(call.state_fields().ok()?.len()));
    let amount = keys + states.sum::<Option<usize>>()?;
    let by = match (call.fun().name(), first.options.descending) {
        ("count" | "sum", true) if !call.is_distinct() => Amount::Sum,
        ("max", true) => Amount::Max,
        ("min", false) => Amount::Min,
        _ => return None,
    };
    let nulls_first = first.options.nulls_first;
    Some((Arc::clone(plan), Ranking { id: 0, keys, amount, by, nulls_first, groups }))
}

/// For a HAVING that only sets a floor under an output column: that column in its input.
fn keeps_the_greatest(filter: &FilterExec, column: usize) -> Option<usize> {
    let column = filter.projection().as_ref().map_or(column, |projection| projection[column]);
    let test = filter.predicate().downcast_ref::<BinaryExpr>()?;
    shape::literal(test.right())?;
    (matches!(test.op(), Operator::Gt | Operator::GtEq) && compared_column(test.left())? == column)
        .then_some(column)
}

impl Placer<'_> {
    pub(super) fn contenders(&mut self, states: Placed, ranking: Ranking) -> Result<Placed> {
        let ranking = Ranking { id: self.stages.len(), ..ranking };
        let (schema, threads) = (states.plan.schema(), partitions(&states.plan));
        let nominees = Placed { plan: Nominate(ranking).over(states.plan), ..states };
        let reason = "each datanode's leading groups show which others can be left out".to_owned();
        Ok(Placed {
            plan: Node::plan(
                Contenders(ranking),
                vec![self.broadcast(nominees, reason)?],
                schema,
                threads,
            ),
            site: Site::Split { nodes: (0..self.members.nodes.len()).collect(), keys: Vec::new() },
        })
    }
}
