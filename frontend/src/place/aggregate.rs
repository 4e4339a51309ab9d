//! Runs an aggregate's partial step where the rows are, and chooses where to finish it.

use std::sync::Arc;

use datafusion::physical_expr::Partitioning;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::plan::shape::{self, Monotone, needs_sorted_rows};
use wingmate_flight_proto::plan::{Ranking, operator};
use wingmate_flight_proto::semantics::with_sorted_sets;

use super::early_states::below_joins;
use super::groups::{estimated_groups, estimated_listed_values};
use super::stage::{one_partition, partitions};
use super::{Placed, PlacedScan, Placer, Plan, Site, about, in_required_order, with_inputs};
use crate::plan::Access;

/// Merging this many groups from each node takes the frontend about as long as a shuffle takes to start.
const MAX_GATHERED_GROUPS: f64 = 20_000.0;
/// Likewise for the values in lists, such as those of a distinct count.
const MAX_GATHERED_VALUES: f64 = 200_000.0;
/// Likewise for shuffling all groups, beside a stage that finds the contenders first.
const MAX_UNRANKED_GROUPS: f64 = 50_000.0;

impl Placer<'_> {
    /// `None` unless this is the final step of an aggregate, right above its partial step.
    pub(super) fn aggregate(
        &mut self,
        last: &AggregateExec,
        ranking: Option<Ranking>,
    ) -> Result<Option<Placed>> {
        let is_partial = |first: &&AggregateExec| *first.mode() == AggregateMode::Partial;
        let Some(first) = last.input().downcast_ref::<AggregateExec>().filter(is_partial) else {
            return Ok(None);
        };
        let partial = self.partial(first, last)?;
        let (groups, listed) = (estimated_groups(first), estimated_listed_values(first));
        let is_large = groups > MAX_GATHERED_GROUPS || listed > MAX_GATHERED_VALUES;
        let (has_keys, on_one_node) = (!last.group_expr().is_empty(), partial.site.groups_by(&[]));
        if is_large && !has_keys && on_one_node {
            let plan = finishing(last, AggregateMode::Final, one_partition(partial.plan))?;
            let finished = Placed { plan, ..partial };
            return Ok(Some(Placed::single(self.gather(finished, None, None)?)));
        }
        let (many, is_plain) = (is_large && has_keys, first.group_expr().is_single());
        let is_fused = is_plain && !needs_sorted_rows(first) && is_scan(first.input());
        let ranking =
            ranking.filter(|_| is_fused && groups > MAX_UNRANKED_GROUPS && !self.repeated);
        // One datanode's threads would otherwise merge all their groups in one of them.
        let ranks_threads = ranking.is_some() && on_one_node && partitions(&partial.plan) > 1;
        let is_local = !partial.site.keys().is_empty()
            || (many
                && is_plain
                && !ranks_threads
                && (on_one_node || has_key_of_one_node(&partial.plan)));
        let placed = match partial.site {
            Site::Single => self.finish_gathered(partial, first, last)?,
            _ if is_local => finish_in_place(partial, last)?,
            _ if many && !self.repeated => {
                let what = match groups > MAX_GATHERED_GROUPS {
                    true => about(groups, "group"),
                    false => about(listed, "value"),
                };
                self.finish_shuffled(partial, last, ranking, &what)?
            }
            _ => self.finish_gathered(partial, first, last)?,
        };
        Ok(Some(placed))
    }

    fn partial(&mut self, first: &AggregateExec, last: &AggregateExec) -> Result<Placed> {
        let (keys, input) = (first.group_expr(), self.place(first.input())?);
        let mut input = self.on_one_node_if_copied(input)?;
        // The codec loses grouping sets that have no key at all.
        if keys.has_grouping_set() && keys.is_empty() {
            input = Placed::single(self.gather(input, None, None)?);
        }
        if needs_sorted_rows(first) {
            input.plan = in_required_order(last.input(), 0, input.plan)?;
        }
        let nodes = input.site.nodes().filter(|_| !is_scan(first.input()));
        let plan = match nodes.and_then(|nodes| below_joins(first, &input.plan, nodes.len())) {
            Some(states) => finishing(last, AggregateMode::PartialReduce, states)?,
            None => with_sorted_sets(with_inputs(last.input(), vec![input.plan])?)?,
        };
        // Grouping sets put NULL in place of keys, so their groups may span nodes.
        let plain_keys = keys.input_exprs().into_iter().filter(|_| keys.is_single());
        let key_columns = Vec::from_iter(plain_keys.map(|key| shape::column(&key)));
        Ok(Placed { plan, site: input.site.through(&key_columns) })
    }

    fn finish_gathered(
        &mut self,
        mut partial: Placed,
        first: &AggregateExec,
        last: &AggregateExec,
    ) -> Result<Placed> {
        // A scan rolls up its own threads.
        if partitions(&partial.plan) > 1 && !needs_sorted_rows(first) && !is_scan(first.input()) {
            partial.plan =
                finishing(last, AggregateMode::PartialReduce, one_partition(partial.plan))?;
        }
        let states = self.gather(partial, None, None)?;
        Ok(Placed::single(finishing(last, AggregateMode::Final, states)?))
    }

    fn finish_shuffled(
        &mut self,
        mut partial: Placed,
        last: &AggregateExec,
        ranking: Option<Ranking>,
        what: &str,
    ) -> Result<Placed> {
        if let Some(ranking) = ranking {
            partial = self.contenders(partial, ranking)?;
        }
        let reason = format!("{what} are too many to merge on the frontend");
        let Placed { plan, site } =
            self.shuffle(partial, last.group_expr().input_exprs(), reason)?;
        Ok(Placed { plan: finishing(last, AggregateMode::FinalPartitioned, plan)?, site })
    }
}

/// For groups that each lie on one datanode.
fn finish_in_place(Placed { mut plan, site }: Placed, last: &AggregateExec) -> Result<Placed> {
    if let threads @ 2.. = partitions(&plan) {
        let by_keys = Partitioning::Hash(last.group_expr().input_exprs(), threads);
        plan = Arc::new(RepartitionExec::try_new(plan, by_keys)?);
    }
    Ok(Placed { plan: finishing(last, AggregateMode::FinalPartitioned, plan)?, site })
}

/// The `last` step of an aggregate, in another mode and over another input.
fn finishing(last: &AggregateExec, mode: AggregateMode, input: Plan) -> Result<Plan> {
    let (keys, calls, filters) =
        (last.group_expr().clone(), last.aggr_expr().to_vec(), last.filter_expr().to_vec());
    let step = AggregateExec::try_new(mode, keys, calls, filters, input, last.input_schema())?;
    Ok(with_sorted_sets(Arc::new(step))?)
}

/// Whether the files show that each value of some key is on one datanode, as a day is in daily partitions.
fn has_key_of_one_node(partial: &Plan) -> bool {
    let Some(aggregate) = partial.downcast_ref::<AggregateExec>() else { return false };
    let Some(scan) = operator::<PlacedScan>(aggregate.input()) else { return false };
    let keys = aggregate.group_expr().input_exprs();
    keys.iter()
        .filter_map(|key| Monotone::new(key, &aggregate.input().schema()))
        .any(|key| scan.divides_by(key).is_some())
}

pub(super) fn is_scan(plan: &Plan) -> bool {
    operator::<Access>(plan).is_some()
        || (plan.is::<ProjectionExec>() && is_scan(plan.children()[0]))
}
