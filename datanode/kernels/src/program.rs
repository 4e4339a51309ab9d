//! Arithmetic on codes, planned once for a segment.
//!
//! An integer is `base + step * code`, so adding or multiplying by a constant, or rescaling a
//! decimal, costs nothing at run time. Other operations make a node of new codes. Its bounds follow
//! from its inputs' and choose its lane; where they do not fit, the operation returns `None`. No
//! loop therefore checks for overflow.

mod floats;

use std::sync::Arc;

pub use floats::{Float, FloatOp, Function, Rounding};

use crate::encode::gcd;
use crate::{Column, Domain, Mask, Values};

/// An integer for each row: `base + step * code`, with a node's codes in `0..=last`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Int {
    pub(crate) node: usize,
    pub(crate) base: i128,
    pub(crate) step: i128,
    pub(crate) last: u64,
}

/// Compares by address, so that finding a repeated node never reads the data.
#[derive(Debug)]
pub(crate) struct Shared<T>(pub Arc<T>);

impl<T> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// How a node's codes are computed. Integer operations wrap in the node's lane.
#[derive(Debug, PartialEq)]
pub(crate) enum Op {
    Constant(u64),
    Codes(Shared<Column>),
    Flags(Shared<Mask>),
    Add(Int, Int),
    /// The product less a constant.
    Multiply(Int, Int, i128),
    Divide(Int, u64),
    /// The sum of a dividend and the negated multiple of the divisor below it.
    Remainder(Int, Int),
    Select {
        flags: usize,
        then: Int,
        otherwise: Int,
    },
    /// The node's codes, with those above the constant one less.
    CloseGap(usize, u64),
    /// Of a column's codes, with the constant in place of NULL.
    Filled(Int, u64),
    /// The code of the table's row that the node's code names.
    Lookup(usize, Shared<Column>),
    IntToFloat(Int, f64),
    CodeToFloat(usize),
    FloatToCode(usize),
    Float(FloatOp, usize, usize),
    Function(Function, usize),
    /// 0, 1 or 2, as the first float is below, equal to or above the second.
    Compare(usize, usize),
    /// The rounded float less a constant, forced into the node's bounds.
    Round(Rounding, usize, f64),
}

impl Op {
    /// Node 0, a constant, stands for no input.
    fn inputs(&self) -> [usize; 3] {
        match *self {
            Self::Constant(_) | Self::Codes(_) | Self::Flags(_) => [0; 3],
            Self::Add(a, b) | Self::Multiply(a, b, _) | Self::Remainder(a, b) => {
                [a.node, b.node, 0]
            }
            Self::Divide(a, _) | Self::Filled(a, _) | Self::IntToFloat(a, _) => [a.node, 0, 0],
            Self::Select { flags, then, otherwise } => [flags, then.node, otherwise.node],
            Self::Float(_, a, b) | Self::Compare(a, b) => [a, b, 0],
            Self::Lookup(a, _)
            | Self::CloseGap(a, _)
            | Self::CodeToFloat(a)
            | Self::FloatToCode(a)
            | Self::Function(_, a)
            | Self::Round(_, a, _) => [a, 0, 0],
        }
    }
}

#[derive(Debug)]
pub(crate) struct Node {
    pub op: Op,
    pub last: u64,
}

#[derive(Debug)]
pub struct Program {
    pub(crate) nodes: Vec<Node>,
}

/// Division is done in doubles, which is exact below this.
pub(crate) const MAX_DIVIDEND: i128 = 1 << 50;
/// Bounds below this leave room to add up a table's worth of rows, or subtract two bounds, in 128 bits.
const MAX_MAGNITUDE: u128 = 1 << 80;

impl Int {
    pub fn constant(value: i128) -> Option<Self> {
        Self { node: 0, base: value, step: 0, last: 0 }.checked()
    }

    /// The least and greatest value that any row can have.
    pub fn bounds(self) -> (i128, i128) {
        self.bounds_of((0, self.last))
    }

    pub(crate) fn bounds_of(self, (low, high): (u64, u64)) -> (i128, i128) {
        let (a, b) =
            (self.base + self.step * i128::from(low), self.base + self.step * i128::from(high));
        (a.min(b), a.max(b))
    }

    /// The distance between neighbouring values; 0 for a constant.
    pub fn stride(self) -> u128 {
        self.step.unsigned_abs()
    }

    /// `self * factor + offset`.
    pub fn affine(self, factor: i128, offset: i128) -> Option<Self> {
        let base = self.base.checked_mul(factor)?.checked_add(offset)?;
        Self { base, step: self.step.checked_mul(factor)?, ..self }.checked()
    }

