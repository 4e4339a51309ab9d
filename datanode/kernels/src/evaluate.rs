//! Runs a [`Program`] on one block at a time.

use fearless_simd::{mask8x64, prelude::*, u8x64};

use crate::lanes::{Codes, Lane, Lanes, each_width};
use crate::mask::set_bits;
use crate::program::{MAX_DIVIDEND, Op};
use crate::simd::{prefetch_next_block, vectorized};
use crate::{
    BLOCK_ROWS, FloatOp, Function, Int, Program, Rounding, SimdLevel, float_code, float_from_code,
};

/// From 2^52 on, a double's low bits are its integer value: conversions that vectorise anywhere.
const INTEGERS: f64 = (1u64 << 52) as f64;

/// Expands the body once for each rounding, as a loop that tests which it is would not vectorise.
macro_rules! each_rounding {
    ($rounding:expr, $constant:ident => $body:expr) => {
        each_rounding!($rounding, $constant, $body, Down, Up, TowardZero, Nearest)
    };
    ($rounding:expr, $constant:ident, $body:expr, $($variant:ident),*) => {
        match $rounding {
            $(Rounding::$variant => {
                const $constant: Rounding = Rounding::$variant;
                $body
            })*
        }
    };
}

/// Computes nodes on demand, each at most once for a block.
pub(crate) struct Evaluator<'a> {
    program: &'a Program,
    scratch: Vec<Codes>,
    computed: Vec<bool>,
    block: usize,
    /// The length of every node's lanes: a multiple of 64.
    len: usize,
    /// Unless empty: the only rows of the block that are computed, moved together.
    compacted: Vec<u64>,
    /// Those rows' numbers, if they are so few that picking them beats reading the block.
    picked: Vec<u16>,
}

impl<'a> Evaluator<'a> {
    pub(crate) fn new(program: &'a Program) -> Self {
        let scratch = program.nodes.iter().map(|_| Codes::default()).collect();
        let computed = vec![false; program.nodes.len()];
        Self {
            program,
            scratch,
            computed,
            block: 0,
            len: 0,
            compacted: Vec::new(),
            picked: Vec::new(),
        }
    }

    /// Moves to a block, to compute all of its `len` rows.
    pub(crate) fn start(&mut self, block: usize, len: usize) {
        (self.block, self.len) = (block, len.next_multiple_of(64));
        self.compacted.clear();
        self.computed.fill(false);
    }

    /// Moves to a block, to compute only the `count` rows in `words`.
    pub(crate) fn start_compacted(&mut self, block: usize, words: &[u64], count: usize) {
        self.start(block, count);
        if count == words.len() * 64 {
            return;
        }
        self.compacted.extend_from_slice(words);
        self.picked.clear();
        if count < BLOCK_ROWS / 16 * SimdLevel::current().cost.pow(2) {
            vectorized!(_ => {
                for (index, &word) in words.iter().enumerate() {
                    self.picked.extend(set_bits(word).map(|bit| (index * 64 + bit) as u16));
                }
            });
        }
    }

