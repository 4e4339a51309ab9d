//! Computes a window's PARTITION BY and ORDER BY keys below it, as columns. DataFusion cannot tell
//! that rows sorted by some expressions, such as CASE, are sorted by them.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, Window, col};

pub fn as_columns(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Window(window) = &plan else { return Ok(Transformed::no(plan)) };
    let name = |position: usize| format!("window_key_{position}");
    let mut keys = Vec::new();
    let mut as_column = |key: &mut Expr| {
        if !matches!(key, Expr::Column(_) | Expr::Literal(..)) {
            let position = keys.iter().position(|known| known == key).unwrap_or(keys.len());
            keys.extend((position == keys.len()).then(|| key.clone()));
            *key = col(name(position));
        }
    };
    let mut functions = Vec::new();
    for function in &window.window_expr {
        let rewritten = function.clone().unalias().transform_down(|mut expr| {
            if let Expr::WindowFunction(call) = &mut expr {
                call.params.partition_by.iter_mut().for_each(&mut as_column);
                call.params.order_by.iter_mut().for_each(|key| as_column(&mut key.expr));
            }
            Ok(Transformed::yes(expr))
        });
        functions.push(rewritten?.data.alias(function.schema_name().to_string()));
    }
    if keys.is_empty() {
        return Ok(Transformed::no(plan));
    }
    let columns = |plan: &LogicalPlan| plan.schema().columns().into_iter().map(Expr::from);
    let keys = keys.into_iter().enumerate().map(|(position, key)| key.alias(name(position)));
    let input = Projection::try_new(
        columns(&window.input).chain(keys).collect(),
        Arc::clone(&window.input),
    )?;
    let window = Window::try_new(functions, Arc::new(LogicalPlan::Projection(input)))?;
    let output =
        Projection::try_new(columns(&plan).collect(), Arc::new(LogicalPlan::Window(window)))?;
    Ok(Transformed::yes(LogicalPlan::Projection(output)))
}
