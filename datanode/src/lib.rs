//! A datanode stores files and runs the tasks that frontends send it. It knows nothing of the catalog.
//!
//! A ticket goes through `service` and `tasks`. `rewrite` puts this crate's operators into its
//! plan: `scan` filters the segments of `files`, and `aggregate` groups them. Files come from
//! `storage` or `mounts`, through the `cache`.

mod aggregate;
mod cache;
mod files;
mod first_rows;
pub mod foreign_footer;
mod mounts;
mod rewrite;
mod scan;
mod service;
mod storage;
mod tasks;
#[cfg(test)]
mod tests;

pub use service::Datanode;
pub use storage::is_whole;
use wingmate_flight_proto::file::StoreId;
use wingmate_flight_proto::{Result, bail};

/// Rows in each batch that an operator returns.
const BATCH_ROWS: usize = 8192;
const SEGMENT_ROWS: usize = 1 << 20;
/// Files asked for at a time, which hides a bucket's latency.
const FILES_AT_ONCE: usize = 16;

fn check_store(storage: &storage::Storage, expected: StoreId) -> Result<()> {
    if expected != storage.identity.id {
        bail!(Unavailable, "it does not serve store {expected}");
    }
    Ok(())
}
