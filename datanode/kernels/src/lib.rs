//! Encoded columns, and the loops that filter, group and aggregate them.
//!
//! A [`Column`] holds one segment's values as small unsigned *codes* that sort as the values do.
//! Filters narrow a [`Mask`] by comparing codes. A [`Program`] computes keys and arguments from
//! codes a block at a time, and a [`GroupTable`] adds them up. Nothing here knows SQL or does I/O.

mod column;
mod dictionary;
mod domain;
mod encode;
mod evaluate;
mod filter;
mod fractions;
mod group_table;
mod hash_slots;
mod key_index;
mod key_set;
mod lanes;
mod leaders;
mod mask;
mod moments;
mod program;
mod reduce;
mod scatter;
mod simd;
mod sort_text;

pub use column::Column;
pub use dictionary::Recoded;
pub use domain::{Domain, Values, float_code, float_from_code};
pub use evaluate::digits;
pub use filter::CodeSet;
pub use fractions::Fractions;
pub use group_table::{GroupTable, Measure, Slots};
pub use key_index::KeyIndex;
pub use key_set::KeySet;
pub use leaders::Leaders;
pub use mask::Mask;
pub use moments::Moments;
pub use program::{Float, FloatOp, Function, Int, Program, Rounding};
pub use simd::SimdLevel;

/// Rows that share one pair of bounds and are computed together. A block's intermediate values
/// stay in the CPU's first two caches, and its fixed cost is spread over enough rows to vanish.
pub const BLOCK_ROWS: usize = 4096;

/// Mask words in a block.
const BLOCK_WORDS: usize = BLOCK_ROWS / 64;
