//! A store in a directory. `object_store`'s own never syncs, so this one uses the file system.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::task::spawn_blocking;
use uuid::Uuid;

use super::{STAGING, Store, numbers_of};
use crate::{Error, Kind, Result, error};

#[derive(Debug)]
pub struct Directory {
    pub root: PathBuf,
}

/// Closed to other users. The group is let in for the `fsGroup` of Kubernetes.
const FOLDER_MODE: u32 = 0o770;

impl Directory {
    pub fn open(root: &Path, folders: &[&str]) -> Result<Self> {
        let create = || {
            let root = std::path::absolute(root)?;
            let new_folders = root.ancestors().take_while(|folder| !folder.exists()).count();
            for folder in folders.iter().chain(&[STAGING]) {
                DirBuilder::new().recursive(true).mode(FOLDER_MODE).create(root.join(folder))?;
            }
            sweep(&root.join(STAGING))?;
            root.ancestors().take(new_folders + 1).try_for_each(sync)?;
            io::Result::Ok(Self { root })
        };
        create().map_err(|cause| error!(Misconfigured, "cannot open {}: {cause}", root.display()))
    }
}

#[async_trait]
impl Store for Directory {
    fn locate(&self, name: &str) -> String {
        self.root.join(name).display().to_string()
    }

    /// Syncing under another name first means that the real name never points at a torn file.
    /// An empty one cannot be torn, and is spared that sync.
    async fn create(&self, name: &str, bytes: Bytes) -> Result<bool> {
        let staged = self.root.join(STAGING).join(Uuid::new_v4().to_string());
        let path = self.root.join(name);
        let create = move || {
            let linked = if bytes.is_empty() {
                File::create_new(&path).map(drop)
            } else {
                let linked = File::create_new(&staged).and_then(|mut file| {
                    file.write_all(&bytes)?;
                    file.sync_data()?;
                    fs::hard_link(&staged, &path)
                });
                // A staged file that stays behind only wastes space.
                let _ = fs::remove_file(&staged);
                linked
            };
            let created = match linked {
                Ok(()) => true,
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => false,
                Err(cause) => return Err(failure("write", &path, cause)),
            };
            // If another process took the name, it may not have synced it yet.
            sync(path.parent().unwrap_or(&path)).map(|()| created).map_err(|cause| Error {
                kind: Kind::OutcomeUnknown,
                ..failure("sync", &path, cause)
            })
        };
        spawn_blocking(create).await?
    }

    async fn read(&self, name: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        // Every query asks for a log entry that is not there, so that skips the thread pool.
        let path = self.root.join(name);
        let mut file = match File::open(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(|cause| failure("read", &path, cause))?,
        };
        let read = move || {
            let length = file.metadata()?.len();
            let Range { start, end } = range.unwrap_or(0..length);
            let wanted = end.min(length).saturating_sub(start);
            let mut bytes = Vec::with_capacity(wanted as usize);
            file.seek(SeekFrom::Start(start))?;
            file.take(wanted).read_to_end(&mut bytes).map(|_| Some(bytes.into()))
        };
        spawn_blocking(read).await?.map_err(|cause| failure("read", &path, cause))
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let path = self.root.join(folder);
        spawn_blocking(move || names_in(&path)).await?
    }

    async fn delete(&self, name: &str) -> Result<()> {
        let path = self.root.join(name);
        let delete = move || match fs::remove_file(&path) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(failure("delete", &path, cause))
            }
            _ => Ok(()),
        };
        spawn_blocking(delete).await?
    }

    fn tidy(&self) {
        let _ = sweep(&self.root.join(STAGING));
    }

    /// Every query asks this too.
    async fn numbers(&self, folder: &str) -> Result<Vec<u64>> {
        names_in(&self.root.join(folder)).map(numbers_of)
    }
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| entry.map(name)).collect())
        .map_err(|cause| failure("list", folder, cause))
}

fn failure(verb: &str, path: &Path, cause: io::Error) -> Error {
    let kind = match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            Kind::Exhausted
        }
        _ => Kind::Unavailable,
    };
    Error { kind, message: format!("cannot {verb} {}: {cause}", path.display()) }
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Deletes what a killed process left staged. A newer file may be another process's, still in use.
fn sweep(staging: &Path) -> io::Result<()> {
    for entry in fs::read_dir(staging)?.flatten() {
        let modified = entry.metadata().and_then(|file| file.modified());
        if modified.ok().and_then(|time| time.elapsed().ok()) > Some(Duration::from_secs(3600)) {
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}
