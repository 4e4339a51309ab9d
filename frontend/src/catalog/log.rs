//! The catalog's log: one numbered object for each group of commits, and checkpoints of their sum.
//!
//! * An entry is created only if its number is free, so of two frontends that race for number `n`,
//!   one wins. The other reads the winner's entry, proposes its changes again, and tries `n + 1`.
//! * An entry is durable before it is acknowledged, and its files were durable before it.
//! * Entries are deleted only at or below the *boundary*, which lies a fixed distance below the
//!   newest checkpoint and never falls.
//!
//! Deleting frees a number, so a stalled writer may create that entry again, and an idle reader may
//! take the gap for the head. Both therefore look at the boundary *afterwards*, and believe nothing
//! that they saw at or below it. A writer in any doubt reads on and looks its commit's id up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use wingmate_flight_proto::store::{Location, Store};
use wingmate_flight_proto::{Error, Kind, Result, bail, error};

use super::document::{self, damaged};
use super::{Change, Snapshot};
use crate::together::Group;

const LOG: &str = "log";
const CHECKPOINTS: &str = "checkpoints";
/// The entries between checkpoints, and those kept below one for frontends that are a little behind.
const INTERVAL: u64 = 128;
const REMEMBERED_COMMITS: usize = 2048;
const MAX_CREATE_ATTEMPTS: u32 = 5;

/// Gives the changes to make to a snapshot, or none. It is called again if another frontend commits first.
type Proposal = Box<dyn Fn(&Snapshot) -> Result<Vec<Change>> + Send + Sync>;

pub struct Catalog {
    store: Arc<dyn Store>,
    interval: u64,
    head: RwLock<Arc<Snapshot>>,
    commits: Arc<Group<Proposal, bool>>,
    has_begun_era: AtomicBool,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    version: u64,
    commit: u64,
    changes: Vec<Change>,
}

fn name_of(folder: &str, version: u64) -> String {
    format!("{folder}/{version:020}.json")
}

impl Catalog {
    pub async fn open(location: &str) -> Result<Arc<Self>> {
        Self::over(Location::parse(location)?.open(&[LOG, CHECKPOINTS]).await?, INTERVAL).await
    }

    pub(super) async fn over(store: Arc<dyn Store>, interval: u64) -> Result<Arc<Self>> {
        let last = store.numbers(LOG).await?.pop().unwrap_or(0);
        let (head, commits, has_begun_era) = Default::default();
        let catalog = Arc::new(Self { store, interval, head, commits, has_begun_era });
        let version = catalog.snapshot().await?.version;
        if version < last {
            let missing = catalog.store.locate(&name_of(LOG, version + 1));
            bail!(Corrupt, "{missing} is missing, though later entries exist");
        }
        let create = |snapshot: &Snapshot| {
            let id = Uuid::new_v4();
            Ok(Vec::from_iter(snapshot.cluster.is_nil().then_some(Change::CreateCluster { id })))
        };
        catalog.commit(create).await?;
        Ok(catalog)
    }

    /// The newest snapshot that this frontend has seen.
    pub fn last_seen(&self) -> Arc<Snapshot> {
        Arc::clone(&self.head.read())
    }

    /// Has every commit that any frontend acknowledged before this call.
    pub async fn snapshot(&self) -> Result<Arc<Snapshot>> {
        let mut trusted = self.last_seen();
        loop {
            let read = self.read_on(Arc::clone(&trusted)).await;
            let checkpoint = self.newest_checkpoint().await?;
            if self.boundary(checkpoint) <= trusted.version {
                return read.inspect(|snapshot| self.advance(snapshot));
            }
            match self.read::<Snapshot>(CHECKPOINTS, checkpoint).await? {
                Some(snapshot) if snapshot.version == checkpoint => trusted = Arc::new(snapshot),
                None if self.newest_checkpoint().await? > checkpoint => {}
                _ => {
                    return Err(self.damaged(CHECKPOINTS, checkpoint, "it is not that checkpoint"));
                }
            }
        }
    }

    /// Makes all of the proposed changes or none, or fails with `OutcomeUnknown`. False if none was proposed.
    pub async fn commit(
        self: &Arc<Self>,
        proposal: impl Fn(&Snapshot) -> Result<Vec<Change>> + Send + Sync + 'static,
    ) -> Result<bool> {
        let catalog = Arc::clone(self);
        let run = move |group: Vec<Proposal>| async move {
            let outcomes = catalog.commit_group(&group).await;
            outcomes.unwrap_or_else(|error| vec![Err(error); group.len()])
        };
        self.commits.join(Box::new(proposal), run).await
    }

    /// Commits a change that depends on nothing.
    pub async fn commit_change(self: &Arc<Self>, change: Change) -> Result<()> {
        self.commit(move |_| Ok(vec![change.clone()])).await.map(drop)
    }

