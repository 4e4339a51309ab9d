//! Runs the statements that change something.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow::array::{Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use itertools::Itertools;
use wingmate_flight_proto::{Kind, Result, bail, error};

use crate::catalog::{Change, DataFile, Role, Snapshot, View};
use crate::define;
use crate::session::Session;
use crate::sql::{Alter, Dropped, IfExists, NodeAction, Parsed, Statement};
use crate::write::Edit;

/// What a statement that is not a query gives back.
pub enum Outcome {
    Count(u64),
    Rows(RecordBatch),
}

impl Outcome {
    pub fn schema(statement: &Statement) -> SchemaRef {
        let one = |name, data_type| Arc::new(Schema::new(vec![Field::new(name, data_type, false)]));
        match statement {
            Statement::CreateToken { .. } => one("token", DataType::Utf8),
            Statement::Datanode { action: NodeAction::Forget, .. } => {
                crate::cluster::retire::losses_schema()
            }
            _ => one("count", DataType::Int64),
        }
    }

    pub fn count(&self) -> u64 {
        if let Self::Count(count) = self { *count } else { 0 }
    }

    pub fn into_batch(self, statement: &Statement) -> Result<RecordBatch> {
        match self {
            Self::Rows(rows) => Ok(rows),
            Self::Count(count) => {
                let column = Arc::new(Int64Array::from(vec![count as i64]));
                Ok(RecordBatch::try_new(Self::schema(statement), vec![column])?)
            }
        }
    }
}

impl Session {
    pub async fn execute(
        &self,
        parsed: &Parsed,
        parameters: &[Vec<ScalarValue>],
    ) -> Result<Outcome> {
        self.caller.require(parsed.statement.role())?;
        match &parsed.statement {
            Statement::CreateToken { name, user } => {
                let token = Arc::new(StringArray::from(vec![self.create_token(name, user).await?]));
                Ok(Outcome::Rows(RecordBatch::try_new(
                    Outcome::schema(&parsed.statement),
                    vec![token],
                )?))
            }
            Statement::Datanode { action, node } => self.alter_datanode(*action, node).await,
            _ => {
                let attempt =
                    |session: Self| async move { session.change(parsed, parameters).await };
                self.at_most_once(self.retrying(attempt)).await.map(Outcome::Count)
            }
        }
    }

    /// Commits what is proposed, with the number of rows that it affects. `None` if that was nothing.
    pub async fn commit_counted(
        &self,
        proposal: impl Fn(&Snapshot) -> Result<(Vec<Change>, u64)> + Send + Sync + 'static,
    ) -> Result<Option<u64>> {
        let (key, count) = (self.idempotency_key.clone(), Arc::new(AtomicU64::new(0)));
        let counted = Arc::clone(&count);
        let with_receipt = move |snapshot: &Snapshot| {
            let (mut changes, rows) = proposal(snapshot)?;
            counted.store(rows, Relaxed);
            if let Some(key) = key.as_ref().filter(|_| !changes.is_empty()) {
                changes.push(key.receipt(snapshot, rows)?);
            }
            Ok(changes)
        };
        Ok(self.frontend.cluster.commit(with_receipt).await?.then(|| count.load(Relaxed)))
    }

    pub async fn commit(
        &self,
        proposal: impl Fn(&Snapshot) -> Result<Vec<Change>> + Send + Sync + 'static,
    ) -> Result<u64> {
        self.commit_counted(move |snapshot| Ok((proposal(snapshot)?, 0))).await.map(|_| 0)
    }

    /// Returns the number of rows that the statement wrote or removed.
    async fn change(&self, parsed: &Parsed, parameters: &[Vec<ScalarValue>]) -> Result<u64> {
        let binders = self.binders(parsed, parameters)?;
        let (binder, snapshot) = (&binders[0], &self.snapshot);
        match &parsed.statement {
            Statement::Insert(insert) => self.insert(&binders, insert).await,
            Statement::Modify(all)
                if all.assignments.is_empty()
                    && all.others.is_empty()
                    && all.condition.is_none() =>
            {
                self.truncate(vec![all.table.clone()]).await
            }
            Statement::Modify(modify) => {
                let edits =
                    Vec::from_iter(binders.iter().map(|binder| Edit::Modify(binder, modify)));
                self.edit(snapshot.table(&modify.table)?, &edits).await
            }
            Statement::Truncate { tables } => self.truncate(tables.clone()).await,
            Statement::CreateTable(create) => self.unless_named(
                create.if_exists == IfExists::Keep,
                &create.name,
                self.create_table(&binders, create).await,
            ),
            Statement::CreateExternalTable { name, if_not_exists, location } => {
                self.unless_named(*if_not_exists, name, self.create_external(name, location).await)
            }
            Statement::Refresh { table } => self.refresh_external(snapshot.table(table)?).await,
            Statement::CreateIndex(create) => {
                let table = snapshot.table(&create.table)?;
                let layout = Arc::new(define::index(binder, create, table)?);
                let created = async {
                    snapshot.check_index_is_new(&create.name)?;
                    self.edit(table, &[Edit::Index(&create.name, layout)]).await
                };
                match created.await {
                    Err(error) if create.if_not_exists && error.kind == Kind::AlreadyExists => {
                        Ok(0)
                    }
                    outcome => outcome,
                }
            }
            Statement::CreateView { name, if_exists, view } => self.unless_named(
                *if_exists == IfExists::Keep,
                name,
                self.create_view(name, *if_exists, view).await,
            ),
            Statement::Alter { table, if_exists: true, .. }
                if !snapshot.tables.contains_key(table) =>
            {
                Ok(0)
            }
            Statement::Alter { table, action, .. } => match &**action {
                Alter::SplitPartition { name, into } => {
                    self.edit(snapshot.table(table)?, &[Edit::Split(binder, name, into)]).await
                }
                action => {
                    let (binder, table, action) =
                        (binder.in_session(self), table.clone(), action.clone());
                    self.commit(move |snapshot| {
                        define::alter::changes(&binder, snapshot.table(&table)?, &action)
                    })
                    .await
                }
            },
            &Statement::Drop { kind, ref names, if_exists } => {
                let names = names.clone();
                self.commit(move |snapshot| {
                    let drops = names.iter().unique().map(|name| drop_one(snapshot, kind, name));
                    let drops = drops.filter(|drop| {
                        !(if_exists
                            && drop.as_ref().is_err_and(|error| error.kind == Kind::NotFound))
                    });
                    Ok(drops.collect::<Result<Vec<_>>>()?.concat())
                })
                .await
            }
            // Every write brings its files' statistics, so they are already fresh.
            Statement::Analyze { table } => {
                table.iter().try_fold(0, |_, table| snapshot.table(table).map(|_| 0))
            }
            Statement::SetUser(user) => self.set_user(user).await.map(|()| 0),
            Statement::Cancel { query } => self.cancel(query).map(|()| 0),
            _ => bail!(Internal, "the statement returns rows"),
        }
    }

