//! Makes whatever groups, matches or picks intervals go by their spans, as comparisons do: `1 month`
//! and `30 days` are one value. A result is always one of the intervals given, never one made from a
//! span, since equal intervals can still take a date to different days.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, JoinConstraint, Result, not_impl_err};
use datafusion::logical_expr::expr::{InList, ScalarFunction};
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{
    Aggregate, Between, BinaryExpr, Case, Distinct, Expr, ExprSchemable, LogicalPlan, Projection,
    Subquery, col, when,
};

use super::{Scalar, extreme};

/// The functions that are known not to compare what their arguments hold.
const ONLY_MOVE_VALUES: &[&str] = &[
    "array_agg",
    "array_append",
    "array_concat",
    "array_element",
    "array_length",
    "array_prepend",
    "array_slice",
    "array_to_string",
    "arrow_typeof",
    "cardinality",
    "coalesce",
    "count",
    "first_value",
    "get_field",
    "lag",
    "last_value",
    "lead",
    "make_array",
    "named_struct",
    "nth_value",
    "struct",
];

pub(super) fn is_interval(expr: &Expr, schema: &DFSchema) -> bool {
    matches!(expr.get_type(schema), Ok(DataType::Interval(_)))
}

/// Whether it is a list, struct or map with an interval somewhere inside.
fn holds_intervals(expr: &Expr, schema: &DFSchema) -> bool {
    let inside = |data_type: DataType| {
        let fields = Schema::new(vec![Field::new("", data_type, true)]);
        let fields = fields.flattened_fields();
        fields[1..].iter().any(|field| matches!(field.data_type(), DataType::Interval(_)))
    };
    expr.get_type(schema).is_ok_and(|data_type| data_type.is_nested() && inside(data_type))
}

/// Inside a list or a struct, DataFusion compares intervals by their months, days and times.
fn refuse_nested<'a>(
    compared: impl IntoIterator<Item = &'a Expr>,
    schema: &DFSchema,
) -> Result<()> {
    match compared.into_iter().any(|expr| holds_intervals(expr, schema)) {
        true => not_impl_err!("comparing intervals inside a list or a struct; take them out first"),
        false => Ok(()),
    }
}

/// Refuses an expression that may compare the intervals inside a list or a struct.
pub(super) fn check(expr: &Expr, schema: &DFSchema) -> Result<()> {
    let compared = |function: &str, distinct: bool, args: &[Expr]| {
        let compares = distinct || !ONLY_MOVE_VALUES.contains(&function);
        if compares && args.iter().any(|arg| holds_intervals(arg, schema)) {
            return not_impl_err!("{function} of intervals inside a list or a struct");
        }
        Ok(())
    };
    match expr {
        Expr::BinaryExpr(BinaryExpr { left: tested, .. })
        | Expr::InList(InList { expr: tested, .. })
        | Expr::Between(Between { expr: tested, .. })
        | Expr::Case(Case { expr: Some(tested), .. }) => refuse_nested([&**tested], schema),
        Expr::ScalarFunction(call) => compared(call.name(), false, &call.args),
        Expr::AggregateFunction(call) => {
            compared(call.func.name(), call.params.distinct, &call.params.args)
        }
        Expr::WindowFunction(call) => {
            compared(call.fun.name(), call.params.distinct, &call.params.args)
        }
        _ => Ok(()),
    }
}

fn span(interval: &Expr) -> Expr {
    Scalar::Span.call(vec![interval.clone().unalias()])
}

/// Replaces a key that is an interval by its span.
pub(super) fn by_span(key: &mut Expr, schema: &DFSchema) -> Result<()> {
    if is_interval(key, schema) {
        *key = span(key);
    }
    refuse_nested([&*key], schema)
}

/// For `nullif`, `greatest` and `least`: the argument whose span the function picks.
pub(super) fn picked(call: &ScalarFunction) -> Expr {
    let best = call.func.call(call.args.iter().map(span).collect());
    let choices = call.args.iter().map(|choice| (span(choice).into(), choice.clone().into()));
    Expr::Case(Case::new(Some(best.into()), choices.collect(), None))
}

