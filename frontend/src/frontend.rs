//! The frontend's state, and the statements that change the catalog.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow::datatypes::Schema;
use datafusion::common::ScalarValue;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::sql::sqlparser::ast::{Query, SetExpr};
use futures::{StreamExt, stream};
use url::Url;
use wingmate_flight_proto::{Kind, Result, bail};

use crate::catalog::{Catalog, Change, Table};
use crate::cluster::Cluster;
use crate::query::PlanCache;
use crate::run::Batches;
use crate::sql::{Binder, Parsed, Statement};
use crate::{define, plan, write};

const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

pub struct Frontend {
    pub(crate) catalog: Catalog,
    pub(crate) cluster: Cluster,
    session: Arc<SessionState>,
    /// The session's settings and functions, for encoding and running plans.
    pub(crate) functions: Arc<TaskContext>,
    pub(crate) plans: PlanCache,
}

/// What bulk ingest does about its table.
pub(crate) struct IngestMode {
    pub create: bool,
    pub if_exists: IfExists,
}

#[derive(PartialEq)]
pub(crate) enum IfExists {
    Fail,
    Append,
    Replace,
}

impl Frontend {
    /// Datanodes that are not up yet join when they are.
    pub async fn open(catalog: &Path, datanodes: Vec<Url>) -> Result<Arc<Self>> {
        let cluster = Cluster::new(datanodes)?;
        let session = Arc::new(plan::session(Arc::clone(&cluster.connections)));
        let catalog = Catalog::open(catalog).await?;
        cluster.refresh(&catalog).await?;
        let frontend = Arc::new(Self {
            catalog,
            cluster,
            functions: session.task_ctx(),
            session,
            plans: PlanCache::default(),
        });
        tokio::spawn(watch_datanodes(Arc::downgrade(&frontend)));
        Ok(frontend)
    }

    /// One binder for each row of parameters, all on one snapshot and at one time.
    pub(crate) async fn binders(
        &self,
        parsed: &Parsed,
        rows: &[Vec<ScalarValue>],
    ) -> Result<Vec<Binder>> {
        let unbound = self.binder().await?;
        if let Some(given) = rows
            .iter()
            .map(Vec::len)
            .chain(rows.is_empty().then_some(0))
            .find(|&given| given != parsed.parameters)
        {
            bail!(
                Invalid,
                "the statement has {} parameters, and {given} values were given",
                parsed.parameters
            );
        }
        Ok(if rows.is_empty() {
            vec![unbound]
        } else {
            rows.iter().map(|row| unbound.with_parameters(row.clone())).collect()
        })
    }

    async fn binder(&self) -> Result<Binder> {
        Ok(Binder::new(Arc::clone(&self.session), self.catalog.snapshot().await?))
    }

    /// Runs a statement that returns no rows, and gives the number that it wrote.
    pub(crate) async fn update(
        &self,
        parsed: &Parsed,
        parameters: &[Vec<ScalarValue>],
    ) -> Result<u64> {
        let binders = self.binders(parsed, parameters).await?;
        let (binder, snapshot) = (&binders[0], &binders[0].snapshot);
        match &parsed.statement {
            Statement::Insert { table, columns, source } => {
                return self.insert(&binders, snapshot.table(table)?, columns, source).await;
            }
            Statement::CreateTable(create) => {
                let members = self.cluster.refresh(&self.catalog).await?;
                let (definition, layout) = define::table(binder, create, || members.stores())?;
                let change = Change::CreateTable {
                    definition: Arc::new(definition),
                    layout: Arc::new(layout),
                };
                unless(
                    create.if_not_exists,
                    Kind::AlreadyExists,
                    self.catalog.commit(vec![change]).await,
                )?;
            }
            Statement::CreateIndex(create) => {
                let (table, members) =
                    (snapshot.table(&create.table)?, self.cluster.refresh(&self.catalog).await?);
                let layout = Arc::new(define::index(binder, create, table, || members.stores())?);
                let created = async {
                    snapshot.check_index_is_new(&create.name)?;
                    self.create_index(table, &create.name, layout).await
                };
                unless(create.if_not_exists, Kind::AlreadyExists, created.await)?;
            }
            Statement::DropTables { names, if_exists } => {
                let names = names.iter().filter(|name| !if_exists || snapshot.table(name).is_ok());
                self.drop(
                    names.map(|name| Change::DropTable { table: name.clone() }).collect(),
                    *if_exists,
                )
                .await?;
            }
            Statement::DropIndexes { names, if_exists } => {
                let names =
                    names.iter().filter(|name| !if_exists || snapshot.table_of_index(name).is_ok());
                self.drop(
                    names.map(|name| Change::DropIndex { name: name.clone() }).collect(),
                    *if_exists,
                )
                .await?;
            }
            // Every write brings its files' statistics, so they are already fresh.
            Statement::Analyze { table } => {
                table.iter().try_for_each(|table| snapshot.table(table).map(|_| ()))?
            }
            Statement::Query(_) | Statement::Explain { .. } => {
                bail!(Internal, "a query is not an update")
            }
        }
        Ok(0)
    }

