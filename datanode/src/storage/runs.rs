//! Cuts a stream of rows into runs, and sorts each into its cells.
//!
//! Rows stay in the small batches that they came in: touching fresh memory costs more than encoding
//! does. For the same reason, rows that come in order are not held longer than a segment needs.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{SortOptions, interleave_record_batch};
use arrow::datatypes::{Schema, UInt32Type};
use arrow::row::{OwnedRow, RowConverter, Rows, SortField};
use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::transport::batch_bytes;

use crate::{BATCH_ROWS, SEGMENT_ROWS};

/// Rows are sorted in runs of this size: large enough for full segments of a wide table.
const RUN_BYTES: usize = 256 << 20;
const RUN_ROWS: usize = 4 * SEGMENT_ROWS;
/// A run is this large even when memory is short, so that its files are not tiny.
const MIN_RUN_BYTES: usize = 4 << 20;
/// After this many rows in order, a cell that has ended is not expected again.
const MIN_ORDERED_ROWS: usize = SEGMENT_ROWS / 8;
/// Sorting and encoding a run take this many times its size.
const RUN_COPIES: usize = 3;
const SORT_BYTES_PER_ROW: usize = 48;

/// Of batches whose last column numbers each row's cell.
pub struct Runs {
    batches: BoxStream<'static, Result<RecordBatch>>,
    /// Rows that were read for the next run.
    carried: Option<RecordBatch>,
    /// Each column to sort by, and whether it descends.
    sort: Vec<(usize, bool)>,
    max_bytes: usize,
}

pub struct Run {
    batches: Vec<RecordBatch>,
    order: Order,
    /// The last row's key, unless some row was out of order.
    last: Option<OwnedRow>,
}

/// By cell, and then by the layout's order.
struct Order {
    columns: Vec<usize>,
    converter: RowConverter,
}

impl Runs {
    pub fn new(
        batches: BoxStream<'static, Result<RecordBatch>>,
        sort: Vec<(usize, bool)>,
        memory: usize,
    ) -> Self {
        Self { batches, carried: None, sort, max_bytes: RUN_BYTES.min(memory / 16) }
    }

    /// The next run, and whether the stream has ended.
    pub async fn next(&mut self, held: &MemoryReservation) -> Result<(Option<Run>, bool)> {
        let (mut run, mut bytes, mut rows) = (None::<Run>, 0, 0);
        while rows < RUN_ROWS
            && (bytes < MIN_RUN_BYTES
                || (bytes < self.max_bytes
                    && held.try_resize(RUN_COPIES * bytes + SORT_BYTES_PER_ROW * rows).is_ok()))
        {
            let Some(batch) = self.next_batch().await? else { return Ok((run, true)) };
            let taken = run.as_ref().map_or(batch.num_rows(), |run| run.wanted_of(&batch, rows));
            let (batch, rest) =
                (batch.slice(0, taken), batch.slice(taken, batch.num_rows() - taken));
            (bytes, rows) = (bytes + batch_bytes(&batch), rows + taken);
            match &mut run {
                Some(run) => run.push(batch)?,
                None => run.insert(Run::new(batch.schema_ref(), &self.sort)?).push(batch)?,
            }
            if rest.num_rows() > 0 {
                self.carried = Some(rest);
                break;
            }
        }
        Ok((run, false))
    }

    async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let mut batch = self.carried.take();
        while batch.as_ref().is_none_or(|batch| batch.num_rows() == 0) {
            let Some(next) = self.batches.try_next().await? else { return Ok(None) };
            batch = Some(next);
        }
        Ok(batch)
    }
}

impl Run {
    fn new(schema: &Schema, sort: &[(usize, bool)]) -> Result<Self> {
        let keys = [&[(schema.fields().len() - 1, false)], sort].concat();
        let fields = keys.iter().map(|&(column, descending)| {
            let options = SortOptions { descending, nulls_first: !descending };
            SortField::new_with_options(schema.field(column).data_type().clone(), options)
        });
        let converter = RowConverter::new(fields.collect())?;
        let order = Order { columns: keys.iter().map(|key| key.0).collect(), converter };
        Ok(Self { batches: Vec::new(), order, last: None })
    }

    /// How many rows of `batch` to add to the `rows` so far.
    fn wanted_of(&self, batch: &RecordBatch, rows: usize) -> usize {
        match self.batches.last().and_then(|last| cells(last).last()) {
            Some(cell) if self.last.is_some() && rows >= MIN_ORDERED_ROWS => {
                let (cells, room) = (cells(batch), SEGMENT_ROWS.saturating_sub(rows));
                cells
                    .iter()
                    .take(room)
                    .position(|other| other > cell)
                    .unwrap_or(room.min(cells.len()))
            }
            _ => batch.num_rows(),
        }
    }

    fn push(&mut self, batch: RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        if self.batches.is_empty() || self.last.is_some() {
            let keys = self.order.keys(&batch)?;
            let follows = self.last.as_ref().is_none_or(|last| last.row() <= keys.row(0));
            self.last =
                (follows && keys.iter().is_sorted()).then(|| keys.row(keys.num_rows() - 1).owned());
        }
        self.batches.push(batch);
        Ok(())
    }

    /// Each cell's rows in file order, without the column that names the cell.
    pub fn into_cells(self) -> Result<BTreeMap<u32, Vec<RecordBatch>>> {
        let mut by_cell = BTreeMap::<_, Vec<_>>::new();
        for batch in if self.last.is_some() { self.batches } else { self.sorted()? } {
            let (mut rows, mut start) = (batch.clone(), 0);
            rows.remove_column(batch.num_columns() - 1);
            for cell in cells(&batch).chunk_by(PartialEq::eq) {
                by_cell.entry(cell[0]).or_default().push(rows.slice(start, cell.len()));
                start += cell.len();
            }
        }
        Ok(by_cell)
    }

    fn sorted(self) -> Result<Vec<RecordBatch>> {
        let keys =
            self.batches.iter().map(|batch| self.order.keys(batch)).collect::<Result<Vec<_>>>()?;
        let rows = keys.iter().zip(0u32..).flat_map(|(keys, batch)| {
            keys.iter().zip(0u32..).map(move |(key, row)| (key.data(), batch, row))
        });
        let mut order = Vec::with_capacity(keys.iter().map(Rows::num_rows).sum());
        order.extend(rows);
        order.sort_unstable();
        let batches = Vec::from_iter(&self.batches);
        let pieces = order.chunks(BATCH_ROWS).map(|piece| {
            let rows = piece.iter().map(|&(_, batch, row)| (batch as usize, row as usize));
            Ok(interleave_record_batch(&batches, &Vec::from_iter(rows))?)
        });
        pieces.collect()
    }
}

impl Order {
    fn keys(&self, batch: &RecordBatch) -> Result<Rows> {
        let columns = self.columns.iter().map(|&column| Arc::clone(batch.column(column)));
        Ok(self.converter.convert_columns(&Vec::from_iter(columns))?)
    }
}

fn cells(batch: &RecordBatch) -> &[u32] {
    batch.column(batch.num_columns() - 1).as_primitive::<UInt32Type>().values()
}
