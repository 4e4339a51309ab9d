//! Under a filter such as `row_number() OVER (PARTITION BY … ORDER BY …) <= 3`, has the scan drop
//! the rows that cannot pass. The window then shuffles and sorts only the few that are left.

use arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::BinaryExpr;
use datafusion::physical_expr::window::StandardWindowExpr;
use datafusion::physical_expr::{PhysicalExprRef, split_conjunction};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::windows::WindowUDFExpr;
use wingmate_flight_proto::plan::{Leading, Node, shape};

use super::aggregate::is_scan;
use super::{Plan, window, with_inputs};

/// The filter's input, with [`Leading`] above the scan.
pub(super) fn marked(filter: &FilterExec) -> Option<Plan> {
    let mut limits = split_conjunction(filter.predicate()).into_iter().filter_map(upper_limit);
    limits.find_map(|(column, rows)| mark(filter.input(), column, rows))
}

/// A column, and the greatest value of it that passes.
fn upper_limit(test: &PhysicalExprRef) -> Option<(usize, usize)> {
    let test = test.downcast_ref::<BinaryExpr>()?;
    let limit =
        shape::literal(test.right()).filter(|limit| limit.data_type() == DataType::UInt64)?;
    let limit = usize::try_from(u64::try_from(limit.clone()).ok()?).ok()?;
    let greatest = match test.op() {
        Operator::Eq | Operator::LtEq => limit,
        Operator::Lt => limit.checked_sub(1)?,
        _ => return None,
    };
    Some((shape::column(test.left())?, greatest))
}

fn mark(plan: &Plan, column: usize, rows: usize) -> Option<Plan> {
    let input = *plan.children().first()?;
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        let column = shape::column(&projection.expr()[column].expr)?;
        return with_inputs(plan, vec![mark(input, column, rows)?]).ok();
    }
    // Any other function could see the rows that are dropped.
    let [function] = window::functions(plan) else { return None };
    let call = function.as_any().downcast_ref::<StandardWindowExpr>()?.get_standard_func_expr();
    let name = call.as_any().downcast_ref::<WindowUDFExpr>()?.fun().name();
    let order = function.order_by().first()?;
    let leading = Leading {
        keys: function.partition_by().iter().map(shape::column).collect::<Option<_>>()?,
        column: shape::column(&order.expr)?,
        descending: order.options.descending,
        nulls_first: order.options.nulls_first,
        rows,
    };
    let is_number =
        matches!(name, "row_number" | "rank") && column == input.schema().fields().len();
    if !is_number || !is_scan(input) || !leading.fits(&input.schema()) {
        return None;
    }
    with_inputs(plan, vec![Node::over(leading, input.clone())]).ok()
}
