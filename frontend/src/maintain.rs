//! What a frontend does unasked. Several frontends may do the same work; only one's commit counts.

pub mod collect;
mod compact;
pub mod repair;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use uuid::Uuid;
use wingmate_flight_proto::Result;

use crate::Frontend;
use crate::catalog::{Change, DataFile, Snapshot, Table};
use crate::define::retention;
use crate::session::Session;

const SECOND: Duration = Duration::from_secs(1);

/// For each job, 1 if its last run failed.
pub type Failing = Family<[(&'static str, String); 1], Gauge>;

/// Each job's text names it in the log and in the metric of failing jobs.
pub fn start(frontend: &Arc<Frontend>) {
    let (grace, refresh_interval) = (frontend.settings.grace, frontend.settings.refresh_interval);
    every(frontend, SECOND, "asking the datanodes", (), |(), session| greeting(session).boxed());
    every(frontend, SECOND, "copying files", Default::default(), |state, session| {
        repair(state, session).boxed()
    });
    every(frontend, 60 * SECOND, "checking files", (), |(), session| {
        repair::scrub(session).boxed()
    });
    every(frontend, SECOND / 5, "merging small files", Default::default(), |state, session| {
        compaction(state, session).boxed()
    });
    every(frontend, SECOND, "dropping old partitions", (), |(), session| {
        retention(session).boxed()
    });
    every(frontend, SECOND, "writing a checkpoint", (), |(), session| checkpoint(session).boxed());
    every(frontend, refresh_interval, "looking for mounted files", (), |(), session| {
        refresh(session).boxed()
    });
    every(
        frontend,
        grace / 4,
        "holding files for long statements",
        Uuid::new_v4(),
        |id, session| hold(*id, session).boxed(),
    );
    every(frontend, grace, "collecting files", Default::default(), |state, session| {
        collection(state, session).boxed()
    });
}

/// Runs a job again and again, with a pause before each run, for as long as the frontend lives.
fn every<S: Send + 'static>(
    frontend: &Arc<Frontend>,
    pause: Duration,
    name: &'static str,
    mut state: S,
    job: for<'a> fn(&'a mut S, Session) -> BoxFuture<'a, Result<()>>,
) {
    let frontend = Arc::downgrade(frontend);
    tokio::spawn(async move {
        let mut last_failure = None;
        loop {
            tokio::time::sleep(pause).await;
            let Some(frontend) = frontend.upgrade() else { return };
            let run = std::panic::AssertUnwindSafe(job(
                &mut state,
                Session::internal(Arc::clone(&frontend)),
            ));
            let failure = match run.catch_unwind().await {
                Ok(outcome) => outcome.err().map(|error| error.message),
                Err(_) => Some("internal error".to_owned()),
            };
            if let Some(message) = failure.as_ref().filter(|_| failure != last_failure) {
                tracing::warn!("{name} failed: {message}");
            }
            let label = [("job", name.replace(' ', "_"))];
            frontend.failing_jobs.get_or_create(&label).set(failure.is_some().into());
            last_failure = failure;
        }
    });
}

async fn greeting(session: Session) -> Result<()> {
    let Frontend { cluster, settings, .. } = &*session.frontend;
    cluster.forget_addresses(settings.repair_after);
    cluster.refresh().await.map(drop)
}

async fn repair(
    (auditor, repairer): &mut (repair::Auditor, repair::Repairer),
    session: Session,
) -> Result<()> {
    let audited = auditor.run(&session).await;
    let repaired = repairer.run(&session).await;
    audited.and(repaired).and(session.finish_drains().await)
}

async fn compaction(compactor: &mut compact::Compactor, session: Session) -> Result<()> {
    compactor.run(session).await
}

async fn checkpoint(session: Session) -> Result<()> {
    session.frontend.catalog.checkpoint().await
}

async fn collection(collector: &mut collect::Collector, session: Session) -> Result<()> {
    collector.pass(&session.frontend.catalog, &*session.frontend.cluster).await
}

/// Keeps every collector from the files of this frontend's long statements.
async fn hold(frontend: Uuid, session: Session) -> Result<()> {
    let Frontend { activity, settings, catalog, .. } = &*session.frontend;
    let long =
        activity.running().into_iter().filter(|record| record.elapsed() >= settings.grace / 4);
    match long.map(|record| record.version).min() {
        Some(version) => catalog.commit_change(Change::Hold { frontend, version }).await,
        None => Ok(()),
    }
}

async fn refresh(session: Session) -> Result<()> {
    let mut outcome = Ok(());
    for table in
        session.snapshot.tables.values().filter(|table| table.definition.external.is_some())
    {
        outcome = session.refresh_external(table).await.map(drop).and(outcome);
    }
    outcome
}

async fn retention(session: Session) -> Result<()> {
    let changes = |snapshot: &Snapshot| {
        snapshot
            .tables
            .values()
            .filter_map(|table| expired(table).transpose())
            .collect::<Result<Vec<_>>>()
    };
    if !changes(&session.snapshot)?.is_empty() {
        session.frontend.catalog.commit(changes).await?;
    }
    Ok(())
}

/// Removes the files of partitions that lie wholly before the retention. One that has a row
/// without a time is never too old.
fn expired(table: &Table) -> Result<Option<Change>> {
    let layout = &table.rows.layout;
    let Some((column, cutoff)) = retention::cutoff(&table.definition, layout)? else {
        return Ok(None);
    };
    let has_null = |file: &&Arc<DataFile>| file.info.columns[&column].bounds.nulls > 0;
    let timeless = BTreeSet::from_iter(
        table.rows.files.iter().filter(has_null).map(|file| file.cell.partition),
    );
    // With several range columns, a partition may hold rows with its bound's own first value.
    let is_old = |file: &&Arc<DataFile>| {
        let end = layout.bounds(file.cell.partition).map(|(_, end)| end);
        !timeless.contains(&file.cell.partition)
            && end.is_some_and(|end| end[..] <= *std::slice::from_ref(&cutoff))
    };
    let files = BTreeSet::from_iter(table.rows.files.iter().filter(is_old).map(|file| file.id()));
    Ok((!files.is_empty()).then(|| Change::RemoveFiles { table: table.name().to_owned(), files }))
}