    /// If enough entries have piled up, writes a checkpoint and deletes what that makes needless.
    pub async fn checkpoint(&self) -> Result<()> {
        let (snapshot, older) = (self.last_seen(), self.store.numbers(CHECKPOINTS).await?);
        // A checkpoint costs as much as an entry for each file, or for many receipts.
        let files: usize = snapshot.relations().map(|(_, relation)| relation.files.len()).sum();
        let (version, cost) = (snapshot.version, files + snapshot.receipts.count() / 16);
        if version < older.last().unwrap_or(&0) + self.interval.max(cost as u64 / 16) {
            return Ok(());
        }
        // Trimming without a checkpoint would lose the catalog, so only the one who made it trims.
        if !self.store.create(&name_of(CHECKPOINTS, version), document::encode(&snapshot)?).await? {
            return Ok(());
        }
        let entries = self.store.numbers(LOG).await?.into_iter();
        for entry in entries.filter(|&entry| entry <= self.boundary(version)) {
            self.store.delete(&name_of(LOG, entry)).await?;
        }
        // The one before stays, so that a listing that runs meanwhile cannot miss both.
        for &checkpoint in older.iter().rev().skip(1) {
            self.store.delete(&name_of(CHECKPOINTS, checkpoint)).await?;
        }
        Ok(())
    }

    async fn commit_group(&self, group: &[Proposal]) -> Result<Vec<Result<bool>>> {
        loop {
            let mut next = Arc::unwrap_or_clone(self.snapshot().await?);
            let commit = Uuid::new_v4().as_u64_pair().1;
            next.begin(commit);
            let mut entry = Entry { version: next.version, commit, changes: Vec::new() };
            let outcomes = Vec::from_iter(group.iter().map(|proposal| {
                // A panic must fail one statement, not its whole group.
                let changes = catch_unwind(AssertUnwindSafe(|| proposal(&next)))
                    .map_err(|_| error!(Internal, "internal error in a commit"))??;
                let mut changed = next.clone();
                changes.iter().try_for_each(|change| changed.change(change.clone()))?;
                next = changed;
                entry.changes.extend_from_slice(&changes);
                Ok(!changes.is_empty())
            }));
            if entry.changes.is_empty() {
                return Ok(outcomes);
            }
            if !self.has_begun_era.load(Relaxed) {
                next.change(Change::BeginEra { id: commit })?;
                entry.changes.push(Change::BeginEra { id: commit });
            }
            if self.append(&entry).await? {
                self.has_begun_era.store(true, Relaxed);
                self.advance(&Arc::new(next));
                return Ok(outcomes);
            }
        }
    }

    /// Whether the entry became part of the log. If not, another has its number.
    async fn append(&self, entry: &Entry) -> Result<bool> {
        let (name, bytes) = (name_of(LOG, entry.version), document::encode(entry)?);
        let mut doubt = None;
        for _ in 0..MAX_CREATE_ATTEMPTS {
            let settled = match self.store.create(&name, bytes.clone()).await {
                Ok(created) => self.settle(entry, created).await,
                Err(cause) if cause.kind != Kind::OutcomeUnknown && doubt.is_none() => {
                    return Err(cause);
                }
                Err(cause) => Err(cause),
            };
            match settled {
                Ok(won) => return Ok(won),
                Err(cause) => doubt = Some(cause),
            }
        }
        let cause = doubt.map(|cause| cause.message).unwrap_or_default();
        bail!(OutcomeUnknown, "the commit may or may not have been made: {cause}")
    }

    /// A name that was taken may have been taken by an earlier attempt of this writer's own.
    async fn settle(&self, entry: &Entry, created: bool) -> Result<bool> {
        if created && self.boundary(self.newest_checkpoint().await?) < entry.version {
            return Ok(true);
        }
        let head = self.snapshot().await?;
        let age = head.version.checked_sub(entry.version);
        let winner = age.and_then(|age| head.recent_commits.iter().nth_back(age as usize));
        winner.map(|&winner| winner == entry.commit).ok_or_else(|| {
            error!(Unavailable, "the log does not say who made entry {}", entry.version)
        })
    }

    async fn read_on(&self, mut snapshot: Arc<Snapshot>) -> Result<Arc<Snapshot>> {
        while let Some(entry) = self.read::<Entry>(LOG, snapshot.version + 1).await? {
            let next = Arc::make_mut(&mut snapshot);
            next.begin(entry.commit);
            let version = next.version;
            if entry.version != version {
                return Err(self.damaged(LOG, version, format!("it is entry {}", entry.version)));
            }
            let applied = entry.changes.into_iter().try_for_each(|change| next.change(change));
            applied.map_err(|cause| self.damaged(LOG, version, cause))?;
        }
        Ok(snapshot)
    }

    async fn newest_checkpoint(&self) -> Result<u64> {
        Ok(self.store.numbers(CHECKPOINTS).await?.pop().unwrap_or(0))
    }

    fn boundary(&self, checkpoint: u64) -> u64 {
        checkpoint.saturating_sub(self.interval)
    }

    fn advance(&self, snapshot: &Arc<Snapshot>) {
        let mut head = self.head.write();
        if head.version < snapshot.version {
            *head = Arc::clone(snapshot);
        }
    }

    async fn read<T: DeserializeOwned>(&self, folder: &str, version: u64) -> Result<Option<T>> {
        let name = name_of(folder, version);
        let bytes = self.store.read(&name, None).await?;
        bytes.map(|bytes| document::decode(&bytes, &self.store.locate(&name))).transpose()
    }

    fn damaged(&self, folder: &str, version: u64, cause: impl std::fmt::Display) -> Error {
        damaged(&self.store.locate(&name_of(folder, version)), cause)
    }
}

impl Snapshot {
    fn begin(&mut self, commit: u64) {
        self.version += 1;
        self.recent_commits.push_back(commit);
        if self.recent_commits.len() > REMEMBERED_COMMITS {
            self.recent_commits.pop_front();
        }
    }
}
