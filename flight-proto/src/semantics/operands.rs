//! Chooses common types before DataFusion does, where its choice would lose values: it turns
//! floats into decimals, and times into nanoseconds.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::binary::type_union_resolution;
use datafusion::logical_expr::expr::{InList, InSubquery, ScalarFunction, SetComparison};
use datafusion::logical_expr::{
    Aggregate, Between, BinaryExpr, Case, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder,
    Operator, Projection, Union, Values, WindowFrameBound, cast, lit,
};

use super::{Scalar, intervals, timestamp_type};

pub(super) fn rewrite(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    match &mut expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if op.is_numerical_operators() => {
            arithmetic(left, *op, right, schema)
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if op.negate().is_some() => {
            compare(vec![left, right], schema)
        }
        Expr::Between(Between { expr, low, high, .. }) => compare(vec![expr, low, high], schema),
        Expr::InList(InList { expr, list, .. }) => {
            compare([&mut **expr].into_iter().chain(list).collect(), schema)
        }
        Expr::Case(Case { expr, when_then_expr, else_expr }) => {
            let (mut whens, mut thens): (Vec<_>, Vec<_>) =
                when_then_expr.iter_mut().map(|(when, then)| (&mut **when, &mut **then)).unzip();
            whens.extend(expr.as_deref_mut());
            thens.extend(else_expr.as_deref_mut());
            compare(whens, schema);
            unify(thens, schema);
        }
        Expr::InSubquery(InSubquery { expr, subquery, .. })
        | Expr::SetComparison(SetComparison { expr, subquery, .. }) => {
            let types =
                [type_of(expr, schema), subquery.subquery.schema().field(0).data_type().clone()];
            if let Some(common) = common_type(&types) {
                convert(expr, &types[0], &common);
                subquery.subquery = convert_columns(&subquery.subquery, &[Some(common)])?;
            }
        }
        Expr::ScalarFunction(ScalarFunction { func, args }) => {
            match (func.name(), args.as_mut_slice()) {
                ("coalesce" | "nullif" | "nvl" | "greatest" | "least" | "make_array", args) => {
                    unify(args.iter_mut().collect(), schema)
                }
                ("date_trunc" | "date_bin", [_, time, origin @ ..]) => {
                    if matches!(type_of(time, schema), DataType::Date32 | DataType::Utf8) {
                        cast_in_place(time, timestamp_type(None));
                    }
                    // Only with an origin in nanoseconds does `date_bin` keep its source's unit.
                    if let (DataType::Timestamp(_, zone), [origin]) =
                        (type_of(time, schema), origin)
                    {
                        cast_in_place(origin, DataType::Timestamp(TimeUnit::Nanosecond, zone));
                    }
                }
                // The result's scale follows the digits only if they are a constant of this type.
                ("round", [_, digits @ Expr::Literal(ScalarValue::Int64(_), _)]) => {
                    if let Some(Ok(narrowed)) =
                        digits.as_literal().map(|digits| digits.cast_to(&DataType::Int32))
                    {
                        *digits = lit(narrowed);
                    }
                }
                // DataFusion would go through DOUBLE, and leave a decimal no room to round up.
                ("floor" | "ceil" | "trunc", [number]) => match type_of(number, schema) {
                    integer if integer.is_integer() => return Ok(std::mem::take(number)),
                    DataType::Decimal128(precision @ ..38, scale) => {
                        cast_in_place(number, DataType::Decimal128(precision + 1, scale))
                    }
                    _ => {}
                },
                ("now" | "to_timestamp", _) => {
                    if let DataType::Timestamp(_, zone) = type_of(&expr, schema) {
                        cast_in_place(&mut expr, timestamp_type(zone));
                    }
                }
                _ => {}
            }
        }
        // DataFusion would cut the default down to the value's type.
        Expr::WindowFunction(call) if matches!(call.fun.name(), "lag" | "lead") => {
            if let [value, _, default] = call.params.args.as_mut_slice() {
                let types = [type_of(value, schema), type_of(default, schema)];
                if types.iter().all(DataType::is_numeric)
                    && let Some(common) = common_type(&types).or(type_union_resolution(&types))
                {
                    cast_in_place(value, common);
                }
            }
        }
        // A number is a count of seconds, whatever the timestamp's own unit.
        Expr::Cast(cast) if type_of(&cast.expr, schema).is_integer() => {
            if let DataType::Timestamp(_, zone) = cast.field.data_type().clone() {
                cast_in_place(&mut cast.expr, DataType::Timestamp(TimeUnit::Second, zone));
            }
        }
        _ => {}
    }
    // DataFusion refuses the default frame over lengths of time. An offset would not fit their stand-ins.
    if let Expr::WindowFunction(call) = &mut expr {
        let frame = &call.params.window_frame;
        let has_no_offset = [&frame.start_bound, &frame.end_bound]
            .iter()
            .all(|bound| bound.is_unbounded() || **bound == WindowFrameBound::CurrentRow);
        if has_no_offset {
            for key in &mut call.params.order_by {
                intervals::by_span(&mut key.expr, schema)?;
                if matches!(key.expr.get_type(schema), Ok(DataType::Duration(_))) {
                    cast_in_place(&mut key.expr, DataType::Int64);
                }
            }
        }
    }
    Ok(expr)
}

