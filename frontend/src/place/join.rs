//! Brings a join's matching rows together as cheaply as their layouts and sizes allow.
//!
//! On each node the join builds one table from its left input, which all threads then probe.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::JoinType::{self, *};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, PartitionMode};
use wingmate_flight_proto::Result;
use wingmate_flight_proto::plan::shape::{self, widened_column};

use super::keys::{Keys, Scheme};
use super::stage::one_partition;
use super::{
    Placed, Placer, Plan, Site, about, estimated_rows, large_join, one_row, projected, with_inputs,
};

/// Every node keeps a broadcast side in memory, so a larger one is shuffled even if that moves more.
const MAX_BROADCAST_ROWS: f64 = 20e6;

const LEFT: usize = 0;
const RIGHT: usize = 1;

struct Join<'a> {
    plan: &'a Plan,
    kind: JoinType,
    /// Each side's keys.
    on: [Vec<PhysicalExprRef>; 2],
    projection: Option<&'a [usize]>,
    rows: [f64; 2],
    /// About the memory that each side takes.
    bytes: [f64; 2],
}

impl<'a> Join<'a> {
    fn new(plan: &'a Plan) -> Self {
        let (kind, on, projection) = if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
            (*join.join_type(), join.on().iter().cloned().unzip(), join.projection.as_deref())
        } else if let Some(join) = plan.downcast_ref::<NestedLoopJoinExec>() {
            (*join.join_type(), Default::default(), join.projection().as_deref())
        } else {
            (Inner, Default::default(), None)
        };
        Self {
            plan,
            kind,
            on: <[_; 2]>::from(on),
            projection,
            rows: [LEFT, RIGHT].map(|side| estimated_rows(plan.children()[side])),
            bytes: [LEFT, RIGHT].map(|side| large_join::estimated_bytes(plan.children()[side])),
        }
    }

    /// Whether every node may have all of a side's rows. Not if each must come out at most once, or
    /// when it has no match, which no one node can tell.
    fn may_copy(&self, side: usize) -> bool {
        let one_sided = if side == LEFT {
            [Right, RightSemi, RightAnti, RightMark]
        } else {
            [Left, LeftSemi, LeftAnti, LeftMark]
        };
        self.kind == Inner || one_sided.contains(&self.kind)
    }

    /// The columns that a side's keys are. A stored layout routes integers of all widths alike; a shuffle does not.
    fn key_columns(&self, side: usize, scheme: &Scheme) -> Vec<Option<usize>> {
        let schema = self.plan.children()[side].schema();
        let column = |key| {
            if matches!(scheme, Scheme::Shuffle) {
                shape::column(key)
            } else {
                widened_column(key, &schema)
            }
        };
        self.on[side].iter().map(column).collect()
    }

    fn pairs(&self, scheme: &Scheme) -> Vec<(Option<usize>, Option<usize>)> {
        self.key_columns(LEFT, scheme).into_iter().zip(self.key_columns(RIGHT, scheme)).collect()
    }

    fn is_aligned(&self, sides: &[Placed; 2]) -> bool {
        sides[LEFT].site.keys().iter().any(|left| {
            sides[RIGHT]
                .site
                .keys()
                .iter()
                .any(|right| left.aligns_with(right, &self.pairs(&left.scheme)))
        })
    }

    /// If a side was already shuffled by some of its keys: their positions, in that shuffle's order.
    fn shuffled_by(&self, side: usize, placed: &Placed) -> Option<Vec<usize>> {
        let shuffled =
            placed.site.keys().iter().filter(|keys| matches!(keys.scheme, Scheme::Shuffle));
        let keys = shuffled
            .filter_map(|keys| keys.through(&self.key_columns(side, &Scheme::Shuffle)))
            .next()?;
        Some(keys.columns.iter().map(|positions| positions[0]).collect())
    }

    /// A side's keys among the join's outputs. They are lost if the side's columns can be padded with NULL.
    fn output_keys(&self, side: usize, keys: &Keys) -> Option<Keys> {
        let left_columns = self.plan.children()[LEFT].schema().fields().len();
        let offset =
            if side == RIGHT && matches!(self.kind, Inner | Right) { left_columns } else { 0 };
        let mut keys = Some(keys.clone()).filter(|_| self.may_copy(1 - side))?;
        let pairs = if self.kind == Inner { self.pairs(&Scheme::Shuffle) } else { Vec::new() };
        for columns in &mut keys.columns {
            let partners = Vec::from_iter(pairs.iter().filter_map(|&(left, right)| match side {
                LEFT => columns.contains(&left?).then_some(right? + left_columns),
                _ => columns.contains(&right?).then_some(left?),
            }));
            *columns = columns.iter().map(|column| column + offset).chain(partners).collect();
        }
        keys.through(&projected(self.projection, self.plan.schema().fields().len()))
    }
}

