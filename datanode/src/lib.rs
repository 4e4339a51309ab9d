//! A datanode stores files and runs the tasks that frontends send it. It knows nothing of the catalog.
//!
//! A ticket goes through `service` and `tasks`. `rewrite` puts this crate's operators into its
//! plan: `scan` filters the segments that `storage` caches, and `aggregate` groups them.

mod aggregate;
mod identity;
mod rewrite;
mod scan;
mod service;
mod storage;
mod tasks;
#[cfg(test)]
mod tests;

pub use service::Datanode;

/// Rows in each batch that an operator returns.
const BATCH_ROWS: usize = 8192;
