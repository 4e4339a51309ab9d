//! A filter, restated exactly as tests on the values of single columns.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{
    BinaryExpr, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr, NotExpr,
};

use super::ValueSet;
use crate::file::Bounds;
use crate::plan::shape::{Monotone, literal, scalar_call};
use crate::semantics::Scalar;
use crate::value::Value;

/// Holds for exactly the rows where the filter is TRUE. There is no NOT and no third truth value:
/// negation is pushed into the leaves, where NULL is a value like any other.
#[derive(Clone, Debug)]
pub enum Condition {
    In {
        column: usize,
        values: ValueSet,
    },
    All(Vec<Condition>),
    Any(Vec<Condition>),
    /// Something that only evaluating `expr` can tell.
    Is {
        expr: PhysicalExprRef,
        expected: bool,
    },
}

/// Where a column's values may lie, in some group of rows: `low..end`, and perhaps NULL.
#[derive(Clone, Copy)]
pub struct Extent<'a> {
    pub low: &'a Value,
    pub end: &'a Value,
    pub null: bool,
}

impl<'a> From<&'a Bounds> for Extent<'a> {
    fn from(bounds: &'a Bounds) -> Self {
        Self { low: &bounds.low, end: &bounds.end, null: bounds.nulls > 0 }
    }
}

impl Condition {
    pub const ALWAYS: Self = Self::All(Vec::new());
    const NEVER: Self = Self::Any(Vec::new());

    pub fn new(filter: &PhysicalExprRef, schema: &Schema) -> Self {
        Self::when(filter, true, schema)
    }

    /// False only if no row within the columns' extents can meet the condition.
    pub fn may_hold<'a>(&self, extent: &impl Fn(usize) -> Option<Extent<'a>>) -> bool {
        match self {
            Self::In { column, values } => extent(*column).is_none_or(|extent| {
                (extent.null && values.has_null()) || values.overlaps(extent.low, extent.end)
            }),
            Self::All(parts) => parts.iter().all(|part| part.may_hold(extent)),
            Self::Any(parts) => parts.iter().any(|part| part.may_hold(extent)),
            Self::Is { .. } => true,
        }
    }

    /// A set that holds the column's value in every row that meets the condition.
    pub fn values_of(&self, wanted: usize) -> ValueSet {
        match self {
            Self::In { column, values } if *column == wanted => values.clone(),
            Self::All(parts) => {
                ValueSet::intersection(parts.iter().map(|part| part.values_of(wanted)))
            }
            Self::Any(parts) => ValueSet::union(parts.iter().map(|part| part.values_of(wanted))),
            _ => ValueSet::default().complement(),
        }
    }

    /// The rows where `expr` is `expected`, and so not NULL.
    fn when(expr: &PhysicalExprRef, expected: bool, schema: &Schema) -> Self {
        if let Some((Scalar::Canonical, [shielded])) = scalar_call(expr) {
            return Self::when(shielded, expected, schema);
        }
        if let Some(not) = expr.downcast_ref::<NotExpr>() {
            return Self::when(not.arg(), !expected, schema);
        }
        if let Some(value) = literal(expr) {
            return if *value == ScalarValue::Boolean(Some(expected)) {
                Self::ALWAYS
            } else {
                Self::NEVER
            };
        }
        if let Some(binary) = expr.downcast_ref::<BinaryExpr>()
            && matches!(binary.op(), Operator::And | Operator::Or)
        {
            let parts = operands(expr, *binary.op())
                .into_iter()
                .map(|part| Self::when(part, expected, schema));
            return Self::combine((*binary.op() == Operator::And) == expected, parts);
        }
        match test_of_one_column(expr, expected, schema) {
            Some((operand, values)) => {
                Self::In { column: operand.column, values: operand.preimage(values) }
            }
            None => Self::Is { expr: Arc::clone(expr), expected },
        }
    }

    /// AND or OR of the parts. Tests of one column become one, and come first: they are cheap and
    /// cannot fail. The other parts keep their order, as an earlier one may guard a later one.
    fn combine(all: bool, parts: impl Iterator<Item = Self>) -> Self {
        let mut by_column = BTreeMap::<usize, Vec<ValueSet>>::new();
        let mut others = Vec::new();
        for part in parts {
            match part {
                Self::In { column, values } => by_column.entry(column).or_default().push(values),
                other => others.push(other),
            }
        }
        let merge = if all { ValueSet::intersection } else { ValueSet::union };
        let merged =
            by_column.into_iter().map(|(column, sets)| Self::In { column, values: merge(sets) });
        let mut parts = Vec::from_iter(merged.chain(others));
        match parts.len() {
            1 => parts.remove(0),
            _ if all => Self::All(parts),
            _ => Self::Any(parts),
        }
    }
}