    /// The codes of a node that has been computed.
    pub(crate) fn lanes(&self, node: usize) -> Lanes<'_> {
        match &self.program.nodes[node].op {
            Op::Codes(column) if self.compacted.is_empty() => column.0.block(self.block),
            _ => self.scratch[node].slice(0..self.len),
        }
    }

    pub(crate) fn compute(&mut self, node: usize) {
        let op = &self.program.nodes[node].op;
        let in_place = matches!(op, Op::Codes(_)) && self.compacted.is_empty();
        if std::mem::replace(&mut self.computed[node], true) || in_place {
            return;
        }
        let mut out = std::mem::take(&mut self.scratch[node]);
        let fresh = out.bytes() == 0;
        if fresh {
            // Compaction stores whole vectors, which may reach past the last row.
            out = Codes::zeroed(BLOCK_ROWS + 64, self.program.nodes[node].last);
        }
        match *op {
            Op::Constant(value) if fresh => fill(&mut out, BLOCK_ROWS, value),
            Op::Constant(_) => {}
            Op::Codes(ref column) => self.compact(column.0.block(self.block), &mut out),
            Op::Flags(ref mask) => self.flags(mask.0.block(self.block), &mut out),
            Op::Add(a, b) | Op::Remainder(a, b) => {
                self.combine(a, &mut out, Assign);
                self.combine(b, &mut out, Add);
            }
            Op::Multiply(a, b, less) => {
                self.combine(a, &mut out, Assign);
                self.combine(b, &mut out, MultiplyLess(less as u64));
            }
            Op::Divide(dividend, divisor) => match self.program.block_bounds(node, self.block) {
                (low, high) if low == high => fill(&mut out, self.len, low),
                _ => {
                    self.compute(dividend.node);
                    each_width!(Lanes, self.lanes(dividend.node), lanes => {
                        each_width!(Codes, &mut out, out => divide(lanes, dividend, divisor, out))
                    })
                }
            },
            Op::Select { flags, then, otherwise } => {
                self.combine(otherwise, &mut out, Assign);
                self.compute(flags);
                self.compute(then.node);
                let flags = self.lanes(flags).flags();
                each_width!(Lanes, self.lanes(then.node), lanes => {
                    each_width!(Codes, &mut out, out => overwrite(flags, lanes, then, out))
                })
            }
            Op::CloseGap(codes, gap) => {
                self.compute(codes);
                each_width!(Lanes, self.lanes(codes), lanes => {
                    each_width!(Codes, &mut out, out => close_gap(lanes, gap, out))
                })
            }
            Op::Filled(value, filler) => {
                self.compute(value.node);
                each_width!(Lanes, self.lanes(value.node), lanes => {
                    each_width!(Codes, &mut out, out => fill_nulls(lanes, value, filler, out))
                })
            }
            Op::Lookup(codes, ref table) => {
                self.compute(codes);
                each_width!(Lanes, self.lanes(codes), codes => look_up(codes, &table.0.codes, &mut out))
            }
            Op::Compare(a, b) => {
                self.compute(a);
                self.compute(b);
                let Codes::U8(out) = &mut out else { unreachable!("signs are bytes") };
                compare(self.lanes(a).float_bits(), self.lanes(b).float_bits(), out)
            }
            Op::Round(rounding, value, low) => {
                self.compute(value);
                let (floats, last) =
                    (self.lanes(value).float_bits(), self.program.nodes[node].last);
                each_width!(Codes, &mut out, out => round(floats, rounding, low, last, out))
            }
            Op::IntToFloat(..)
            | Op::CodeToFloat(_)
            | Op::FloatToCode(_)
            | Op::Float(..)
            | Op::Function(..) => {
                let Codes::U64(out) = &mut out else { unreachable!("floats are 64 bits wide") };
                self.float(op, out);
            }
        }
        self.scratch[node] = out;
    }

    fn combine(&mut self, value: Int, out: &mut Codes, how: impl Combine) {
        self.compute(value.node);
        each_width!(Lanes, self.lanes(value.node), lanes => {
            each_width!(Codes, out, out => combine(lanes, value, out, how))
        })
    }

    fn float(&mut self, op: &Op, out: &mut [u64]) {
        match *op {
            Op::IntToFloat(value, divisor) => {
                self.compute(value.node);
                let (step, base) = (value.step as u64, value.base as u64);
                let float = |code: u64| code.wrapping_mul(step).wrapping_add(base) as i64 as f64;
                each_width!(Lanes, self.lanes(value.node), lanes => match divisor {
                    1.0 => map(lanes, out, |code| float(code).to_bits()),
                    _ => map(lanes, out, |code| (float(code) / divisor).to_bits()),
                })
            }
            Op::CodeToFloat(codes) => {
                self.compute(codes);
                map(self.lanes(codes).float_bits(), out, |code| {
                    if code == 0 { 0 } else { float_from_code(code).to_bits() }
                })
            }
            Op::FloatToCode(value) => {
                self.compute(value);
                map(self.lanes(value).float_bits(), out, |bits| float_code(f64::from_bits(bits)))
            }
            Op::Float(op, a, b) => {
                self.compute(a);
                self.compute(b);
                let (a, b) = (self.lanes(a).float_bits(), self.lanes(b).float_bits());
                // A loop for each, or none would vectorise.
                use FloatOp::{Add, Divide, Multiply, Subtract};
                match op {
                    Add => zip_floats(a, b, out, |a, b| Add.apply(a, b)),
                    Subtract => zip_floats(a, b, out, |a, b| Subtract.apply(a, b)),
                    Multiply => zip_floats(a, b, out, |a, b| Multiply.apply(a, b)),
                    Divide => zip_floats(a, b, out, |a, b| Divide.apply(a, b)),
                }
            }
            Op::Function(function, value) => {
                self.compute(value);
                let floats = self.lanes(value).float_bits();
                let bits =
                    |function: Function, bits| function.apply(f64::from_bits(bits)).to_bits();
                match function {
                    Function::Abs => map(floats, out, |value| bits(Function::Abs, value)),
                    Function::Sqrt => map(floats, out, |value| bits(Function::Sqrt, value)),
                    Function::Round(rounding) => each_rounding!(rounding, ROUNDING => {
                        map(floats, out, |value| bits(Function::Round(ROUNDING), value))
                    }),
                    _ => map(floats, out, |value| bits(function, value)),
                }
            }
            _ => unreachable!("not an operation on floats"),
        }
    }

    fn flags(&self, words: &[u64], out: &mut Codes) {
        let Codes::U8(flags) = out else { unreachable!("flags are bytes") };
        if self.compacted.is_empty() {
            return expand_bits(words, flags);
        }
        let mut all = [0; BLOCK_ROWS];
        expand_bits(words, &mut all);
        self.compact(Lanes::U8(&all), out);
    }

    fn compact(&self, lanes: Lanes, out: &mut Codes) {
        match (lanes, out) {
            (Lanes::U8(lanes), Codes::U8(out)) => self.compact_lanes(lanes, out),
            (Lanes::U16(lanes), Codes::U16(out)) => self.compact_lanes(lanes, out),
            (Lanes::U32(lanes), Codes::U32(out)) => self.compact_lanes(lanes, out),
            (Lanes::U64(lanes), Codes::U64(out)) => self.compact_lanes(lanes, out),
            _ => unreachable!("a node is as wide as its column"),
        }
    }

    fn compact_lanes<L: Lane>(&self, lanes: &[L], out: &mut [L]) {
        if self.picked.is_empty() {
            vectorized!(simd => compress(simd, lanes, &self.compacted, out))
        } else {
            gather(&self.picked, lanes, out)
        }
    }
}

