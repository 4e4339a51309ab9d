//! Deletes the copies that no commit names, in passes that lie a grace period apart.
//!
//! * A write in flight has such copies too. So a pass first commits a *fence*, which refuses copies
//!   begun before the last pass, and condemns only those. A stalled writer fails; it loses nothing.
//! * A query may still read a file that a commit has removed. So what one pass condemns, the next deletes.
//! * A frontend with a longer statement says so in the catalog, and passes wait for it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use itertools::Itertools;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::file::{Object, StoreId};
use wingmate_flight_proto::ticket::{DeleteFiles, Inventory};

use crate::catalog::{Catalog, Change, Snapshot};
use crate::cluster::Cluster;

#[async_trait]
pub trait Stores: Sync {
    fn reachable(&self) -> Vec<StoreId>;

    /// The store's copies other than the `expected`.
    async fn others(&self, store: StoreId, expected: Vec<Object>) -> Result<Vec<Object>>;

    async fn delete(&self, store: StoreId, objects: Vec<Object>) -> Result<()>;
}

#[derive(Default)]
pub struct Collector {
    condemned: BTreeMap<StoreId, Vec<Object>>,
    /// The catalog's version after the last pass. A statement that reads an older one began before that.
    passed: u64,
    /// Its version when holds were last looked at. A statement that still runs has renewed its hold since.
    looked: u64,
}

impl Collector {
    pub async fn pass(&mut self, catalog: &Arc<Catalog>, stores: &impl Stores) -> Result<()> {
        let mut snapshot = catalog.snapshot().await?;
        let looked = std::mem::replace(&mut self.looked, snapshot.version);
        if snapshot.holds.values().any(|&(said, reads)| said > looked && reads < self.passed) {
            return Ok(());
        }
        let (mut outcome, mut suspects) = (Ok(()), BTreeMap::new());
        for (store, mut objects) in std::mem::take(&mut self.condemned) {
            // A store that has returned since may have shown that the catalog lacks commits.
            objects.retain(|object| object.begun >= snapshot.keep_before);
            outcome = outcome.and(stores.delete(store, objects).await);
        }
        for store in stores.reachable() {
            match stores.others(store, expected(&snapshot, store).collect()).await {
                Ok(others) => drop(suspects.insert(store, others)),
                Err(error) => outcome = Err(error),
            }
        }
        if suspects.values().flatten().any(|object| object.begun >= snapshot.keep_before) {
            catalog.commit_change(Change::Fence { version: self.passed }).await?;
            snapshot = catalog.snapshot().await?;
            for (store, mut objects) in suspects {
                let named = HashSet::<_>::from_iter(expected(&snapshot, store));
                objects.retain(|object| {
                    (snapshot.keep_before..self.passed).contains(&object.begun)
                        && !named.contains(object)
                });
                self.condemned.extend((!objects.is_empty()).then_some((store, objects)));
            }
        }
        self.passed = snapshot.version;
        outcome
    }
}

/// The copies that a snapshot names in a store.
pub fn expected(snapshot: &Snapshot, store: StoreId) -> impl Iterator<Item = Object> {
    let files = snapshot.relations().flat_map(|(_, relation)| &relation.files);
    files.filter_map(move |file| file.object(file.holder(store)?))
}

#[async_trait]
impl Stores for Cluster {
    fn reachable(&self) -> Vec<StoreId> {
        self.members().nodes.iter().map(|member| member.node.store).dedup().collect()
    }

    async fn others(&self, store: StoreId, expected: Vec<Object>) -> Result<Vec<Object>> {
        self.call(store, &Inventory(expected)).await
    }

    async fn delete(&self, store: StoreId, objects: Vec<Object>) -> Result<()> {
        self.call(store, &DeleteFiles(objects)).await
    }
}