    /// With `if_not_exists`, a creation that failed because the name is taken is a success.
    fn unless_named(&self, if_not_exists: bool, name: &str, created: Result<u64>) -> Result<u64> {
        let is_taken = || self.frontend.catalog.last_seen().check_name_is_new(name).is_err();
        match created {
            Err(error) if if_not_exists && error.kind == Kind::AlreadyExists && is_taken() => Ok(0),
            outcome => outcome,
        }
    }

    async fn truncate(&self, tables: Vec<String>) -> Result<u64> {
        let propose = move |snapshot: &Snapshot| {
            let (mut changes, mut rows) = (Vec::new(), 0);
            for name in tables.iter().unique() {
                let table = snapshot.table(name)?;
                table.check_stored()?;
                rows += DataFile::rows(&table.rows.files);
                let files = table.rows.files.iter().map(|file| file.id()).collect();
                changes.push(Change::RemoveFiles { table: name.clone(), files });
            }
            Ok((changes, rows))
        };
        Ok(self.commit_counted(propose).await?.unwrap_or(0))
    }

    async fn create_view(&self, name: &str, if_exists: IfExists, view: &View) -> Result<u64> {
        let change = Change::SetView { name: name.to_owned(), view: Some(view.clone()) };
        let name = name.to_owned();
        let propose = move |snapshot: &Snapshot| {
            if !(if_exists == IfExists::Replace && snapshot.views.contains_key(&name)) {
                snapshot.check_name_is_new(&name)?;
            }
            Ok(vec![change.clone()])
        };
        // Planned with itself in place, so that a circle of views is found, and before the commit,
        // which other statements wait for.
        let mut with_view = Snapshot::clone(&self.snapshot);
        propose(&with_view)?.into_iter().try_for_each(|change| with_view.change(change))?;
        Self { snapshot: Arc::new(with_view), ..self.clone() }.binder().view_schema(view)?;
        self.commit(propose).await
    }

    fn cancel(&self, query: &str) -> Result<()> {
        let running = self.frontend.activity.running();
        let Some(record) = running.iter().find(|record| query == record.id.to_string()) else {
            bail!(NotFound, "no statement {query:?} is running on this frontend");
        };
        if record.user != self.caller.name {
            self.caller.require(Role::Admin)?;
        }
        record.cancel();
        Ok(())
    }
}

fn drop_one(snapshot: &Snapshot, kind: Dropped, name: &str) -> Result<Vec<Change>> {
    let check = |what, exists| {
        if exists {
            Ok(name.to_owned())
        } else {
            Err(error!(NotFound, "{what} {name:?} does not exist"))
        }
    };
    Ok(vec![match kind {
        Dropped::Table => Change::DropTable { table: snapshot.table(name)?.name().to_owned() },
        Dropped::Index => {
            Change::DropIndex { name: snapshot.table_of_index(name).map(|_| name.to_owned())? }
        }
        Dropped::View => {
            Change::SetView { name: check("view", snapshot.views.contains_key(name))?, view: None }
        }
        Dropped::Token => Change::SetToken {
            name: check("token", snapshot.tokens.contains_key(name))?,
            token: None,
        },
        Dropped::User => {
            let user = Change::SetUser {
                name: check("user", snapshot.users.contains_key(name))?,
                user: None,
            };
            let tokens = snapshot.tokens.iter().filter(|(_, token)| token.user == name);
            let tokens =
                tokens.map(|(name, _)| Change::SetToken { name: name.clone(), token: None });
            return Ok(tokens.chain([user]).collect());
        }
    }])
}