/// How a term joins what a node's lanes already hold.
trait Combine: Copy {
    fn apply<L: Lane>(self, held: L, term: L) -> L;
}

#[derive(Clone, Copy)]
struct Assign;
#[derive(Clone, Copy)]
struct Add;
#[derive(Clone, Copy)]
struct MultiplyLess(u64);

impl Combine for Assign {
    #[inline(always)]
    fn apply<L: Lane>(self, _: L, term: L) -> L {
        term
    }
}

impl Combine for Add {
    #[inline(always)]
    fn apply<L: Lane>(self, held: L, term: L) -> L {
        held.add_wrapping(term)
    }
}

impl Combine for MultiplyLess {
    #[inline(always)]
    fn apply<L: Lane>(self, held: L, term: L) -> L {
        held.mul_wrapping(term).sub_wrapping(L::wrap(self.0))
    }
}

/// Calls `row` for each lane and its place in `out`, in pieces of a fixed size that vectorise.
#[inline(always)]
fn for_each_row<I: Lane, O: Lane>(lanes: &[I], out: &mut [O], row: impl Fn(I, &mut O)) {
    vectorized!(_ => {
        for (lanes, out) in lanes.as_chunks::<64>().0.iter().zip(out.as_chunks_mut::<64>().0) {
            prefetch_next_block(lanes);
            // A copy cannot overlap `out`, which spares the compiler a check at run time.
            let lanes = *lanes;
            for (&code, out) in lanes.iter().zip(out) {
                row(code, out);
            }
        }
    })
}

