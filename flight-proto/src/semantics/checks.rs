//! Once types are settled: makes overflow an error, rounds casts, and leaves floats one NaN and,
//! wherever they are compared by their bits, one zero. Lengths of time get their rules here too.

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::functions::math::round;
use datafusion::logical_expr::expr::{InList, InSubquery, ScalarFunction, SetComparison};
use datafusion::logical_expr::{
    BinaryExpr, Cast, Distinct, Expr, ExprSchemable, LogicalPlan, Operator, SortExpr, TryCast, lit,
};

use super::{Scalar, date_part, intervals, with_seconds};
use crate::plan::shape::{is_widening, scale};

pub(super) fn rewrite(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let is_exact = |expr: &Expr| {
        expr.get_type(schema)
            .is_ok_and(|data_type| data_type.is_integer() || data_type.is_decimal())
    };
    if matches!(&expr, Expr::ScalarFunction(call) if call.name() == "date_part")
        && let Some(part) = date_part::of_length(&expr, schema)?
    {
        return Ok(part);
    }
    intervals::check(&expr, schema)?;
    match &mut expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if op.is_numerical_operators() => {
            let checked = [Scalar::Add, Scalar::Subtract, Scalar::Multiply]
                .into_iter()
                .find(|scalar| scalar.operator() == Some(*op));
            if let Some(checked) = checked.filter(|_| is_exact(left) && is_exact(right)) {
                return Ok(checked.call(vec![std::mem::take(left), std::mem::take(right)]));
            }
            // Only the outermost result needs it; a divisor's zero has a sign that matters.
            strip_canonical(left);
            if *op != Operator::Divide {
                strip_canonical(right);
            }
            canonicalize(&mut expr, schema);
        }
        Expr::Negative(operand) if is_exact(operand) => {
            return Ok(Scalar::Negate.call(vec![std::mem::take(operand)]));
        }
        Expr::Negative(_) => canonicalize(&mut expr, schema),
        Expr::ScalarFunction(call) if Scalar::of(&call.func) == Some(Scalar::NamedCast) => {
            return Ok(call.args.remove(0));
        }
        // Folding the digits into a constant would change the result's scale under its readers.
        Expr::ScalarFunction(call)
            if call.name() == "round"
                && call.args.get(1).is_some_and(|digits| digits.as_literal().is_none()) =>
        {
            let settled = expr.get_type(schema)?;
            return Ok(Scalar::Canonical.call(vec![datafusion::logical_expr::cast(expr, settled)]));
        }
        // These compare their arguments by their bits.
        Expr::ScalarFunction(call) if matches!(call.name(), "nullif" | "greatest" | "least") => {
            if call.args.iter().any(|argument| intervals::is_interval(argument, schema)) {
                return Ok(intervals::picked(call));
            }
            call.args.iter_mut().for_each(|argument| canonicalize(argument, schema))
        }
        Expr::ScalarFunction(call) if Scalar::of(&call.func).is_none() => {
            canonicalize(&mut expr, schema)
        }
        Expr::Cast(_) | Expr::TryCast(_) => return cast(expr, schema),
        // The optimiser intersects lists of one column's values, as if neither could meet NULL.
        Expr::InList(InList { expr: tested, list, .. }) => {
            list.iter_mut().chain([&mut **tested]).for_each(|item| canonicalize(item, schema));
            return Ok(Scalar::Canonical.call(vec![expr]));
        }
        // It also makes such a list of equalities joined by OR.
        Expr::BinaryExpr(BinaryExpr { op: Operator::Or, left, right })
            if is_one_column(left, right) =>
        {
            return Ok(Scalar::Canonical.call(vec![expr]));
        }
        Expr::InSubquery(InSubquery { expr: tested, subquery, .. })
        | Expr::SetComparison(SetComparison { expr: tested, subquery, .. }) => {
            intervals::test_by_span(tested, subquery, schema)?
        }
        Expr::AggregateFunction(call) => {
            if call.params.distinct || call.func.name() == "approx_distinct" {
                intervals::distinct_by_span(call.func.name(), &mut call.params.args, schema)?;
                call.params.args.iter_mut().for_each(|argument| canonicalize(argument, schema));
            }
            canonicalize_order(&mut call.params.order_by, schema)?;
            if call.func.name() == "median"
                && call.params.args[0].get_type(schema)? == DataType::Float64
            {
                return Ok(super::percentile::for_median(call.clone()));
            }
        }
        Expr::WindowFunction(call) => {
            if call.params.distinct {
                intervals::distinct_by_span(call.fun.name(), &mut call.params.args, schema)?;
            }
            call.params.partition_by.iter_mut().try_for_each(|key| as_key(key, schema))?;
            canonicalize_order(&mut call.params.order_by, schema)?;
        }
        _ => {}
    }
    Ok(expr)
}