/// The operands of a chain of one operator, left to right.
fn operands(expr: &PhysicalExprRef, op: Operator) -> Vec<&PhysicalExprRef> {
    let (mut found, mut pending) = (Vec::new(), vec![expr]);
    while let Some(expr) = pending.pop() {
        match expr.downcast_ref::<BinaryExpr>().filter(|binary| *binary.op() == op) {
            Some(binary) => pending.extend([binary.right(), binary.left()]),
            None => found.push(expr),
        }
    }
    found
}

/// The operand that `expr` tests, and those of its values for which `expr` is `expected`.
fn test_of_one_column(
    expr: &PhysicalExprRef,
    expected: bool,
    schema: &Schema,
) -> Option<(Monotone, ValueSet)> {
    let point = |value: Value| (value.clone(), value.next());
    // For tests that are never NULL, and for tests that are NULL just when their operand is.
    let total = |set: ValueSet, wanted: bool| if wanted { set } else { set.complement() };
    let strict = |set: ValueSet, wanted: bool| {
        if wanted { set } else { ValueSet::union([set, ValueSet::null()]).complement() }
    };
    let operand = |expr| Monotone::new(expr, schema);

    if let Some(test) = expr.downcast_ref::<IsNullExpr>() {
        return Some((operand(test.arg())?, total(ValueSet::null(), expected)));
    }
    if let Some(test) = expr.downcast_ref::<IsNotNullExpr>() {
        return Some((operand(test.arg())?, total(ValueSet::null(), !expected)));
    }
    if let Some(test) = expr.downcast_ref::<InListExpr>() {
        let list: Option<Vec<_>> =
            test.list().iter().map(|item| Value::of_scalar(literal(item)?)).collect();
        let (nulls, list): (Vec<_>, Vec<_>) =
            list?.into_iter().partition(|value| *value == Value::Null);
        let member = expected != test.negated();
        let set = strict(ValueSet::new(list.into_iter().map(point)), member);
        return Some((
            operand(test.expr())?,
            if member || nulls.is_empty() { set } else { ValueSet::default() },
        ));
    }
    if let Some(like) = expr.downcast_ref::<LikeExpr>().filter(|like| !like.case_insensitive()) {
        let prefix = literal(like.pattern())?
            .try_as_str()??
            .strip_suffix('%')
            .filter(|prefix| !prefix.contains(['%', '_', '\\']))?;
        let set =
            ValueSet::new([(Value::Bytes(prefix.into()), Value::after_prefix(prefix.as_bytes()))]);
        return Some((operand(like.expr())?, strict(set, expected != like.negated())));
    }
    let Some(binary) = expr.downcast_ref::<BinaryExpr>() else {
        let flag = ValueSet::new([point(Value::Int(expected.into()))]);
        return (expr.data_type(schema).ok()? == DataType::Boolean)
            .then_some((operand(expr)?, flag));
    };
    let (tested, op, constant) = match literal(binary.right()) {
        Some(constant) => (binary.left(), *binary.op(), constant),
        None => (binary.right(), binary.op().swap()?, literal(binary.left())?),
    };
    let (value, next) = point(Value::of_scalar(constant)?);
    let is_null = value == Value::Null;
    let (range, wanted) = match op {
        Operator::IsNotDistinctFrom | Operator::IsDistinctFrom => {
            return Some((
                operand(tested)?,
                total(
                    ValueSet::new([(value, next)]),
                    expected == (op == Operator::IsNotDistinctFrom),
                ),
            ));
        }
        Operator::Eq => ((value, next), expected),
        Operator::NotEq => ((value, next), !expected),
        Operator::Lt => ((Value::Lowest, value), expected),
        Operator::GtEq => ((Value::Lowest, value), !expected),
        Operator::LtEq => ((Value::Lowest, next), expected),
        Operator::Gt => ((Value::Lowest, next), !expected),
        _ => return None,
    };
    Some((
        operand(tested)?,
        if is_null { ValueSet::default() } else { strict(ValueSet::new([range]), wanted) },
    ))
}