fn combine<I: Lane, O: Lane>(lanes: &[I], value: Int, out: &mut [O], how: impl Combine) {
    let (step, base) = (O::wrap(value.step as u64), O::wrap(value.base as u64));
    for_each_row(lanes, out, move |code, out| {
        *out = how.apply(*out, O::wrap(code.into()).mul_wrapping(step).add_wrapping(base))
    });
}

fn map<I: Lane>(lanes: &[I], out: &mut [u64], function: impl Fn(u64) -> u64) {
    for_each_row(lanes, out, move |code, out| *out = function(code.into()));
}

fn divide<I: Lane, O: Lane>(lanes: &[I], dividend: Int, divisor: u64, out: &mut [O]) {
    let (step, base, inverse) = (dividend.step as u64, dividend.base as u64, 1.0 / divisor as f64);
    for_each_row(lanes, out, move |code, out| {
        *out = O::wrap(quotient(code.into().wrapping_mul(step).wrapping_add(base), inverse));
    });
}

/// For a dividend below [`MAX_DIVIDEND`], and the inverse of the divisor.
#[inline(always)]
fn quotient(dividend: u64, inverse: f64) -> u64 {
    let value = f64::from_bits(dividend | INTEGERS.to_bits()) - INTEGERS;
    // Half a unit up keeps the quotient clear of whole numbers; half down makes rounding a floor.
    let floor = (value + 0.5) * inverse - 0.5 + 1.5 * INTEGERS;
    floor.to_bits().wrapping_sub((1.5 * INTEGERS).to_bits())
}

/// `packed / below % size` for each of `packed`, which are all less than `end`.
pub fn digits(packed: &[u64], end: u128, below: u128, size: u128) -> Vec<u64> {
    let mut digits = packed.to_vec();
    if size == end {
        return digits;
    }
    if end >= MAX_DIVIDEND as u128 {
        let below = u64::try_from(below).ok();
        let digit = |packed| below.map_or(0, |below| packed / below % size as u64);
        digits.iter_mut().for_each(|packed| *packed = digit(*packed));
        return digits;
    }
    let inverses = [below, size].map(|divisor| 1.0 / divisor as f64);
    vectorized!(_ => {
        for digit in &mut digits {
            let above = quotient(*digit, inverses[0]);
            *digit = above.wrapping_sub(quotient(above, inverses[1]).wrapping_mul(size as u64));
        }
    });
    digits
}

fn overwrite<I: Lane, O: Lane>(flags: &[u8], lanes: &[I], value: Int, out: &mut [O]) {
    let (step, base) = (O::wrap(value.step as u64), O::wrap(value.base as u64));
    vectorized!(_ => {
        let (step, base) = (step, base);
        for ((&flag, &code), out) in flags.iter().zip(lanes).zip(out) {
            let value = O::wrap(code.into()).mul_wrapping(step).add_wrapping(base);
            *out = std::hint::select_unpredictable(flag != 0, value, *out);
        }
    })
}

fn zip_floats(a: &[u64], b: &[u64], out: &mut [u64], op: impl Fn(f64, f64) -> f64) {
    vectorized!(_ => {
        for ((&a, &b), out) in a.iter().zip(b).zip(out) {
            *out = op(f64::from_bits(a), f64::from_bits(b)).to_bits();
        }
    })
}

