//! The data files of a store.

mod encode;
mod format;
mod identity;
mod runs;
mod write;

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::DataType;
use bytes::Bytes;
pub use format::{Bloom, ChunkBytes, Footer};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use wingmate_flight_proto::file::{ColumnId, FileRef, Object};
use wingmate_flight_proto::store::{Location, Store};
use wingmate_flight_proto::ticket::ReadFile;
use wingmate_flight_proto::{Error, Kind, Result, error};
use wingmate_kernels::Column;

use crate::cache::{Cache, Part};

const FILES: &str = "files";
/// The frontend hears of no more than this at a time, and of the rest as it mends those.
const MAX_REPORTED_DAMAGE: usize = 10_000;

#[derive(Debug)]
pub struct Storage {
    pub identity: identity::Identity,
    store: Arc<dyn Store>,
    cache: Arc<Cache>,
    damaged: Mutex<BTreeSet<Object>>,
}

fn name_of(Object { begun, file }: Object) -> String {
    format!("{FILES}/{begun}-{file}.parquet")
}

fn object_named(name: &str) -> Option<Object> {
    let (begun, file) = name.strip_suffix(".parquet")?.split_once('-')?;
    Some(Object { begun: begun.parse().ok()?, file: file.parse().ok()? })
}

async fn objects(store: &dyn Store) -> Result<impl Iterator<Item = Object> + use<>> {
    Ok(store.list(FILES).await?.into_iter().filter_map(|name| object_named(&name)))
}

/// Whether these are the file's bytes, by every checksum in it.
pub fn is_whole(file: &FileRef, bytes: &[u8]) -> bool {
    format::verify(file, bytes).is_ok()
}

impl Storage {
    pub async fn open(location: &str, cache: Arc<Cache>) -> Result<Self> {
        let store = Location::parse(location)?.open(&[FILES, identity::SEEN]).await?;
        let has_files = objects(&*store).await?.next().is_some();
        let identity = identity::Identity::open(Arc::clone(&store), has_files).await?;
        Ok(Self { identity, store, cache, damaged: Mutex::default() })
    }

    pub async fn footer(&self, copy: &ReadFile) -> Result<Arc<Footer>> {
        let file = &copy.file;
        let read = async {
            let bytes = self.read(copy, file.footer()).await?;
            Footer::decode(file, &bytes).map_err(|cause| self.damaged(copy, cause))
        };
        self.cache.get(file.id, Part::Footer, read).await
    }

    /// `None` if the file is older than the column.
    pub async fn column(
        &self,
        copy: &ReadFile,
        footer: &Arc<Footer>,
        segment: usize,
        id: ColumnId,
        data_type: &DataType,
    ) -> Result<Option<Arc<Column>>> {
        let Some(chunk) = footer.segments[segment].chunk(id) else { return Ok(None) };
        let read = async {
            let bytes = self.read(copy, chunk.values.range()).await?;
            let (footer, data_type) = (Arc::clone(footer), data_type.clone());
            let decode = move || footer.decode_column(segment, id, bytes, &data_type);
            self.cache.compute(decode).await?.map_err(|cause| self.damaged(copy, cause))
        };
        let part = Part::Column { segment, column: id.into() };
        self.cache.get(copy.file.id, part, read).await.map(Some)
    }

    pub async fn bloom(
        &self,
        copy: &ReadFile,
        footer: &Footer,
        segment: usize,
        id: ColumnId,
    ) -> Result<Option<Arc<Bloom>>> {
        let span = footer.segments[segment].chunk(id).and_then(|chunk| chunk.bloom);
        let Some(span) = span else { return Ok(None) };
        let read = async {
            let bytes = self.read(copy, span.range()).await?;
            Bloom::decode(span, &bytes).map_err(|cause| self.damaged(copy, cause))
        };
        self.cache
            .get(copy.file.id, Part::Bloom { segment, column: id.into() }, read)
            .await
            .map(Some)
    }

    /// The whole file, once every checksum in it holds.
    pub async fn read_whole(&self, copy: &ReadFile) -> Result<Bytes> {
        let bytes = self.read(copy, 0..copy.file.bytes).await?;
        format::verify(&copy.file, &bytes).map_err(|cause| self.damaged(copy, cause))?;
        Ok(bytes)
    }

    /// Stores a file from elsewhere, once every checksum in it holds.
    pub async fn put(&self, copy: &ReadFile, bytes: Bytes) -> Result<()> {
        format::verify(&copy.file, &bytes)
            .map_err(|cause| error!(Corrupt, "file {} is damaged: {cause}", copy.file.id))?;
        self.create(copy.object(), bytes).await
    }

    /// Notes which of the `expected` copies are missing, and returns the copies that are not expected.
    pub async fn inventory(&self, expected: Vec<Object>) -> Result<Vec<Object>> {
        let mut missing = HashSet::<_>::from_iter(expected);
        self.damaged.lock().retain(|object| missing.contains(object));
        self.store.tidy();
        let others =
            objects(&*self.store).await?.filter(|object| !missing.remove(object)).collect();
        self.damaged.lock().extend(missing);
        Ok(others)
    }

    pub async fn delete(&self, objects: Vec<Object>) -> Result<()> {
        let files = HashSet::<_>::from_iter(objects.iter().map(|object| object.file));
        self.cache.forget(|file| files.contains(file));
        let delete = |object| async move { self.store.delete(&name_of(object)).await };
        stream::iter(objects).map(delete).buffer_unordered(8).try_collect().await
    }

    pub fn damaged_copies(&self) -> Vec<Object> {
        self.damaged.lock().iter().take(MAX_REPORTED_DAMAGE).copied().collect()
    }

    async fn create(&self, object: Object, bytes: Bytes) -> Result<()> {
        match self.store.create(&name_of(object), bytes).await {
            // No commit names the file yet, so it does not matter whether it is there.
            Err(error) if error.kind == Kind::OutcomeUnknown => {
                Err(Error { kind: Kind::Unavailable, ..error })
            }
            created => created.map(drop),
        }
    }

    async fn read(&self, copy: &ReadFile, range: Range<u64>) -> Result<Bytes> {
        let bytes = self.store.read(&name_of(copy.object()), Some(range)).await?;
        bytes.ok_or_else(|| self.damaged(copy, "it is missing"))
    }

    fn damaged(&self, copy: &ReadFile, cause: impl std::fmt::Display) -> Error {
        self.damaged.lock().insert(copy.object());
        error!(Corrupt, "{} is damaged: {cause}", self.store.locate(&name_of(copy.object())))
    }
}
