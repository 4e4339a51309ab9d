//! Plans queries, remembers their plans, and runs them.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::{RecordBatch, RecordBatchOptions, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use bytes::Bytes;
use datafusion::sql::sqlparser::ast::Query;
use futures::{StreamExt, TryStreamExt, stream};
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use wingmate_flight_proto::{Kind, Result, bail};

use crate::Frontend;
use crate::catalog::Snapshot;
use crate::explain::{Analysis, explain};
use crate::place::{Distributed, place};
use crate::plan;
use crate::run::Batches;
use crate::service::Request;
use crate::sql::{self, Binder, Parsed, Statement};
use crate::write::plain_type;

pub struct Planned {
    /// As clients get it.
    pub schema: SchemaRef,
    pub distributed: Distributed,
    /// The version of each table that it reads.
    tables: Vec<(String, u64)>,
    /// If not, only the schema may be used again.
    reusable: bool,
}

/// Plans by their request's bytes. It holds no results.
pub struct PlanCache(Cache<Bytes, Arc<Planned>, BySize>);

#[derive(Clone)]
struct BySize;

impl Weighter<Bytes, Arc<Planned>> for BySize {
    /// A rough size in bytes: plans grow with their text, and keep their tables' lists of files alive.
    fn weight(&self, request: &Bytes, planned: &Arc<Planned>) -> u64 {
        let files: usize =
            planned.distributed.scans.iter().map(|scan| scan.relation.files.len()).sum();
        (32_000 + 200 * request.len() + 100 * files) as u64
    }
}

impl Default for PlanCache {
    fn default() -> Self {
        Self(Cache::with_weighter(128, 128 << 20, BySize))
    }
}

impl Frontend {
    /// The schema of the request's rows, without running it; `None` if it returns none.
    pub(crate) async fn describe(&self, request: &Request) -> Result<Option<SchemaRef>> {
        if let Some(planned) = self.cached(request, &*self.catalog.snapshot().await?) {
            return Ok(Some(Arc::clone(&planned.schema)));
        }
        let parsed = sql::parse(&request.sql)?;
        match &parsed.statement {
            Statement::Query(query) => {
                self.retrying(async || {
                    Ok(Some(Arc::clone(&self.plan_anew(request, &parsed, query).await?.schema)))
                })
                .await
            }
            Statement::Explain { query, .. } => {
                plan::query(&self.query_binder(request, &parsed).await?, query).await?;
                Ok(Some(explain_schema()))
            }
            _ => Ok(None),
        }
    }

    /// Runs a request that returns rows.
    pub(crate) async fn query(&self, request: &Request) -> Result<(SchemaRef, Batches)> {
        self.retrying(async || {
            let (schema, mut batches) = self.start(request).await?;
            // Until a row has been sent, a query that meets a lost datanode can start again.
            let first = batches.try_next().await?;
            Ok((schema, stream::iter(first.map(Ok)).chain(batches).boxed()))
        })
        .await
    }

    /// If a datanode cannot be reached, finds out which ones can and tries once more. That either
    /// works, or fails with the name of a partition that is out of reach.
    async fn retrying<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        match attempt().await {
            Err(error) if error.kind == Kind::Unavailable => {
                self.cluster.refresh(&self.catalog).await?;
                attempt().await
            }
            outcome => outcome,
        }
    }

    async fn start(&self, request: &Request) -> Result<(SchemaRef, Batches)> {
        let planned = match self
            .cached(request, &*self.catalog.snapshot().await?)
            .filter(|planned| planned.reusable)
        {
            Some(planned) => planned,
            None => {
                let parsed = sql::parse(&request.sql)?;
                match &parsed.statement {
                    Statement::Query(query) => self.plan_anew(request, &parsed, query).await?,
                    Statement::Explain { analyze, query } => {
                        return self
                            .explain(&self.query_binder(request, &parsed).await?, query, *analyze)
                            .await;
                    }
                    _ => bail!(Invalid, "the statement returns no rows"),
                }
            }
        };
        let schema = Arc::clone(&planned.schema);
        let batches = planned
            .distributed
            .run(&self.functions, false)?
            .batches
            .try_filter(|batch| std::future::ready(batch.num_rows() > 0));
        Ok((
            Arc::clone(&schema),
            batches.map(move |batch| conform(&batch?, &schema)).fuse().boxed(),
        ))
    }

    fn cached(&self, request: &Request, snapshot: &Snapshot) -> Option<Arc<Planned>> {
        let planned = self.plans.0.get(&request.to_bytes())?;
        let unchanged = |(name, version): &(String, u64)| {
            snapshot.tables.get(name).is_some_and(|table| table.version == *version)
        };
        (planned.tables.iter().all(unchanged)
            && Arc::ptr_eq(&planned.distributed.members, &self.cluster.members()))
        .then_some(planned)
    }

    async fn plan_anew(
        &self,
        request: &Request,
        parsed: &Parsed,
        query: &Query,
    ) -> Result<Arc<Planned>> {
        let planned = Arc::new(self.plan(&self.query_binder(request, parsed).await?, query).await?);
        self.plans.0.insert(request.to_bytes(), Arc::clone(&planned));
        Ok(planned)
    }

    async fn query_binder(&self, request: &Request, parsed: &Parsed) -> Result<Binder> {
        match <[Binder; 1]>::try_from(self.binders(parsed, &request.parameter_rows()?).await?) {
            Ok([binder]) => Ok(binder),
            Err(binders) => {
                bail!(Invalid, "a query takes one row of parameters, not {}", binders.len())
            }
        }
    }

    pub(crate) async fn plan(&self, binder: &Binder, query: &Query) -> Result<Planned> {
        let (physical, reusable) = plan::query(binder, query).await?;
        // DataFusion's logical and physical plans disagree on what may be NULL, and clients hold us to it.
        let field = |field: &Field| {
            Field::new(Binder::result_name(field.name()), plain_type(field.data_type()), true)
        };
        Ok(Planned {
            schema: Arc::new(Schema::new(Vec::from_iter(
                physical.schema().fields().iter().map(|column| field(column)),
            ))),
            distributed: place(&physical, self.cluster.members(), &self.functions)?,
            tables: binder
                .tables
                .lock()
                .iter()
                .map(|table| (table.definition.name.clone(), table.version))
                .collect(),
            reusable,
        })
    }

    async fn explain(
        &self,
        binder: &Binder,
        query: &Query,
        analyze: bool,
    ) -> Result<(SchemaRef, Batches)> {
        let start = Instant::now();
        let distributed = self.plan(binder, query).await?.distributed;
        let planning = start.elapsed();
        let mut analysis = None;
        if analyze {
            let mut running = distributed.run(&self.functions, true)?;
            while running.batches.try_next().await?.is_some() {}
            let (reports, frontend_memory) =
                (running.dispatch.reports.lock().clone(), running.memory.peak() as u64);
            analysis = Some(Analysis {
                reports,
                frontend_memory,
                planning,
                running: start.elapsed() - planning,
            });
        }
        let lines = RecordBatch::try_new(
            explain_schema(),
            vec![Arc::new(StringArray::from(explain(&distributed, analysis.as_ref())))],
        )?;
        Ok((explain_schema(), stream::iter([Ok(lines)]).boxed()))
    }
}

fn explain_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("plan", DataType::Utf8, false)]))
}

fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = batch
        .columns()
        .iter()
        .zip(schema.fields())
        .map(|(column, field)| cast(column, field.data_type()));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(
        Arc::clone(schema),
        columns.collect::<Result<_, _>>()?,
        &options,
    )?)
}