/// For IN, ANY and ALL.
pub(super) fn test_by_span(
    tested: &mut Expr,
    query: &mut Subquery,
    schema: &DFSchema,
) -> Result<()> {
    refuse_nested([&*tested], schema)?;
    let column = Expr::from(query.subquery.schema().qualified_field(0));
    if is_interval(tested, schema) || is_interval(&column, query.subquery.schema()) {
        *tested = span(tested);
        let spans =
            Projection::try_new(vec![span(&column).alias("span")], Arc::clone(&query.subquery))?;
        query.subquery = Arc::new(LogicalPlan::Projection(spans));
    }
    Ok(())
}

/// For the arguments of an aggregate with DISTINCT.
pub(super) fn distinct_by_span(function: &str, args: &mut [Expr], schema: &DFSchema) -> Result<()> {
    match function {
        "count" | "approx_distinct" => args.iter_mut().try_for_each(|arg| by_span(arg, schema))?,
        "min" | "max" => {}
        _ if args.iter().any(|arg| is_interval(arg, schema)) => {
            return not_impl_err!(
                "{function}(DISTINCT) of intervals; use SELECT DISTINCT in a subquery"
            );
        }
        _ => {}
    }
    Ok(())
}

pub(super) fn rewrite_plan(mut plan: LogicalPlan, schema: &DFSchema) -> Result<LogicalPlan> {
    match &mut plan {
        LogicalPlan::Join(join) => {
            for (left, right) in &mut join.on {
                refuse_nested([&*left], join.left.schema())?;
                if is_interval(left, join.left.schema()) || is_interval(right, join.right.schema())
                {
                    (*left, *right) = (span(left), span(right));
                    // The keys of USING must be columns.
                    join.join_constraint = JoinConstraint::On;
                }
            }
        }
        LogicalPlan::Distinct(Distinct::All(input)) => {
            let keys = Vec::from_iter(input.schema().iter().map(Expr::from));
            refuse_nested(&keys, schema)?;
            if keys.iter().any(|key| is_interval(key, schema)) {
                return grouped_by_span(&Aggregate::try_new(Arc::clone(input), keys, Vec::new())?);
            }
        }
        LogicalPlan::Aggregate(aggregate) => {
            let keys = grouping_set_to_exprlist(&aggregate.group_expr)?;
            refuse_nested(keys.iter().copied(), schema)?;
            if keys.iter().any(|key| is_interval(key, schema)) {
                return grouped_by_span(aggregate);
            }
        }
        LogicalPlan::RecursiveQuery(query) if query.is_distinct => {
            let columns = query.static_term.schema();
            let has_intervals = |key| is_interval(&key, columns) || holds_intervals(&key, columns);
            if columns.iter().map(Expr::from).any(has_intervals) {
                return not_impl_err!("a recursive UNION of intervals; use UNION ALL");
            }
        }
        _ => {}
    }
    Ok(plan)
}

/// Groups by spans, and shows in the place of each the `min` of its group's intervals.
fn grouped_by_span(aggregate: &Aggregate) -> Result<LogicalPlan> {
    let schema = aggregate.input.schema();
    let spanned = |mut key: Expr| {
        by_span(&mut key, schema)?;
        Ok(Transformed::yes(key))
    };
    let groups = aggregate.group_expr.iter().cloned().map(|key| match key {
        Expr::GroupingSet(_) => Ok(key.map_children(spanned)?.data),
        _ => Ok(spanned(key)?.data),
    });
    let keys = grouping_set_to_exprlist(&aggregate.group_expr)?.into_iter().enumerate();
    let intervals = Vec::from_iter(keys.filter(|(_, key)| is_interval(key, schema)));
    let shown = |position: usize| format!("interval_key_{position}");
    let least = intervals.iter().map(|&(position, key)| {
        extreme::min().call(vec![key.clone().unalias()]).alias(shown(position))
    });
    let grouped = Aggregate::try_new(
        Arc::clone(&aggregate.input),
        groups.collect::<Result<_>>()?,
        aggregate.aggr_expr.iter().cloned().chain(least).collect(),
    )?;

    let mut columns = Vec::from_iter(aggregate.schema.iter().map(Expr::from));
    for (position, _) in intervals {
        // A grouping set that leaves the key out has no span, but it does have a `min`.
        let has_span = Expr::from(grouped.schema.qualified_field(position)).is_not_null();
        let (table, field) = aggregate.schema.qualified_field(position);
        columns[position] = when(has_span, col(shown(position)))
            .end()?
            .alias_qualified(table.cloned(), field.name());
    }
    let grouped = Arc::new(LogicalPlan::Aggregate(grouped));
    Ok(LogicalPlan::Projection(Projection::try_new(columns, grouped)?))
}
