//! Routes rows to their cells, and streams them to the datanodes that will hold them.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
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

use super::{NewFile, Target, serving};
use crate::column::Column;
use crate::layout::Cell;
use crate::ticket::{self, CopyFile, END_OF_ROWS, Node, ReadFile, Write, Written};
use crate::transport::{Connections, encode_batches, from_datanode};
use crate::value::values;
use crate::{Error, Result, bail, error};

/// A table without a layout takes this many rows on one node, and then moves to the next.
const ROWS_PER_TURN: usize = 1 << 16;
/// Rows routed at a time, which bounds the memory that routing a client's huge batch takes.
const ROUTED_ROWS: usize = 1 << 15;
/// Each cell costs a file, so a period that is far too short for its rows is refused.
const MAX_WRITTEN_CELLS: usize = 100_000;
/// A copy is held in memory whole, on both nodes.
const COPIES_AT_ONCE: usize = 2;

pub struct Sender {
    target: Arc<Target>,
    connections: Arc<Connections>,
    local: Option<Node>,
    /// The target's columns, and then the number of each row's cell.
    schema: SchemaRef,
    /// By number: each cell so far, and the position of its node.
    cells: Vec<(Cell, usize)>,
    numbers: HashMap<Cell, u32>,
    uploads: BTreeMap<usize, Upload>,
    rows_sent: usize,
}

/// One DoPut to a datanode. Dropping it abandons the write.
struct Upload {
    /// Holds little, so that a slow datanode slows the source of the rows.
    batches: mpsc::Sender<RecordBatch>,
    complete: oneshot::Sender<()>,
    files: SpawnedTask<Result<Vec<Written>>>,
}

impl Sender {
    pub fn new(target: Arc<Target>, connections: Arc<Connections>, local: Option<Node>) -> Self {
        let cell = Field::new("cell", DataType::UInt32, false);
        let fields = Vec::from_iter(target.columns.iter().map(Column::field).chain([cell]));
        let (cells, numbers, uploads) = Default::default();
        let schema = Arc::new(Schema::new(fields));
        Self { target, connections, local, schema, cells, numbers, uploads, rows_sent: 0 }
    }

    /// `columns` are the target's, and fit it.
    pub async fn send(&mut self, columns: &[ArrayRef]) -> Result<()> {
        for start in (0..columns[0].len()).step_by(ROUTED_ROWS) {
            let rows = ROUTED_ROWS.min(columns[0].len() - start);
            let mut columns = Vec::from_iter(columns.iter().map(|array| array.slice(start, rows)));
            let cells = self.number_cells(&columns)?;
            columns.push(Arc::new(cells.clone()));
            let batch = RecordBatch::try_new(Arc::clone(&self.schema), columns)?;
            for (node, batch) in self.by_node(batch, cells.values())? {
                self.upload(node, batch).await?;
            }
            self.rows_sent += rows;
        }
        Ok(())
    }

    /// Returns once every file is durable on each store that it names.
    pub async fn finish(mut self) -> Result<Vec<NewFile>> {
        let uploads = std::mem::take(&mut self.uploads).into_iter();
        let files = try_join_all(uploads.map(|(node, upload)| self.complete(node, upload))).await?;
        Ok(files.into_iter().flatten().collect())
    }

    fn number_cells(&mut self, columns: &[ArrayRef]) -> Result<UInt32Array> {
        let target = Arc::clone(&self.target);
        let arrays =
            Vec::from_iter(target.layout.key_columns().map(|id| &columns[target.position(id)]));
        if arrays.is_empty() {
            return Ok(vec![self.number(Cell::default())?; columns[0].len()].into());
        }
        let keys = Vec::from_iter(arrays.iter().filter_map(|array| values(array)));
        if let ([keys], None) = (&keys[..], &target.layout.shards)
            && let Some((least, greatest)) = keys.iter().copied().minmax().into_option()
            && let Some(cell) = target.layout.cell_of(&[least])
            && Some(cell) == target.layout.cell_of(&[greatest])
        {
            return Ok(vec![self.number(cell)?; keys.len()].into());
        }
        let (mut key, mut previous) = (Vec::new(), None);
        let mut numbers = Vec::with_capacity(columns[0].len());
        for row in 0..columns[0].len() {
            key.clear();
            key.extend(keys.iter().map(|column| column[row]));
            let cell =
                target.layout.cell_of(&key).ok_or_else(|| self.no_partition(&arrays, row))?;
            let number = match previous {
                Some((same, number)) if same == cell => number,
                _ => self.number(cell)?,
            };
            previous = Some((cell, number));
            numbers.push(number);
        }
        Ok(numbers.into())
    }

    fn number(&mut self, cell: Cell) -> Result<u32> {
        if let Some(&number) = self.numbers.get(&cell) {
            return Ok(number);
        }
        let (target, number) = (&self.target, self.cells.len() as u32);
        if self.cells.len() == MAX_WRITTEN_CELLS {
            bail!(
                Invalid,
                "the rows fall into more than {MAX_WRITTEN_CELLS} partitions and shards"
            );
        }
        let node = target.stores_for(cell).find_map(|store| serving(&target.nodes, store, cell));
        self.cells.push((cell, node.ok_or_else(|| error!(Internal, "a write has no datanode"))?));
        self.numbers.insert(cell, number);
        Ok(number)
    }

