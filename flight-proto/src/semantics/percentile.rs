//! `percentile_cont`. DataFusion's cuts the weight between two values to six digits, so that 95% of
//! the way from 0 to a million can be 949,999.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array};
use arrow::datatypes::{DataType, FieldRef, Float64Type};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::functions_aggregate::percentile_cont::percentile_cont_udaf;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::function::{
    AccumulatorArgs, AggregateFunctionSimplification, StateFieldsArgs,
};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, GroupsAccumulator, Signature, Volatility,
    lit,
};

use super::lists::{Lists, Run, Runs, Summary, each_list};
use crate::plan::shape::literal;
use crate::semantics::scalar::canonical_nan;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Percentile {
    builtin: Arc<AggregateUDF>,
    signature: Signature,
}

/// The median of doubles is their percentile.
pub(super) fn for_median(mut call: AggregateFunction) -> Expr {
    call.func = function();
    call.params.args.push(lit(0.5));
    Expr::AggregateFunction(call)
}

pub(super) fn function() -> Arc<AggregateUDF> {
    let signature = Signature::exact(vec![DataType::Float64; 2], Volatility::Immutable);
    Arc::new(Percentile { builtin: percentile_cont_udaf(), signature }.into())
}

fn fraction(args: &AccumulatorArgs) -> Result<f64> {
    let descends = args.order_bys.first().is_some_and(|order| order.options.descending);
    match literal(&args.exprs[1]) {
        Some(&ScalarValue::Float64(Some(fraction @ 0.0..=1.0))) => {
            Ok(if descends { 1.0 - fraction } else { fraction })
        }
        _ => plan_err!("the fraction of percentile_cont must be a constant from 0 to 1"),
    }
}

fn percentile(values: &mut [f64], fraction: f64) -> Option<f64> {
    let position = fraction * values.len().checked_sub(1)? as f64;
    let (_, &mut low, above) = values.select_nth_unstable_by(position as usize, f64::total_cmp);
    let (high, weight) =
        (above.iter().copied().min_by(f64::total_cmp).unwrap_or(low), position.fract());
    Some(if weight == 0.0 || low == high {
        low
    } else {
        canonical_nan(low * (1.0 - weight) + high * weight)
    })
}

fn floats(values: &dyn Array) -> impl Iterator<Item = f64> {
    values.as_primitive::<Float64Type>().iter().flatten().map(canonical_nan)
}

impl AggregateUDFImpl for Percentile {
    fn name(&self) -> &str {
        self.builtin.name()
    }

    fn aliases(&self) -> &[String] {
        self.builtin.aliases()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float64)
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.builtin.state_fields(args)
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Single {
            values: Vec::new(),
            fraction: fraction(&args)?,
            distinct: args.is_distinct,
        }))
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        self.builtin.groups_accumulator_supported(args)
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Lists::new(Fraction(fraction(&args)?), DataType::Float64, DataType::Float64)))
    }

    fn supports_within_group_clause(&self) -> bool {
        true
    }

    /// WITHIN GROUP gives only a direction. Left in the plan, it would have all rows sorted.
    fn simplify(&self) -> Option<AggregateFunctionSimplification> {
        Some(Box::new(|mut call, _| {
            if call.params.order_by.pop().is_some_and(|order| !order.asc) {
                call.params.args[1] = lit(1.0) - call.params.args[1].clone();
            }
            Ok(Expr::AggregateFunction(call))
        }))
    }
}

#[derive(Debug)]
struct Single {
    values: Vec<f64>,
    fraction: f64,
    distinct: bool,
}

impl Accumulator for Single {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.values.extend(floats(&values[0]));
        Ok(())
    }

    /// Rows leave a window in the order in which they came.
    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.values.drain(..floats(&values[0]).count());
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, state: &[ArrayRef]) -> Result<()> {
        each_list(state).try_for_each(|values| self.update_batch(&[values]))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let values = Arc::new(Float64Array::from(std::mem::take(&mut self.values)));
        Ok(vec![SingleRowListArrayBuilder::new(values).build_list_scalar()])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let mut values = self.values.clone();
        if self.distinct {
            values.sort_unstable_by(f64::total_cmp);
            values.dedup_by(|a, b| a == b || (a.is_nan() && b.is_nan()));
        }
        Ok(percentile(&mut values, self.fraction).into())
    }

    /// With the copy that evaluating makes.
    fn size(&self) -> usize {
        size_of::<Self>() + 2 * size_of_val(&*self.values)
    }
}

#[derive(Debug)]
struct Fraction(f64);

impl Summary for Fraction {
    const SHRINKS: bool = false;

    fn unite(&self, runs: &Runs) -> Result<(Vec<usize>, ArrayRef)> {
        let (mut all, read) = (Vec::with_capacity(runs.values()), reader(runs));
        let lengths = runs.map(|runs| read(runs, &mut all));
        Ok((lengths, Arc::new(Float64Array::from(all))))
    }

    fn results(&self, runs: &Runs) -> Result<ArrayRef> {
        let (mut values, read) = (Vec::new(), reader(runs));
        Ok(Arc::new(Float64Array::from(runs.map(|runs| {
            values.clear();
            read(runs, &mut values);
            percentile(&mut values, self.0)
        }))))
    }
}

/// Appends a group's values, and counts them.
fn reader(runs: &Runs) -> impl Fn(&[Run], &mut Vec<f64>) -> usize {
    let arrays = Vec::from_iter(runs.arrays.iter().map(AsArray::as_primitive::<Float64Type>));
    move |runs, out| {
        let count = runs.iter().map(|run| run.rows().len()).sum();
        out.reserve(count);
        for run in runs {
            let values = &arrays[run.array as usize].values()[run.rows()];
            out.extend(values.iter().copied().map(canonical_nan));
        }
        count
    }
}
