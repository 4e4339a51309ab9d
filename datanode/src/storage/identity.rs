//! A store's own id, the one catalog that it serves, and how far it has seen that catalog get.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::sync::{Mutex, OnceCell};
use uuid::Uuid;
use wingmate_flight_proto::file::StoreId;
use wingmate_flight_proto::store::{STAGING, Store};
use wingmate_flight_proto::ticket::{Hello, Mark, Node};
use wingmate_flight_proto::{Error, Result, bail, error};

pub const SEEN: &str = "seen";
const STORE: &str = "store-id";
const CLUSTER: &str = "cluster-id";
const CLONE: &str = "clone-of";

#[derive(Debug)]
pub struct Identity {
    pub id: StoreId,
    store: Arc<dyn Store>,
    cluster: OnceCell<Uuid>,
    seen: Mutex<Seen>,
    is_clone: AtomicBool,
}

#[derive(Debug, Default)]
struct Seen {
    marks: Vec<Mark>,
    /// The greeting's mark when they were last listed. Others that share the store add to them.
    listed_at: Option<Mark>,
}

impl Identity {
    /// Gives the store an id, unless it has one. A used store must not get another: the catalog
    /// would expect no file of it, and collect them all.
    pub async fn open(store: Arc<dyn Store>, has_files: bool) -> Result<Self> {
        if store.read(CLONE, None).await?.is_some() {
            return Err(clone_refusal(&*store));
        }
        // The id is read last, as another datanode may be the first to use the store just now.
        let is_used = has_files || store.read(CLUSTER, None).await?.is_some();
        if is_used && store.read(STORE, None).await?.is_none() {
            bail!(
                Corrupt,
                "{} is missing; write the id that the catalog has for this store into it",
                store.locate(STORE)
            );
        }
        Ok(Self {
            id: claim(&*store, STORE, Uuid::new_v4()).await?,
            seen: Mutex::default(),
            is_clone: AtomicBool::new(false),
            cluster: OnceCell::new(),
            store,
        })
    }

    /// Ties the store to a cluster, and returns the marks that it was told of. One that serves
    /// another cluster is refused, so that a mistyped address cannot mix their files.
    pub async fn meet(&self, hello: &Hello) -> Result<Vec<Mark>> {
        if self.is_clone.load(Relaxed) {
            return Err(clone_refusal(&*self.store));
        }
        let cluster = self.cluster.get_or_try_init(|| claim(&*self.store, CLUSTER, hello.cluster));
        if *cluster.await? != hello.cluster {
            let path = self.store.locate(CLUSTER);
            bail!(Misconfigured, "its store belongs to another catalog; see {path}");
        }
        let mut seen = self.seen.lock().await;
        if seen.listed_at != Some(hello.mark) {
            let names = self.store.list(SEEN).await?;
            let marks = names.iter().filter_map(|name| mark_named(name)).collect();
            *seen = Seen { marks, listed_at: Some(hello.mark) };
        }
        // A full disk must not stop the store from being read.
        let _ = self.record(&mut seen.marks, hello.mark, &hello.settled).await;
        Ok(seen.marks.clone())
    }

    /// Writes a probe, and returns whether another datanode `finds` it.
    pub async fn probe(&self, id: Uuid, finds: impl Future<Output = Result<bool>>) -> Result<bool> {
        self.store.create(&probe_name(id), Default::default()).await?;
        let found = finds.await;
        self.store.delete(&probe_name(id)).await.and(found)
    }

    pub async fn has_probe(&self, id: Uuid) -> Result<bool> {
        Ok(self.store.read(&probe_name(id), None).await?.is_some())
    }

    /// It lasts, or the clone would take the original's place as soon as that restarts.
    pub async fn refuse_clone(&self, original: Node) -> Result<()> {
        self.is_clone.store(true, Relaxed);
        self.store.create(CLONE, format!("{}\n", original.url).into()).await.map(drop)
    }

    pub async fn remember(&self, mark: Mark) -> Result<()> {
        self.record(&mut self.seen.lock().await.marks, mark, &[]).await
    }

    /// A mark of another era may be the only sign of lost commits, so it stays until it is `settled`.
    async fn record(&self, marks: &mut Vec<Mark>, new: Mark, settled: &[Mark]) -> Result<()> {
        if !marks.iter().any(|mark| mark.era == new.era && mark.version >= new.version) {
            self.store.create(&name_of(new), Default::default()).await?;
            marks.push(new);
        }
        let is_needless = |mark: &mut Mark| {
            mark.version < new.version && (mark.era == new.era || settled.contains(mark))
        };
        for mark in marks.extract_if(.., is_needless) {
            // A commit need not wait for this. A mark that stays is found by the next listing.
            let store = Arc::clone(&self.store);
            tokio::spawn(async move { store.delete(&name_of(mark)).await });
        }
        Ok(())
    }
}

fn clone_refusal(store: &dyn Store) -> Error {
    error!(
        Misconfigured,
        "this store is a clone of another datanode's; use an empty one to add a datanode, or delete {} if it replaces the other",
        store.locate(CLONE)
    )
}

fn probe_name(id: Uuid) -> String {
    format!("{STAGING}/probe-{id}")
}

fn name_of(Mark { version, era }: Mark) -> String {
    if era == 0 { format!("{SEEN}/{version}") } else { format!("{SEEN}/{version}-{era}") }
}

fn mark_named(name: &str) -> Option<Mark> {
    let (version, era) = name.split_once('-').unwrap_or((name, "0"));
    Some(Mark { version: version.parse().ok()?, era: era.parse().ok()? })
}

/// The id in an object, which is `offered` if this call is the first to ask.
async fn claim(store: &dyn Store, name: &str, offered: Uuid) -> Result<Uuid> {
    if store.read(name, None).await?.is_none() {
        store.create(name, format!("{offered}\n").into()).await?;
    }
    let text = store.read(name, None).await?.unwrap_or_default();
    Uuid::try_parse_ascii(text.trim_ascii())
        .map_err(|_| error!(Corrupt, "{} is damaged", store.locate(name)))
}
