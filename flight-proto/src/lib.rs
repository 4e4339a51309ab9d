//! What the frontend and the datanodes must agree on.

pub mod error;
pub mod file;
pub mod memory;
pub mod plan;
pub mod prune;
pub mod semantics;
pub mod sketch;
pub mod store;
pub mod ticket;
pub mod transport;
pub mod value;

pub use error::{Error, Kind, Result};
