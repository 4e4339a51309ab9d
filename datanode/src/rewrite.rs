//! Replaces the nodes of a ticket's plan with operators that work on encoded columns.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::joins::NestedLoopJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use wingmate_flight_proto::plan::shape::{self, substitute};
use wingmate_flight_proto::plan::{
    CollectKeys, Contenders, Leading, Node, Nominate, Scan, operator, restrained,
};
use wingmate_flight_proto::semantics::with_sorted_sets;
use wingmate_flight_proto::ticket::{self, ScanReport};
use wingmate_flight_proto::write::Sink;

use crate::aggregate::{
    AggregateScan, Aggregates, Electing, ExpandSets, GroupRows, HeldStates, LeadingRows,
    MergeGroups, Nominating,
};
use crate::check_store;
use crate::files::Files;
use crate::first_rows::FirstRows;
use crate::scan::{KeyCollector, LateFilter, RowScan, Scanner, SharedKeys};

type Plan = Arc<dyn ExecutionPlan>;

const MAX_FUSED_NODES: usize = 2000;

pub struct Rewriter {
    files: Arc<Files>,
    held: Arc<HeldStates>,
    kernels: bool,
    /// This datanode, as the frontend knows it. Others may share its store.
    pub local: Option<ticket::Node>,
    scanners: Vec<Arc<Scanner>>,
    join_keys: HashMap<usize, SharedKeys>,
}

impl Rewriter {
    pub fn new(files: Arc<Files>, held: Arc<HeldStates>, kernels: bool) -> Self {
        Self { files, held, kernels, local: None, scanners: Vec::new(), join_keys: HashMap::new() }
    }

    pub fn scan_reports(&self) -> Vec<ScanReport> {
        self.scanners.iter().map(|scanner| scanner.report()).collect()
    }

    pub fn rewrite(&mut self, plan: Plan) -> Result<Plan> {
        let rewritten = plan.transform_up(|plan| {
            let plan = with_sorted_sets(plan)?;
            self.replacement(&plan)?.map_or_else(|| restrained(plan), Ok).map(Transformed::yes)
        });
        Ok(rewritten?.data)
    }

    fn replacement(&mut self, plan: &Plan) -> Result<Option<Plan>> {
        let partitions = partitions(plan);
        if let Some(scan) = operator::<Scan>(plan) {
            check_store(&self.files.storage, scan.part.store)?;
            let keys = scan
                .part
                .key_filters
                .iter()
                .map(|filter| (filter.column, self.shared_keys(filter.id)))
                .collect();
            let scanner = Arc::new(Scanner::new(
                Arc::clone(&self.files),
                Arc::clone(scan),
                keys,
                self.kernels,
            ));
            self.scanners.push(Arc::clone(&scanner));
            return Ok(Some(Node::plan(RowScan(scanner), Vec::new(), plan.schema(), partitions)));
        }
        if let Some(CollectKeys(filter)) = operator(plan).map(Arc::as_ref) {
            let collector =
                KeyCollector { column: filter.column, keys: self.shared_keys(filter.id) };
            return Ok(Some(Node::over(collector, Arc::clone(plan.children()[0]))));
        }
        if let Some(sink) = operator::<Sink>(plan) {
            let sink = Sink { local: self.local.clone(), ..Sink::clone(sink) };
            return Ok(Some(sink.over(Arc::clone(plan.children()[0]))));
        }
        let inputs = || plan.children().into_iter().map(Arc::clone).collect();
        if let Some(nominate) = operator::<Nominate>(plan) {
            let nominating = Nominating(nominate.0, Arc::clone(&self.held));
            return Ok(Some(Node::plan(nominating, inputs(), plan.schema(), partitions)));
        }
        if let Some(contenders) = operator::<Contenders>(plan) {
            let electing = Electing::new(contenders.0, Arc::clone(&self.held));
            return Ok(Some(Node::plan(electing, inputs(), plan.schema(), partitions)));
        }
        if !self.kernels {
            return Ok(None);
        }
        if let Some(sort) = plan.downcast_ref::<SortExec>() {
            limit_scan_to_top(sort)?;
            return Ok(FirstRows::replacing(sort));
        }
        if let Some(leading) = operator::<Leading>(plan) {
            return scan_leading_rows(leading, plan.children()[0]);
        }
        if let Some(join) = plan.downcast_ref::<NestedLoopJoinExec>() {
            return filter_scan_by_row(join);
        }
        let Some(aggregate) = plan
            .downcast_ref::<AggregateExec>()
            .filter(|aggregate| Aggregates::supports(aggregate))
        else {
            return Ok(None);
        };
        match aggregate.mode() {
            AggregateMode::Partial => {
                Ok(fuse_partial(aggregate)?.or_else(|| GroupRows::replacing(aggregate)))
            }
            AggregateMode::Final | AggregateMode::FinalPartitioned => {
                Ok(fuse_final(aggregate).or_else(|| MergeGroups::replacing(aggregate)))
            }
            _ => Ok(None),
        }
    }

    fn shared_keys(&mut self, id: usize) -> SharedKeys {
        Arc::clone(self.join_keys.entry(id).or_default())
    }
}

