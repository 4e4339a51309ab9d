//! Lets the keys of a join's build side filter a scan on its probe side, in the same task.

use std::sync::Arc;

use datafusion::common::{JoinType, NullEquality};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::plan::shape::{self, widened_column};
use wingmate_flight_proto::plan::{CollectKeys, KeyFilter, Node, operator};

use super::{PlacedScan, Placer, Plan, with_inputs};

/// A build side this much smaller than the scan is worth trying even if it may hold every key.
const NEGLIGIBLE: f64 = 20.0;

impl Placer<'_> {
    pub(super) fn with_key_filters(
        &mut self,
        join: &HashJoinExec,
        build_rows: f64,
        [mut build, mut probe]: [Plan; 2],
    ) -> Result<[Plan; 2]> {
        use JoinType::*;
        let drops_unmatched =
            matches!(join.join_type(), Inner | Left | LeftSemi | LeftAnti | LeftMark | RightSemi);
        if !drops_unmatched
            || join.null_aware
            || join.null_equality() != NullEquality::NullEqualsNothing
        {
            return Ok([build, probe]);
        }
        for (build_key, probe_key) in join.on() {
            let columns = widened_column(build_key, &build.schema())
                .zip(widened_column(probe_key, &probe.schema()));
            let Some((build_column, probe_column)) = columns else { continue };
            let id = self.key_filters;
            if let Some(filtered) =
                push_down(&probe, KeyFilter { id, column: probe_column }, build_rows)?
            {
                self.key_filters += 1;
                (build, probe) = (
                    Node::over(CollectKeys(KeyFilter { id, column: build_column }), build),
                    filtered,
                );
            }
        }
        Ok([build, probe])
    }
}

/// `plan` with the filter on the scan that its column comes from, if there is one and it may help.
fn push_down(plan: &Plan, filter: KeyFilter, build_rows: f64) -> Result<Option<Plan>> {
    if let Some(scan) = operator::<PlacedScan>(plan) {
        let column = scan.access.output[filter.column];
        let keys =
            scan.access.column_statistics(column).map_or(0.0, |stats| stats.distinct.estimate());
        let mut scan = PlacedScan::clone(scan);
        scan.key_filters.push(KeyFilter { column, ..filter });
        return Ok((build_rows < 0.9 * keys || build_rows * NEGLIGIBLE < scan.access.rows)
            .then(|| scan.replacing(plan)));
    }
    let Some((input, column)) = source_of(plan, filter.column).filter(|_| plan.fetch().is_none())
    else {
        return Ok(None);
    };
    let mut inputs = Vec::from_iter(plan.children().into_iter().map(Arc::clone));
    let Some(filtered) = push_down(&inputs[input], KeyFilter { column, ..filter }, build_rows)?
    else {
        return Ok(None);
    };
    inputs[input] = filtered;
    with_inputs(plan, inputs).map(Some)
}

/// The input, and its column, that an output column is a copy of. Rows that are dropped there for
/// their value in it change no row with another value.
fn source_of(plan: &Plan, column: usize) -> Option<(usize, usize)> {
    let before =
        |projection: Option<&[usize]>| projection.map_or(column, |projection| projection[column]);
    if let Some(join) = plan.downcast_ref::<HashJoinExec>().filter(|join| !join.null_aware) {
        let (column, left_columns) =
            (before(join.projection.as_deref()), join.left().schema().fields().len());
        return match join.join_type() {
            JoinType::RightSemi | JoinType::RightAnti => Some((1, column)),
            JoinType::Inner | JoinType::Right if column >= left_columns => {
                Some((1, column - left_columns))
            }
            JoinType::Inner | JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti
                if column < left_columns =>
            {
                Some((0, column))
            }
            _ => None,
        };
    }
    let column = if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        shape::column(&projection.expr()[column].expr)?
    } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        before(filter.projection().as_deref())
    } else if let Some(aggregate) =
        plan.downcast_ref::<AggregateExec>().filter(|aggregate| aggregate.group_expr().is_single())
    {
        shape::column(&aggregate.group_expr().expr().get(column)?.0)?
    } else {
        (plan.is::<CoalescePartitionsExec>()
            || plan.is::<RepartitionExec>()
            || plan.is::<Node<CollectKeys>>())
        .then_some(column)?
    };
    Some((0, column))
}
