//! Plans queries and runs them.

mod cache;

use std::sync::Arc;
use std::time::Instant;

use arrow::array::{RecordBatch, RecordBatchOptions, StringArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
pub use cache::PlanCache;
use cache::{Planned, Sources};
use datafusion::sql::sqlparser::ast::Query;
use futures::{StreamExt, TryStreamExt};
use wingmate_flight_proto::transport::one_reply;
use wingmate_flight_proto::{Result, bail};

use crate::activity::Lane;
use crate::catalog::DataFile;
use crate::explain::{Analysis, explain};
use crate::place::Distributed;
use crate::run::Batches;
use crate::service::Request;
use crate::session::Session;
use crate::sql::{self, Binder, Parsed, Statement};
use crate::{plan, system};

/// A query that reads no more rows than this is admitted as a short one.
const MAX_SHORT_ROWS: u64 = 1_000_000;

impl Session {
    /// The schema of a query's rows, without running it; `None` if the statement is no query.
    pub async fn describe(&self, request: &Request) -> Result<Option<SchemaRef>> {
        if let Some(schema) = self.frontend.plans.schema(self, request) {
            return Ok(Some(self.shown(&schema)));
        }
        let parsed = &sql::parse(&request.sql)?;
        Ok(Some(match &parsed.statement {
            Statement::Query(query) => {
                let plan =
                    |session: Self| async move { session.plan_anew(request, parsed, query).await };
                self.shown(&self.retrying(plan).await?.schema)
            }
            Statement::Explain { query, .. } => {
                plan::query(&self.query_binder(request, parsed)?, query).await?;
                explain_schema()
            }
            Statement::Show(show) => system::show(&self.binder(), show)?.schema(),
            _ => return Ok(None),
        }))
    }

    /// As [`Self::describe`], for NULLs in the place of values that are yet to be bound.
    pub async fn describe_unbound(
        &self,
        request: &Request,
        parsed: &Parsed,
        parameters: &Schema,
    ) -> Result<Option<SchemaRef>> {
        match &parsed.statement {
            // Optimising may fail on the NULLs, as in LIMIT ?, and no query would use the plan.
            Statement::Query(query) if parsed.parameters > 0 => {
                let nulls = parameters.fields().iter().map(|field| field.data_type().try_into());
                let plan = plan::logical(
                    &self.binder().with_parameters(nulls.collect::<Result<_, _>>()?),
                    query,
                )?;
                Ok(Some(self.shown(&Arc::new(Binder::result_schema(plan.schema().as_arrow())))))
            }
            Statement::Explain { .. } => Ok(Some(explain_schema())),
            _ => self.describe(request).await,
        }
    }

    pub fn is_query(&self, request: &Request) -> Result<bool> {
        Ok(self.frontend.plans.contains(request) || sql::parse(&request.sql)?.statement.is_query())
    }

    /// Until a row has been sent, a query that meets a lost datanode starts again.
    pub async fn query(&self, request: &Request) -> Result<(SchemaRef, Batches)> {
        self.retrying(|session| async move { session.start(request).await }).await
    }

    async fn start(&self, request: &Request) -> Result<(SchemaRef, Batches)> {
        let planned = match self.frontend.plans.plan(self, request) {
            Some(planned) => planned,
            None => {
                let parsed = sql::parse(&request.sql)?;
                let at_once = |rows: RecordBatch| Ok((rows.schema(), one_reply(rows)));
                match &parsed.statement {
                    Statement::Query(query) => self.plan_anew(request, &parsed, query).await?,
                    Statement::Explain { analyze, query } => {
                        let binder = self.query_binder(request, &parsed)?;
                        return at_once(self.explain(&binder, query, *analyze).await?);
                    }
                    Statement::Show(show) => return at_once(system::show(&self.binder(), show)?),
                    _ => bail!(Invalid, "the statement is not a query"),
                }
            }
        };
        self.admit(&planned.distributed).await?;
        let (schema, batches) =
            (self.shown(&planned.schema), self.run(&planned.distributed, false).await?.batches);
        Ok((
            Arc::clone(&schema),
            batches.map(move |batch| conform(&batch?, &schema)).fuse().boxed(),
        ))
    }

    /// A query of the catalog alone never waits, so that a full queue can be looked into.
    async fn admit(&self, query: &Distributed) -> Result<()> {
        let rows: u64 = query.scans.iter().map(|scan| DataFile::rows(&scan.files)).sum();
        let lane = match rows {
            _ if query.generates_rows() => Lane::Long,
            0 => return Ok(()),
            _ if rows > MAX_SHORT_ROWS.isqrt() && query.pairs_all_rows() => Lane::Long,
            1..=MAX_SHORT_ROWS => Lane::Short,
            _ => Lane::Long,
        };
        self.frontend.activity.admit(self.id, lane).await
    }

    async fn plan_anew(
        &self,
        request: &Request,
        parsed: &Parsed,
        query: &Query,
    ) -> Result<Arc<Planned>> {
        let (binder, members) = (self.query_binder(request, parsed)?, self.members());
        let (physical, reusable) = plan::query(&binder, query).await?;
        let planned = Arc::new(Planned {
            schema: Arc::new(Binder::result_schema(&physical.schema())),
            distributed: self.place(&physical)?,
        });
        self.frontend.plans.insert(request, Sources::of(&binder, members), &planned, reusable);
        Ok(planned)
    }

    fn query_binder(&self, request: &Request, parsed: &Parsed) -> Result<Binder> {
        match <[Binder; 1]>::try_from(self.binders(parsed, &request.parameter_rows()?)?) {
            Ok([binder]) => Ok(binder),
            Err(binders) => {
                bail!(Invalid, "a query takes one row of parameters, not {}", binders.len())
            }
        }
    }

    async fn explain(&self, binder: &Binder, query: &Query, analyze: bool) -> Result<RecordBatch> {
        let start = Instant::now();
        let distributed = self.place(&plan::query(binder, query).await?.0)?;
        let (planning, mut analysis) = (start.elapsed(), None);
        if analyze {
            self.admit(&distributed).await?;
            let start = Instant::now();
            let mut running = self.run(&distributed, true).await?;
            while running.batches.try_next().await?.is_some() {}
            let (reports, frontend_memory) =
                (running.dispatch.reports.lock().clone(), running.memory.peak() as u64);
            analysis =
                Some(Analysis { reports, frontend_memory, planning, running: start.elapsed() });
        }
        let lines = Arc::new(StringArray::from(explain(&distributed, analysis.as_ref())));
        Ok(RecordBatch::try_new(explain_schema(), vec![lines])?)
    }

    /// Grafana takes every timestamp for nanoseconds, and plots no dates or decimals.
    pub fn shown(&self, schema: &SchemaRef) -> SchemaRef {
        if !self.dashboard_types {
            return Arc::clone(schema);
        }
        let plottable = |field: &FieldRef| {
            Field::clone(field).with_data_type(match field.data_type() {
                DataType::Timestamp(_, zone) => {
                    DataType::Timestamp(TimeUnit::Nanosecond, zone.clone())
                }
                DataType::Date32 | DataType::Date64 => {
                    DataType::Timestamp(TimeUnit::Nanosecond, None)
                }
                DataType::Decimal128(..) | DataType::Decimal256(..) => DataType::Float64,
                other => other.clone(),
            })
        };
        Arc::new(Schema::new(Vec::from_iter(schema.fields().iter().map(plottable))))
    }
}

fn explain_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("plan", DataType::Utf8, false)]))
}

fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let strictly = CastOptions { safe: false, ..CastOptions::default() };
    let pairs = batch.columns().iter().zip(schema.fields());
    let columns =
        pairs.map(|(column, field)| cast_with_options(column, field.data_type(), &strictly));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(
        Arc::clone(schema),
        columns.collect::<Result<_, _>>()?,
        &options,
    )?)
}
