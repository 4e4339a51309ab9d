//! The real log and collector, with several frontends' writers, compaction and readers, over a
//! faulty store. Passes of the collector follow each other with no grace at all, so only the fence
//! protects a write. `WINGMATE_TEST_SEEDS` makes it longer.

mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::join_all;
use itertools::Itertools;
use parking_lot::Mutex;
use store::{Chance, FaultyStore};
use tokio::sync::Notify;
use uuid::Uuid;
use wingmate_flight_proto::file::{FileInfo, FileRef, Object, StoreId};
use wingmate_flight_proto::layout::Layout;
use wingmate_flight_proto::write::NewFile;
use wingmate_flight_proto::{Kind, Result, bail};

use super::{Catalog, Change, DataFile, Definition, Snapshot};
use crate::maintain::collect::{Collector, Stores, expected};

const TABLE: &str = "t";
const STORE: StoreId = Uuid::nil();
const CHECKPOINT_INTERVAL: u64 = 3;
const WRITES_PER_WRITER: u64 = 20;

/// A write is two files that each hold its number, so half of one would show.
#[derive(Default)]
struct State {
    disk: BTreeSet<Object>,
    contents: BTreeMap<Uuid, Vec<u64>>,
    acknowledged: BTreeSet<u64>,
    refused: BTreeSet<u64>,
    /// What each version was seen to hold.
    versions: BTreeMap<u64, Vec<Uuid>>,
    merges: usize,
}

struct World {
    chance: Arc<Chance>,
    state: Mutex<State>,
}

#[async_trait]
impl Stores for World {
    fn reachable(&self) -> Vec<StoreId> {
        vec![STORE]
    }

    async fn others(&self, _: StoreId, expected: Vec<Object>) -> Result<Vec<Object>> {
        self.chance.trip().await?;
        Ok(self
            .state
            .lock()
            .disk
            .iter()
            .filter(|object| !expected.contains(object))
            .copied()
            .collect())
    }

    async fn delete(&self, _: StoreId, objects: Vec<Object>) -> Result<()> {
        self.chance.trip().await?;
        self.state.lock().disk.retain(|object| !objects.contains(object));
        Ok(())
    }
}

impl World {
    async fn write_file(&self, begun: u64, content: Vec<u64>) -> Arc<DataFile> {
        let file = FileRef { id: Uuid::new_v4(), ..FileRef::default() };
        self.state.lock().contents.insert(file.id, content);
        self.state.lock().disk.insert(Object { begun, file: file.id });
        self.chance.delay().await;
        let info = FileInfo { file, rows: 1, columns: BTreeMap::new() };
        DataFile::new(NewFile { cell: Default::default(), stores: vec![STORE], info }, begun, None)
    }

    async fn write(&self, catalog: &Arc<Catalog>, number: u64) {
        let Ok(Snapshot { version, .. }) = catalog.snapshot().await.as_deref().cloned() else {
            return;
        };
        let files = vec![
            self.write_file(version, vec![number]).await,
            self.write_file(version, vec![number]).await,
        ];
        match catalog.commit_change(add(files)).await {
            Ok(()) => _ = self.state.lock().acknowledged.insert(number),
            Err(error) if error.kind == Kind::OutcomeUnknown => {}
            Err(_) => _ = self.state.lock().refused.insert(number),
        }
    }

    async fn compact(&self, catalog: &Arc<Catalog>) -> Result<()> {
        let snapshot = catalog.snapshot().await?;
        let old = BTreeSet::from_iter(file_ids(&snapshot).into_iter().take(3));
        let content = old.iter().flat_map(|id| self.state.lock().contents[id].clone()).collect();
        let merged = self.write_file(snapshot.version, content).await;
        let propose = move |snapshot: &Snapshot| {
            if !old.iter().all(|id| file_ids(snapshot).contains(id)) {
                bail!(Conflict, "a file has gone");
            }
            let remove = Change::RemoveFiles { table: TABLE.to_owned(), files: old.clone() };
            Ok(vec![remove, add(vec![Arc::clone(&merged)])])
        };
        catalog.commit(propose).await.map(|_| self.state.lock().merges += 1)
    }

    async fn read(&self, catalog: &Catalog) -> Result<Arc<Snapshot>> {
        let acknowledged = self.state.lock().acknowledged.clone();
        let snapshot = catalog
            .snapshot()
            .await
            .inspect_err(|error| assert_ne!(error.kind, Kind::Corrupt, "{error}"))?;
        let (mut state, files) = (self.state.lock(), file_ids(&snapshot));
        assert_eq!(
            *state.versions.entry(snapshot.version).or_insert(files.clone()),
            files,
            "a version has two states"
        );
        let halves = files.iter().flat_map(|id| &state.contents[id]).counts();
        assert!(halves.values().all(|&count| count == 2), "a write was applied twice or in part");
        assert!(
            acknowledged.iter().all(|write| halves.contains_key(write)),
            "an acknowledged write is lost"
        );
        assert!(
            !state.refused.iter().any(|write| halves.contains_key(write)),
            "a refused write was applied"
        );
        Ok(snapshot)
    }

