//! Numbers the distinct keys of a key space too large to index.
//!
//! A key's home is one cache line with room for five keys. Finding or adding it there takes no
//! branch, so nothing is mispredicted and the loads of many rows overlap.

use std::hash::BuildHasher;
use std::hint::select_unpredictable;

use foldhash::fast::RandomState;

use crate::Int;
use crate::evaluate::Evaluator;
use crate::lanes::{Lane, Lanes, each_width};
use crate::simd::{prefetch, vectorized};

/// From a packed key to its slot, in order of first appearance.
pub(crate) struct HashSlots {
    lines: Vec<Line>,
    /// The key of each slot.
    pub keys: Vec<u64>,
    hasher: RandomState,
}

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Line {
    keys: [u64; KEYS_PER_LINE],
    slots: [u32; KEYS_PER_LINE],
    used: u32,
}

const KEYS_PER_LINE: usize = 5;
/// At this average, about one key in twenty finds its home full and moves on to the next line.
const MAX_MEAN_KEYS_PER_LINE: usize = 3;
/// Rows hashed at a time, and between two checks that the table has room.
const BATCH: usize = 1024;
/// Rows between the prefetch of a line and its use.
const AHEAD: usize = 48;

impl HashSlots {
    pub(crate) fn new() -> Self {
        Self {
            lines: vec![Line::default(); BATCH],
            keys: Vec::new(),
            hasher: RandomState::default(),
        }
    }

    /// Appends to `slots` the slot of each `base + code`.
    pub(crate) fn assign<L: Lane>(&mut self, codes: &[L], base: u64, slots: &mut Vec<u32>) {
        let first = slots.len();
        slots.resize(first + codes.len(), 0);
        let mut homes = [0; BATCH + AHEAD];
        for (batch, slots) in slots[first..].chunks_mut(BATCH).enumerate() {
            if self.keys.len() + BATCH > self.lines.len() * MAX_MEAN_KEYS_PER_LINE {
                self.grow();
            }
            let codes = &codes[batch * BATCH..];
            for (home, &code) in homes.iter_mut().zip(codes) {
                *home = self.hasher.hash_one(base + code.into()) as usize & (self.lines.len() - 1);
            }
            let mut next = self.keys.len();
            self.keys.resize(next + slots.len(), 0);
            let (lines, keys) = (&mut *self.lines, &mut *self.keys);
            next = vectorized!(_ => {
                let (lines, keys, mut next) = (&mut *lines, &mut *keys, next);
                for ((&code, slot), homes) in codes.iter().zip(slots.iter_mut()).zip(homes.windows(AHEAD + 1)) {
                    prefetch(lines, homes[AHEAD]);
                    let key = base + code.into();
                    *slot = find_or_add(lines, homes[0], key, next as u32);
                    keys[next] = key;
                    next += usize::from(*slot == next as u32);
                }
                next
            });
            self.keys.truncate(next);
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&*self.lines) + size_of_val(&*self.keys)
    }

    /// Grows fourfold while that is cheap, as moving the keys costs more than clearing lines.
    fn grow(&mut self) {
        let factor = if self.lines.len() < 1 << 20 { 4 } else { 2 };
        let mut larger = vec![Line::default(); self.lines.len() * factor];
        let last = larger.len() - 1;
        // In the order of the lines the writes go to a few streams, not all over the table.
        for line in &self.lines {
            for (&key, &slot) in line.keys.iter().zip(&line.slots).take(line.used as usize) {
                add(&mut larger, self.hasher.hash_one(key) as usize & last, key, slot);
            }
        }
        self.lines = larger;
    }
}

/// Appends the slots of a block's first `count` rows: their keys, unless those are `hashed`.
pub(crate) fn append_slots(
    hashed: Option<&mut HashSlots>,
    evaluator: &mut Evaluator,
    key: Int,
    count: usize,
    slots: &mut Vec<u32>,
) {
    evaluator.compute(key.node);
    each_width!(Lanes, evaluator.lanes(key.node).first(count), codes => match hashed {
        Some(hashed) => hashed.assign(codes, key.base as u64, slots),
        None => slots.extend(codes.iter().map(|code| (key.base as usize + code.index()) as u32)),
    })
}

/// For a key that is not there.
#[inline(always)]
fn add(lines: &mut [Line], mut home: usize, key: u64, slot: u32) {
    while lines[home].used as usize >= KEYS_PER_LINE {
        home = (home + 1) & (lines.len() - 1);
    }
    let line = &mut lines[home];
    (line.keys[line.used as usize], line.slots[line.used as usize]) = (key, slot);
    line.used += 1;
}

/// The key's slot, which is `new_slot` if it was not there.
#[inline(always)]
fn find_or_add(lines: &mut [Line], mut home: usize, key: u64, new_slot: u32) -> u32 {
    loop {
        let line = &mut lines[home];
        // The first place that holds the key or is free.
        let mut places = 1 << line.used;
        for (place, &held) in line.keys.iter().enumerate() {
            places |= u32::from(held == key) << place;
        }
        let place = places.trailing_zeros() as usize;
        if place < KEYS_PER_LINE {
            let is_new = place as u32 == line.used;
            line.keys[place] = key;
            line.slots[place] = select_unpredictable(is_new, new_slot, line.slots[place]);
            line.used += u32::from(is_new);
            return line.slots[place];
        }
        home = (home + 1) & (lines.len() - 1);
    }
}
