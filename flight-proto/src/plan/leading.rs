//! Tells a scan that only the first few rows of each group are wanted.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use serde::{Deserialize, Serialize};

use super::{Node, Operator};

/// It may drop any row that `rows` others with the same `keys` come before, by `column`.
/// Above anything but a scan it drops none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Leading {
    pub keys: Vec<usize>,
    pub column: usize,
    pub descending: bool,
    pub nulls_first: bool,
    pub rows: usize,
}

impl Leading {
    /// Each row that leads for a while costs time in proportion to `rows`.
    pub const MAX_ROWS: usize = 256;

    pub fn fits(&self, input: &Schema) -> bool {
        (1..=Self::MAX_ROWS).contains(&self.rows)
            && self.keys.iter().chain([&self.column]).all(|&column| column < input.fields().len())
    }
}

impl Operator for Leading {
    const NAME: &str = "Leading";

    fn execute(
        node: &Node<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        node.inputs[0].execute(partition, context)
    }
}
