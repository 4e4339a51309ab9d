//! Every row's code, by group: for percentiles, and distinct values that are too many for a bitmap.

use crate::lanes::Lane;
use crate::mask::set_bits;
use crate::{Int, scatter};

#[derive(Default)]
pub(super) struct Lists {
    /// For each block: its rows' slots and codes.
    blocks: Vec<(Vec<u32>, Vec<u64>)>,
    rows: usize,
    /// Once sorted: where each slot's codes end, and the codes.
    ends: Vec<u32>,
    codes: Vec<u64>,
}

impl Lists {
    /// Adds the rows whose flag is 1.
    pub fn add<K: Lane, V: Lane>(
        &mut self,
        (slots, first_slot): (&[K], usize),
        (lanes, value): (&[V], Int),
        flags: &[u8],
    ) {
        let (mut kept_slots, mut codes) = (vec![0; slots.len()], vec![0; slots.len()]);
        let (step, base, mut kept) = (value.step as u64, value.base as u64, 0);
        for ((slot, &code), &flag) in slots.iter().zip(lanes).zip(flags) {
            kept_slots[kept] = (first_slot + slot.index()) as u32;
            codes[kept] = code.into().wrapping_mul(step).wrapping_add(base);
            kept += usize::from(flag);
        }
        kept_slots.truncate(kept);
        codes.truncate(kept);
        self.rows += slots.len();
        self.blocks.push((kept_slots, codes));
    }

    /// With the copy that sorting makes.
    pub fn bytes(&self) -> usize {
        self.rows * (size_of::<u32>() + 2 * size_of::<u64>())
    }

    pub fn sort(&mut self, slots: usize) {
        let mut ends = vec![0; slots + 1];
        for (slots, _) in &self.blocks {
            slots.iter().for_each(|&slot| ends[slot as usize + 1] += 1);
        }
        (1..ends.len()).for_each(|slot| ends[slot] += ends[slot - 1]);
        let mut sorted = vec![0; ends[slots] as usize];
        for (slots, codes) in self.blocks.drain(..) {
            for (slot, code) in slots.into_iter().zip(codes) {
                let end = &mut ends[slot as usize];
                sorted[*end as usize] = code;
                *end += 1;
            }
        }
        (self.ends, self.codes) = (ends, sorted);
    }

    pub fn of(&self, slot: usize) -> &[u64] {
        let start = slot.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.codes[start as usize..self.ends[slot] as usize]
    }
}

/// Appends each of `codes`, none of which exceeds `last`, once and in order.
pub(super) fn append_distinct(codes: &[u64], last: u64, out: &mut Vec<u64>) {
    const WORDS_PER_SORTED_CODE: u64 = 8;
    if last / 64 < WORDS_PER_SORTED_CODE * codes.len() as u64 && codes.len() > 64 {
        let mut bitmap = vec![0; last as usize / 64 + 1];
        scatter::set_bits(&mut bitmap, 0, codes);
        for (&word, first) in bitmap.iter().zip((0..).step_by(64)) {
            out.extend(set_bits(word).map(|bit| first + bit as u64));
        }
        return;
    }
    let start = out.len();
    out.extend_from_slice(codes);
    out[start..].sort_unstable();
    let mut end = start;
    for row in start..out.len() {
        out[end] = out[row];
        end += usize::from(out.get(row + 1) != Some(&out[row]));
    }
    out.truncate(end);
}
