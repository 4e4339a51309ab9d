//! Writes rows: `rows` shapes them for the table, `send` routes them to the datanodes, and one
//! commit then adds the files of the table and of its indexes.

mod fit;
mod rows;
mod send;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

pub use fit::{Digits, fit, plain_type};
use futures::TryStreamExt;
pub use rows::{SOURCE_KEY, by_name, by_position, values};
use send::Sender;
use wingmate_flight_proto::{Kind, Result};

use crate::Frontend;
use crate::catalog::{Change, DataFile, Layout, Table};
use crate::place::place;
use crate::plan::Access;
use crate::run::Batches;

impl Frontend {
    /// Adds rows that already have the table's schema, in one commit with the changes `before`.
    pub(crate) async fn write(
        &self,
        table: &Arc<Table>,
        rows: Batches,
        before: Vec<Change>,
    ) -> Result<u64> {
        let (name, layout) = (&table.definition.name, &table.rows.layout);
        let written = self.send(table, layout, rows).await?;
        let count = written.iter().map(|file| file.info.rows).sum();
        if written.is_empty() && before.is_empty() {
            return Ok(0);
        }
        let mut files = BTreeMap::from([(layout.id, written.clone())]);
        let mut table = Arc::clone(table);
        loop {
            for index in table.indexes.values() {
                if let Entry::Vacant(missing) = files.entry(index.layout.id) {
                    missing.insert(self.index_files(&table, &index.layout, &written).await?);
                }
            }
            let changes = before
                .iter()
                .cloned()
                .chain([Change::AddFiles { table: name.clone(), files: files.clone() }]);
            let Err(error) = self.catalog.commit(changes.collect()).await else { return Ok(count) };
            // An index that was created meanwhile needs these rows too.
            table = self.changed_table(&table, error).await?;
        }
    }

    pub(crate) async fn create_index(
        &self,
        table: &Arc<Table>,
        name: &str,
        layout: Arc<Layout>,
    ) -> Result<()> {
        let (mut table, mut files, mut covered) = (Arc::clone(table), Vec::new(), 0);
        loop {
            // A table's files are only ever added to, at the end.
            files.extend(self.index_files(&table, &layout, &table.rows.files[covered..]).await?);
            covered = table.rows.files.len();
            let (table_name, name) = (table.definition.name.clone(), name.to_owned());
            let change = Change::CreateIndex {
                table: table_name,
                name,
                layout: Arc::clone(&layout),
                files: files.clone(),
            };
            let Err(error) = self.catalog.commit(vec![change]).await else { return Ok(()) };
            table = self.changed_table(&table, error).await?;
        }
    }

    /// After a conflict, the table's newer state if it is still the same table; otherwise the error.
    async fn changed_table(
        &self,
        table: &Table,
        error: wingmate_flight_proto::Error,
    ) -> Result<Arc<Table>> {
        let newer = |now: &&Arc<Table>| {
            now.rows.layout.id == table.rows.layout.id && now.version > table.version
        };
        let snapshot = self.catalog.snapshot().await?;
        snapshot
            .tables
            .get(&table.definition.name)
            .filter(newer)
            .filter(|_| error.kind == Kind::Conflict)
            .cloned()
            .ok_or(error)
    }

    /// An index's files for some of its table's. Each comes from one of those, and shares its fate.
    async fn index_files(
        &self,
        table: &Arc<Table>,
        index: &Arc<Layout>,
        sources: &[Arc<DataFile>],
    ) -> Result<Vec<Arc<DataFile>>> {
        let columns = Vec::from_iter(index.columns.iter().map(|&id| table.definition.column(id)));
        let mut files = Vec::new();
        for source in sources {
            let scan = Access { files: vec![Arc::clone(source)], ..Access::whole(table, &columns) }
                .into_plan()?;
            let rows = place(&scan, self.cluster.members(), &self.functions)?
                .run(&self.functions, false)?
                .batches;
            let derived = self.send(table, index, rows).await?.into_iter();
            files.extend(derived.map(|file| {
                Arc::new(DataFile {
                    source: Some(source.info.file.id),
                    ..Arc::unwrap_or_clone(file)
                })
            }));
        }
        Ok(files)
    }

    async fn send(
        &self,
        table: &Arc<Table>,
        layout: &Arc<Layout>,
        mut rows: Batches,
    ) -> Result<Vec<Arc<DataFile>>> {
        let mut members = self.cluster.members();
        if members.nodes.is_empty() || !members.failures.is_empty() {
            members = self.cluster.refresh(&self.catalog).await?;
        }
        let mut sender = Sender::new(table, layout, members, &self.cluster.connections);
        while let Some(batch) = rows.try_next().await? {
            sender.send(batch).await?;
        }
        sender.finish().await
    }
}