fn fuse_partial(aggregate: &AggregateExec) -> Result<Option<Plan>> {
    let Some((scanner, outputs)) = scan_below(aggregate.input())? else { return Ok(None) };
    let (schema, threads) = (ExpandSets::input_schema(aggregate), partitions(aggregate.input()));
    let aggregates =
        Aggregates::new(aggregate, Arc::clone(&schema), |expr| substitute(expr, &outputs))?;
    let states = Node::plan(AggregateScan::new(scanner, aggregates), Vec::new(), schema, threads);
    ExpandSets::over(aggregate, states).map(Some)
}

fn fuse_final(last: &AggregateExec) -> Option<Plan> {
    let (mut input, threads) = (last.input(), last.properties().partitioning.partition_count());
    while input.is::<RepartitionExec>() || input.is::<CoalescePartitionsExec>() {
        input = input.children()[0];
    }
    let partial = operator::<AggregateScan>(input)?;
    (!last.group_expr().is_empty() && partitions(input) == threads)
        .then(|| Node::plan(partial.completed(last), Vec::new(), last.schema(), threads))
}

fn partitions(plan: &Plan) -> usize {
    plan.output_partitioning().partition_count()
}

/// Makes a semi-join with one row a filter of the scan on its other side.
fn filter_scan_by_row(join: &NestedLoopJoinExec) -> Result<Option<Plan>> {
    let is_filter = *join.join_type() == JoinType::RightSemi
        && join.left().fetch() == Some(1)
        && partitions(join.left()) == 1;
    let filter = join.filter().filter(|filter| is_filter && !is_volatile(filter.expression()));
    let (Some(filter), Some((scanner, probed))) = (filter, scan_below(join.right())?) else {
        return Ok(None);
    };
    scanner.add_filter(LateFilter { row: Arc::clone(join.left()), filter: filter.clone(), probed });
    let Some(projection) = join.projection() else { return Ok(Some(Arc::clone(join.right()))) };
    let (all, schema) = (shape::columns(&join.right().schema()), join.schema());
    let outputs = projection
        .iter()
        .zip(schema.fields())
        .map(|(&at, field)| (Arc::clone(&all[at]), field.name().clone()));
    Ok(Some(Arc::new(ProjectionExec::try_new(Vec::from_iter(outputs), Arc::clone(join.right()))?)))
}

/// Tells the scan under a top-N which rows cannot be among the first.
fn limit_scan_to_top(sort: &SortExec) -> Result<()> {
    if let (Some(rows), Some((scanner, outputs))) = (sort.fetch(), scan_below(sort.input())?) {
        let first = sort.expr().first();
        let key = PhysicalSortExpr::new(substitute(&first.expr, &outputs)?, first.options);
        scanner.limit_to(key, rows);
    }
    Ok(())
}

/// `input`, with a scan that keeps only each group's leading rows.
fn scan_leading_rows(leading: &Leading, input: &Plan) -> Result<Option<Plan>> {
    let Some((scanner, outputs)) = scan_below(input)? else { return Ok(None) };
    let options = SortOptions::new(leading.descending, leading.nulls_first);
    let order = PhysicalSortExpr::new(Arc::clone(&outputs[leading.column]), options);
    let keys = Vec::from_iter(leading.keys.iter().map(|&key| Arc::clone(&outputs[key])));
    let replaced = Arc::clone(input).transform_up(|plan| {
        if !plan.is::<Node<RowScan>>() {
            return Ok(Transformed::no(plan));
        }
        let scan =
            LeadingRows::new(Arc::clone(&scanner), keys.clone(), order.clone(), leading.rows);
        Ok(Transformed::yes(Node::plan(scan, Vec::new(), plan.schema(), partitions(&plan))))
    });
    Ok(Some(replaced?.data))
}

/// If `plan` is a scan under any projections: the scan, and `plan`'s columns in terms of the scan's.
fn scan_below(plan: &Plan) -> Result<Option<(Arc<Scanner>, Vec<PhysicalExprRef>)>> {
    if let Some(RowScan(scanner)) = operator(plan).map(Arc::as_ref) {
        return Ok(Some((Arc::clone(scanner), scanner.output_columns())));
    }
    // Substituting a volatile expression would evaluate it once for each use.
    let stable = |projection: &&ProjectionExec| {
        !projection.expr().iter().any(|item| is_volatile(&item.expr))
    };
    let Some(projection) = plan.downcast_ref::<ProjectionExec>().filter(stable) else {
        return Ok(None);
    };
    let Some((scanner, inputs)) = scan_below(projection.input())? else { return Ok(None) };
    let outputs: Vec<_> = projection
        .expr()
        .iter()
        .map(|item| substitute(&item.expr, &inputs))
        .collect::<Result<_>>()?;
    // Stacked projections that each use a column twice double its expression every time.
    let mut budget = MAX_FUSED_NODES;
    let too_large = outputs.iter().any(|output| {
        let spend = |_: &PhysicalExprRef| {
            budget = budget.saturating_sub(1);
            Ok(budget == 0)
        };
        output.exists(spend).unwrap_or(true)
    });
    Ok((!too_large).then_some((scanner, outputs)))
}