fn compare(a: &[u64], b: &[u64], out: &mut [u8]) {
    let above = |a: f64, b: f64| u8::from((a > b) | (a.is_nan() & !b.is_nan()));
    vectorized!(_ => {
        for ((&a, &b), out) in a.iter().zip(b).zip(out) {
            let (a, b) = (f64::from_bits(a), f64::from_bits(b));
            *out = 1 + above(a, b) - above(b, a);
        }
    })
}

fn round<O: Lane>(floats: &[u64], rounding: Rounding, low: f64, last: u64, out: &mut [O]) {
    let code = move |rounding: Rounding, bits| {
        let offset = rounding.apply(f64::from_bits(bits)) - low;
        O::wrap((offset + INTEGERS).to_bits().wrapping_sub(INTEGERS.to_bits()).min(last))
    };
    each_rounding!(rounding, ROUNDING => {
        for_each_row(floats, out, move |bits, out| *out = code(ROUNDING, bits))
    })
}

fn close_gap<I: Lane, O: Lane>(lanes: &[I], gap: u64, out: &mut [O]) {
    let gap = I::wrap(gap);
    for_each_row(lanes, out, move |code, out| {
        *out = O::wrap(code.sub_wrapping(I::wrap((code > gap).into())).into())
    });
}

fn fill_nulls<I: Lane, O: Lane>(lanes: &[I], value: Int, filler: u64, out: &mut [O]) {
    let [step, base, filler] = [value.step as u64, value.base as u64, filler].map(O::wrap);
    for_each_row(lanes, out, move |code, out| {
        let value = O::wrap(code.into()).mul_wrapping(step).add_wrapping(base);
        *out = if code == I::ZERO { filler } else { value };
    });
}

fn fill(out: &mut Codes, len: usize, code: u64) {
    each_width!(Codes, out, out => out[..len].fill(Lane::wrap(code)))
}

fn look_up<I: Lane>(codes: &[I], table: &Codes, out: &mut Codes) {
    codes.as_chunks().0.iter().for_each(prefetch_next_block);
    match (table, out) {
        (Codes::U8(table), Codes::U8(out)) => gather(codes, table, out),
        (Codes::U16(table), Codes::U16(out)) => gather(codes, table, out),
        (Codes::U32(table), Codes::U32(out)) => gather(codes, table, out),
        (Codes::U64(table), Codes::U64(out)) => gather(codes, table, out),
        _ => unreachable!("a lookup is as wide as its table"),
    }
}

fn gather<I: Lane, L: Lane>(indices: &[I], from: &[L], out: &mut [L]) {
    for (index, out) in indices.iter().zip(out) {
        *out = from[index.index()];
    }
}

fn expand_bits(words: &[u64], flags: &mut [u8]) {
    vectorized!(simd => {
        for (&word, flags) in words.iter().zip(flags.chunks_exact_mut(64)) {
            let (one, zero) = (u8x64::splat(simd, 1), u8x64::splat(simd, 0));
            mask8x64::from_bitmask(simd, word).select(one, zero).store_slice(flags);
        }
    })
}

#[inline(always)]
fn compress<S: Simd, L: Lane>(simd: S, lanes: &[L], words: &[u64], out: &mut [L]) {
    let width = L::Vector::<S>::LEN;
    let mut written = 0;
    for (&word, rows) in words.iter().zip(lanes.as_chunks::<64>().0) {
        prefetch_next_block(rows);
        for first in (0..64).step_by(width) {
            let bits = word >> first & u64::MAX >> (64 - width);
            let vector = L::Vector::<S>::from_slice(simd, &rows[first..first + width]);
            vector
                .compress(SimdMask::from_bitmask(simd, bits))
                .store_slice(&mut out[written..written + width]);
            written += bits.count_ones() as usize;
        }
    }
}