    /// Each job has its own pace, and all stop when the writers have finished.
    async fn run_frontend(&self, catalog: &Arc<Catalog>, number: u64) {
        let writers = join_all((0..2).map(async |writer| {
            for write in 0..WRITES_PER_WRITER {
                self.write(catalog, (2 * number + writer) * WRITES_PER_WRITER + write).await;
            }
        }));
        let jobs = join_all((0..4).map(async |job| {
            let mut collector = Collector::default();
            loop {
                let _ = match job {
                    0 => self.compact(catalog).await,
                    1 => collector.pass(catalog, self).await,
                    2 => catalog.checkpoint().await,
                    _ => self.read(catalog).await.map(drop),
                };
                for _ in 0..[60, 100, 5, 2][job] {
                    self.chance.delay().await;
                }
                tokio::task::yield_now().await;
            }
        }));
        tokio::select! { biased; _ = writers => {}, _ = jobs => {} }
    }
}

fn add(files: Vec<Arc<DataFile>>) -> Change {
    Change::AddFiles { table: TABLE.to_owned(), files: [(Uuid::nil(), files)].into() }
}

fn file_ids(snapshot: &Snapshot) -> Vec<Uuid> {
    snapshot.tables[TABLE].rows.files.iter().map(|file| file.id()).collect()
}

async fn open(store: &FaultyStore) -> Arc<Catalog> {
    let catalog = Catalog::over(Arc::new(store.clone()), CHECKPOINT_INTERVAL).await.unwrap();
    if catalog.last_seen().tables.is_empty() {
        let definition = Arc::new(Definition { name: TABLE.to_owned(), ..Definition::default() });
        catalog
            .commit_change(Change::CreateTable { definition, layout: Arc::new(Layout::default()) })
            .await
            .unwrap();
    }
    catalog
}

#[tokio::test]
async fn no_write_is_lost_repeated_or_torn() {
    let seeds = std::env::var("WINGMATE_TEST_SEEDS").map_or(120, |seeds| seeds.parse().unwrap());
    let (mut acknowledged, mut refused, mut merges) = (0, 0, 0);
    for seed in 0..seeds {
        println!("seed {seed}");
        let world = World { chance: Chance::new(seed, 0), state: Mutex::default() };
        let store = FaultyStore::new(&world.chance);
        let frontends = [open(&store).await, open(&store).await, open(&store).await];
        *world.chance.rarity.lock() = [20, 60, 200][seed as usize % 3];
        join_all(
            frontends.iter().zip(0..).map(|(catalog, number)| world.run_frontend(catalog, number)),
        )
        .await;

        *world.chance.rarity.lock() = 0;
        // Requests that are still on their way land now.
        while tokio::runtime::Handle::current().metrics().num_alive_tasks() > 0 {
            tokio::task::yield_now().await;
        }
        let (restarted, mut collector) = (open(&store).await, Collector::default());
        for _ in 0..4 {
            collector.pass(&restarted, &world).await.unwrap();
        }
        let last = world.read(&restarted).await.unwrap();
        let state = world.state.lock();
        assert_eq!(
            state.disk,
            expected(&last, STORE).collect(),
            "the files are not those that the catalog names"
        );
        assert!(
            !store.objects.lock().contains_key(&format!("log/{:020}.json", 5)),
            "the log was not trimmed"
        );
        (acknowledged, refused, merges) = (
            acknowledged + state.acknowledged.len(),
            refused + state.refused.len(),
            merges + state.merges,
        );
    }
    assert!(
        acknowledged > refused / 2 && refused > 0 && merges > 0,
        "{acknowledged} {refused} {merges}"
    );
}

#[tokio::test]
async fn stalled_writer_that_recreates_a_trimmed_entry_commits_at_the_head() {
    let store = FaultyStore::new(&Chance::new(0, 0));
    let (stalled, busy, idle) = (open(&store).await, open(&store).await, open(&store).await);
    let gate = Arc::<[Notify; 2]>::default();
    *store.gate.lock() = Some(Arc::clone(&gate));
    let overtake = async {
        gate[0].notified().await;
        for _ in 0..4 * CHECKPOINT_INTERVAL {
            busy.commit_change(Change::Fence { version: 1 }).await.unwrap();
            busy.checkpoint().await.unwrap();
        }
        gate[1].notify_one();
    };
    let (committed, ()) = tokio::join!(stalled.commit_change(Change::Keep { before: 7 }), overtake);
    committed.unwrap();
    assert!(
        store.objects.lock().contains_key(&format!("log/{:020}.json", 3)),
        "the race did not happen"
    );
    for catalog in [stalled, busy, idle, open(&store).await] {
        let snapshot = catalog.snapshot().await.unwrap();
        assert_eq!(
            (snapshot.version, snapshot.fence, snapshot.keep_before),
            (3 + 4 * CHECKPOINT_INTERVAL, 1, 7)
        );
    }
}

#[tokio::test]
async fn a_catalog_that_was_put_back_never_accounts_for_the_commits_that_it_lacks() {
    let store = FaultyStore::new(&Chance::new(0, 0));
    let first = open(&store).await;
    let (shared, copy) = (first.last_seen().mark(), store.objects.lock().clone());
    first.commit_change(Change::Fence { version: 1 }).await.unwrap();
    let lost = first.last_seen().mark();

    *store.objects.lock() = copy;
    for _ in 0..4 * CHECKPOINT_INTERVAL {
        let restarted = open(&store).await;
        let snapshot = restarted.last_seen();
        assert!(snapshot.accounts_for(shared) && !snapshot.accounts_for(lost));
        restarted.commit_change(Change::Fence { version: 1 }).await.unwrap();
        restarted.checkpoint().await.unwrap();
    }
}
