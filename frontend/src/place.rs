//! Divides a one-stream plan into stages on the datanodes.
//!
//! One pass from the leaves up gives each operator a [`Site`]. An operator stays where its input is
//! unless it needs rows that lie elsewhere; then a gather, shuffle or broadcast ends the stage below
//! it. An operator that is not known here gets a gather, which is always right.
//!
//! A sort ends in a merge into one stream, so nothing above it has to keep an order between streams.

mod aggregate;
mod early_states;
mod groups;
mod infallible;
mod join;
mod key_filter;
mod keys;
mod large_join;
mod leading_rows;
mod one_row;
mod scan;
mod stage;
mod top_groups;
mod window;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::execution::TaskContext;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{
    ChildrenPropertiesMode, ExecutionPlan, ExecutionPlanProperties, ReplaceChildrenOptions,
    StatisticsArgs, StatisticsContext,
};
use keys::Keys;
pub use scan::PlacedScan;
pub use stage::{Exchange, StageInfo};
use wingmate_flight_proto::Result;
use wingmate_flight_proto::plan::{Leading, Node, Ranking, operator, shape};
use wingmate_flight_proto::write::Sink;

use crate::catalog::Snapshot;
use crate::cluster::Members;
use crate::plan::Access;

pub type Plan = Arc<dyn ExecutionPlan>;

/// A plan whose network boundaries are numbered by their position in `stages`.
pub struct Distributed {
    pub plan: Plan,
    pub stages: Vec<StageInfo>,
    pub members: Arc<Members>,
    /// Every scan, those that were pruned to nothing included.
    pub scans: Vec<Arc<Access>>,
}

pub fn place(
    plan: &Plan,
    members: Arc<Members>,
    snapshot: &Snapshot,
    functions: &Arc<TaskContext>,
) -> Result<Distributed> {
    let mut placer = Placer {
        members: &members,
        snapshot,
        functions,
        stages: Vec::new(),
        scans: Vec::new(),
        key_filters: 0,
        repeated: false,
        ranked: None,
    };
    let plan = placer.gathered(plan)?;
    let (stages, scans) = (placer.stages, placer.scans);
    Ok(Distributed { plan, stages, members, scans })
}

struct Placer<'a> {
    members: &'a Members,
    snapshot: &'a Snapshot,
    /// For trying whether a plan survives the trip to a datanode.
    functions: &'a Arc<TaskContext>,
    stages: Vec<StageInfo>,
    scans: Vec<Arc<Access>>,
    key_filters: usize,
    /// Inside a recursive query, which runs its stages again and again. Only a ticket allows that.
    repeated: bool,
    /// The aggregate under the latest top-N, if that ranks its groups.
    ranked: Option<(Plan, Ranking)>,
}

#[derive(Clone)]
struct Placed {
    plan: Plan,
    site: Site,
}

#[derive(Clone)]
enum Site {
    /// All rows in one task: on the frontend, unless a join sends the task to a datanode.
    Single,
    /// All rows on every datanode.
    Copies,
    /// Each row on one of these members; rows that agree on any of the `keys`, on the same one.
    Split { nodes: BTreeSet<usize>, keys: Vec<Keys> },
}