    fn checked(self) -> Option<Self> {
        let end = self.base.checked_add(self.step.checked_mul(self.last.into())?)?;
        let fits = self.base.unsigned_abs().max(end.unsigned_abs()) < MAX_MAGNITUDE;
        let constant = self.step == 0 || self.last == 0;
        fits.then_some(if constant { Self { node: 0, step: 0, last: 0, ..self } } else { self })
    }

    /// `(self - origin) / unit`, where that is known to be whole.
    fn in_units(self, origin: i128, unit: i128) -> Self {
        Self { base: (self.base - origin) / unit, step: self.step / unit, ..self }
    }

    /// The half-open range of codes whose values are in `low..=high`.
    pub(crate) fn codes_between(self, low: i128, high: i128) -> (u128, u128) {
        let (min, max) = self.bounds();
        let (low, high) = (low.max(min), high.min(max));
        if low > high {
            return (0, 0);
        }
        let (a, b) = (low.abs_diff(self.base), high.abs_diff(self.base));
        let stride = self.stride().max(1);
        (a.min(b).div_ceil(stride), a.max(b) / stride + 1)
    }
}

impl Default for Program {
    fn default() -> Self {
        Self { nodes: vec![Node { op: Op::Constant(0), last: 0 }] }
    }
}

impl Program {
    /// A node's codes as integers. Equal operations share one node.
    fn node(&mut self, op: Op, last: u64) -> Int {
        let node =
            self.nodes.iter().position(|node| node.op == op && node.last == last).unwrap_or_else(
                || {
                    self.nodes.push(Node { op, last });
                    self.nodes.len() - 1
                },
            );
        Int { node, base: 0, step: 1, last }
    }

    /// A node for the values `low, low + unit, ..= high`.
    fn spanning(&mut self, op: Op, (low, high): (i128, i128), unit: i128) -> Option<Int> {
        let last = u64::try_from(high.checked_sub(low)? / unit).ok()?;
        self.node(op, last).affine(unit, low)
    }

    pub fn codes(&mut self, column: &Arc<Column>) -> Int {
        self.node(Op::Codes(Shared(Arc::clone(column))), column.domain().last)
    }

    /// 1 for the rows of `mask`, and 0 for the others.
    pub fn flags(&mut self, mask: &Arc<Mask>) -> Int {
        self.node(Op::Flags(Shared(Arc::clone(mask))), 1)
    }

    /// The code in `table` of the row that each of `column`'s codes names.
    pub fn lookup(&mut self, column: &Arc<Column>, table: &Arc<Column>) -> Int {
        let codes = self.codes(column).node;
        self.node(Op::Lookup(codes, Shared(Arc::clone(table))), table.domain().last)
    }

    pub fn add(&mut self, a: Int, b: Int) -> Option<Int> {
        match (a.step, b.step) {
            (0, _) => return b.affine(1, a.base),
            (_, 0) => return a.affine(1, b.base),
            _ => {}
        }
        let ((a_low, a_high), (b_low, b_high)) = (a.bounds(), b.bounds());
        let unit = gcd(a.stride(), b.stride()) as i128;
        let op = Op::Add(a.in_units(a_low, unit), b.in_units(b_low, unit));
        self.spanning(op, (a_low + b_low, a_high + b_high), unit)
    }

    pub fn multiply(&mut self, a: Int, b: Int) -> Option<Int> {
        match (a.step, b.step) {
            (0, _) => return b.affine(a.base, 0),
            (_, 0) => return a.affine(b.base, 0),
            _ => {}
        }
        let [a_unit, b_unit] = [a, b].map(|int| gcd(int.stride(), int.base.unsigned_abs()) as i128);
        let (a, b) = (a.in_units(0, a_unit), b.in_units(0, b_unit));
        let ((a_low, a_high), (b_low, b_high)) = (a.bounds(), b.bounds());
        let (mut low, mut high) = (i128::MAX, i128::MIN);
        for (a, b) in [(a_low, b_low), (a_low, b_high), (a_high, b_low), (a_high, b_high)] {
            let corner = a.checked_mul(b)?;
            (low, high) = (low.min(corner), high.max(corner));
        }
        self.spanning(Op::Multiply(a, b, low), (low, high), 1)?
            .affine(a_unit.checked_mul(b_unit)?, 0)
    }

    /// The quotient, rounded down.
    pub fn divide(&mut self, value: Int, divisor: u64) -> Option<Int> {
        let divisor = i128::from(divisor);
        let (low, high) = value.bounds();
        let (first, last) = (low.checked_div_euclid(divisor)?, high.div_euclid(divisor));
        if first == last {
            return Int::constant(first);
        }
        let unit = gcd(value.stride(), divisor as u128) as i128;
        // Rounding the base down to a whole unit changes no quotient.
        let origin = first * divisor + (low - first * divisor) % unit;
        let dividend = value.in_units(origin, unit);
        if dividend.bounds().1 >= MAX_DIVIDEND {
            return None;
        }
        self.spanning(Op::Divide(dividend, (divisor / unit) as u64), (first, last), 1)
    }

