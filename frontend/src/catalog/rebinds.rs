//! The latest prepared statements whose values were bound on another frontend than before.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

const MAX_REBINDS: usize = 1024;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Rebind {
    version: u64,
    statement: u64,
    frontend: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rebinds(Arc<VecDeque<Rebind>>);

impl Rebinds {
    /// The frontend that a statement last moved to.
    pub fn frontend(&self, statement: u64) -> Option<u64> {
        self.0.iter().rfind(|rebind| rebind.statement == statement).map(|rebind| rebind.frontend)
    }

    /// Whether none that came after this version is forgotten.
    pub fn are_known_since(&self, version: u64) -> bool {
        self.0.len() < MAX_REBINDS || self.0[0].version <= version
    }

    pub(super) fn insert(&mut self, version: u64, statement: u64, frontend: u64) {
        let rebinds = Arc::make_mut(&mut self.0);
        if rebinds.len() == MAX_REBINDS {
            rebinds.pop_front();
        }
        rebinds.push_back(Rebind { version, statement, frontend });
    }
}
