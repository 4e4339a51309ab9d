//! Spells out what DataFusion drops when it turns subqueries into joins: the NULL that `IN` gives
//! when it cannot tell, and the error of a scalar subquery with several rows.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::functions_aggregate::expr_fn::{count, first_value};
use datafusion::logical_expr::expr::{Exists, InSubquery, SetComparison};
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    Expr, ExprSchemable, Filter, LogicalPlan, LogicalPlanBuilder, Subquery, col, lit,
};

use super::{Scalar, correlation};

pub(super) fn rewrite(expr: Expr, _: &DFSchema) -> Result<Expr> {
    if let Expr::Exists(Exists { subquery, .. })
    | Expr::InSubquery(InSubquery { subquery, .. })
    | Expr::SetComparison(SetComparison { subquery, .. }) = &expr
    {
        correlation::check(&subquery.subquery, true)?;
    }
    match expr {
        Expr::ScalarSubquery(query)
            if query.outer_ref_columns.is_empty()
                && query.subquery.max_rows().is_none_or(|rows| rows > 1) =>
        {
            let name = query.subquery.schema().field(0).name().clone();
            let plan = LogicalPlanBuilder::from(Arc::clone(&query.subquery))
                .limit(0, Some(2))?
                .aggregate(
                    Vec::<Expr>::new(),
                    [
                        first_value(only_column(&query), Vec::new()).alias("value"),
                        count(lit(1)).alias("rows"),
                    ],
                )?
                .project([Scalar::OnlyRow.call(vec![col("value"), col("rows")]).alias(name)])?;
            Ok(Expr::ScalarSubquery(query.with_plan(Arc::new(plan.build()?))))
        }
        other => Ok(other),
    }
}

pub(super) fn rewrite_plan(plan: LogicalPlan, schema: &DFSchema) -> Result<LogicalPlan> {
    // Every subquery passes here as a node, lateral ones too.
    if let LogicalPlan::Subquery(query) = &plan {
        correlation::check(&query.subquery, false)?;
    }
    let LogicalPlan::Filter(filter) = &plan else { return Ok(plan) };
    if !filter.predicate.exists(|expr| Ok(matches!(expr, Expr::InSubquery(_))))? {
        return Ok(plan);
    }
    let parts =
        split_conjunction_owned(filter.predicate.clone()).into_iter().map(|part| match part {
            // A filter drops NULL and false alike, so this one may stay a semi join.
            Expr::InSubquery(InSubquery { negated: false, .. }) => Ok(part),
            _ => Ok(part.transform_up(|expr| three_valued(expr, schema))?.data),
        });
    let predicate = conjunction(parts.collect::<Result<Vec<_>>>()?).unwrap_or(lit(true));
    Ok(LogicalPlan::Filter(Filter::try_new(predicate, Arc::clone(&filter.input))?))
}

fn three_valued(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let Expr::InSubquery(InSubquery { expr: value, subquery, negated }) = &expr else {
        return Ok(Transformed::no(expr));
    };
    let exists = |plan: LogicalPlanBuilder| {
        let plan =
            if subquery.outer_ref_columns.is_empty() { plan.limit(0, Some(1))? } else { plan };
        Result::<_>::Ok(Expr::Exists(Exists::new(
            subquery.with_plan(Arc::new(plan.build()?)),
            false,
        )))
    };
    let rows = LogicalPlanBuilder::from(Arc::clone(&subquery.subquery));
    let mut doubts = Vec::new();
    if subquery.subquery.schema().field(0).is_nullable() {
        doubts.push(exists(rows.clone().filter(only_column(subquery).is_null())?)?);
    }
    if value.nullable(schema)? {
        doubts.push(value.clone().is_null().and(exists(rows)?));
    }
    let Some(doubt) = doubts.into_iter().reduce(Expr::or) else { return Ok(Transformed::no(expr)) };
    let found = Expr::InSubquery(InSubquery::new(value.clone(), subquery.clone(), false)).is_true();
    let answer = found.or(doubt.and(lit(ScalarValue::Boolean(None))));
    Ok(Transformed::yes(if *negated { !answer } else { answer }))
}

fn only_column(query: &Subquery) -> Expr {
    Expr::from(query.subquery.schema().qualified_field(0))
}
