//! Evaluates a WITH query once, if it is read several times and could give other rows each time.
//!
//! DataFusion copies the query's plan to each reference. Here each becomes a scan of one
//! [`SharedQuery`], which the optimiser cannot push anything into. The first scan to run reads all
//! rows into the frontend's memory, and the others replay them.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::cast;
use arrow::datatypes::{Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::utils::memory::get_record_batch_memory_size;
use datafusion::common::{Result, not_impl_err};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, SubqueryAlias, TableSource, TableType,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::{TryStreamExt, stream};
use tokio::sync::OnceCell;
use wingmate_flight_proto::plan::{Node, Operator};

use crate::sql::Binder;

/// Takes the plan before it is analysed, while the copies of a query can still be recognised.
pub fn share(binder: &Binder, plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut references = HashMap::new();
    plan.apply_with_subqueries(|plan| {
        if let LogicalPlan::RecursiveQuery(recursion) = plan {
            count_rounds(binder, &recursion.recursive_term, &mut references)?;
        }
        let LogicalPlan::SubqueryAlias(query) = plan else {
            return Ok(TreeNodeRecursion::Continue);
        };
        let count = references.entry(identity(query)).or_insert(0);
        *count += 1;
        // What a shared query reads, it reads only once.
        let shared = *count > 1 && must_share(query)?;
        Ok(if shared { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
    })?;
    if references.values().all(|&count| count == 1) {
        return Ok(plan);
    }
    // The plan is kept until the end, so that no other schema takes the address of one of its own.
    Sharer { binder, references, sources: HashMap::new() }.rewrite(plan.clone())
}

/// A reference in a recursive term is read in every round, so it counts once more.
fn count_rounds(
    binder: &Binder,
    term: &LogicalPlan,
    references: &mut HashMap<usize, usize>,
) -> Result<TreeNodeRecursion> {
    let names = binder.query_names.lock();
    term.apply_with_subqueries(|plan| {
        if let LogicalPlan::SubqueryAlias(query) = plan
            && names.with.contains(query.alias.table())
            && must_share(query).unwrap_or(false)
        {
            if names.in_from.contains(query.alias.table()) {
                return not_impl_err!(
                    "a WITH query and a subquery both named {} in a recursion; rename one",
                    query.alias
                );
            }
            *references.entry(identity(query)).or_insert(0) += 1;
        }
        Ok(TreeNodeRecursion::Continue)
    })
}

/// The copies of one WITH query hold the same schema. Queries that only read alike each have their own.
fn identity(query: &SubqueryAlias) -> usize {
    Arc::as_ptr(&query.schema).addr()
}

struct Sharer<'a> {
    binder: &'a Binder,
    references: HashMap<usize, usize>,
    /// `None` for a query that is left to each reference.
    sources: HashMap<usize, Option<Arc<dyn TableSource>>>,
}

impl Sharer<'_> {
    fn rewrite(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let rewritten = plan.transform_down_with_subqueries(|plan| {
            if let LogicalPlan::SubqueryAlias(query) = &plan
                && self.references.get(&identity(query)).is_some_and(|&count| count > 1)
                && let Some(source) = self.source(query)?
            {
                let scan = LogicalPlanBuilder::scan(query.alias.clone(), source, None)?;
                return Ok(Transformed::yes(scan.build()?));
            }
            Ok(Transformed::no(plan))
        });
        Ok(rewritten?.data)
    }

    fn source(&mut self, query: &SubqueryAlias) -> Result<Option<Arc<dyn TableSource>>> {
        if let Some(source) = self.sources.get(&identity(query)) {
            return Ok(source.clone());
        }
        let mut source = None;
        if must_share(query)? {
            let plan = self.binder.analyzed(self.rewrite(LogicalPlan::clone(&query.input))?)?;
            let fields = query.schema.fields().iter().zip(plan.schema().fields());
            let fields = fields
                .map(|(named, typed)| Field::new(named.name(), typed.data_type().clone(), true));
            source = Some(provider_as_source(Arc::new(SharedQuery {
                schema: Arc::new(Schema::new(Vec::from_iter(fields))),
                plan,
                binder: self.binder.in_session(&self.binder.session),
                rows: Arc::default(),
            })));
        }
        self.sources.insert(identity(query), source.clone());
        Ok(source)
    }
}

/// A volatile function may give other values each time, and a limit may pick other rows.
fn must_share(query: &SubqueryAlias) -> Result<bool> {
    let (mut volatile, mut recursive) = (false, false);
    let mut own_recursions = Vec::new();
    query.input.apply_with_subqueries(|plan| {
        match plan {
            LogicalPlan::RecursiveQuery(inner) => own_recursions.push(inner.name.clone()),
            LogicalPlan::TableScan(scan)
                if source_as_provider(&scan.source)
                    .is_ok_and(|table| table.is::<CteWorkTable>()) =>
            {
                recursive |= !own_recursions.iter().any(|name| name == scan.table_name.table());
            }
            _ => {}
        }
        plan.apply_expressions(|expr| {
            volatile |= expr.is_volatile();
            Ok(TreeNodeRecursion::Continue)
        })
    })?;
    let stands_alone = !recursive && !refers_outside(&query.input);
    if volatile && !stands_alone {
        return not_impl_err!(
            "several references to the WITH query {}, which calls a volatile function and depends on the query around it",
            query.alias
        );
    }
    Ok((volatile || ends_in_limit(&query.input)) && stands_alone)
}

fn ends_in_limit(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(projection) => ends_in_limit(&projection.input),
        LogicalPlan::Limit(limit) => limit.fetch.is_some(),
        _ => false,
    }
}

