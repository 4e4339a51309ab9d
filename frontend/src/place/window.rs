//! Runs a window function on the datanodes, with each of its partitions whole on one of them.

use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use wingmate_flight_proto::Result;
use wingmate_flight_proto::plan::shape;

use super::stage::{partitions, stand_in};
use super::{Placed, Placer, Plan, with_inputs};

impl Placer<'_> {
    /// `None` for a window over all rows, or one that a datanode could not decode.
    pub(super) fn window(&mut self, plan: &Plan) -> Result<Option<Placed>> {
        let bounded = plan.downcast_ref().map(BoundedWindowAggExec::partition_keys);
        let keys = bounded
            .or_else(|| plan.downcast_ref().map(WindowAggExec::partition_keys))
            .unwrap_or_default();
        let sorted = plan.children()[0];
        let Some(order) = sorted.output_ordering().filter(|_| !keys.is_empty()) else {
            return Ok(None);
        };
        let sort = |input| {
            Arc::new(SortExec::new(order.clone(), input).with_preserve_partitioning(true)) as Plan
        };
        if !with_inputs(plan, vec![sort(stand_in(sorted))]).is_ok_and(|trial| self.can_send(&trial))
        {
            return Ok(None);
        }
        // Sorting waits until the rows have been moved.
        let unsorted = Some(sorted)
            .filter(|sorted| sorted.is::<SortExec>() && sorted.fetch().is_none())
            .map(|sort| sort.children()[0]);
        let input = self.place(unsorted.unwrap_or(sorted))?;
        let mut input = self.on_one_node_if_copied(input)?;
        if !input.site.groups_by(&Vec::from_iter(keys.iter().map(shape::column))) {
            input = match input.plan.output_ordering() {
                None if unsorted.is_some() => self.shuffle(
                    input,
                    keys,
                    "each partition of the window must be on one node".to_owned(),
                )?,
                _ => Placed::single(self.gather(input, None, None)?),
            };
        }
        let Placed { plan: mut input, site } = input;
        if unsorted.is_some() {
            input = sort(input);
        }
        if partitions(&input) > 1 {
            input = Arc::new(SortPreservingMergeExec::new(order.clone(), input));
        }
        // The window's results follow its input's columns, so the keys stay where they are.
        Ok(Some(Placed { plan: with_inputs(plan, vec![input])?, site }))
    }
}
