//! What tables there are, and which files hold their rows.
//!
//! The types here are the stored format: the `log` is a sequence of [`Change`]s, and a [`Snapshot`]
//! is what they add up to.

mod layout;
mod log;
mod table;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use layout::{Layout, Partition, Ranges, Shards};
pub use log::Catalog;
use serde::{Deserialize, Serialize};
pub use table::{Column, DataFile, Definition, Relation, Table};
use uuid::Uuid;
use wingmate_flight_proto::file::StoreId;
use wingmate_flight_proto::{Result, bail, error};

/// The catalog after some number of commits.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub version: u64,
    pub cluster: Uuid,
    /// Every store that has joined, and the address where it was first seen.
    pub stores: BTreeMap<StoreId, String>,
    pub tables: BTreeMap<String, Arc<Table>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    CreateCluster {
        id: Uuid,
    },
    AddStore {
        id: StoreId,
        url: String,
    },
    CreateTable {
        definition: Arc<Definition>,
        layout: Arc<Layout>,
    },
    DropTable {
        table: String,
    },
    /// The files of the table, and of each of its indexes, by their layout's id.
    AddFiles {
        table: String,
        files: BTreeMap<Uuid, Vec<Arc<DataFile>>>,
    },
    /// `files` are made from exactly the table's present files.
    CreateIndex {
        table: String,
        name: String,
        layout: Arc<Layout>,
        files: Vec<Arc<DataFile>>,
    },
    DropIndex {
        name: String,
    },
}

impl Snapshot {
    pub fn table(&self, name: &str) -> Result<&Arc<Table>> {
        self.tables.get(name).ok_or_else(|| error!(NotFound, "table {name:?} does not exist"))
    }

    pub fn table_of_index(&self, name: &str) -> Result<&Arc<Table>> {
        let table = self.tables.values().find(|table| table.indexes.contains_key(name));
        table.ok_or_else(|| error!(NotFound, "index {name:?} does not exist"))
    }

    pub fn check_index_is_new(&self, name: &str) -> Result<()> {
        if self.table_of_index(name).is_ok() {
            bail!(AlreadyExists, "index {name:?} already exists");
        }
        Ok(())
    }

    /// Applies one commit. After an error the snapshot must be thrown away.
    fn apply(&mut self, changes: &[Change]) -> Result<()> {
        self.version += 1;
        changes.iter().try_for_each(|change| self.change(change.clone()))
    }

    fn change(&mut self, change: Change) -> Result<()> {
        match change {
            Change::CreateCluster { .. } if self.version > 1 => {
                bail!(AlreadyExists, "the catalog exists")
            }
            Change::CreateCluster { id } => self.cluster = id,
            Change::AddStore { id, url } => drop(self.stores.insert(id, url)),
            Change::CreateTable { definition, layout } => {
                let name = definition.name.clone();
                let table = Table { version: self.version, ..Table::new(definition, layout) };
                if self.tables.insert(name.clone(), Arc::new(table)).is_some() {
                    bail!(AlreadyExists, "table {name:?} already exists");
                }
            }
            Change::DropTable { table } => {
                self.table(&table)?;
                self.tables.remove(&table);
            }
            Change::AddFiles { table: name, mut files } => {
                let table = self.table_mut(&name)?;
                for relation in [&mut table.rows].into_iter().chain(table.indexes.values_mut()) {
                    let added = files.remove(&relation.layout.id).ok_or_else(|| changed(&name))?;
                    Arc::make_mut(relation).add(added);
                }
            }
            Change::CreateIndex { table: table_name, name, layout, files } => {
                self.check_index_is_new(&name)?;
                let table = self.table_mut(&table_name)?;
                let sources = std::collections::BTreeSet::from_iter(
                    files.iter().filter_map(|file| file.source),
                );
                if layout.table != table.rows.layout.id
                    || sources != table.rows.files.iter().map(|file| file.info.file.id).collect()
                {
                    return Err(changed(&table_name));
                }
                table.indexes.insert(name, Arc::new(Relation::new(layout, files)));
            }
            Change::DropIndex { name } => {
                let table = self.table_of_index(&name)?.definition.name.clone();
                self.table_mut(&table)?.indexes.remove(&name);
            }
        }
        Ok(())
    }

    fn table_mut(&mut self, name: &str) -> Result<&mut Table> {
        let table = Arc::make_mut(self.tables.get_mut(name).ok_or_else(|| changed(name))?);
        table.version = self.version;
        Ok(table)
    }
}

fn changed(table: &str) -> wingmate_flight_proto::Error {
    error!(Conflict, "another statement changed table {table:?} meanwhile; nothing was written")
}
