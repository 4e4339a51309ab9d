//! Turns a stream of rows into sorted, durable files, one or more for each cell.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow_flight::FlightData;
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use futures::{Stream, StreamExt, TryStreamExt, future};
use tokio::sync::{Mutex, OwnedMutexGuard, SetOnce};
use tonic::Status;
use wingmate_flight_proto::file::Object;
use wingmate_flight_proto::memory::ProcessMemory;
use wingmate_flight_proto::ticket::{END_OF_ROWS, Write, Written};
use wingmate_flight_proto::transport::decode_batches;
use wingmate_flight_proto::{Result, bail, error};

use super::encode::encode_file;
use super::runs::{Run, Runs};
use super::{Storage, name_of};
use crate::cache::Part;

impl Storage {
    /// Returns once every file is synced. If the stream breaks off, the files so far are deleted.
    pub async fn write(
        self: &Arc<Self>,
        write: Write,
        messages: impl Stream<Item = Result<FlightData, Status>> + Send + 'static,
        memory: &Arc<ProcessMemory>,
    ) -> Result<Vec<Written>> {
        let ended = Arc::new(SetOnce::new());
        let on_end = Arc::clone(&ended);
        let rows = messages.try_take_while(move |message| {
            future::ok(message.app_metadata != END_OF_ROWS || on_end.set(()).is_err())
        });
        let mut runs =
            Runs::new(decode_batches(rows).fuse().boxed(), write.sort.clone(), memory.limit);
        let write = Arc::new(write);
        let mut files = Uncommitted::new(self, &write);
        let pool: Arc<dyn MemoryPool> = memory.task();

        // One run is stored while the next is encoded, and a third arrives.
        let (mut writing, encoder) =
            (VecDeque::<SpawnedTask<Result<Uncommitted>>>::new(), Arc::new(Mutex::new(())));
        loop {
            let held = MemoryConsumer::new("a write").with_can_spill(true).register(&pool);
            let (run, is_last) = runs.next(&held).await?;
            if is_last && !ended.initialized() {
                bail!(Unavailable, "the write was abandoned");
            }
            for earlier in
                Vec::from_iter(writing.drain(..writing.len().saturating_sub(run.is_some().into())))
            {
                files.files.append(&mut earlier.await??.files);
            }
            let Some(run) = run else { return Ok(std::mem::take(&mut files.files)) };
            let turn = Arc::clone(&encoder).lock_owned().await;
            writing.push_back(SpawnedTask::spawn(Arc::clone(self).write_run(
                Arc::clone(&write),
                run,
                turn,
                held,
            )));
        }
    }

    /// Gives up its `turn` once the last cell is encoded.
    async fn write_run(
        self: Arc<Self>,
        write: Arc<Write>,
        run: Run,
        turn: OwnedMutexGuard<()>,
        _held: MemoryReservation,
    ) -> Result<Uncommitted> {
        let failed = |cause| error!(Internal, "cannot write a file: {cause}");
        let mut written = Uncommitted::new(&self, &write);
        let (mut cells, mut turn) =
            (self.cache.compute(move || run.into_cells()).await??, Some(turn));
        while let Some((cell, rows)) = cells.pop_first() {
            let layout = Arc::clone(&write);
            let (info, bytes, segments) =
                self.cache.compute(move || encode_file(rows, &layout)).await?.map_err(failed)?;
            turn.take_if(|_| cells.is_empty());
            let file = info.file.id;
            written.files.push(Written { cell, info });
            self.create(Object { begun: write.begun, file }, bytes).await?;
            for (segment, columns) in segments.into_iter().enumerate() {
                for (&column, encoded) in write.column_ids.iter().zip(columns) {
                    self.cache.insert(
                        file,
                        Part::Column { segment, column: column.into() },
                        encoded,
                    );
                }
            }
        }
        Ok(written)
    }
}

/// Files that no frontend has been told of. Dropping this deletes them.
struct Uncommitted {
    storage: Arc<Storage>,
    begun: u64,
    files: Vec<Written>,
}

impl Uncommitted {
    fn new(storage: &Arc<Storage>, write: &Write) -> Self {
        Self { storage: Arc::clone(storage), begun: write.begun, files: Vec::new() }
    }
}

impl Drop for Uncommitted {
    fn drop(&mut self) {
        for file in self.files.drain(..) {
            let storage = Arc::clone(&self.storage);
            let name = name_of(Object { begun: self.begun, file: file.info.file.id });
            tokio::spawn(async move { storage.store.delete(&name).await });
        }
    }
}
