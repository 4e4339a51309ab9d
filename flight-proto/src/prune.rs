//! The one pruner. A filter becomes a [`Condition`] on the values of single columns, which is
//! tested against the bounds of partitions, files and segments, hashed to find shards, and
//! translated to codes for blocks and rows.

mod condition;
mod value_set;

pub use condition::{Condition, Extent};
pub use value_set::ValueSet;
