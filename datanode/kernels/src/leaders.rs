//! Finds the rows that can be among the first few of their group.

use std::cmp::Reverse;

use crate::evaluate::Evaluator;
use crate::hash_slots::{HashSlots, append_slots};
use crate::lanes::{Lanes, each_width};
use crate::mask::count_ones;
use crate::{BLOCK_ROWS, BLOCK_WORDS, Int, Mask, Program, Slots};

/// The greatest ranks that each group has had, kept across segments.
pub struct Leaders {
    hashed: Option<HashSlots>,
    wanted: usize,
    /// `wanted` for each slot, ascending. So the first is the bar that a row must reach.
    ranks: Vec<u64>,
}

impl Leaders {
    pub fn new(slots: Slots, wanted: usize) -> Self {
        let (groups, hashed) = match slots {
            Slots::Dense(groups) => (groups, None),
            Slots::Hashed | Slots::Marked(_) => (0, Some(HashSlots::new())),
        };
        Self { hashed, wanted, ranks: vec![0; groups * wanted] }
    }

    pub fn bytes(&self) -> usize {
        size_of::<u64>() * self.ranks.capacity() + self.hashed.as_ref().map_or(0, HashSlots::bytes)
    }

    /// Those of `rows` whose `rank` is not beaten by `wanted` rows of their group, here or before.
    pub fn among(&mut self, program: &mut Program, key: Int, rank: Int, rows: &Mask) -> Mask {
        let key = program.unit_steps(key);
        let mut blocks = Vec::from_iter(0..rows.words.len().div_ceil(BLOCK_WORDS));
        // The best blocks set a bar that few other rows reach.
        blocks.sort_by_key(|&block| {
            Reverse(rank.bounds_of(program.block_bounds(rank.node, block)).1)
        });
        let mut evaluator = Evaluator::new(program);
        let (mut slots, mut reached) = (Vec::new(), Vec::new());
        for block in blocks {
            let words = rows.block(block);
            let (count, earlier) = (count_ones(words), reached.len());
            if count == 0 {
                continue;
            }
            evaluator.start_compacted(block, words, count);
            slots.clear();
            append_slots(self.hashed.as_mut(), &mut evaluator, key, count, &mut slots);
            if let Some(hashed) = &self.hashed {
                self.ranks.resize(hashed.keys.len() * self.wanted, 0);
            }
            evaluator.compute(rank.node);
            each_width!(Lanes, evaluator.lanes(rank.node), codes => self.enter(&slots, codes, rank, &mut reached));
            if reached.len() > earlier {
                let numbers = Mask { words: words.to_vec() }.pop_front(BLOCK_ROWS);
                for entry in &mut reached[earlier..] {
                    entry.row = (block * BLOCK_ROWS) as u32 + numbers[entry.row as usize];
                }
            }
        }
        let mut leading = Mask { words: vec![0; rows.words.len()] };
        for Entry { row, slot, rank } in reached {
            let leads = rank >= self.ranks[slot as usize * self.wanted];
            leading.words[row as usize / 64] |= u64::from(leads) << (row % 64);
        }
        leading
    }

    /// Raises the bars, and notes each row that reached its own at the time.
    fn enter<L: Copy + Into<u64>>(
        &mut self,
        slots: &[u32],
        codes: &[L],
        rank: Int,
        reached: &mut Vec<Entry>,
    ) {
        let (step, base, wanted) = (rank.step as u64, rank.base as u64, self.wanted);
        let ranks = &mut self.ranks[..];
        for ((&slot, &code), row) in slots.iter().zip(codes).zip(0..) {
            let (rank, first) =
                (code.into().wrapping_mul(step).wrapping_add(base), slot as usize * wanted);
            if rank >= ranks[first] {
                let (held, mut at) = (&mut ranks[first..first + wanted], 0);
                while held.get(at + 1).is_some_and(|&next| next < rank) {
                    held[at] = held[at + 1];
                    at += 1;
                }
                held[at] = rank;
                reached.push(Entry { row, slot, rank });
            }
        }
    }
}

struct Entry {
    row: u32,
    slot: u32,
    rank: u64,
}