    fn no_partition(&self, keys: &[&ArrayRef], row: usize) -> Error {
        let Target { table, columns, layout, .. } = &*self.target;
        let shown = |array: &ArrayRef| {
            ArrayFormatter::try_new(array, &FormatOptions::new().with_null("NULL"))
                .map(|text| text.value(row).to_string())
        };
        let range_columns = layout.ranges.iter().flat_map(|ranges| &ranges.columns);
        let key = range_columns.zip(keys).map(|(&id, array)| {
            let name = &columns[self.target.position(id)].name;
            format!("{name} = {}", shown(array).unwrap_or_default())
        });
        error!(Invalid, "no partition of table {table:?} holds a row with {}", key.format(", "))
    }

    fn by_node(&self, batch: RecordBatch, cells: &[u32]) -> Result<Vec<(usize, RecordBatch)>> {
        if !self.target.layout.is_keyed() {
            return Ok(vec![(self.next_node(), batch)]);
        }
        if let Ok(&cell) = cells.iter().all_equal_value() {
            return Ok(vec![(self.cells[cell as usize].1, batch)]);
        }
        let mut rows = vec![Vec::new(); self.target.nodes.len()];
        for (row, &cell) in (0..).zip(cells) {
            rows[self.cells[cell as usize].1].push(row);
        }
        let part = |rows: Vec<u32>| match rows.len() == cells.len() {
            true => Ok(batch.clone()),
            false => take_record_batch(&batch, &UInt32Array::from(rows)),
        };
        let parts = rows.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty());
        parts.map(|(node, rows)| Ok((node, part(rows)?))).collect()
    }

    fn next_node(&self) -> usize {
        let Target { nodes, turn, layout, .. } = &*self.target;
        let own = nodes.iter().position(|node| Some(node) == self.local.as_ref()).unwrap_or(0);
        let turns =
            turn.filter(|_| !layout.replicated).map(|turn| turn + self.rows_sent / ROWS_PER_TURN);
        (own + turns.unwrap_or(0)) % nodes.len()
    }

    async fn upload(&mut self, node: usize, batch: RecordBatch) -> Result<()> {
        let mut upload = match self.uploads.entry(node) {
            Entry::Occupied(upload) => upload,
            Entry::Vacant(none) => {
                let node = &self.target.nodes[node];
                none.insert_entry(start(&self.target, node, &self.schema, &self.connections)?)
            }
        };
        if upload.get_mut().batches.send(batch).await.is_err() {
            upload.remove().files.await??;
            bail!(Internal, "a datanode ended a write early");
        }
        Ok(())
    }

    async fn complete(&self, node: usize, upload: Upload) -> Result<Vec<NewFile>> {
        let Upload { batches, complete, files } = upload;
        let _ = complete.send(());
        drop(batches);
        let files = files.await??.into_iter().map(|file| self.with_copies(node, file));
        stream::iter(Vec::from_iter(files)).buffered(COPIES_AT_ONCE).try_collect().await
    }

    /// Has further stores fetch the file.
    async fn with_copies(&self, node: usize, Written { cell, info }: Written) -> Result<NewFile> {
        let Target { nodes, begun, copies, layout, .. } = &*self.target;
        let (from, cell) = (&nodes[node], self.cells[cell as usize].0);
        let scattered = Cell::scattered(info.file.id);
        let others = self.target.stores_for(if layout.is_keyed() { cell } else { scattered });
        let others = Vec::from_iter(others.filter(|&store| store != from.store).take(copies - 1));
        let source = ReadFile { file: info.file, begun: *begun };
        let copy = CopyFile { from: from.clone(), source, begun: *begun };
        let holders = others.iter().filter_map(|&store| serving(nodes, store, cell));
        try_join_all(holders.map(|node| self.connections.call(&nodes[node], &copy))).await?;
        Ok(NewFile { cell, stores: [vec![from.store], others].concat(), info })
    }
}

fn start(
    target: &Target,
    node: &Node,
    schema: &SchemaRef,
    connections: &Connections,
) -> Result<Upload> {
    let sort = target.layout.sort.iter().map(|&(id, descending)| (target.position(id), descending));
    let write = Write {
        store: node.store,
        begun: target.begun,
        column_ids: target.columns.iter().map(|column| column.id).collect(),
        key: target.key.clone(),
        sort: sort.collect(),
    };
    let ((batches, received), (complete, completed)) = (mpsc::channel(1), oneshot::channel());
    let (failure, failed) = oneshot::channel();
    let mut failure = Some(failure);
    let rows =
        encode_batches(Arc::clone(schema), received.map(Ok)).filter_map(
            move |message| match message {
                Ok(message) => future::ready(Some(message)).left_future(),
                Err(error) => {
                    failure.take().map(|failure| failure.send(error));
                    future::pending().right_future()
                }
            },
        );
    let end = stream::once(completed).filter_map(|completed| {
        future::ready(completed.ok().map(|()| FlightData::new().with_app_metadata(END_OF_ROWS)))
    });
    let first =
        FlightData::new().with_descriptor(FlightDescriptor::new_cmd(ticket::encode(&write)));
    let request = tonic::Request::new(stream::iter([first]).chain(rows).chain(end));

    let (mut client, url) = (connections.client(&node.url)?, node.url.clone());
    let what = format!("cannot write to table {:?}", target.table);
    let files = SpawnedTask::spawn(async move {
        let replies =
            async { client.do_put(request).await?.into_inner().try_collect::<Vec<_>>().await };
        let replies = tokio::select! {
            Ok(error) = failed => return Err(error),
            replies = replies => replies.map_err(|status| from_datanode(&url, status).context(what))?,
        };
        replies.iter().map(|reply| ticket::decode(&reply.app_metadata)).collect()
    });
    Ok(Upload { batches, complete, files })
}
