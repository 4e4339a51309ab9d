//! One column of one segment.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::buffer::NullBuffer;
use arrow::error::ArrowError;

use crate::lanes::{Codes, Lane, Lanes, each_width};
use crate::scatter::set_bits;
use crate::simd::vectorized;
use crate::{BLOCK_ROWS, CodeSet, Domain, Mask};

#[derive(Debug)]
pub struct Column {
    pub(crate) domain: Domain,
    rows: usize,
    /// The rows that are not NULL, so that telling them takes no pass over wide codes.
    valid: Option<Arc<Mask>>,
    pub(crate) codes: Codes,
    /// The least and greatest code of each block.
    pub(crate) block_bounds: Vec<(u64, u64)>,
}

impl Column {
    /// `code` is applied to every value, and the rows that are `nulls` then get code 0.
    pub(crate) fn new<T: Copy>(
        domain: Domain,
        values: &[T],
        nulls: Option<&NullBuffer>,
        code: impl Fn(T) -> u64,
    ) -> Self {
        let (rows, mut codes) = (values.len(), Codes::zeroed(values.len(), domain.last));
        each_width!(Codes, &mut codes, lanes => {
            vectorized!(_ => {
                for (lane, &value) in lanes.iter_mut().zip(values) {
                    *lane = Lane::wrap(code(value));
                }
            });
            nulls.inspect(|nulls| (!nulls.inner()).set_indices().for_each(|row| lanes[row] = 0));
        });
        let block_bounds = each_width!(Codes, &codes, lanes => {
            lanes[..rows].chunks(BLOCK_ROWS).map(bounds).collect()
        });
        let mut column = Self { domain, rows, valid: None, codes, block_bounds };
        if column.domain.nullable {
            let mut valid = Mask::all(rows);
            column.keep(&CodeSet::from_ranges([(1, 1 << 64)]), &mut valid);
            column.valid = Some(Arc::new(valid));
        }
        column
    }

    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The rows whose code is not NULL's; `None` for all.
    pub fn valid(&self) -> Option<&Arc<Mask>> {
        self.valid.as_ref()
    }

    /// The memory that the column holds.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.codes.bytes()
            + self.valid.as_ref().map_or(0, |valid| size_of_val(&*valid.words))
            + size_of_val(&*self.block_bounds)
            + self.domain.bytes()
    }

    pub fn decode(&self, rows: &[u32]) -> Result<ArrayRef, ArrowError> {
        self.domain.decode(each_width!(Codes, &self.codes, lanes => gather(lanes, rows)))
    }

    /// Every value that occurs; each once, unless finding that out would take hashing.
    pub fn occurring_values(&self) -> Result<ArrayRef, ArrowError> {
        if self.domain.last >= 64 * self.rows as u64 {
            return self.decode(&Vec::from_iter(0..self.rows as u32));
        }
        let mut seen = Mask { words: vec![0; self.domain.last as usize / 64 + 1] };
        each_width!(Codes, &self.codes, lanes => set_bits(&mut seen.words, 0, &lanes[..self.rows]));
        self.domain.decode(seen.pop_front(usize::MAX).into_iter().map(u64::from).collect())
    }

    /// Moves this column's rows, in order, to the positions in `to` of a column of `rows` rows.
    /// The other positions hold an arbitrary code.
    pub fn spread(self, mut to: Mask, rows: usize) -> Self {
        if rows == self.rows {
            return self;
        }
        let mut codes = vec![0; rows];
        each_width!(Codes, &self.codes, lanes => {
            for (row, code) in to.pop_front(rows).into_iter().zip(lanes) {
                codes[row as usize] = code.index() as u64;
            }
        });
        Self::new(self.domain, &codes, None, |code| code)
    }

    /// A block's codes, padded to a whole mask word.
    pub(crate) fn block(&self, block: usize) -> Lanes<'_> {
        let start = block * BLOCK_ROWS;
        self.codes.slice(start..(start + BLOCK_ROWS).min(self.rows.next_multiple_of(64)))
    }
}

fn gather<L: Lane>(lanes: &[L], rows: &[u32]) -> Vec<u64> {
    rows.iter().map(|&row| lanes[row as usize].into()).collect()
}

pub(crate) fn bounds<L: Lane>(lanes: &[L]) -> (u64, u64) {
    extremes(lanes).unwrap_or_default().map(Into::into).into()
}

/// The least and the greatest.
pub(crate) fn extremes<T: Copy + Ord>(values: &[T]) -> Option<[T; 2]> {
    let first = *values.first()?;
    Some(vectorized!(_ => {
        let (mut low, mut high) = (first, first);
        for &value in values {
            (low, high) = (low.min(value), high.max(value));
        }
        [low, high]
    }))
}