impl Placer<'_> {
    fn place(&mut self, plan: &Plan) -> Result<Placed> {
        let children = plan.children();
        if let Some(access) = operator::<Access>(plan) {
            return self.scan(access, plan.schema());
        }
        if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
            let sources =
                Vec::from_iter(projection.expr().iter().map(|item| shape::column(&item.expr)));
            return self.streaming(
                plan,
                &sources,
                projection.expr().iter().any(|item| is_volatile(&item.expr)),
            );
        }
        if let Some(filter) = plan.downcast_ref::<FilterExec>() {
            let sources =
                projected(filter.projection().as_deref(), children[0].schema().fields().len());
            let marked = leading_rows::marked(filter);
            let plan = &with_inputs(plan, Vec::from_iter(marked))?;
            return self.streaming(plan, &sources, is_volatile(filter.predicate()));
        }
        if let Some(leading) = operator::<Leading>(plan) {
            let input = self.place(children[0])?;
            return Ok(Placed { plan: Node::over(Leading::clone(leading), input.plan), ..input });
        }
        if let Some(sort) = plan.downcast_ref::<SortExec>() {
            self.ranked = top_groups::ranked(sort);
            let input = self.place(children[0])?;
            let sorted = SortExec::new(sort.expr().clone(), input.plan)
                .with_preserve_partitioning(true)
                .with_fetch(sort.fetch());
            let sorted = Placed { plan: Arc::new(sorted), ..input };
            return Ok(Placed::single(self.gather(sorted, Some(sort.expr()), sort.fetch())?));
        }
        if plan.is::<GlobalLimitExec>() || plan.is::<LocalLimitExec>() {
            let input = self.place(children[0])?;
            let skipped = plan.downcast_ref().map_or(0, GlobalLimitExec::skip);
            let rows =
                self.gather(input, None, plan.fetch().map(|rows| rows.saturating_add(skipped)))?;
            return Ok(Placed::single(if skipped == 0 {
                rows
            } else {
                with_inputs(plan, vec![rows])?
            }));
        }
        if let Some(sink) = operator::<Sink>(plan) {
            let input = self.place(children[0])?;
            let Placed { plan, site } = self.on_one_node_if_copied(input)?;
            return Ok(Placed {
                plan: Sink::clone(sink).over(stage::one_partition(plan)),
                site: site.through(&[]),
            });
        }
        if plan.is::<UnionExec>() {
            return self.union(plan);
        }
        let placed = if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
            let ranked = self.ranked.take().filter(|(ranked, _)| Arc::ptr_eq(ranked, plan));
            self.aggregate(aggregate, ranked.map(|(_, ranking)| ranking))?
        } else if self.repeated {
            None
        } else if plan.is::<HashJoinExec>()
            || plan.is::<NestedLoopJoinExec>()
            || plan.is::<CrossJoinExec>()
        {
            Some(self.join(plan)?)
        } else if plan.is::<BoundedWindowAggExec>() || plan.is::<WindowAggExec>() {
            self.window(plan)?
        } else {
            None
        };
        placed.map_or_else(|| self.on_frontend(plan), Ok)
    }

    /// An operator that takes each row alone. `sources` gives each output's input column, if any.
    fn streaming(
        &mut self,
        plan: &Plan,
        sources: &[Option<usize>],
        volatile: bool,
    ) -> Result<Placed> {
        let mut input = self.place(plan.children()[0])?;
        if volatile {
            input = self.on_one_node_if_copied(input)?;
        }
        Ok(Placed { plan: with_inputs(plan, vec![input.plan])?, site: input.site.through(sources) })
    }

    fn union(&mut self, plan: &Plan) -> Result<Placed> {
        let mut inputs = Vec::new();
        for input in plan.children() {
            let input = self.place(input)?;
            inputs.push(self.on_one_node_if_copied(input)?);
        }
        if inputs.iter().all(|input| input.site.nodes().is_some()) {
            let nodes =
                inputs.iter().filter_map(|input| input.site.nodes()).flatten().copied().collect();
            let plan = with_inputs(plan, inputs.into_iter().map(|input| input.plan).collect())?;
            return Ok(Placed { plan, site: Site::Split { nodes, keys: Vec::new() } });
        }
        let inputs = inputs
            .into_iter()
            .map(|input| self.gather(input, None, None))
            .collect::<Result<_>>()?;
        Ok(Placed::single(with_inputs(plan, inputs)?))
    }

    fn on_frontend(&mut self, plan: &Plan) -> Result<Placed> {
        let outer = self.repeated;
        self.repeated |= plan.is::<RecursiveQueryExec>();
        let inputs = plan.children().into_iter().enumerate();
        let inputs = inputs
            .map(|(side, input)| in_required_order(plan, side, self.gathered(input)?))
            .collect::<Result<_>>();
        self.repeated = outer;
        Ok(Placed::single(with_inputs(plan, inputs?)?))
    }

    /// The plan as one partition in one task.
    fn gathered(&mut self, plan: &Plan) -> Result<Plan> {
        let placed = self.place(plan)?;
        self.gather(placed, None, None)
    }
}

impl Placed {
    fn single(plan: Plan) -> Self {
        Self { plan, site: Site::Single }
    }
}

impl Site {
    fn nodes(&self) -> Option<&BTreeSet<usize>> {
        if let Self::Split { nodes, .. } = self { Some(nodes) } else { None }
    }

    fn keys(&self) -> &[Keys] {
        if let Self::Split { keys, .. } = self { keys } else { &[] }
    }

    /// The site of an operator's output, given each output's input column, if any.
    fn through(self, sources: &[Option<usize>]) -> Self {
        match self {
            Self::Split { nodes, keys } => Self::Split {
                nodes,
                keys: keys.iter().filter_map(|keys| keys.through(sources)).collect(),
            },
            other => other,
        }
    }

    /// Whether rows that agree on `columns` are on one node.
    fn groups_by(&self, columns: &[Option<usize>]) -> bool {
        self.nodes().is_none_or(|nodes| nodes.len() == 1)
            || self.keys().iter().any(|keys| keys.through(columns).is_some())
    }
}

fn projected(projection: Option<&[usize]>, columns: usize) -> Vec<Option<usize>> {
    projection.map_or_else(
        || (0..columns).map(Some).collect(),
        |projection| projection.iter().copied().map(Some).collect(),
    )
}

/// `input`, with each partition sorted if `plan` needs that of its input number `side`.
fn in_required_order(plan: &Plan, side: usize, input: Plan) -> Result<Plan> {
    let Some(required) = plan.required_input_ordering().swap_remove(side) else { return Ok(input) };
    let order = required.into_single();
    if input.equivalence_properties().ordering_satisfy_requirement(order.clone())? {
        return Ok(input);
    }
    Ok(Arc::new(SortExec::new(order.into(), input).with_preserve_partitioning(true)))
}

fn with_inputs(plan: &Plan, inputs: Vec<Plan>) -> Result<Plan> {
    if inputs.is_empty() {
        return Ok(Arc::clone(plan));
    }
    Ok(Arc::clone(plan)
        .replace_children(inputs, ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute))?)
}

/// DataFusion's estimates for a part of the one-stream plan, from the statistics of its scans.
fn statistics(plan: &Plan) -> Option<Arc<datafusion::common::Statistics>> {
    StatisticsContext::new().compute(plan.as_ref(), &StatisticsArgs::new()).ok()
}

/// A plan without an estimate is taken to be large.
fn estimated_rows(plan: &Plan) -> f64 {
    statistics(plan)
        .and_then(|stats| stats.num_rows.get_value().map(|&rows| rows as f64))
        .unwrap_or(f64::INFINITY)
}

fn about(count: f64, noun: &str) -> String {
    match count.round() {
        1.0 => format!("one {noun}"),
        count if count.is_finite() => format!("about {count} {noun}s"),
        _ => format!("an unknown number of {noun}s"),
    }
}
