//! Numbers the distinct keys of a key space too large to index.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

use crate::lanes::Lane;
use crate::simd::prefetch;

/// An open-addressed table from a packed key to its slot, in order of first appearance.
pub(crate) struct HashSlots {
    /// A key and its slot plus one; zero marks a free bucket.
    buckets: Vec<(u64, u32)>,
    /// The key of each slot.
    pub keys: Vec<u64>,
    hasher: RandomState,
}

/// Rows between the prefetch of a bucket and its probe.
const AHEAD: usize = 48;
/// Rows between two checks that the table has room.
const BATCH: usize = 512;
/// With more buckets than this, the table misses the CPU's second cache.
const CACHED_BUCKETS: usize = 1 << 15;

impl HashSlots {
    pub(crate) fn new() -> Self {
        Self { buckets: vec![(0, 0); 4 * BATCH], keys: Vec::new(), hasher: RandomState::default() }
    }

    /// Appends to `slots` the slot of each `base + code`.
    pub(crate) fn assign<L: Lane>(&mut self, codes: &[L], base: u64, slots: &mut Vec<u32>) {
        let first = slots.len();
        slots.resize(first + codes.len(), 0);
        for (batch, slots) in slots[first..].chunks_mut(BATCH).enumerate() {
            // A probe that misses costs a mispredicted branch, so a small table stays sparser.
            let spread = if self.buckets.len() < CACHED_BUCKETS { 8 } else { 2 };
            if self.keys.len() * spread + 2 * BATCH > self.buckets.len() {
                self.grow();
            }
            let (buckets, keys, hasher) = (&mut *self.buckets, &mut self.keys, self.hasher.clone());
            let (last, codes) = (buckets.len() - 1, &codes[batch * BATCH..]);
            let home = |code: L| hasher.hash_one(base + code.into()) as usize & last;
            let ahead =
                if last < CACHED_BUCKETS { &[] } else { codes.get(AHEAD..).unwrap_or_default() };
            for (row, (&code, slot)) in codes.iter().zip(slots).enumerate() {
                if let Some(&code) = ahead.get(row) {
                    // A probe often runs on into the next cache line.
                    prefetch(buckets, home(code));
                    prefetch(buckets, home(code) + 2);
                }
                let (key, mut bucket) = (base + code.into(), home(code));
                while buckets[bucket].0 != key && buckets[bucket].1 != 0 {
                    bucket = (bucket + 1) & last;
                }
                if buckets[bucket].1 == 0 {
                    keys.push(key);
                    buckets[bucket] = (key, keys.len() as u32);
                }
                *slot = buckets[bucket].1 - 1;
            }
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&*self.buckets) + size_of_val(&*self.keys)
    }

    /// Grows fourfold while that is cheap, as moving the entries costs more than clearing buckets.
    fn grow(&mut self) {
        let factor = if self.buckets.len() < 1 << 21 { 4 } else { 2 };
        let mut larger = vec![(0, 0); self.buckets.len() * factor];
        let last = larger.len() - 1;
        // In bucket order the writes go to a few streams, not all over the table.
        for &entry in self.buckets.iter().filter(|entry| entry.1 != 0) {
            let mut bucket = self.hasher.hash_one(entry.0) as usize & last;
            while larger[bucket].1 != 0 {
                bucket = (bucket + 1) & last;
            }
            larger[bucket] = entry;
        }
        self.buckets = larger;
    }
}