    async fn drop(&self, changes: Vec<Change>, if_exists: bool) -> Result<()> {
        // With several names, one that another statement dropped first must not spare the rest.
        let only_one = changes.len() == 1;
        if changes.is_empty() {
            Ok(())
        } else {
            unless(if_exists && only_one, Kind::NotFound, self.catalog.commit(changes).await)
        }
    }

    async fn insert(
        &self,
        binders: &[Binder],
        table: &Arc<Table>,
        columns: &[String],
        source: &Query,
    ) -> Result<u64> {
        let plain = source.with.is_none()
            && source.order_by.is_none()
            && source.limit_clause.is_none()
            && source.fetch.is_none();
        let mut parts: Vec<Batches> = Vec::new();
        match &*source.body {
            SetExpr::Values(values) if plain => parts.push(
                stream::iter([write::values(binders, &table.definition, columns, values)]).boxed(),
            ),
            _ => {
                for binder in binders {
                    let planned = self.plan(binder, source).await?;
                    let rows = planned.distributed.run(&self.functions, false)?.batches;
                    parts.push(write::by_position(
                        binder,
                        &table.definition,
                        columns,
                        planned.schema.fields().len(),
                        rows,
                    )?);
                }
            }
        }
        self.write(table, stream::iter(parts).flatten().boxed(), Vec::new()).await
    }

    /// Creating or replacing the table is part of the same commit as its rows.
    pub(crate) async fn ingest(
        &self,
        name: &str,
        mode: IngestMode,
        schema: &Schema,
        rows: Batches,
    ) -> Result<u64> {
        let binder = self.binder().await?;
        let mut before = Vec::new();
        let table = match binder.snapshot.table(name) {
            Ok(table) if mode.if_exists == IfExists::Append => Arc::clone(table),
            Ok(_) if mode.if_exists == IfExists::Fail => {
                bail!(AlreadyExists, "table {name:?} already exists")
            }
            Err(error) if !mode.create => return Err(error),
            existing => {
                let (definition, layout) = define::table_like(name, schema)?;
                let (definition, layout) = (Arc::new(definition), Arc::new(layout));
                before.extend(existing.ok().map(|_| Change::DropTable { table: name.to_owned() }));
                before.push(Change::CreateTable {
                    definition: Arc::clone(&definition),
                    layout: Arc::clone(&layout),
                });
                Arc::new(Table::new(definition, layout))
            }
        };
        self.write(&table, write::by_name(&binder, &table.definition, rows)?, before).await
    }
}

/// `result`, except that an error of this kind is a success if `excused`.
fn unless(excused: bool, kind: Kind, result: Result<()>) -> Result<()> {
    result.or_else(|error| if excused && error.kind == kind { Ok(()) } else { Err(error) })
}

async fn watch_datanodes(frontend: Weak<Frontend>) {
    loop {
        tokio::time::sleep(REFRESH_INTERVAL).await;
        let Some(frontend) = frontend.upgrade() else { return };
        if let Err(error) = frontend.cluster.refresh(&frontend.catalog).await {
            tracing::warn!("{error}");
        }
    }
}
