//! A directory of objects that are written once and survive a power cut.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use object_store::local::LocalFileSystem;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use uuid::Uuid;

use crate::{Error, Result, bail, error};

#[derive(Debug)]
pub struct Store {
    objects: LocalFileSystem,
    root: PathBuf,
}

const STAGING: &str = "staging";

impl Store {
    /// Opens the directory, creating it and its `folders` if need be.
    pub fn open(root: &Path, folders: &[&str]) -> Result<Self> {
        if root.to_string_lossy().contains("://") {
            bail!(Unsupported, "{} is a URL, and only directories are supported", root.display());
        }
        let create = || {
            let root = std::path::absolute(root)?;
            let new_folders = root.ancestors().take_while(|folder| !folder.exists()).count();
            for folder in folders.iter().chain(&[STAGING]) {
                std::fs::create_dir_all(root.join(folder))?;
            }
            sweep(&root.join(STAGING))?;
            root.ancestors().take(new_folders + 1).try_for_each(sync)?;
            Ok::<_, std::io::Error>(Self {
                objects: LocalFileSystem::new_with_prefix(&root)?,
                root,
            })
        };
        create().map_err(|cause| error!(Misconfigured, "cannot open {}: {cause}", root.display()))
    }

    /// Where an object lies, for messages.
    pub fn locate(&self, name: &str) -> String {
        self.root.join(name).display().to_string()
    }

    /// Creates an object, whole and synced. Returns false, and changes nothing, if it exists.
    /// After an error the object may or may not exist.
    pub async fn create(&self, name: &str, bytes: Bytes) -> Result<bool> {
        // `object_store` never syncs. Syncing under another name first means that the real name
        // never points at a torn file.
        let staged = format!("{STAGING}/{}", Uuid::new_v4());
        let created = async {
            self.objects
                .put_opts(&staged.as_str().into(), bytes.into(), PutMode::Create.into())
                .await?;
            self.sync(&staged).await?;
            self.objects.copy_if_not_exists(&staged.as_str().into(), &name.into()).await?;
            self.sync_folder_of(name).await
        }
        .await;
        // A staged file that stays behind only wastes space.
        let _ = self.objects.delete(&staged.into()).await;
        match created {
            Ok(()) => Ok(true),
            // Whoever made it may not have synced it yet.
            Err(object_store::Error::AlreadyExists { .. }) => self
                .sync_folder_of(name)
                .await
                .map(|()| false)
                .map_err(|cause| self.failure("sync", name, cause)),
            Err(cause) => Err(self.failure("write", name, cause)),
        }
    }

    /// Whether an object exists. This is asked before every query, so it skips the thread pool.
    pub fn exists(&self, name: &str) -> Result<bool> {
        self.root
            .join(name)
            .try_exists()
            .map_err(|cause| error!(Unavailable, "cannot read {}: {cause}", self.locate(name)))
    }

    pub async fn read(&self, name: &str) -> Result<Option<Bytes>> {
        match async { self.objects.get(&name.into()).await?.bytes().await }.await {
            Ok(bytes) => Ok(Some(bytes)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(cause) => Err(self.failure("read", name, cause)),
        }
    }

    /// Reads part of an object that must exist and be long enough.
    pub async fn read_range(&self, name: &str, range: Range<u64>) -> Result<Bytes> {
        let read = self.objects.get_range(&name.into(), range).await;
        read.map_err(|cause| {
            error!(Corrupt, "{} is missing or damaged: {cause}", self.locate(name))
        })
    }

    /// The names of the objects in a folder, in no order.
    pub async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let listing = self.objects.list_with_delimiter(Some(&folder.into())).await;
        let objects = listing.map_err(|cause| self.failure("list", folder, cause))?.objects;
        Ok(objects.into_iter().map(|object| object.location.to_string()).collect())
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        self.objects.delete(&name.into()).await.map_err(|cause| self.failure("delete", name, cause))
    }

    async fn sync_folder_of(&self, name: &str) -> object_store::Result<()> {
        self.sync(name.rsplit_once('/').map_or("", |(folder, _)| folder)).await
    }

    async fn sync(&self, name: &str) -> object_store::Result<()> {
        let path = self.root.join(name);
        let synced = tokio::task::spawn_blocking(move || sync(&path)).await?;
        synced.map_err(|cause| object_store::Error::Generic {
            store: "directory",
            source: cause.into(),
        })
    }

    fn failure(&self, verb: &str, name: &str, cause: object_store::Error) -> Error {
        let mut causes =
            std::iter::successors(Some(&cause as &dyn std::error::Error), |cause| cause.source());
        let full = causes.any(|cause| {
            cause
                .downcast_ref::<std::io::Error>()
                .is_some_and(|io| io.kind() == ErrorKind::StorageFull)
        });
        let failure = error!(Unavailable, "cannot {verb} {}: {cause}", self.locate(name));
        if full { Error { kind: crate::Kind::Exhausted, ..failure } } else { failure }
    }
}

fn sync(path: &Path) -> std::io::Result<()> {
    std::fs::File::open(path)?.sync_all()
}

/// Deletes what a killed process left staged. A newer file may be another process's, still in use.
fn sweep(staging: &Path) -> std::io::Result<()> {
    for entry in std::fs::read_dir(staging)?.flatten() {
        let age = entry
            .metadata()
            .and_then(|file| file.modified())
            .ok()
            .and_then(|time| time.elapsed().ok());
        if age > Some(Duration::from_secs(3600)) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
    Ok(())
}