pub(super) fn rewrite_plan(mut plan: LogicalPlan, schema: &DFSchema) -> Result<LogicalPlan> {
    match &mut plan {
        LogicalPlan::Join(join) => {
            join.on.iter_mut().for_each(|(left, right)| unify(vec![left, right], schema))
        }
        // If a cast changes a key's name, DataFusion gives the whole set an alias, and loses its keys.
        LogicalPlan::Aggregate(Aggregate { group_expr, .. }) => {
            if let [set @ Expr::GroupingSet(_)] = &mut group_expr[..] {
                *set =
                    std::mem::take(set).map_children(|key| Ok(Transformed::yes(named(key))))?.data;
            }
        }
        LogicalPlan::Values(values) => return retyped(values),
        LogicalPlan::Union(Union { inputs, schema }) => {
            let types = |column| {
                Vec::from_iter(
                    inputs.iter().map(|input| input.schema().field(column).data_type().clone()),
                )
            };
            let common = Vec::from_iter(
                (0..schema.fields().len()).map(|column| common_type(&types(column))),
            );
            let inputs = inputs
                .iter()
                .map(|input| convert_columns(input, &common))
                .collect::<Result<_>>()?;
            // A union's schema is not recomputed with the others'.
            return Ok(LogicalPlan::Union(Union::try_new_with_loose_types(inputs)?));
        }
        _ => {}
    }
    Ok(plan)
}

fn named(expr: Expr) -> Expr {
    match expr {
        Expr::Column(_) | Expr::Alias(_) => expr,
        _ => {
            let name = expr.schema_name().to_string();
            expr.alias(name)
        }
    }
}

/// The planner has already cast each column of VALUES to one type, by its own rules. This undoes that.
fn retyped(values: &mut Values) -> Result<LogicalPlan> {
    let mut rows = std::mem::take(&mut values.values);
    for (position, column) in values.schema.fields().iter().enumerate() {
        let mut cells = Vec::from_iter(rows.iter_mut().map(|row| &mut row[position]));
        for cell in &mut cells {
            **cell = std::mem::take(*cell).unalias();
            if let Expr::Cast(cast) = cell
                && cast.field.data_type() == column.data_type()
                && type_of(&cast.expr, &DFSchema::empty()).is_numeric()
                && column.data_type().is_numeric()
            {
                **cell = std::mem::take(&mut cast.expr);
            }
        }
        unify(cells, &DFSchema::empty());
    }
    LogicalPlanBuilder::values(rows)?.build()
}

/// An expression whose type is still unknown is left for DataFusion to resolve or report.
fn type_of(expr: &Expr, schema: &DFSchema) -> DataType {
    expr.get_type(schema).unwrap_or(DataType::Null)
}

