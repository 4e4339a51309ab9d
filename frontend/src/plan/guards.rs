//! DataFusion's optimiser rules, kept from the inputs that they get wrong.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, NullEquality, Result, ScalarValue, not_impl_err};
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    BinaryExpr, Cast, Expr, ExprSchemable, LogicalPlan, SortExpr, TryCast, lit,
};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use itertools::Itertools;
use wingmate_flight_proto::semantics::{canonical_floats, rewrite_keeping_names};

type Rule = Arc<dyn OptimizerRule + Send + Sync>;

#[derive(Debug)]
struct Guarded {
    rule: Rule,
    /// Adjusts the node, and says whether the rule may see it.
    prepare: fn(&mut LogicalPlan) -> Result<bool>,
}

pub fn guarded(rule: Rule) -> Rule {
    match rule.name() {
        "push_down_filter" => Arc::new(Guarded { rule, prepare: constants_to_the_right }),
        "eliminate_cross_join" => Arc::new(Guarded { rule, prepare: has_only_plain_joins }),
        "extract_equijoin_predicate" => Arc::new(Guarded { rule, prepare: may_take_more_keys }),
        _ => rule,
    }
}

impl OptimizerRule for Guarded {
    fn name(&self) -> &str {
        self.rule.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.rule.apply_order()
    }

    fn rewrite(
        &self,
        mut plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        if (self.prepare)(&mut plan)? {
            self.rule.rewrite(plan, config)
        } else {
            Ok(Transformed::no(plan))
        }
    }
}

/// Of several bounds on a column the rule keeps the tightest. It misreads one with its constant on
/// the left, and takes the two zeros for different numbers.
fn constants_to_the_right(plan: &mut LogicalPlan) -> Result<bool> {
    let LogicalPlan::Filter(filter) = plan else { return Ok(true) };
    let mut parts = split_conjunction_owned(std::mem::take(&mut filter.predicate));
    for part in &mut parts {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = part else { continue };
        if let (Expr::Literal(..), Expr::Column(_), Some(swapped)) = (&**left, &**right, op.swap())
        {
            std::mem::swap(left, right);
            *op = swapped;
        }
        if let Expr::Literal(float @ (ScalarValue::Float32(_) | ScalarValue::Float64(_)), _) =
            &mut **right
        {
            *float = ScalarValue::try_from_array(&canonical_floats(&float.to_array()?), 0)?;
        }
    }
    filter.predicate = conjunction(parts).unwrap_or(lit(true));
    Ok(true)
}

/// The rule rebuilds a tree of joins with one treatment of NULL keys for all of them.
fn has_only_plain_joins(plan: &mut LogicalPlan) -> Result<bool> {
    Ok(!plan.exists(|plan| Ok(matches!(plan, LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNull && join.join_type == JoinType::Inner)))?)
}

/// The rule would add `a = b` to the keys of a join that matches NULL with NULL.
fn may_take_more_keys(plan: &mut LogicalPlan) -> Result<bool> {
    Ok(
        !matches!(plan, LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNull),
    )
}

/// A subquery that is left after optimising has no plan; DataFusion would print its syntax tree.
pub fn refuse_subqueries(plan: &LogicalPlan) -> Result<()> {
    let is_subquery = |expr: &Expr| {
        Ok(matches!(
            expr,
            Expr::Exists(_)
                | Expr::InSubquery(_)
                | Expr::ScalarSubquery(_)
                | Expr::SetComparison(_)
                | Expr::OuterReferenceColumn(..)
        ))
    };
    let refuse = |expr: &Expr| match expr.exists(is_subquery)? {
        true => {
            not_impl_err!("the subquery in {expr} cannot be turned into a join; write it as one")
        }
        false => Ok(TreeNodeRecursion::Continue),
    };
    plan.apply(|plan| plan.apply_expressions(refuse)).map(drop)
}

/// A repeated key changes no order, and `first_value` would panic at it. Optimising can make one.
pub fn without_repeated_keys(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Aggregate(aggregate) = &plan else { return Ok(Transformed::no(plan)) };
    let has_keys = |expr: &Expr| {
        Ok(matches!(expr, Expr::AggregateFunction(call) if call.params.order_by.len() > 1))
    };
    if !aggregate.aggr_expr.iter().any(|call| call.exists(has_keys).unwrap_or(true)) {
        return Ok(Transformed::no(plan));
    }
    let schema = Arc::clone(aggregate.input.schema());
    // The physical plan has neither aliases nor casts to the same type.
    let bare = |expr: Expr| match expr {
        Expr::Cast(Cast { expr, field }) | Expr::TryCast(TryCast { expr, field })
            if expr.get_type(&schema)? == *field.data_type() =>
        {
            Ok(Transformed::yes(*expr))
        }
        other => Ok(Transformed::yes(other.unalias())),
    };
    rewrite_keeping_names(plan, |mut expr| {
        if let Expr::AggregateFunction(call) = &mut expr {
            let order = std::mem::take(&mut call.params.order_by).into_iter();
            let key = |key: &SortExpr| {
                key.expr.clone().transform_up(bare).map_or(key.expr.clone(), |bare| bare.data)
            };
            call.params.order_by = order.unique_by(key).collect();
        }
        Ok(Transformed::yes(expr))
    })
}
