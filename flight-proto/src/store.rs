//! Objects that are written once and survive a power cut, in a directory or a bucket.

mod bucket;
mod directory;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
pub use bucket::Bucket;
use bytes::Bytes;
use url::Url;

use crate::{Result, error};

/// A folder that every store has, for objects that matter only for a moment.
pub const STAGING: &str = "staging";

#[async_trait]
pub trait Store: std::fmt::Debug + Send + Sync {
    /// Where an object lies, for messages.
    fn locate(&self, name: &str) -> String;

    /// Creates an object, whole and durable. Returns false, and changes nothing, if one of that
    /// name exists, if only from an earlier try of this very call. After `OutcomeUnknown` the
    /// object may exist, now or later.
    async fn create(&self, name: &str, bytes: Bytes) -> Result<bool>;

    /// The object, or a range of it. `None` if it is missing; fewer bytes if it is too short.
    async fn read(&self, name: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>>;

    /// The names in a folder, without the folder's, in no order.
    async fn list(&self, folder: &str) -> Result<Vec<String>>;

    /// Succeeds also if the object is missing.
    async fn delete(&self, name: &str) -> Result<()>;

    /// Removes what writers that were killed have left behind.
    fn tidy(&self) {}

    /// The numbers that name objects in a folder of few, ascending.
    async fn numbers(&self, folder: &str) -> Result<Vec<u64>> {
        Ok(numbers_of(self.list(folder).await?))
    }
}

fn numbers_of(names: Vec<String>) -> Vec<u64> {
    let number = |name: &String| name.strip_suffix(".json").unwrap_or(name).parse().ok();
    let mut numbers = Vec::from_iter(names.iter().filter_map(number));
    numbers.sort_unstable();
    numbers
}

/// What a setting of the form `DIR_OR_URL` names.
pub enum Location {
    Directory(PathBuf),
    Bucket(Bucket),
}

impl Location {
    pub fn parse(text: &str) -> Result<Self> {
        if !text.contains("://") {
            return Ok(Self::Directory(text.into()));
        }
        let url = Url::parse(text)
            .map_err(|cause| error!(Misconfigured, "a location is not a URL: {cause}"))?;
        match url.to_file_path() {
            Ok(path) if url.scheme() == "file" => Ok(Self::Directory(path)),
            _ => Bucket::new(&url).map(Self::Bucket),
        }
    }

    /// Opens the store for writing, and creates its `folders` if need be.
    pub async fn open(self, folders: &[&str]) -> Result<Arc<dyn Store>> {
        Ok(match self {
            Self::Directory(path) => Arc::new(directory::Directory::open(&path, folders)?),
            Self::Bucket(bucket) => Arc::new(bucket.probed().await?),
        })
    }

    /// Opens a store that will only be read.
    pub fn open_existing(self) -> Arc<dyn Store> {
        match self {
            Self::Directory(root) => Arc::new(directory::Directory { root }),
            Self::Bucket(bucket) => Arc::new(bucket),
        }
    }
}
