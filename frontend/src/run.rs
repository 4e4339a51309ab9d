//! Starts a placed plan: sends each stage to its datanodes, and runs the rest here.

use std::collections::HashSet;
use std::future::ready;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::physical_plan::{ChildrenPropertiesMode, ExecutionPlan, ReplaceChildrenOptions};
use datafusion_distributed::{
    DistributedExec, DistributedExt, NetworkBoundaryExt, RouteTasksEvent, RouteTasksEventResponse,
    Stage,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use url::Url;
use uuid::Uuid;
use wingmate_flight_proto::memory::TaskMemory;
use wingmate_flight_proto::plan::restrained;
use wingmate_flight_proto::transport::Dispatch;
use wingmate_flight_proto::{Error, Kind, Result, semantics};

use crate::cluster::Members;
use crate::place::{Distributed, PlacedScan, Plan, place};
use crate::session::Session;

pub type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Dropping `batches` ends every task.
pub struct Started {
    pub batches: Batches,
    pub dispatch: Arc<Dispatch>,
    pub memory: Arc<TaskMemory>,
}

impl Session {
    pub fn place(&self, plan: &Plan) -> Result<Distributed> {
        self.members().or_doubtful(|members| {
            place(plan, Arc::clone(members), &self.snapshot, &self.frontend.functions)
        })
    }

    /// Returns once the first rows are there, so that what fails early can be tried again. With
    /// `analyze`, every task has reported by the time the last batch is read.
    pub async fn run(&self, query: &Distributed, analyze: bool) -> Result<Started> {
        let start = async {
            self.check_mounted(query).await?;
            let mut running = query.start(self, analyze)?;
            let mut batches =
                running.batches.try_filter(|batch| ready(batch.num_rows() > 0)).fuse().boxed();
            running.batches =
                stream::iter(batches.try_next().await?.map(Ok)).chain(batches).boxed();
            Ok(running)
        };
        match self.unless_silent(start).await {
            // A mounted file has changed. The statement's next attempt will know its new state.
            Err(error) if error.kind == Kind::Conflict => {
                for scan in
                    query.scans.iter().filter(|scan| scan.table.definition.external.is_some())
                {
                    self.refresh_external(&scan.table).await?;
                }
                Err(Error { kind: Kind::Unavailable, ..error })
            }
            outcome => outcome,
        }
    }
}

impl Distributed {
    fn start(&self, session: &Session, analyze: bool) -> Result<Started> {
        let query = session.id.new_query();
        let (plan, base) = (fresh_copy(&self.plan, query, true)?, &session.frontend.functions);
        let mut tickets = self.frontend_stages();
        // Reports come back on the call that holds a task, which a ticket does without.
        tickets.retain(|&stage| !analyze || self.stages[stage].repeated);
        let (dispatch, memory) =
            (Arc::new(Dispatch::new(tickets, analyze)), session.frontend.memory.task());
        let members = Arc::clone(&self.members);
        let route = move |stage: RouteTasksEvent| {
            Some(Ok(RouteTasksEventResponse::new(urls(&stage, &members))))
        };
        let config = base
            .session_config()
            .clone()
            .with_extension(Arc::clone(&dispatch))
            .with_distributed_route_tasks_handler(route);
        let context = semantics::bare_context(config, memory.runtime(&base.runtime_env()));
        let batches = DistributedExec::new(plan).execute(0, context)?.map_err(Error::from).boxed();

        let next = |(mut batches, dispatch): (Batches, Arc<Dispatch>)| async move {
            let batch = tokio::select! {
                biased;
                failure = dispatch.failure.wait() => return Err(failure.clone()),
                batch = batches.try_next() => batch?,
            };
            Ok(batch.map(|batch| (batch, (batches, dispatch))))
        };
        Ok(Started {
            batches: stream::try_unfold((batches, Arc::clone(&dispatch)), next).boxed(),
            dispatch,
            memory,
        })
    }

    /// Whether it makes rows of its own, of which there may be any number.
    pub fn generates_rows(&self) -> bool {
        self.plan
            .exists(|plan| Ok(matches!(plan.name(), "LazyMemoryExec" | "RecursiveQueryExec")))
            .unwrap_or(true)
    }

    /// Whether a join compares every row of one side with every row of the other.
    pub fn pairs_all_rows(&self) -> bool {
        self.plan
            .exists(|plan| Ok(matches!(plan.name(), "CrossJoinExec" | "NestedLoopJoinExec")))
            .unwrap_or(true)
    }

    /// The stages that the frontend reads.
    pub fn frontend_stages(&self) -> HashSet<usize> {
        let mut stages = HashSet::new();
        let _ = self.plan.apply(|plan| {
            let stage = plan.as_network_boundary().map(|boundary| boundary.input_stage().num());
            stages.extend(stage);
            Ok(if stage.is_some() { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
        });
        stages
    }
}

/// The plan with its stages stamped for one query, and no state of an earlier run in the operators
/// that run `here`. The others are decoded afresh on each datanode.
fn fresh_copy(plan: &Plan, query: Uuid, here: bool) -> Result<Plan> {
    if let Some(boundary) = plan.as_network_boundary() {
        let mut stage = boundary.input_stage().clone();
        if let Stage::Local(stage) = &mut stage {
            (stage.query_id, stage.plan) = (query, fresh_copy(&stage.plan, query, false)?);
        }
        return Ok(boundary.with_input_stage(stage)?);
    }
    let inputs: Vec<_> = plan
        .children()
        .into_iter()
        .map(|input| fresh_copy(input, query, here))
        .collect::<Result<_>>()?;
    let mut plan = Arc::clone(plan);
    if !inputs.iter().zip(plan.children()).all(|(new, old)| Arc::ptr_eq(new, old)) {
        plan = plan
            .replace_children(inputs, ReplaceChildrenOptions::new(ChildrenPropertiesMode::Keep))?;
    }
    Ok(if here { restrained(plan.reset_state()?)? } else { plan })
}

/// The nodes of the stage's scans. One without a scan runs on the first members: after a shuffle, all.
fn urls(stage: &RouteTasksEvent, members: &Members) -> Vec<Url> {
    let mut urls = Vec::from_iter(
        members.nodes.iter().take(stage.task_count).map(|node| node.node.url.clone()),
    );
    let _ = stage.plan.apply(|plan| {
        let scan = PlacedScan::of(plan);
        scan.inspect(|scan| urls.clone_from(&scan.urls));
        Ok(if scan.is_some() { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    });
    urls
}
