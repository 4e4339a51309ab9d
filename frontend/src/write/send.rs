//! Routes rows to their cells, and streams them to the datanodes that will hold them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use arrow_flight::{FlightData, FlightDescriptor};
use datafusion::common::runtime::SpawnedTask;
use futures::channel::mpsc;
use futures::future::try_join_all;
use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt, future, stream};
use itertools::Itertools;
use tokio::sync::oneshot;
use wingmate_flight_proto::file::StoreId;
use wingmate_flight_proto::ticket::{self, COPY_FILE, CopyFile, END_OF_ROWS, Write, Written};
use wingmate_flight_proto::transport::{Connections, encode_batches, from_datanode};
use wingmate_flight_proto::value::values;
use wingmate_flight_proto::{Error, Result, error};

use crate::catalog::{DataFile, Layout, Table};
use crate::cluster::{Member, Members};

/// A table without a layout takes this many rows on one store, and then moves to the next.
const ROWS_PER_TURN: usize = 1 << 16;
/// Rows routed at a time, which bounds the memory that routing a client's huge batch takes.
const ROUTED_ROWS: usize = 1 << 15;

pub struct Sender<'a> {
    table: &'a Table,
    layout: &'a Layout,
    members: Arc<Members>,
    connections: &'a Connections,
    /// The layout's columns, and then each row's cell.
    schema: SchemaRef,
    uploads: BTreeMap<StoreId, Upload>,
    rows_sent: usize,
}

/// One DoPut to a datanode. Dropping it abandons the write.
struct Upload {
    member: Member,
    /// Holds little, so that a slow datanode slows the source of the rows.
    batches: mpsc::Sender<RecordBatch>,
    complete: oneshot::Sender<()>,
    files: SpawnedTask<Result<Vec<Written>>>,
}

impl<'a> Sender<'a> {
    pub fn new(
        table: &'a Table,
        layout: &'a Layout,
        members: Arc<Members>,
        connections: &'a Connections,
    ) -> Self {
        let fields = layout.columns.iter().map(|&id| table.definition.column(id).field());
        let schema = Arc::new(Schema::new(Vec::from_iter(fields.chain([Field::new(
            "cell",
            DataType::UInt32,
            false,
        )]))));
        Self { table, layout, members, connections, schema, uploads: BTreeMap::new(), rows_sent: 0 }
    }

    /// `rows` has the layout's columns.
    pub async fn send(&mut self, rows: RecordBatch) -> Result<()> {
        for start in (0..rows.num_rows()).step_by(ROUTED_ROWS) {
            let rows = rows.slice(start, ROUTED_ROWS.min(rows.num_rows() - start));
            let cells = self.cells(&rows)?;
            let mut columns = rows.columns().to_vec();
            columns.push(Arc::new(cells.clone()));
            for (store, cell, batch) in self.by_store(
                RecordBatch::try_new(Arc::clone(&self.schema), columns)?,
                cells.values(),
            )? {
                self.upload(store, cell, batch).await?;
            }
            self.rows_sent += rows.num_rows();
        }
        Ok(())
    }

    /// Returns once every file is durable on each store that it names.
    pub async fn finish(mut self) -> Result<Vec<Arc<DataFile>>> {
        let uploads = std::mem::take(&mut self.uploads).into_values().map(async |upload| {
            let Upload { member, batches, complete, files } = upload;
            let _ = complete.send(());
            drop(batches);
            try_join_all(files.await??.into_iter().map(|file| self.with_copies(&member, file)))
                .await
        });
        Ok(try_join_all(uploads).await?.concat())
    }

    fn cells(&self, rows: &RecordBatch) -> Result<UInt32Array> {
        let arrays =
            Vec::from_iter(self.layout.key_columns().map(|id| rows.column(self.position(id))));
        let columns = Vec::from_iter(arrays.iter().filter_map(|array| values(array)));
        let mut key = Vec::new();
        let cells = (0..rows.num_rows()).map(|row| {
            key.clear();
            key.extend(columns.iter().map(|column| column[row]));
            self.layout.cell_of(&key).ok_or_else(|| self.no_partition(&arrays, row))
        });
        Ok(cells.collect::<Result<Vec<_>>>()?.into())
    }

    fn no_partition(&self, keys: &[&ArrayRef], row: usize) -> Error {
        let shown = |array: &ArrayRef| {
            ArrayFormatter::try_new(array, &FormatOptions::new().with_null("NULL"))
                .map(|text| text.value(row).to_string())
        };
        let range_columns = self.layout.ranges.iter().flat_map(|ranges| &ranges.columns);
        let key = range_columns.zip(keys).map(|(&id, array)| {
            format!(
                "{} = {}",
                self.table.definition.column(id).name,
                shown(array).unwrap_or_default()
            )
        });
        error!(
            Invalid,
            "no partition of table {:?} holds a row with {}",
            self.table.definition.name,
            key.format(", ")
        )
    }

