//! The catalog's log: one numbered object for each commit.
//!
//! * An entry is created only if its number is free, so of two frontends that race for number `n`,
//!   one wins. The other reads the winner's entry, checks its own changes again, and tries `n + 1`.
//! * Entries have no gaps, so the first number that is missing marks the head.
//! * An entry is synced before it is acknowledged, and its files were synced before it.
//!
//! Entries are never deleted and there are no checkpoints: start-up reads them all.

use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use wingmate_flight_proto::store::Store;
use wingmate_flight_proto::{Kind, Result, bail, error};
use xxhash_rust::xxh3::xxh3_64;

use super::{Change, Snapshot};

const FORMAT: u32 = 1;
const LOG: &str = "log";

pub struct Catalog {
    store: Store,
    head: RwLock<Arc<Snapshot>>,
    /// Held while this frontend commits, so that its own statements do not race each other.
    committing: tokio::sync::Mutex<()>,
}

/// An entry's first line. The second, which it checks, is the [`Entry`].
#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    checksum: u64,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    version: u64,
    /// Tells a writer whether an entry that it finds is its own.
    commit: Uuid,
    changes: Vec<Change>,
}

fn name_of(version: u64) -> String {
    format!("{LOG}/{version:020}.json")
}

impl Catalog {
    pub async fn open(directory: &Path) -> Result<Self> {
        let catalog = Self {
            store: Store::open(directory, &[LOG])?,
            head: RwLock::default(),
            committing: Default::default(),
        };
        let names = catalog.store.list(LOG).await?;
        let version = catalog.snapshot().await?.version;
        let missing = name_of(version + 1);
        if names.iter().any(|name| name.len() == missing.len() && *name > missing) {
            bail!(
                Corrupt,
                "{} is missing, though later entries exist",
                catalog.store.locate(&missing)
            );
        }
        if version == 0 {
            match catalog.commit(vec![Change::CreateCluster { id: Uuid::new_v4() }]).await {
                Err(error) if error.kind != Kind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        Ok(catalog)
    }

    /// Has every commit that any frontend acknowledged before this call.
    pub async fn snapshot(&self) -> Result<Arc<Snapshot>> {
        let mut snapshot = Arc::clone(&self.head.read());
        while let Some(entry) = self.read(snapshot.version + 1).await? {
            let applied = Arc::make_mut(&mut snapshot).apply(&entry.changes);
            applied.map_err(|cause| self.damaged(entry.version, cause))?;
        }
        self.advance(&snapshot);
        Ok(snapshot)
    }

    /// Makes all of the changes or none, or fails with `OutcomeUnknown`.
    pub async fn commit(&self, changes: Vec<Change>) -> Result<()> {
        let _turn = self.committing.lock().await;
        let mut entry = Entry { version: 0, commit: Uuid::new_v4(), changes };
        loop {
            let mut next = self.snapshot().await?;
            Arc::make_mut(&mut next).apply(&entry.changes)?;
            entry.version = next.version;
            let cause =
                match self.store.create(&name_of(entry.version), encode(&entry)?.into()).await {
                    Ok(true) => {
                        self.advance(&next);
                        return Ok(());
                    }
                    Ok(false) => continue,
                    Err(cause) => cause,
                };
            // The entry may be in place without having been synced.
            return match self.read(entry.version).await {
                Ok(found) if found.as_ref().is_none_or(|found| found.commit != entry.commit) => {
                    Err(cause)
                }
                _ => {
                    Err(error!(OutcomeUnknown, "the commit may or may not have been made: {cause}"))
                }
            };
        }
    }

    fn advance(&self, snapshot: &Arc<Snapshot>) {
        let mut head = self.head.write();
        if head.version < snapshot.version {
            *head = Arc::clone(snapshot);
        }
    }

    async fn read(&self, version: u64) -> Result<Option<Entry>> {
        let name = name_of(version);
        if !self.store.exists(&name)? {
            return Ok(None);
        }
        let bytes = self.store.read(&name).await?.unwrap_or_default();
        let (header, body) =
            bytes.split_at(bytes.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        let header: Header =
            serde_json::from_slice(header).map_err(|cause| self.damaged(version, cause))?;
        if header.format != FORMAT {
            bail!(
                Misconfigured,
                "{} has format {}, and this release reads format {FORMAT}",
                self.store.locate(&name),
                header.format
            );
        }
        if header.checksum != xxh3_64(body) {
            return Err(self.damaged(version, "its checksum does not match"));
        }
        let entry: Entry =
            serde_json::from_slice(body).map_err(|cause| self.damaged(version, cause))?;
        if entry.version != version {
            return Err(self.damaged(version, format_args!("it is entry {}", entry.version)));
        }
        Ok(Some(entry))
    }

    fn damaged(&self, version: u64, cause: impl std::fmt::Display) -> wingmate_flight_proto::Error {
        error!(Corrupt, "{} is damaged: {cause}", self.store.locate(&name_of(version)))
    }
}

fn encode(entry: &Entry) -> Result<String> {
    let failed = |cause| error!(Internal, "cannot encode a commit: {cause}");
    let body = serde_json::to_string(entry).map_err(failed)? + "\n";
    let header =
        serde_json::to_string(&Header { format: FORMAT, checksum: xxh3_64(body.as_bytes()) })
            .map_err(failed)?;
    Ok(format!("{header}\n{body}"))
}
