//! Runs an aggregate's partial step where the rows are, and chooses where to finish it.

use std::sync::Arc;

use datafusion::physical_expr::Partitioning;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::plan::shape::{self, Monotone};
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
        let first_plan = last.input();
        let is_partial = |first: &&AggregateExec| *first.mode() == AggregateMode::Partial;
        let Some(first) = first_plan.downcast_ref::<AggregateExec>().filter(is_partial) else {
            return Ok(None);
        };

        let input = self.place(first.input())?;
        let mut input = self.on_one_node_if_copied(input)?;
        // The codec loses grouping sets that have no key at all.
        if first.group_expr().has_grouping_set() && first.group_expr().is_empty() {
            input = Placed::single(self.gather(input, None, None)?);
        }
        let ordered = first.aggr_expr().iter().any(|call| !call.order_bys().is_empty());
        if ordered {
            input.plan = in_required_order(first_plan, 0, input.plan)?;
        }
        // Grouping sets put NULL in place of keys, so their groups may span nodes.
        let plain_keys =
            first.group_expr().input_exprs().into_iter().filter(|_| first.group_expr().is_single());
        let key_columns = Vec::from_iter(plain_keys.map(|key| shape::column(&key)));
        let nodes = input.site.nodes().filter(|_| !is_scan(first.input()));
        let early = nodes.and_then(|nodes| below_joins(first, &input.plan, nodes.len()));
        let plan = match early {
            Some(states) => finishing(last, AggregateMode::PartialReduce, states)?,
            None => with_sorted_sets(with_inputs(first_plan, vec![input.plan])?)?,
        };
        let mut partial = Placed { plan, site: input.site.through(&key_columns) };

        let is_fused = first.group_expr().is_single() && !ordered && is_scan(first.input());
        let finish = |mode, input| finishing(last, mode, input);
        let (keys, groups) = (last.group_expr().input_exprs(), estimated_groups(first));
        let listed = estimated_listed_values(first);
        let is_large = groups > MAX_GATHERED_GROUPS || listed > MAX_GATHERED_VALUES;
        if is_large && keys.is_empty() && partial.site.groups_by(&[]) {
            let plan = finish(AggregateMode::Final, one_partition(partial.plan))?;
            return Ok(Some(Placed::single(self.gather(
                Placed { plan, ..partial },
                None,
                None,
            )?)));
        }
        let many = is_large && !keys.is_empty();
        let ranking =
            ranking.filter(|_| is_fused && groups > MAX_UNRANKED_GROUPS && !self.repeated);
        // One datanode's threads would otherwise merge all their groups in one of them.
        let ranks_threads =
            ranking.is_some() && partial.site.groups_by(&[]) && partitions(&partial.plan) > 1;
        let local = !partial.site.keys().is_empty()
            || (many
                && !ranks_threads
                && first.group_expr().is_single()
                && (partial.site.groups_by(&[]) || has_key_of_one_node(&partial.plan)));
        if matches!(partial.site, Site::Single) || !(local || (many && !self.repeated)) {
            // A scan rolls up its own threads.
            if partitions(&partial.plan) > 1 && !ordered && !is_scan(first.input()) {
                partial.plan = finish(AggregateMode::PartialReduce, one_partition(partial.plan))?;
            }
            return Ok(Some(Placed::single(finish(
                AggregateMode::Final,
                self.gather(partial, None, None)?,
            )?)));
        }
        if let Some(ranking) = ranking.filter(|_| !local) {
            partial = self.contenders(partial, ranking)?;
        }
        let Placed { plan, site } = match partitions(&partial.plan) {
            _ if !local => {
                let what = match groups > MAX_GATHERED_GROUPS {
                    true => format!("{} groups", about(groups)),
                    false => format!("{} values", about(listed)),
                };
                self.shuffle(
                    partial,
                    keys,
                    format!("{what} are too many to merge on the frontend"),
                )?
            }
            1 => partial,
            threads => Placed {
                plan: Arc::new(RepartitionExec::try_new(
                    partial.plan,
                    Partitioning::Hash(keys, threads),
                )?),
                ..partial
            },
        };
        Ok(Some(Placed { plan: finish(AggregateMode::FinalPartitioned, plan)?, site }))
    }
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

fn is_scan(plan: &Plan) -> bool {
    operator::<Access>(plan).is_some()
        || (plan.is::<ProjectionExec>() && is_scan(plan.children()[0]))
}
