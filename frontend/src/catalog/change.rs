//! The changes that make up a commit, and how each is applied.
//!
//! A statement checks its own conditions when it proposes them. Only what every change must keep
//! true is checked here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use wingmate_flight_proto::file::StoreId;
use wingmate_flight_proto::layout::Layout;
use wingmate_flight_proto::{Result, bail, error};

use super::{
    DataFile, Definition, Holder, Receipt, Relation, Snapshot, StoreInfo, StoreState, Table, Token,
    User, View,
};

/// A store that was away for more is taken for a sign of lost commits, which only keeps files.
const MAX_ERAS: usize = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    CreateCluster {
        id: Uuid,
    },
    SetStore {
        id: StoreId,
        url: String,
        state: StoreState,
    },
    CreateTable {
        definition: Arc<Definition>,
        layout: Arc<Layout>,
    },
    /// The definition may have another name.
    SetDefinition {
        table: String,
        definition: Arc<Definition>,
    },
    SetLayout {
        table: String,
        layout: Arc<Layout>,
    },
    DropTable {
        table: String,
    },
    /// The files of indexes that were made from these go with them.
    RemoveFiles {
        table: String,
        files: BTreeSet<Uuid>,
    },
    /// By the id of the layout of the table or index.
    AddFiles {
        table: String,
        files: BTreeMap<Uuid, Vec<Arc<DataFile>>>,
    },
    /// By the id of a file of the table or of an index.
    SetHolders {
        table: String,
        files: BTreeMap<Uuid, Vec<Holder>>,
    },
    CreateIndex {
        table: String,
        name: String,
        layout: Arc<Layout>,
    },
    DropIndex {
        name: String,
    },
    SetView {
        name: String,
        view: Option<View>,
    },
    SetUser {
        name: String,
        user: Option<User>,
    },
    SetToken {
        name: String,
        token: Option<Token>,
    },
    Receipt {
        key: String,
        receipt: Receipt,
    },
    Rebind {
        statement: u64,
        frontend: u64,
    },
    Fence {
        version: u64,
    },
    Hold {
        frontend: Uuid,
        version: u64,
    },
    Keep {
        before: u64,
    },
    BeginEra {
        id: u64,
    },
}

impl Change {
    /// The stores whose copies it names.
    pub fn stores(&self) -> BTreeSet<StoreId> {
        let store = |holder: &Holder| holder.begun().map(|_| holder.store);
        match self {
            Self::AddFiles { files, .. } => {
                files.values().flatten().flat_map(|file| &file.holders).filter_map(store).collect()
            }
            Self::SetHolders { files, .. } => files.values().flatten().filter_map(store).collect(),
            _ => BTreeSet::new(),
        }
    }
}

impl Snapshot {
    /// After an error the snapshot must be thrown away.
    pub fn change(&mut self, change: Change) -> Result<()> {
        let version = self.version;
        match change {
            Change::CreateCluster { id } => self.cluster = id,
            Change::SetStore { id, url, state } => {
                let joined = self.stores.get(&id).map_or(version, |store| store.joined);
                self.stores.insert(id, StoreInfo { url, joined, state });
            }
            Change::CreateTable { definition, layout } => {
                self.insert(Table::new(definition, layout))?
            }
            Change::SetDefinition { table, definition } => {
                let altered = Table { definition, ..Table::clone(self.table(&table)?) };
                self.tables.remove(&table);
                self.insert(altered)?;
            }
            Change::SetLayout { table, layout } => {
                Relation::edit(&mut self.table_mut(&table)?.rows).layout = layout;
            }
            Change::DropTable { table } => {
                self.table(&table)?;
                self.tables.remove(&table);
            }
            Change::RemoveFiles { table, files } => {
                for relation in self.table_mut(&table)?.relations_mut() {
                    relation
                        .files
                        .retain(|file| !files.contains(&file.source.unwrap_or(file.id())));
                }
            }
            Change::AddFiles { table, mut files } => {
                self.check_new(files.values().flatten().flat_map(|file| &file.holders))?;
                for relation in self.table_mut(&table)?.relations_mut() {
                    let added = files.remove(&relation.layout.id).into_iter().flatten();
                    let stamped =
                        |file| Arc::new(DataFile { added: version, ..Arc::unwrap_or_clone(file) });
                    relation.files.extend(added.map(stamped));
                }
            }
            Change::SetHolders { table, mut files } => {
                let mut new = Vec::new();
                let relations = self.table_mut(&table)?.relations_mut();
                for file in relations.flat_map(|relation| &mut relation.files) {
                    if let Some(holders) = files.remove(&file.id()) {
                        new.extend(
                            holders.iter().filter(|one| !file.holders.contains(one)).cloned(),
                        );
                        Arc::make_mut(file).holders = holders;
                    }
                }
                self.check_new(new.iter())?;
            }
            Change::CreateIndex { table, name, layout } => {
                self.check_index_is_new(&name)?;
                self.table_mut(&table)?.indexes.insert(name, Relation::new(layout, Vec::new()));
            }
            Change::DropIndex { name } => {
                let table = self.table_of_index(&name)?.name().to_owned();
                self.table_mut(&table)?.indexes.remove(&name);
            }
            Change::SetView { name, view } => set(&mut self.views, name, view),
            Change::SetUser { name, user } => set(&mut self.users, name, user),
            Change::SetToken { name, token } => set(&mut self.tokens, name, token),
            Change::Receipt { key, receipt } => self.receipts.insert(key, receipt),
            Change::Rebind { statement, frontend } => {
                self.rebinds.insert(version, statement, frontend)
            }
            Change::Fence { version } => {
                self.fence = self.fence.max(version);
                self.holds.retain(|_, (said, _)| *said >= version);
            }
            Change::Hold { frontend, version: read } => {
                _ = self.holds.insert(frontend, (version, read))
            }
            Change::Keep { before } => self.keep_before = self.keep_before.max(before),
            Change::BeginEra { id } => {
                let eras = Arc::make_mut(&mut self.eras);
                eras.insert(version, id);
                if eras.len() > MAX_ERAS {
                    eras.pop_first();
                }
            }
        }
        Ok(())
    }

    fn insert(&mut self, table: Table) -> Result<()> {
        self.check_name_is_new(table.name())?;
        self.tables
            .insert(table.name().to_owned(), Arc::new(Table { version: self.version, ..table }));
        Ok(())
    }

    fn table_mut(&mut self, name: &str) -> Result<&mut Table> {
        let table = self.tables.get_mut(name);
        let table =
            Arc::make_mut(table.ok_or_else(|| error!(NotFound, "table {name:?} does not exist"))?);
        table.version = self.version;
        Ok(table)
    }

    /// Refuses copies that may have been collected, or that lie where nobody will look for them.
    fn check_new<'a>(&self, holders: impl Iterator<Item = &'a Holder>) -> Result<()> {
        for holder in holders {
            if holder.begun().is_some_and(|begun| begun < self.fence) {
                bail!(TimedOut, "the write stalled for longer than --grace; nothing was written");
            }
            if self.is_retired(holder.store) {
                bail!(Conflict, "a datanode was retired during the write; nothing was written");
            }
        }
        Ok(())
    }
}

fn set<T: Clone>(map: &mut Arc<BTreeMap<String, T>>, name: String, value: Option<T>) {
    match value {
        Some(value) => Arc::make_mut(map).insert(name, value),
        None => Arc::make_mut(map).remove(&name),
    };
}
