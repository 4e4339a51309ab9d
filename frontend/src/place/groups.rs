//! Estimates how much a partial aggregate returns.

use arrow::datatypes::DataType;
use datafusion::common::{ColumnStatistics, ScalarValue};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::aggregates::AggregateExec;
use wingmate_flight_proto::plan::shape::{self, time_bucket};

use super::{Plan, estimated_rows, statistics};

pub(super) fn estimated_groups(aggregate: &AggregateExec) -> f64 {
    combinations(aggregate.input(), &aggregate.group_expr().input_exprs())
}

/// The values in the states that are lists: of distinct values, or of all.
pub(super) fn estimated_listed_values(aggregate: &AggregateExec) -> f64 {
    let (input, keys) = (aggregate.input(), aggregate.group_expr().input_exprs());
    let calls = aggregate.aggr_expr().iter().map(|call| match call.fun().name() {
        _ if call.is_distinct() => {
            combinations(input, &[keys.clone(), call.expressions()].concat())
        }
        "percentile_cont" | "median" => estimated_rows(input),
        _ => 0.0,
    });
    calls.sum()
}

fn combinations(input: &Plan, keys: &[PhysicalExprRef]) -> f64 {
    let Some(stats) = statistics(input) else { return f64::INFINITY };
    let rows = stats.num_rows.get_value().map_or(f64::INFINITY, |&rows| rows as f64);
    let schema = input.schema();
    let values = |key: &PhysicalExprRef| {
        let column = |stats: &ColumnStatistics| {
            let buckets =
                time_bucket(key, &schema).and_then(|width| Some(span(stats)? / width as f64 + 1.0));
            stats
                .distinct_count
                .get_value()
                .map_or(rows, |&values| values as f64)
                .min(buckets.unwrap_or(rows))
        };
        let inputs = collect_columns(key)
            .iter()
            .map(|source| column(&stats.column_statistics[source.index()]))
            .product();
        shape::max_values(key, &schema).map_or(inputs, |values| f64::min(values as f64, inputs))
    };
    keys.iter().map(values).product::<f64>().min(rows)
}

/// The units of time between a column's bounds.
fn span(stats: &ColumnStatistics) -> Option<f64> {
    let units = |time: &ScalarValue| i64::try_from(time.cast_to(&DataType::Int64).ok()?).ok();
    Some(units(stats.max_value.get_value()?)?.abs_diff(units(stats.min_value.get_value()?)?) as f64)
}
