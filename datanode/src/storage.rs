//! The data files of a store, and a bounded cache of their encoded columns.

mod format;
mod write;

use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::DataType;
use bytes::Bytes;
pub use format::Footer;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{OptionsBuilder, Weighter};
use tokio::sync::Semaphore;
use uuid::Uuid;
use wingmate_config::Engine;
use wingmate_flight_proto::file::{ColumnId, FileRef};
use wingmate_flight_proto::store::Store;
use wingmate_flight_proto::{Error, Result, error};
use wingmate_kernels::Column;

const FILES: &str = "files";

#[derive(Debug)]
pub struct Storage {
    pub store: Store,
    /// Entries enter on probation and stay only if used again, so a large scan does not flush it.
    cache: Cache<Key, Entry, ByMemory>,
    /// Keeps encoding and decoding, which run off the query threads, to as many cores as those.
    cores: Arc<Semaphore>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Key {
    Footer(Uuid),
    Column { file: Uuid, segment: usize, column: ColumnId },
}

#[derive(Clone, Debug)]
enum Entry {
    Footer(Arc<Footer>),
    Column(Arc<Column>),
}

#[derive(Clone)]
struct ByMemory;

impl Weighter<Key, Entry> for ByMemory {
    fn weight(&self, _: &Key, entry: &Entry) -> u64 {
        match entry {
            Entry::Footer(footer) => footer.bytes() as u64,
            Entry::Column(column) => column.bytes() as u64,
        }
    }
}

fn name_of(file: Uuid) -> String {
    format!("{FILES}/{file}.parquet")
}

impl Storage {
    pub fn open(data: &Path, engine: &Engine) -> Result<Self> {
        const TYPICAL_ENTRY_BYTES: u64 = 256 << 10;
        let capacity = engine.cache.as_u64();
        // One shard, because an entry must fit its shard and may be many megabytes.
        let options = OptionsBuilder::new()
            .shards(1)
            .weight_capacity(capacity)
            .estimated_items_capacity((capacity / TYPICAL_ENTRY_BYTES).clamp(64, 1 << 20) as usize)
            .build()
            .map_err(|cause| error!(Misconfigured, "--cache: {cause}"))?;
        let cache =
            Cache::with_options(options, ByMemory, Default::default(), DefaultLifecycle::default());
        Ok(Self {
            store: Store::open(data, &[FILES])?,
            cache,
            cores: Arc::new(Semaphore::new(engine.threads.get())),
        })
    }

    /// The bytes in the cache, and its capacity.
    pub fn cache_usage(&self) -> (u64, u64) {
        (self.cache.weight(), self.cache.capacity())
    }

    pub async fn footer(&self, file: &FileRef) -> Result<Arc<Footer>> {
        let read = async {
            let bytes = self
                .store
                .read_range(&name_of(file.id), file.bytes - file.footer_bytes..file.bytes)
                .await?;
            let footer = Footer::decode(file, &bytes).map_err(|cause| self.damaged(file, cause))?;
            Ok::<_, Error>(Entry::Footer(Arc::new(footer)))
        };
        match self.cache.get_or_insert_async(&Key::Footer(file.id), read).await? {
            Entry::Footer(footer) => Ok(footer),
            Entry::Column(_) => unreachable!("a footer's key holds a footer"),
        }
    }

    pub async fn column(
        &self,
        file: &FileRef,
        footer: &Arc<Footer>,
        segment: usize,
        id: ColumnId,
        data_type: &DataType,
    ) -> Result<Arc<Column>> {
        let read = async {
            let chunk = footer.segments[segment]
                .chunk(id)
                .ok_or_else(|| self.damaged(file, format!("it has no column {id}")))?;
            let bytes = self.store.read_range(&name_of(file.id), chunk.start..chunk.end).await?;
            let (footer, data_type) = (Arc::clone(footer), data_type.clone());
            let decode = move || {
                Ok::<_, format::Damage>(Column::encode(
                    &footer.decode_column(segment, id, bytes, &data_type)?,
                )?)
            };
            let column = self.compute(decode).await?.map_err(|cause| self.damaged(file, cause))?;
            Ok::<_, Error>(Entry::Column(Arc::new(column)))
        };
        match self
            .cache
            .get_or_insert_async(&Key::Column { file: file.id, segment, column: id }, read)
            .await?
        {
            Entry::Column(column) => Ok(column),
            Entry::Footer(_) => unreachable!("a column's key holds a column"),
        }
    }

    pub async fn read_whole(&self, file: &FileRef) -> Result<Bytes> {
        self.store.read_range(&name_of(file.id), 0..file.bytes).await
    }

    /// Stores another store's file, once every checksum in it holds.
    pub async fn put_copy(&self, file: &FileRef, bytes: Bytes) -> Result<()> {
        format::verify(file, &bytes).map_err(|cause| {
            error!(Corrupt, "the source's {} is damaged: {cause}", name_of(file.id))
        })?;
        self.store.create(&name_of(file.id), bytes).await.map(drop)
    }

    async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let core = Arc::clone(&self.cores).acquire_owned().await;
        Ok(tokio::task::spawn_blocking(move || (work(), core).0).await?)
    }

    fn damaged(&self, file: &FileRef, cause: impl std::fmt::Display) -> Error {
        error!(Corrupt, "{} is damaged: {cause}", self.store.locate(&name_of(file.id)))
    }
}