    /// The rows for each store, and one of their cells.
    fn by_store(
        &self,
        batch: RecordBatch,
        cells: &[u32],
    ) -> Result<Vec<(StoreId, u32, RecordBatch)>> {
        let homes = &self.layout.homes;
        if homes.is_empty() {
            return Ok(vec![(self.next_store()?, 0, batch)]);
        }
        let mut rows: Vec<(StoreId, u32, Vec<u32>)> = Vec::new();
        for (row, &cell) in (0..).zip(cells) {
            match rows.iter_mut().find(|(store, ..)| *store == homes[cell as usize]) {
                Some((.., rows)) => rows.push(row),
                None => rows.push((homes[cell as usize], cell, vec![row])),
            }
        }
        let part = |rows: Vec<u32>| {
            if rows.len() == cells.len() {
                Ok(batch.clone())
            } else {
                take_record_batch(&batch, &UInt32Array::from(rows))
            }
        };
        rows.into_iter().map(|(store, cell, rows)| Ok((store, cell, part(rows)?))).collect()
    }

    /// Each write starts on another store, so small ones spread evenly too.
    fn next_store(&self) -> Result<StoreId> {
        let stores = self.members.stores()?;
        let turn = if self.layout.replicated { 0 } else { self.rows_sent / ROWS_PER_TURN };
        let start = self.layout.id.as_u128() as u32 as usize + self.table.rows.files.len();
        Ok(stores[(start + turn) % stores.len()])
    }

    async fn upload(&mut self, store: StoreId, cell: u32, batch: RecordBatch) -> Result<()> {
        if !self.uploads.contains_key(&store) {
            let started = self.start(store, cell)?;
            self.uploads.insert(store, started);
        }
        let Entry::Occupied(mut upload) = self.uploads.entry(store) else {
            unreachable!("it was just started")
        };
        if upload.get_mut().batches.send(batch).await.is_err() {
            upload.remove().files.await??;
            return Err(error!(Internal, "a datanode ended a write early"));
        }
        Ok(())
    }

    fn start(&self, store: StoreId, cell: u32) -> Result<Upload> {
        let what = self.layout.describe_cell(cell, &self.table.definition.name);
        let member = self.members.nodes[self
            .members
            .serving(&[store], cell.into())
            .ok_or_else(|| self.members.unreachable(&what))?]
        .clone();
        let sort = self
            .layout
            .sort
            .iter()
            .map(|&(id, descending)| (self.position(id), descending))
            .collect();
        let write = Write { store, column_ids: self.layout.columns.clone(), sort };

        let ((batches, received), (complete, completed)) = (mpsc::channel(1), oneshot::channel());
        let (failure, failed) = oneshot::channel();
        let mut failure = Some(failure);
        let rows =
            encode_batches(Arc::clone(&self.schema), received.map(Ok)).filter_map(move |message| {
                match message {
                    Ok(message) => future::ready(Some(message)).left_future(),
                    Err(error) => {
                        failure.take().map(|failure| failure.send(error));
                        future::pending().right_future()
                    }
                }
            });
        let end = stream::once(completed).filter_map(|completed| {
            future::ready(completed.ok().map(|()| FlightData::new().with_app_metadata(END_OF_ROWS)))
        });
        let messages =
            stream::iter([FlightData::new()
                .with_descriptor(FlightDescriptor::new_cmd(ticket::encode(&write)))])
            .chain(rows)
            .chain(end);

        let (mut client, url) = (self.connections.client(&member.url)?, member.url.clone());
        let request = tonic::Request::new(messages);
        let files = SpawnedTask::spawn(async move {
            let replies =
                async { client.do_put(request).await?.into_inner().try_collect::<Vec<_>>().await };
            let replies = tokio::select! {
                Ok(error) = failed => return Err(error),
                replies = replies => replies.map_err(|status| from_datanode(&url, status).context(format!("cannot write {what}")))?,
            };
            replies.iter().map(|reply| ticket::decode(&reply.app_metadata)).collect()
        });
        Ok(Upload { member, batches, complete, files })
    }

    /// Has every other store fetch the file, if the table is replicated.
    async fn with_copies(
        &self,
        holder: &Member,
        Written { cell, info }: Written,
    ) -> Result<Arc<DataFile>> {
        let others = self.members.nodes.iter().unique_by(|node| node.welcome.store);
        let others = others
            .filter(|node| self.layout.replicated && node.welcome.store != holder.welcome.store);
        let copies = others.map(async |node| {
            let copy = CopyFile {
                to: node.welcome.store,
                from_url: holder.url.to_string(),
                file: info.file,
            };
            self.connections
                .call::<()>(&node.url, COPY_FILE, &copy)
                .await
                .map(|()| node.welcome.store)
        });
        let mut stores = try_join_all(copies).await?;
        stores.push(holder.welcome.store);
        Ok(Arc::new(DataFile { cell, stores, source: None, info }))
    }

    fn position(&self, id: u32) -> usize {
        self.layout
            .columns
            .iter()
            .position(|&column| column == id)
            .expect("a layout holds its own keys")
    }
}
