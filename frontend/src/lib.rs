//! The frontend serves clients, keeps the catalog and plans queries. It never opens a data file.
//!
//! A statement arrives at `service` and is parsed by `sql`. A query is then planned and pruned in
//! `plan`, divided among the datanodes in `place`, and started by `run`. Rows go through `write`
//! and are committed to the `catalog`.

mod catalog;
mod cluster;
mod define;
mod explain;
mod frontend;
mod place;
mod plan;
mod query;
mod run;
mod service;
mod sql;
mod write;

pub use frontend::Frontend;
pub use sql::{returns_rows, split_script, table_name};
pub use write::SOURCE_KEY;
