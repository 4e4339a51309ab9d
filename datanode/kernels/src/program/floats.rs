//! Arithmetic on doubles.

use std::sync::Arc;

use super::{Int, MAX_DIVIDEND, Op, Program};
use crate::{Fractions, Mask, float_from_code};

/// Past this many whole numbers, a pass to find a float's true bounds is worth its time.
const MAX_LOOSE_BUCKETS: f64 = 4096.0;

/// A double for each row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Float(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Abs,
    Sqrt,
    Round(Rounding),
    Ln,
    Log2,
    Log10,
    Exp,
    Sin,
    Cos,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FloatOp {
    Add,
    Subtract,
    Multiply,
    Divide,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    Down,
    Up,
    TowardZero,
    /// Halves go away from zero.
    Nearest,
}

impl Rounding {
    #[inline(always)]
    pub(crate) fn apply(self, value: f64) -> f64 {
        match self {
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
            Self::TowardZero => value.trunc(),
            Self::Nearest => value.round(),
        }
    }
}

impl FloatOp {
    #[inline(always)]
    pub(crate) fn apply(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
        }
    }
}

impl Function {
    #[inline(always)]
    pub(crate) fn apply(self, value: f64) -> f64 {
        match self {
            Self::Abs => value.abs(),
            Self::Sqrt => value.sqrt(),
            Self::Round(rounding) => rounding.apply(value),
            Self::Ln => value.ln(),
            Self::Log2 => value.log2(),
            Self::Log10 => value.log10(),
            Self::Exp => value.exp(),
            Self::Sin => value.sin(),
            Self::Cos => value.cos(),
        }
    }
}

impl Program {
    fn float(&mut self, op: Op) -> Float {
        Float(self.node(op, u64::MAX).node)
    }

    pub fn float_constant(&mut self, value: f64) -> Float {
        self.float(Op::Constant(value.to_bits()))
    }

    /// `value / divisor`.
    pub fn int_to_float(&mut self, value: Int, divisor: f64) -> Option<Float> {
        let (low, high) = value.bounds();
        (low >= i64::MIN.into() && high <= i64::MAX.into())
            .then(|| self.float(Op::IntToFloat(value, divisor)))
    }

    /// The floats that a node's unscaled codes stand for, and zero for NULL; see [`crate::float_code`].
    pub fn code_to_float(&mut self, codes: Int) -> Float {
        self.float(Op::CodeToFloat(codes.node))
    }

    pub fn float_to_code(&mut self, value: Float) -> Int {
        match self.nodes[value.0].op {
            Op::CodeToFloat(node) => Int { node, base: 0, step: 1, last: u64::MAX },
            _ => self.node(Op::FloatToCode(value.0), u64::MAX),
        }
    }

    pub fn float_op(&mut self, op: FloatOp, a: Float, b: Float) -> Float {
        self.float(Op::Float(op, a.0, b.0))
    }

    /// The sign of `a - b` in SQL's order, where NaN is the greatest float.
    pub fn compare_floats(&mut self, a: Float, b: Float) -> Int {
        Int { base: -1, ..self.node(Op::Compare(a.0, b.0), 2) }
    }

    /// `value` rounded to an integer, for the given rows.
    pub fn round(&mut self, value: Float, rounding: Rounding, rows: &Mask) -> Option<Int> {
        let bounds =
            self.float_bounds(value, rows, |[low, high]| high - low < MAX_LOOSE_BUCKETS)?;
        let [low, high] = bounds.map(|bound| rounding.apply(bound));
        if ![low, high].iter().all(|bound| bound.abs() < MAX_DIVIDEND as f64) {
            return None;
        }
        self.spanning(Op::Round(rounding, value.0, low), (low as i128, high as i128), 1)
    }

    pub fn select_float(&mut self, mask: &Arc<Mask>, then: Float, otherwise: Float) -> Float {
        if let Op::CodeToFloat(codes) = self.nodes[then.0].op
            && self.nodes[otherwise.0].op == Op::Constant(0)
            && self.is_validity(mask, codes)
        {
            return then;
        }
        let [then, otherwise] =
            [then, otherwise].map(|Float(node)| Int { node, base: 0, step: 1, last: u64::MAX });
        let flags = self.flags(mask).node;
        self.float(Op::Select { flags, then, otherwise })
    }

    /// What a node's unscaled codes stand for, except that minus zero is zero.
    pub fn fractions_to_float(&mut self, mut codes: Int, fractions: Fractions) -> Option<Float> {
        if let Some(zero) = fractions.minus_zero {
            codes = self.node(Op::CloseGap(codes.node, zero), codes.last - 1);
        }
        self.int_to_float(
            codes.affine(fractions.step.into(), fractions.base.into())?,
            fractions.denominator,
        )
    }

    /// The integer and the divisor that a float was made of.
    pub fn fraction(&self, value: Float) -> Option<(Int, f64)> {
        match self.nodes[value.0].op {
            Op::IntToFloat(numerator, divisor) => Some((numerator, divisor)),
            _ => None,
        }
    }

    /// With zero in place of minus zero.
    pub fn with_one_zero(&mut self, value: Float) -> Float {
        let zero = self.float_constant(0.0);
        if self.fraction(value).is_some() {
            value
        } else {
            self.float_op(FloatOp::Add, value, zero)
        }
    }

    pub fn function(&mut self, function: Function, value: Float) -> Float {
        self.float(Op::Function(function, value.0))
    }

    /// Bounds on `value` in the given rows: those that follow from its inputs' if they `suffice`,
    /// and otherwise the least and the greatest, which takes a pass.
    pub fn float_bounds(
        &mut self,
        value: Float,
        rows: &Mask,
        suffice: impl Fn(&[f64; 2]) -> bool,
    ) -> Option<[f64; 2]> {
        self.loose_bounds(value.0, 0).filter(suffice).or_else(|| {
            let codes = self.float_to_code(value);
            Some(self.extremes(codes.node, rows)?.map(float_from_code))
        })
    }

    /// Finite bounds. Rounding keeps the order, so they hold without any margin.
    fn loose_bounds(&self, node: usize, depth: usize) -> Option<[f64; 2]> {
        const MAX_DEPTH: usize = 4;
        let of = |node| (depth < MAX_DEPTH).then(|| self.loose_bounds(node, depth + 1))?;
        let corners = match self.nodes[node].op {
            Op::Constant(bits) => vec![f64::from_bits(bits)],
            Op::IntToFloat(value, divisor) => {
                <[_; 2]>::from(value.bounds()).map(|bound| bound as f64 / divisor).to_vec()
            }
            Op::CodeToFloat(codes) => {
                let Op::Codes(column) = &self.nodes[codes].op else { return None };
                let codes = column.0.block_bounds.iter().flat_map(|&bounds| <[_; 2]>::from(bounds));
                codes.map(float_from_code).collect()
            }
            Op::Float(op, a, b) => {
                let (a, b) = (of(a)?, of(b)?);
                if op == FloatOp::Divide && b[0] <= 0.0 && b[1] >= 0.0 {
                    return None;
                }
                a.iter().flat_map(|&a| b.map(|b| op.apply(a, b))).collect()
            }
            _ => return None,
        };
        let bounds = |[low, high]: [f64; 2], &corner: &f64| {
            corner.is_finite().then(|| [low.min(corner), high.max(corner)])
        };
        corners.iter().try_fold([f64::MAX, f64::MIN], bounds)
    }
}
