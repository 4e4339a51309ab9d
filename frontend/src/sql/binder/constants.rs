//! Evaluates expressions of no column: defaults, bounds, and the values of an INSERT.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::Schema;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, lit};
use datafusion::optimizer::simplify_expressions::{ExprSimplifier, SimplifyContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Literal;
use datafusion::sql::sqlparser::ast;
use wingmate_flight_proto::column::Column;
use wingmate_flight_proto::{Result, bail};

use super::Binder;
use crate::sql::parse_expr;

impl Binder {
    /// A column's default, ready to be evaluated for any number of rows.
    pub fn default_of(&self, column: &Column) -> Result<PhysicalExprRef> {
        let Some(default) = &column.default else {
            return Ok(Arc::new(Literal::new(ScalarValue::try_from(&column.data_type)?)));
        };
        let expr = parse_expr(default)?;
        let expr = self.planner().sql_to_expr(expr, &DFSchema::empty(), &mut Default::default())?;
        Ok(self.state().create_physical_expr(self.simplified(expr)?, &DFSchema::empty())?)
    }

    pub fn constant(&self, expr: ast::Expr) -> Result<ScalarValue> {
        let expr =
            match self.planner().sql_to_expr(expr, &DFSchema::empty(), &mut Default::default())? {
                Expr::ScalarVariable(_, name) => {
                    lit(self.parameter(&name).cloned().unwrap_or(ScalarValue::Null))
                }
                literal @ Expr::Literal(..) => literal,
                other => self.simplified(other)?,
            };
        if let Expr::Literal(value, _) = expr {
            return Ok(value);
        }
        let expr = self.state().create_physical_expr(expr, &DFSchema::empty())?;
        Ok(ScalarValue::try_from_array(&Self::evaluate(&expr, 1)?, 0)?)
    }

    /// Evaluates an expression of no column for some rows.
    pub fn evaluate(expr: &PhysicalExprRef, rows: usize) -> Result<ArrayRef> {
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let no_columns =
            RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &options)?;
        Ok(expr.evaluate(&no_columns)?.into_array(rows)?)
    }

    pub(super) fn simplified(&self, expr: Expr) -> Result<Expr> {
        if expr.exists(|expr| {
            Ok(matches!(expr, Expr::ScalarSubquery(_) | Expr::Exists(_) | Expr::InSubquery(_)))
        })? {
            bail!(Unsupported, "a subquery is not supported here");
        }
        let plan = self.analyzed(LogicalPlanBuilder::empty(true).project([expr])?.build()?)?;
        let context = SimplifyContext::builder()
            .with_config_options(Arc::clone(self.state().config_options()));
        let simplifier =
            ExprSimplifier::new(context.with_query_execution_start_time(Some(self.start)).build());
        Ok(simplifier.simplify(plan.expressions().remove(0).unalias())?)
    }
}
