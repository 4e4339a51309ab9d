//! Aggregation fused with the scan.
//!
//! Each thread adds segments to a `table` indexed by codes, for as long as their codes mean the
//! same. The table is then decoded into DataFusion's partial states, and a `roll_up` merges those:
//! first the thread's own, then all threads'.

mod bars;
mod calls;
mod codes;
mod comoments;
mod contenders;
mod fused;
mod grouping_sets;
mod groups;
mod keys;
mod leading_rows;
mod listed;
mod merge;
mod partial;
mod roll_up;
mod shared;
mod spill;
mod states;
mod table;

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Schema, SchemaRef};
pub use contenders::{Electing, HeldStates, Nominating};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::GroupsAccumulator;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::{GroupsAccumulatorAdapter, PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::InputOrderMode;
use datafusion::physical_plan::aggregates::AggregateExec;
pub use fused::AggregateScan;
pub use grouping_sets::ExpandSets;
use itertools::Itertools;
pub use leading_rows::LeadingRows;
pub use merge::MergeGroups;
pub use partial::GroupRows;
use wingmate_flight_proto::plan::{Operator, shape};
use wingmate_kernels::KeyIndex;

use crate::scan::Segment;

/// A partial aggregate sends its groups on, to be merged later, when they take this much memory.
const MAX_PARTIAL_BYTES: usize = 256 << 20;

/// What an aggregation computes.
#[derive(Debug)]
pub struct Aggregates {
    keys: Vec<PhysicalExprRef>,
    calls: Vec<Call>,
    /// The keys, and then each call's state.
    state_schema: SchemaRef,
}

#[derive(Debug)]
struct Call {
    function: Arc<AggregateFunctionExpr>,
    /// With the keys of its ORDER BY after them.
    arguments: Vec<PhysicalExprRef>,
    /// Set if only a group's first rows in this order matter.
    picks: Option<PhysicalSortExpr>,
    filter: Option<PhysicalExprRef>,
    /// Without GROUP BY, the final step may read another form of state.
    is_grouped: bool,
    /// Its columns in the state schema.
    state: std::ops::Range<usize>,
}

impl Aggregates {
    /// Aggregates that depend on the order of rows stay with DataFusion.
    pub fn supports(aggregate: &AggregateExec) -> bool {
        *aggregate.input_order_mode() == InputOrderMode::Linear
            && aggregate.limit_options().is_none()
            && !shape::needs_sorted_rows(aggregate)
    }

    /// `restate` is applied to every expression of the input's columns.
    pub fn new(
        aggregate: &AggregateExec,
        state_schema: SchemaRef,
        restate: impl Fn(&PhysicalExprRef) -> Result<PhysicalExprRef>,
    ) -> Result<Self> {
        let keys: Vec<_> =
            aggregate.group_expr().input_exprs().iter().map(&restate).collect::<Result<_>>()?;
        let mut next_column = keys.len();
        let calls =
            aggregate.aggr_expr().iter().zip(aggregate.filter_expr()).map(|(function, filter)| {
                let state = next_column..next_column + function.state_fields()?.len();
                next_column = state.end;
                let order = function.order_bys().iter().map(|key| Arc::clone(&key.expr));
                let arguments = function.expressions().into_iter().chain(order);
                let picks = picking_order(function, aggregate).filter(|_| filter.is_none());
                Ok(Call {
                    arguments: arguments.map(|expr| restate(&expr)).collect::<Result<_>>()?,
                    picks: picks
                        .map(|key| restate(&key.expr).map(|expr| PhysicalSortExpr { expr, ..key }))
                        .transpose()?,
                    filter: filter.as_ref().map(&restate).transpose()?,
                    function: Arc::clone(function),
                    is_grouped: !aggregate.group_expr().is_true_no_grouping(),
                    state,
                })
            });
        Ok(Self { calls: calls.collect::<Result<_>>()?, keys, state_schema })
    }

    /// For an operator that groups decoded rows. `None` unless the kernels' index takes the keys.
    fn indexed(aggregate: &AggregateExec, state_schema: SchemaRef) -> Option<Arc<Self>> {
        let group_by = Some(aggregate.group_expr()).filter(|group_by| group_by.is_single())?;
        let keys = &state_schema.fields()[..group_by.num_group_exprs()];
        KeyIndex::new(keys.iter().map(|key| key.data_type().clone()).collect())?;
        Self::new(aggregate, state_schema, |expr| Ok(Arc::clone(expr))).ok().map(Arc::new)
    }

    /// The columns whose codes index a table or a bitmap, or are kept as a group's least or greatest.
    fn coded_columns(&self, schema: &Schema) -> Vec<usize> {
        let is_text = |column: &usize| {
            matches!(schema.field(*column).data_type(), DataType::Utf8 | DataType::Binary)
        };
        let keys = self
            .keys
            .iter()
            .filter_map(|key| shape::column(key).or(Segment::only_column(key).filter(is_text)));
        let arguments = self.calls.iter().filter_map(|call| {
            let column = shape::column(call.arguments.first()?)?;
            let is_extreme =
                !self.keys.is_empty() && matches!(call.function.fun().name(), "min" | "max");
            (call.function.is_distinct() || (is_extreme && is_text(&column))).then_some(column)
        });
        keys.chain(arguments).unique().collect()
    }
}

/// For `first_value` and `last_value`: the first sort key that varies within a group.
fn picking_order(
    call: &AggregateFunctionExpr,
    aggregate: &AggregateExec,
) -> Option<PhysicalSortExpr> {
    let keys = aggregate.group_expr().input_exprs();
    let varies = |key: &&PhysicalSortExpr| {
        let column = shape::compared_column(&key.expr);
        !keys
            .iter()
            .any(|own| own == &key.expr || (column.is_some() && shape::column(own) == column))
    };
    let key = call.order_bys().iter().find(varies).filter(|_| !call.ignore_nulls())?;
    Some(if call.fun().name() == "last_value" { key.reverse() } else { key.clone() })
}

/// A reservation for an operator that frees memory when it is refused more.
fn reservation<O: Operator>(context: &TaskContext) -> MemoryReservation {
    MemoryConsumer::new(O::NAME).with_can_spill(true).register(context.memory_pool())
}

impl Call {
    fn counts_distinct(&self) -> bool {
        self.function.is_distinct()
            && self.function.fun().name() == "count"
            && self.arguments.len() == 1
    }

    /// Adds rows, whose arguments are evaluated only where they pass the FILTER.
    fn update(
        &self,
        accumulator: &mut dyn GroupsAccumulator,
        rows: &RecordBatch,
        groups: &[usize],
        total: usize,
    ) -> Result<()> {
        let filter = self
            .filter
            .as_ref()
            .map(|filter| filter.evaluate(rows)?.into_array(groups.len()))
            .transpose()?;
        let filter = filter.as_ref().map(|filter| filter.as_boolean());
        let arguments = self.arguments.iter().map(|argument| {
            let values = filter.map_or_else(
                || argument.evaluate(rows),
                |filter| argument.evaluate_selection(rows, filter),
            );
            values?.into_array(groups.len())
        });
        accumulator.update_batch(&arguments.collect::<Result<Vec<_>>>()?, groups, filter, total)
    }

    fn accumulator(&self) -> Result<Box<dyn GroupsAccumulator>> {
        if self.is_grouped && self.function.groups_accumulator_supported() {
            return self.function.create_groups_accumulator();
        }
        let function = Arc::clone(&self.function);
        Ok(Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator())))
    }
}