/// A lateral subquery refers to the tables beside it, which are inside the plan.
fn refers_outside(plan: &LogicalPlan) -> bool {
    !matches!(plan, LogicalPlan::Subquery(_))
        && (plan.contains_outer_reference() || plan.inputs().into_iter().any(refers_outside))
}

type Rows = OnceCell<(Vec<RecordBatch>, MemoryReservation)>;

struct SharedQuery {
    schema: SchemaRef,
    plan: LogicalPlan,
    binder: Binder,
    rows: Arc<Rows>,
}

impl fmt::Debug for SharedQuery {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.plan.fmt(f)
    }
}

#[async_trait]
impl TableProvider for SharedQuery {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    /// Every scan has the whole plan below it, since any of them may be the first to run.
    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let columns =
            projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let schema = Arc::new(self.schema.project(&columns)?);
        let input = super::optimize(&self.binder, self.plan.clone()).await?;
        Ok(Node::plan(Replay { rows: Arc::clone(&self.rows), columns }, vec![input], schema, 1))
    }
}

/// It has no encoding, so placement keeps it on the frontend.
#[derive(Debug)]
struct Replay {
    rows: Arc<Rows>,
    columns: Vec<usize>,
}

impl Operator for Replay {
    const NAME: &str = "Replay";

    fn execute(
        node: &Node<Self>,
        _: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (replay, input, schema) =
            (Arc::clone(&node.operator), Arc::clone(&node.inputs[0]), node.schema());
        let batches = async move {
            let (batches, _) = replay.rows.get_or_try_init(|| read_all(input, context)).await?;
            let batches = batches.clone().into_iter();
            Result::<_>::Ok(stream::iter(batches.map(move |batch| replay.project(&batch, &schema))))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            node.schema(),
            stream::once(batches).try_flatten(),
        )))
    }
}

impl Replay {
    fn project(&self, batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
        let columns = self.columns.iter().zip(schema.fields());
        let columns = columns.map(|(&column, field)| cast(batch.column(column), field.data_type()));
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        let columns = columns.collect::<Result<_, _>>()?;
        Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)?)
    }
}

async fn read_all(
    input: Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
) -> Result<(Vec<RecordBatch>, MemoryReservation)> {
    let memory = MemoryConsumer::new("the rows of a WITH query").register(context.memory_pool());
    let (mut input, mut batches) = (execute_stream(input, context)?, Vec::new());
    while let Some(batch) = input.try_next().await? {
        memory.try_grow(get_record_batch_memory_size(&batch))?;
        batches.push(batch);
    }
    Ok((batches, memory))
}
