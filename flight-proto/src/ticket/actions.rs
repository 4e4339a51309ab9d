//! What a node may ask of a datanode by DoAction. Each request names its own reply.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use url::Url;
use uuid::Uuid;

use super::url_text;
use crate::column::Column;
use crate::file::{FileInfo, FileRef, Object, StoreId};
use crate::mount::Mounted;

pub trait Request: Serialize + DeserializeOwned {
    const NAME: &str;
    type Reply: Serialize + DeserializeOwned;
}

macro_rules! requests {
    ($($request:ident -> $reply:ty;)*) => {$(
        impl Request for $request {
            const NAME: &str = stringify!($request);
            type Reply = $reply;
        }
    )*};
}

requests! {
    Hello -> Welcome;
    Committed -> ();
    SharesStore -> bool;
    HasProbe -> bool;
    RefuseClone -> ();
    CopyFile -> ();
    ReadFile -> Bytes;
    CheckFile -> ();
    PutFile -> ();
    Inventory -> Vec<Object>;
    DeleteFiles -> ();
    ListMounted -> Option<Vec<Mounted>>;
    CheckMounted -> ();
    MountedColumns -> Vec<Vec<Column>>;
    DescribeMounted -> Vec<FileInfo>;
    HashMounted -> Vec<u128>;
}

/// A datanode's address, and the store that it served when it was last asked. The address may have
/// passed to another datanode since, so every request names the store that it means.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    #[serde(with = "url_text")]
    pub url: Url,
    pub store: StoreId,
}

/// A point in a catalog's history. A catalog that was put back reaches the same versions again, but
/// in other eras.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mark {
    pub version: u64,
    pub era: u64,
}

/// Introduces a frontend's catalog.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub cluster: Uuid,
    pub mark: Mark,
    /// Marks of other eras that the catalog accounts for, and that stores may therefore forget.
    pub settled: Vec<Mark>,
}

/// Has a store remember how far the catalog got with a commit that names its copies.
#[derive(Serialize, Deserialize)]
pub struct Committed(pub Mark);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub store: StoreId,
    /// Differs for each process, so that two addresses of one datanode are known as such.
    pub process: Uuid,
    pub threads: usize,
    pub memory: u64,
    /// The newest mark that the store was told of, in each era that is not settled.
    pub seen: Vec<Mark>,
    /// It is about to shut down.
    pub leaving: bool,
    /// The copies that it has found to be missing or damaged.
    pub damaged: Vec<Object>,
}

/// Whether another datanode with the same store id finds what this one writes. If not, one of them
/// has a clone.
#[derive(Serialize, Deserialize)]
pub struct SharesStore(pub Node);

#[derive(Serialize, Deserialize)]
pub struct HasProbe(pub Uuid);

/// Has a datanode refuse its store from now on, as a clone of this one's.
#[derive(Serialize, Deserialize)]
pub struct RefuseClone(pub Node);

/// Fetches a file from another datanode, checks it, and stores it as a copy `begun` at some version.
#[derive(Serialize, Deserialize)]
pub struct CopyFile {
    pub from: Node,
    pub source: ReadFile,
    pub begun: u64,
}

/// The bytes of a whole file, once every checksum in it holds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReadFile {
    pub file: FileRef,
    pub begun: u64,
}

impl ReadFile {
    pub fn object(&self) -> Object {
        Object { begun: self.begun, file: self.file.id }
    }
}

/// Fails unless every checksum in a file holds.
#[derive(Serialize, Deserialize)]
pub struct CheckFile(pub ReadFile);

/// Checks a file and stores it.
#[derive(Serialize, Deserialize)]
pub struct PutFile {
    pub copy: ReadFile,
    pub bytes: Bytes,
}

/// Gives the copies that the store should have. It notes those that it lacks, and replies with its others.
#[derive(Serialize, Deserialize)]
pub struct Inventory(pub Vec<Object>);

#[derive(Serialize, Deserialize)]
pub struct DeleteFiles(pub Vec<Object>);

/// The files at or below `MOUNT/path`; `None` if the datanode has no such mount.
#[derive(Serialize, Deserialize)]
pub struct ListMounted(pub String);

/// Fails with a conflict if a file has changed.
#[derive(Serialize, Deserialize)]
pub struct CheckMounted(pub Vec<Mounted>);

/// Each file's own columns.
#[derive(Serialize, Deserialize)]
pub struct MountedColumns(pub Vec<Mounted>);

/// Each file's statistics for a table's columns.
#[derive(Serialize, Deserialize)]
pub struct DescribeMounted {
    pub files: Vec<Mounted>,
    pub columns: Vec<Column>,
}

/// A hash of each file's content.
#[derive(Serialize, Deserialize)]
pub struct HashMounted(pub Vec<Mounted>);
