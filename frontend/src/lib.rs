//! The frontend serves clients, keeps the catalog and plans queries. It never opens a data file.
//!
//! A call arrives at `service` and becomes a `session`; its statement is parsed by `sql`. A `query`
//! is planned and pruned in `plan`, divided among the datanodes in `place`, and started by `run`.
//! Other statements go to `execute`: tables are checked by `define`, rows go through `write`, and
//! both are committed to the `catalog`. In the background, `maintain` compacts, repairs and
//! collects files.

mod activity;
mod auth;
pub mod backup;
mod catalog;
mod cluster;
mod define;
mod execute;
mod explain;
mod external;
mod frontend;
#[cfg(test)]
mod fuzz;
mod idempotency;
mod maintain;
mod place;
mod plan;
mod query;
mod run;
mod service;
mod session;
mod sql;
mod system;
mod together;
mod write;

pub use auth::{hash_password, random_text};
pub use frontend::Frontend;
pub use idempotency::IDEMPOTENCY_OPTION;
pub use sql::{returns_rows, split_script, table_name};
pub use write::SOURCE_KEY;
