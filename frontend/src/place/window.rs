//! Runs a window function on the datanodes, with each of its partitions whole on one of them.

use std::sync::Arc;

use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{ExecutionPlanProperties, WindowExpr};
use wingmate_flight_proto::Result;
use wingmate_flight_proto::plan::shape;

use super::stage::{merged, stand_in};
use super::{Placed, Placer, Plan, in_required_order, with_inputs};

impl Placer<'_> {
    /// `None` for a window over all rows, or one that a datanode could not decode.
    pub(super) fn window(&mut self, plan: &Plan) -> Result<Option<Placed>> {
        // The functions of one operator share their PARTITION BY.
        let keys = functions(plan).first().map_or(&[][..], |function| function.partition_by());
        let window_over = |input| {
            let sorted = in_required_order(plan, 0, input)?;
            let order = sorted.output_ordering().cloned();
            with_inputs(plan, vec![merged(sorted, order.as_ref(), None)])
        };
        if keys.is_empty()
            || !window_over(stand_in(plan.children()[0])).is_ok_and(|trial| self.can_send(&trial))
        {
            return Ok(None);
        }
        let input = self.place(plan.children()[0])?;
        let mut input = self.on_one_node_if_copied(input)?;
        if !input.site.groups_by(&Vec::from_iter(keys.iter().map(shape::column))) {
            input = self.shuffle(
                input,
                keys.to_vec(),
                "each partition of the window must be on one node".to_owned(),
            )?;
        }
        // The window's results follow its input's columns, so the keys stay where they are.
        Ok(Some(Placed { plan: window_over(input.plan)?, site: input.site }))
    }
}

/// Empty unless `plan` is a window operator.
pub(super) fn functions(plan: &Plan) -> &[Arc<dyn WindowExpr>] {
    let bounded = plan.downcast_ref().map(BoundedWindowAggExec::window_expr);
    bounded.or(plan.downcast_ref().map(WindowAggExec::window_expr)).unwrap_or_default()
}