fn arithmetic(left: &mut Expr, op: Operator, right: &mut Expr, schema: &DFSchema) {
    let types = [type_of(left, schema), type_of(right, schema)];
    if !types.iter().any(DataType::is_decimal) {
        match types {
            // A date would drop the interval's hours.
            [DataType::Date32, DataType::Interval(_)] => cast_in_place(left, timestamp_type(None)),
            [DataType::Interval(_), DataType::Date32] => cast_in_place(right, timestamp_type(None)),
            _ if op == Operator::Minus && types.iter().all(DataType::is_temporal) => {
                unify(vec![left, right], schema)
            }
            _ => {}
        }
    } else if types.iter().any(DataType::is_floating) {
        unify(vec![left, right], schema);
    } else if !types.iter().all(|data_type| data_type.is_numeric() || data_type.is_null()) {
        // An interval, scaled by a decimal.
    } else if op == Operator::Divide {
        // A decimal quotient would be cut off after a few digits.
        cast_in_place(left, DataType::Float64);
        *right = Scalar::Divisor.call(vec![cast(std::mem::take(right), DataType::Float64)]);
    } else {
        // As a BIGINT, a small constant would take 20 of the result's 38 digits.
        for operand in [left, right] {
            if let Expr::Literal(ScalarValue::Int64(Some(int)), _) = *operand {
                let digits = int.unsigned_abs().checked_ilog10().unwrap_or(0) as u8 + 1;
                *operand = lit(ScalarValue::Decimal128(Some(int.into()), digits, 0));
            }
        }
    }
}

/// The type in which to compare or mix values, where DataFusion would choose another.
fn common_type(types: &[DataType]) -> Option<DataType> {
    if types.iter().any(DataType::is_decimal) {
        return types.iter().filter(|data_type| data_type.is_floating()).max().cloned();
    }
    let timestamps = types.iter().filter_map(|data_type| match data_type {
        DataType::Timestamp(unit, zone) => Some((*unit, zone)),
        _ => None,
    });
    let unit = timestamps.clone().map(|(unit, _)| unit).max()?.max(TimeUnit::Microsecond);
    let mixed =
        types.iter().any(|data_type| matches!(data_type, DataType::Date32 | DataType::Utf8));
    mixed.then(|| DataType::Timestamp(unit, timestamps.filter_map(|(_, zone)| zone.clone()).next()))
}

fn compare(mut exprs: Vec<&mut Expr>, schema: &DFSchema) {
    unify(exprs.iter_mut().map(|expr| &mut **expr).collect(), schema);
    compare_as_spans(exprs, schema);
}

/// Arrow compares intervals by their months, then days, then nanoseconds, as if none carried over.
fn compare_as_spans(exprs: Vec<&mut Expr>, schema: &DFSchema) {
    if exprs.iter().any(|expr| intervals::is_interval(expr, schema)) {
        exprs.into_iter().for_each(|expr| *expr = Scalar::Span.call(vec![std::mem::take(expr)]));
    }
}

fn unify(exprs: Vec<&mut Expr>, schema: &DFSchema) {
    let types = Vec::from_iter(exprs.iter().map(|expr| type_of(expr, schema)));
    if let Some(common) = common_type(&types) {
        exprs.into_iter().zip(&types).for_each(|(expr, from)| convert(expr, from, &common));
    }
}

fn convert(expr: &mut Expr, from: &DataType, common: &DataType) {
    let temporal = matches!(from, DataType::Date32 | DataType::Utf8) && common.is_temporal();
    if temporal || (from.is_decimal() && common.is_floating()) {
        cast_in_place(expr, common.clone());
    }
}

fn convert_columns(
    plan: &Arc<LogicalPlan>,
    common: &[Option<DataType>],
) -> Result<Arc<LogicalPlan>> {
    if common.iter().all(Option::is_none) {
        return Ok(Arc::clone(plan));
    }
    let columns = plan.schema().iter().zip(common).map(|((table, field), common)| {
        let mut expr = Expr::from((table, field));
        common.iter().for_each(|common| convert(&mut expr, field.data_type(), common));
        expr.alias_qualified(table.cloned(), field.name())
    });
    Ok(Arc::new(LogicalPlan::Projection(Projection::try_new(columns.collect(), Arc::clone(plan))?)))
}

fn cast_in_place(expr: &mut Expr, data_type: DataType) {
    *expr = cast(std::mem::take(expr), data_type);
}
