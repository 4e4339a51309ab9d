//! A filter that compares with a subquery's one row, and so is known only once that has come.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::{JoinSide, Result, ScalarValue};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::lit;
use datafusion::physical_expr::simplifier::PhysicalExprSimplifier;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::{ExecutionPlan, collect};
use wingmate_flight_proto::plan::shape::substitute;

#[derive(Debug)]
pub struct LateFilter {
    pub row: Arc<dyn ExecutionPlan>,
    pub filter: JoinFilter,
    /// The other side's columns, in terms of the scan's.
    pub probed: Vec<PhysicalExprRef>,
}

impl LateFilter {
    /// The filter with the row's values in it.
    pub async fn resolve(
        &self,
        schema: &Schema,
        context: Arc<TaskContext>,
    ) -> Result<PhysicalExprRef> {
        let rows = collect(Arc::clone(&self.row), context).await?;
        let Some(row) = rows.iter().find(|rows| rows.num_rows() > 0) else { return Ok(lit(false)) };
        let columns = self.filter.column_indices().iter().map(|column| match column.side {
            JoinSide::Left => ScalarValue::try_from_array(row.column(column.index), 0).map(lit),
            _ => Ok(Arc::clone(&self.probed[column.index])),
        });
        let filter = substitute(self.filter.expression(), &columns.collect::<Result<Vec<_>>>()?)?;
        PhysicalExprSimplifier::new(schema).simplify(filter)
    }
}