impl Placer<'_> {
    pub(super) fn join(&mut self, plan: &Plan) -> Result<Placed> {
        let join = Join::new(plan);
        let inputs = plan.children();
        let mut sides = [self.place(inputs[LEFT])?, self.place(inputs[RIGHT])?];
        // A null-aware join must see all of both sides.
        let needs_all = plan.downcast_ref::<HashJoinExec>().is_some_and(|join| join.null_aware);
        let movable =
            |side: &Placed| !matches!(side.site, Site::Single) || self.can_send(&side.plan);
        if needs_all
            || sides.iter().all(|side| matches!(side.site, Site::Single))
            || !sides.iter().all(movable)
        {
            return self.join_on_frontend(&join, sides);
        }
        let copied = sides.each_ref().map(|side| matches!(side.site, Site::Copies));
        if copied == [true, true] {
            return self.join_in_place(&join, sides, Site::Copies);
        }
        for side in [LEFT, RIGHT] {
            if !(join.may_copy(side) && sides[1 - side].site.nodes().is_some()) {
                sides[side] = self.on_one_node_if_copied(sides[side].clone())?;
            }
        }
        let on_one_node =
            nodes_of(&sides).len() == 1 && sides.iter().all(|side| side.site.nodes().is_some());
        let apart = !on_one_node
            && !join.is_aligned(&sides)
            && !sides.iter().any(|side| matches!(side.site, Site::Copies));
        if apart && !self.bring_together(&join, &mut sides)? {
            return self.join_on_frontend(&join, sides);
        }
        let keys = [LEFT, RIGHT].into_iter().flat_map(|side| {
            Vec::from_iter(
                sides[side].site.keys().iter().filter_map(|keys| join.output_keys(side, keys)),
            )
        });
        let site = Site::Split { nodes: nodes_of(&sides), keys: keys.collect() };
        self.join_in_place(&join, sides, site)
    }

    /// Broadcasts or shuffles, whichever moves fewer rows. False if neither is possible.
    fn bring_together(&mut self, join: &Join, sides: &mut [Placed; 2]) -> Result<bool> {
        // The side that stays put in a shuffle, and the keys that the other must then be shuffled by.
        let shuffled = [RIGHT, LEFT]
            .into_iter()
            .find_map(|side| Some((side, join.shuffled_by(side, &sides[side])?)));
        let moved = Vec::from_iter(
            [LEFT, RIGHT]
                .into_iter()
                .filter(|&side| shuffled.as_ref().is_none_or(|(stays, _)| *stays != side)),
        );
        let otherwise: f64 = moved.iter().map(|&side| join.rows[side]).sum();
        let has_keys = !join.on[LEFT].is_empty();

        let cost = |side: usize| {
            Some(join.rows[side] * sides[1 - side].site.nodes()?.len() as f64)
                .filter(|_| join.may_copy(side))
        };
        // Without keys the only other way is to join on the frontend, which is worth much to avoid.
        let worthwhile = |&(side, cost): &(usize, f64)| match has_keys {
            true => {
                cost <= otherwise
                    && join.rows[side] <= MAX_BROADCAST_ROWS
                    && large_join::fits(join.bytes[side], self.members)
            }
            false => join.rows[side] <= join.rows[1 - side].max(MAX_BROADCAST_ROWS),
        };
        let cheapest = [LEFT, RIGHT]
            .into_iter()
            .filter_map(|side| Some((side, cost(side)?)))
            .filter(worthwhile)
            .min_by(|a, b| a.1.total_cmp(&b.1));
        if let Some((side, _)) = cheapest {
            let reason = format!(
                "copying {} is the cheapest way to meet {} on the other side",
                about(join.rows[side], "row"),
                about(join.rows[1 - side], "row")
            );
            sides[side] =
                Placed { plan: self.broadcast(sides[side].clone(), reason)?, site: Site::Copies };
            return Ok(true);
        }
        let positions =
            shuffled.map_or_else(|| (0..join.on[LEFT].len()).collect(), |(_, positions)| positions);
        for side in moved.into_iter().filter(|_| has_keys) {
            let reason = format!(
                "the join's sides are not laid out alike, and moving {} beats a broadcast",
                about(join.rows[side], "row")
            );
            let keys = positions.iter().map(|&key| Arc::clone(&join.on[side][key])).collect();
            sides[side] = self.shuffle(sides[side].clone(), keys, reason)?;
        }
        Ok(has_keys)
    }

    fn join_on_frontend(&mut self, join: &Join, [left, right]: [Placed; 2]) -> Result<Placed> {
        let sides = [self.gather(left, None, None)?, self.gather(right, None, None)?];
        self.join_in_place(join, sides.map(Placed::single), Site::Single)
    }

    fn join_in_place(
        &mut self,
        join: &Join,
        [left, right]: [Placed; 2],
        site: Site,
    ) -> Result<Placed> {
        let build_bytes = join.bytes[LEFT] / left.site.nodes().map_or(1, BTreeSet::len) as f64;
        let inputs = [one_partition(left.plan), right.plan];
        let Some(hash_join) = join.plan.downcast_ref::<HashJoinExec>() else {
            let filter = one_row::as_filter(join.plan, &inputs);
            return Ok(Placed {
                plan: filter.map_or_else(|| with_inputs(join.plan, inputs.into()), Ok)?,
                site,
            });
        };
        if !hash_join.null_aware && !large_join::fits(build_bytes, self.members) {
            return Ok(Placed { plan: large_join::by_sorting(hash_join, inputs)?, site });
        }
        let inputs = self.with_key_filters(hash_join, join.rows[LEFT], inputs)?;
        let builder =
            hash_join.builder().reset_state().with_partition_mode(PartitionMode::CollectLeft);
        Ok(Placed {
            plan: builder.with_new_children(inputs.into())?.recompute_properties().build_exec()?,
            site,
        })
    }
}

fn nodes_of(sides: &[Placed; 2]) -> BTreeSet<usize> {
    sides.iter().filter_map(|side| side.site.nodes()).flatten().copied().collect()
}