pub(super) fn rewrite_plan(mut plan: LogicalPlan, schema: &DFSchema) -> Result<LogicalPlan> {
    match &mut plan {
        LogicalPlan::Sort(sort) => canonicalize_order(&mut sort.expr, schema)?,
        LogicalPlan::Distinct(Distinct::On(distinct)) => {
            let order = distinct.sort_expr.iter_mut().flatten().map(|key| &mut key.expr);
            distinct.on_expr.iter_mut().chain(order).try_for_each(|key| as_key(key, schema))?;
        }
        _ => {}
    }
    intervals::rewrite_plan(plan, schema)
}

fn cast(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let lenient = matches!(expr, Expr::TryCast(_));
    let (Expr::Cast(Cast { expr: operand, field })
    | Expr::TryCast(TryCast { expr: operand, field })) = &mut expr
    else {
        return Ok(expr);
    };
    let (from, to) = (operand.get_type(schema)?, field.data_type());
    if let Expr::Literal(decimal, _) = &mut **operand
        && from.is_decimal()
        && to.is_floating()
    {
        // Through text, a constant becomes the nearest float. Arrow's division can miss by a bit.
        *decimal = decimal.cast_to(&DataType::Utf8)?;
        return Ok(expr);
    }
    if let (Expr::Literal(ScalarValue::Utf8(Some(text)), _), DataType::Timestamp(..)) =
        (&mut **operand, to)
    {
        *text = with_seconds(text).into_owned();
    }
    // Arrow would cut the fraction off; and where it does round, the optimiser would drop the cast
    // from a comparison. After `round`, the cast changes no value.
    if let Some(digits) = scale(to)
        && ((from.is_floating() && to.is_integer())
            || (from.is_decimal() && scale(&from) > Some(digits)))
    {
        **operand = round()
            .call(vec![std::mem::take(operand), lit(ScalarValue::Int32(Some(digits as i32)))]);
    }
    let changes_time =
        matches!((&from, to), (DataType::Timestamp(..), DataType::Timestamp(..))) && from != *to;
    let narrows =
        from.is_numeric() && is_widening(&from, to).is_none() && (lenient || to.is_temporal());
    Ok(if changes_time || narrows { Scalar::Canonical.call(vec![expr]) } else { expr })
}

fn is_one_column(left: &Expr, right: &Expr) -> bool {
    let columns = left.column_refs();
    columns.len() == 1 && columns == right.column_refs()
}

fn canonicalize(expr: &mut Expr, schema: &DFSchema) {
    if expr.get_type(schema).is_ok_and(|data_type| data_type.is_floating()) {
        strip_canonical(expr);
        *expr = Scalar::Canonical.call(vec![std::mem::take(expr)]);
    }
}

fn canonicalize_order(order: &mut [SortExpr], schema: &DFSchema) -> Result<()> {
    order.iter_mut().try_for_each(|key| as_key(&mut key.expr, schema))
}

/// Gives equal values equal bits, for an operator that sorts or partitions by them.
fn as_key(key: &mut Expr, schema: &DFSchema) -> Result<()> {
    canonicalize(key, schema);
    intervals::by_span(key, schema)
}

/// Leaves the marker on a cast, where it is there for the optimiser.
fn strip_canonical(expr: &mut Expr) {
    if let Expr::ScalarFunction(ScalarFunction { func, args }) = expr
        && Scalar::of(func) == Some(Scalar::Canonical)
        && !matches!(args[0], Expr::Cast(_) | Expr::TryCast(_))
    {
        *expr = args.remove(0);
    }
}
