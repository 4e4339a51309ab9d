//! What tables there are, and which files hold their rows.
//!
//! The types here are the stored format: the `log` is a sequence of [`Change`]s, and a [`Snapshot`]
//! is what they add up to.

mod change;
pub mod document;
mod log;
mod rebinds;
mod receipts;
#[cfg(test)]
mod simulation;
mod table;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

pub use change::Change;
pub use log::Catalog;
pub use receipts::Receipt;
use serde::{Deserialize, Serialize};
pub use table::{DataFile, Definition, External, Holder, Place, Relation, Table};
use uuid::Uuid;
use wingmate_flight_proto::file::StoreId;
use wingmate_flight_proto::layout::{Homes, Layout};
use wingmate_flight_proto::ticket::Mark;
use wingmate_flight_proto::{Result, bail, error};

/// The catalog after some number of commits.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    pub version: u64,
    pub cluster: Uuid,
    pub stores: BTreeMap<StoreId, StoreInfo>,
    pub tables: BTreeMap<String, Arc<Table>>,
    pub views: Arc<BTreeMap<String, View>>,
    pub users: Arc<BTreeMap<String, User>>,
    pub tokens: Arc<BTreeMap<String, Token>>,
    pub receipts: receipts::Receipts,
    #[serde(default)]
    pub rebinds: rebinds::Rebinds,
    /// No copy that was begun before this version can be committed any more.
    pub fence: u64,
    /// For each frontend with a long statement: when it last said so, and the version that it reads.
    pub holds: BTreeMap<Uuid, (u64, u64)>,
    /// This catalog was once older than its stores, so it may not know the copies begun before this.
    pub keep_before: u64,
    /// Random ids, by the version at which each began. A frontend's first commit begins one, so a
    /// catalog that is put back never continues in the era of the commits that it lacks.
    #[serde(default)]
    eras: Arc<BTreeMap<u64, u64>>,
    /// The ids of the latest commits, by which a writer that lost a reply tells whether it won.
    recent_commits: VecDeque<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoreInfo {
    /// Where it was last seen.
    pub url: String,
    /// The version at which it joined.
    pub joined: u64,
    pub state: StoreState,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoreState {
    Active,
    /// Its files are moving to the others.
    Draining,
    Drained,
    Forgotten,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct View {
    /// New names for the query's first columns.
    pub columns: Vec<String>,
    pub sql: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    pub password_hash: String,
    pub role: Role,
}

/// Each may do all that the ones before it may.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    ReadOnly,
    ReadWrite,
    Admin,
}

/// A service token.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Token {
    pub user: String,
    pub hash: String,
}

impl Snapshot {
    pub fn mark(&self) -> Mark {
        self.mark_at(self.version)
    }

    fn mark_at(&self, version: u64) -> Mark {
        Mark { version, era: self.eras.range(..=version).next_back().map_or(0, |(_, &era)| era) }
    }

    /// Whether this catalog has the commits up to a mark, or else keeps all files that they can name.
    pub fn accounts_for(&self, mark: Mark) -> bool {
        mark.version < self.keep_before
            || (mark.version <= self.version && self.mark_at(mark.version) == mark)
    }

    pub fn table(&self, name: &str) -> Result<&Arc<Table>> {
        if self.views.contains_key(name) {
            bail!(Invalid, "{name:?} is a view, not a table");
        }
        self.tables.get(name).ok_or_else(|| error!(NotFound, "table {name:?} does not exist"))
    }

    /// The present state of a table, which may have been renamed.
    pub fn same_table(&self, table: &Table) -> Result<&Arc<Table>> {
        let mut named_first = self.tables.get(table.name()).into_iter().chain(self.tables.values());
        named_first.find(|other| other.id() == table.id()).ok_or_else(|| {
            error!(NotFound, "table {:?} was dropped meanwhile; nothing was written", table.name())
        })
    }

    pub fn table_of_index(&self, name: &str) -> Result<&Arc<Table>> {
        let table = self.tables.values().find(|table| table.indexes.contains_key(name));
        table.ok_or_else(|| error!(NotFound, "index {name:?} does not exist"))
    }

    /// Tables and views share their names.
    pub fn check_name_is_new(&self, name: &str) -> Result<()> {
        match (self.tables.contains_key(name), self.views.contains_key(name)) {
            (true, _) => bail!(AlreadyExists, "table {name:?} already exists"),
            (_, true) => bail!(AlreadyExists, "view {name:?} already exists"),
            _ => Ok(()),
        }
    }

    pub fn check_index_is_new(&self, name: &str) -> Result<()> {
        if self.table_of_index(name).is_ok() {
            bail!(AlreadyExists, "index {name:?} already exists");
        }
        Ok(())
    }

    /// The rows of every table, and every index.
    pub fn relations(&self) -> impl Iterator<Item = (&Arc<Table>, &Arc<Relation>)> {
        self.tables
            .values()
            .flat_map(|table| table.relations().map(move |relation| (table, relation)))
    }

    /// Whether a store takes new files.
    pub fn is_active(&self, store: StoreId) -> bool {
        self.stores.get(&store).is_some_and(|store| store.state == StoreState::Active)
    }

    /// Whether a store is no longer read.
    pub fn is_retired(&self, store: StoreId) -> bool {
        let state = self.stores.get(&store).map(|store| store.state);
        matches!(state, Some(StoreState::Drained | StoreState::Forgotten))
    }

    pub fn active_stores(&self) -> impl Iterator<Item = StoreId> {
        self.stores.keys().copied().filter(|&store| self.is_active(store))
    }

    /// The layout's own stores, and then those that joined later.
    pub fn homes(&self, layout: &Layout) -> Homes {
        let joined = |store: &StoreId| self.stores.get(store).map(|store| store.joined);
        let newest = layout.stores.iter().filter_map(joined).max();
        let others = self.stores.keys().copied().filter(|store| !layout.stores.contains(store));
        let mut others =
            Vec::from_iter(others.filter(|store| joined(store) > newest || self.is_active(*store)));
        others.sort_by_key(joined);
        let places = layout.stores.iter().copied().chain(others);
        Homes {
            places: places
                .map(|store| Some(store).filter(|&store| self.is_active(store)))
                .collect(),
            founders: layout.stores.len(),
            shards: layout.shard_count(),
        }
    }

    /// What a file is part of and where it lies, for messages.
    pub fn describe(&self, table: &Table, layout: &Layout, file: &DataFile) -> String {
        let part = match file.mounted() {
            Some(mounted) => format!("file {} of table {:?}", mounted.path, table.name()),
            None => layout.describe_cell(file.cell, table.name()),
        };
        let urls =
            file.holders.iter().filter_map(|holder| Some(&self.stores.get(&holder.store)?.url));
        format!("{part} (stored at {})", itertools::join(urls, " and "))
    }

    /// How many stores should hold each of a relation's files.
    pub fn copies(&self, table: &Table, layout: &Layout) -> usize {
        if table.definition.external.is_some() {
            return 1;
        }
        let wanted = if layout.replicated { usize::MAX } else { table.definition.copies() };
        wanted.min(self.active_stores().count()).max(1)
    }
}