    /// What [`Self::divide`] leaves over.
    pub fn remainder(&mut self, value: Int, divisor: u64) -> Option<Int> {
        let whole = self.divide(value, divisor)?.affine(-i128::from(divisor), 0)?;
        if whole.step == 0 {
            return value.affine(1, whole.base);
        }
        Some(self.node(Op::Remainder(value, whole), divisor - 1))
    }

    /// `then` for the rows of `mask`, and `otherwise` for the others.
    pub fn select(&mut self, mask: &Arc<Mask>, then: Int, otherwise: Int) -> Option<Int> {
        let flags = self.flags(mask);
        if then.step == 0 && otherwise.step == 0 {
            return flags.affine(then.base - otherwise.base, otherwise.base);
        }
        let fills = otherwise.step == 0 && self.is_validity(mask, then.node);
        if fills && then.base == otherwise.base {
            return Some(then);
        }
        let (a, b) = (then.bounds(), otherwise.bounds());
        let bounds = (a.0.min(b.0), a.1.max(b.1));
        let unit =
            gcd(gcd(then.stride(), otherwise.stride()), then.base.abs_diff(otherwise.base)) as i128;
        let (then, otherwise) = (then.in_units(bounds.0, unit), otherwise.in_units(bounds.0, unit));
        let op = match fills {
            true => Op::Filled(then, otherwise.base as u64),
            false => Op::Select { flags: flags.node, then, otherwise },
        };
        self.spanning(op, bounds, unit)
    }

    /// Whether `node` reads a column, and `mask` is that column's rows that are not NULL.
    fn is_validity(&self, mask: &Arc<Mask>, node: usize) -> bool {
        match &self.nodes[node].op {
            Op::Codes(column) => column.0.valid().is_some_and(|valid| Arc::ptr_eq(valid, mask)),
            &Op::CloseGap(codes, _) => self.is_validity(mask, codes),
            _ => false,
        }
    }

    /// `value`'s code in a domain of steps, if that holds every value it can have.
    pub fn code_in(
        &mut self,
        domain: &Domain,
        value: Int,
        valid: Option<&Arc<Mask>>,
    ) -> Option<Int> {
        let Values::Steps { base, step } = domain.values else { return None };
        let step = i128::from(step);
        if value.step % step != 0 || value.base.checked_sub(base)? % step != 0 {
            return None;
        }
        let code = value.in_units(base, step);
        let (low, high) = code.bounds();
        if low < domain.nullable.into() || high > domain.last.into() {
            return None;
        }
        match valid {
            Some(valid) if domain.nullable => self.select(valid, code, Int::constant(0)?),
            Some(_) => None,
            None => Some(code),
        }
    }

    /// The same non-negative values, as codes with a step of 1.
    pub(crate) fn unit_steps(&mut self, value: Int) -> Int {
        let (low, high) = value.bounds();
        if value.step == 0 || value.step == 1 {
            return value;
        }
        let zero = Int { node: 0, base: 0, step: 0, last: 0 };
        Int { base: low, ..self.node(Op::Add(value.in_units(low, 1), zero), (high - low) as u64) }
    }

    /// The nodes that computing `results` takes.
    pub(crate) fn needed(&self, results: impl Iterator<Item = usize>) -> Vec<&Node> {
        let mut needed = vec![false; self.nodes.len()];
        results.for_each(|node| needed[node] = true);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if needed[index] {
                node.op.inputs().into_iter().for_each(|input| needed[input] = true);
            }
        }
        self.nodes.iter().zip(needed).filter_map(|(node, needed)| needed.then_some(node)).collect()
    }

    /// Bounds on a node's codes in one block.
    pub(crate) fn block_bounds(&self, node: usize, block: usize) -> (u64, u64) {
        let of = |int: &Int| {
            let (low, high) = int.bounds_of(self.block_bounds(int.node, block));
            (low as u64, high as u64)
        };
        match &self.nodes[node].op {
            Op::Codes(column) => column.0.block_bounds[block],
            Op::Add(a, b) => {
                let (a, b) = (of(a), of(b));
                (a.0 + b.0, a.1 + b.1)
            }
            Op::Divide(dividend, divisor) => {
                let (low, high) = of(dividend);
                (low / divisor, high / divisor)
            }
            _ => (0, self.nodes[node].last),
        }
    }
}
