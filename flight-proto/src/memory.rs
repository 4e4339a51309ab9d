//! Counts the working memory of one task, and keeps its shuffles from piling up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::{MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnv;

/// DataFusion holds back a shuffle's input only while *every* reader is behind. With skewed keys
/// and one slow reader it would buffer without end, so past this it spills to disk.
const MAX_SHUFFLE_BUFFER_BYTES: usize = 64 << 20;

#[derive(Debug, Default)]
pub struct TaskMemory {
    used: AtomicUsize,
    peak: AtomicUsize,
    shuffle_buffers: AtomicUsize,
}

impl TaskMemory {
    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    /// `shared`, with this as its memory pool.
    pub fn runtime(self: &Arc<Self>, shared: &RuntimeEnv) -> Arc<RuntimeEnv> {
        Arc::new(RuntimeEnv { memory_pool: Arc::clone(self) as _, ..shared.clone() })
    }
}

fn is_shuffle(reservation: &MemoryReservation) -> bool {
    reservation.consumer().name().starts_with("RepartitionExec")
}

impl MemoryPool for TaskMemory {
    fn name(&self) -> &str {
        "task"
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.peak.fetch_max(self.used.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        if is_shuffle(reservation) {
            self.shuffle_buffers.fetch_add(bytes, Relaxed);
        }
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
        if is_shuffle(reservation) {
            self.shuffle_buffers.fetch_sub(bytes, Relaxed);
        }
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        if is_shuffle(reservation) && self.shuffle_buffers.load(Relaxed) > MAX_SHUFFLE_BUFFER_BYTES
        {
            return resources_err!("the shuffle's buffer is full");
        }
        self.grow(reservation, bytes);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.used.load(Relaxed)
    }
}

impl std::fmt::Display for TaskMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "task memory ({} bytes)", self.reserved())
    }
}
