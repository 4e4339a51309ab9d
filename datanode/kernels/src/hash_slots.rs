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

/// Rows hashed, and their buckets prefetched, before the first of them is probed.
const BATCH: usize = 64;

impl HashSlots {
    pub(crate) fn new() -> Self {
        Self { buckets: vec![(0, 0); 1024], keys: Vec::new(), hasher: RandomState::default() }
    }

    /// Appends to `slots` the slot of each `base + code`.
    pub(crate) fn assign<L: Lane>(&mut self, codes: &[L], base: u64, slots: &mut Vec<u32>) {
        let mut homes = [0; BATCH];
        for codes in codes.chunks(BATCH) {
            // Probes that miss cost a mispredicted branch, so a table that is still small stays sparser.
            let spread = if self.buckets.len() < 1 << 15 { 8 } else { 2 };
            if (self.keys.len() + BATCH) * spread > self.buckets.len() {
                self.grow();
            }
            for (home, &code) in homes.iter_mut().zip(codes) {
                *home = self.home(base + code.into());
                prefetch(&self.buckets, *home);
            }
            slots.extend(
                homes.iter().zip(codes).map(|(&home, &code)| self.slot(base + code.into(), home)),
            );
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&*self.buckets) + size_of_val(&*self.keys)
    }

    #[inline(always)]
    fn home(&self, key: u64) -> usize {
        self.hasher.hash_one(key) as usize & (self.buckets.len() - 1)
    }

    #[inline(always)]
    fn slot(&mut self, key: u64, mut bucket: usize) -> u32 {
        loop {
            match self.buckets[bucket] {
                (_, 0) => {
                    self.keys.push(key);
                    self.buckets[bucket] = (key, self.keys.len() as u32);
                    return self.keys.len() as u32 - 1;
                }
                (held, slot) if held == key => return slot - 1,
                _ => bucket = (bucket + 1) & (self.buckets.len() - 1),
            }
        }
    }

    fn grow(&mut self) {
        let larger = vec![(0, 0); self.buckets.len() * 2];
        // In bucket order the writes go to two streams, not all over the table.
        for entry in
            std::mem::replace(&mut self.buckets, larger).into_iter().filter(|entry| entry.1 != 0)
        {
            let mut bucket = self.home(entry.0);
            while self.buckets[bucket].1 != 0 {
                bucket = (bucket + 1) & (self.buckets.len() - 1);
            }
            self.buckets[bucket] = entry;
        }
    }
}
