//! Finds the groups with the greatest count, sum or maximum, or the least minimum, without shuffling all groups.
//!
//! Each datanode holds its partial states back. It *nominates* the greatest few, and states how much
//! any group can have among the others. All datanodes hear all nominees, whose totals are then known
//! from below and above. If enough of them surely beat what a group that nobody nominated can reach,
//! only the *contenders* go on to the shuffle. If not, every group does, so the answer is exact.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use serde::{Deserialize, Serialize};

use super::{Node, Operator};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ranking {
    /// Pairs the two operators within a query.
    pub id: usize,
    /// The states' first columns.
    pub keys: usize,
    /// The column of the states that ranks groups.
    pub amount: usize,
    pub by: Amount,
    pub nulls_first: bool,
    /// The groups that are wanted.
    pub groups: usize,
}

/// How a group's amount follows from those of its states.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Amount {
    Sum,
    Max,
    /// Negated, it ranks as a maximum does.
    Min,
}

/// Holds the partial states that it reads, and returns the nominees.
#[derive(Debug)]
pub struct Nominate(pub Ranking);

/// Reads every datanode's nominees, and returns this one's states of the contenders.
#[derive(Debug)]
pub struct Contenders(pub Ranking);

impl Nominate {
    pub fn over(self, states: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        let (schema, partitions) =
            (self.schema(&states.schema()), states.output_partitioning().partition_count());
        Node::plan(self, vec![states], schema, partitions)
    }

    /// A row without an `amount` is no nominee: its `excess` is what any group may have unseen.
    /// A nominee's is what it has beyond its part of that.
    fn schema(&self, states: &Schema) -> SchemaRef {
        let keys = states
            .fields()
            .iter()
            .take(self.0.keys)
            .map(|key| Field::clone(key).with_nullable(true));
        let amounts = ["amount", "excess"].map(|name| Field::new(name, DataType::Float64, true));
        Arc::new(Schema::new(Vec::from_iter(keys.chain(amounts))))
    }
}

impl Operator for Nominate {
    const NAME: &str = "Nominate";
}

impl Operator for Contenders {
    const NAME: &str = "Contenders";
}
