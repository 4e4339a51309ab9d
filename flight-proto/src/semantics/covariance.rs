//! `corr`, `covar_*` and `regr_*`. DataFusion's lose their digits to a large offset in the values,
//! or to a large value that has left a window, and they ignore DISTINCT.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{Result, ScalarValue, not_impl_err};
use datafusion::functions_aggregate::correlation::corr_udaf;
use datafusion::functions_aggregate::covariance::{covar_pop_udaf, covar_samp_udaf};
use datafusion::functions_aggregate::regr;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::format_state_name;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, Signature,
};

use super::fold::{self, Fold};
use super::scalar::canonical_nan;
use super::variance::Mean;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Formula {
    Correlation,
    SampleCovariance,
    PopulationCovariance,
    Slope,
    Intercept,
    Determination,
    Count,
    MeanX,
    MeanY,
    SquaresX,
    SquaresY,
    Products,
}

/// A function of `(y, x)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Paired {
    builtin: Arc<AggregateUDF>,
    formula: Formula,
}

pub(super) fn functions() -> impl Iterator<Item = Arc<AggregateUDF>> {
    let all = [
        (corr_udaf(), Formula::Correlation),
        (covar_samp_udaf(), Formula::SampleCovariance),
        (covar_pop_udaf(), Formula::PopulationCovariance),
        (regr::regr_slope_udaf(), Formula::Slope),
        (regr::regr_intercept_udaf(), Formula::Intercept),
        (regr::regr_r2_udaf(), Formula::Determination),
        (regr::regr_count_udaf(), Formula::Count),
        (regr::regr_avgx_udaf(), Formula::MeanX),
        (regr::regr_avgy_udaf(), Formula::MeanY),
        (regr::regr_sxx_udaf(), Formula::SquaresX),
        (regr::regr_syy_udaf(), Formula::SquaresY),
        (regr::regr_sxy_udaf(), Formula::Products),
    ];
    all.into_iter().map(|(builtin, formula)| Arc::new(Paired { builtin, formula }.into()))
}

/// Whether the function's state is the columns of [`Comoments`].
pub fn has_comoments(function: &AggregateUDF) -> bool {
    function.inner().is::<Paired>()
}

impl AggregateUDFImpl for Paired {
    fn name(&self) -> &str {
        self.builtin.name()
    }

    fn aliases(&self) -> &[String] {
        self.builtin.aliases()
    }

    fn signature(&self) -> &Signature {
        self.builtin.signature()
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(if self.formula == Formula::Count { DataType::UInt64 } else { DataType::Float64 })
    }

    fn is_nullable(&self) -> bool {
        self.builtin.is_nullable()
    }

    fn default_value(&self, _: &DataType) -> Result<ScalarValue> {
        self.result(Comoments::default())
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let field = |name, data_type| {
            Arc::new(Field::new(format_state_name(args.name, name), data_type, true))
        };
        Ok(match args.is_distinct {
            true => vec![field("pairs", DataType::new_list(DataType::Float64, true))],
            false => COLUMNS.map(|name| field(name, DataType::Float64)).into(),
        })
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(match args.is_distinct {
            true => Box::new(Distinct { function: self.clone(), pairs: BTreeSet::new() }),
            false => fold::single(self.clone()),
        })
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        if args.is_distinct {
            return not_impl_err!("{}(DISTINCT) over a moving window", self.name());
        }
        Ok(fold::sliding(self.clone()))
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        !args.is_distinct
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(fold::grouped(self.clone()))
    }
}

/// The means, and the sums of the squares and products of the deviations from them.
#[derive(Clone, Copy, Debug, Default)]
struct Comoments {
    count: f64,
    x: Mean,
    y: Mean,
    xx: f64,
    yy: f64,
    xy: f64,
}

const COLUMNS: [&str; 8] =
    ["count", "x_origin", "x_offset", "y_origin", "y_offset", "xx", "yy", "xy"];

impl Comoments {
    fn of(y: f64, x: f64) -> Self {
        let [xx, yy] = [x, y].map(|value| if value.is_finite() { 0.0 } else { f64::NAN });
        Self { count: 1.0, x: Mean::of(x), y: Mean::of(y), xx, yy, xy: xx + yy }
    }

    fn columns(&self) -> [f64; COLUMNS.len()] {
        let Self { count, x, y, xx, yy, xy } = *self;
        [count, x.origin, x.offset, y.origin, y.offset, xx, yy, xy]
    }

    fn from_columns([count, x, x_offset, y, y_offset, xx, yy, xy]: [f64; COLUMNS.len()]) -> Self {
        let (x, y) = (Mean { origin: x, offset: x_offset }, Mean { origin: y, offset: y_offset });
        Self { count, x, y, xx, yy, xy }
    }

    fn value(&self, formula: Formula) -> Option<f64> {
        use Formula::*;
        let Self { count, x, y, xx, yy, xy } = *self;
        let correlation = || (xy / xx.sqrt() / yy.sqrt()).clamp(-1.0, 1.0);
        Some(match formula {
            Count => count,
            _ if count == 0.0 => return None,
            SampleCovariance if count == 1.0 => return None,
            Correlation | Slope | Intercept | Determination if xx == 0.0 => return None,
            Correlation if yy == 0.0 => return None,
            Determination if yy == 0.0 => 1.0,
            Correlation => correlation(),
            Determination => correlation().powi(2),
            SampleCovariance => xy / (count - 1.0),
            PopulationCovariance => xy / count,
            Slope => xy / xx,
            Intercept => (y.origin - xy / xx * x.origin) + (y.offset - xy / xx * x.offset),
            MeanX => x.value(),
            MeanY => y.value(),
            SquaresX => xx,
            SquaresY => yy,
            Products => xy,
        })
    }
}

fn floats(column: &ArrayRef) -> &Float64Array {
    column.as_primitive::<Float64Type>()
}

impl Fold for Paired {
    type Part = Comoments;

    fn rows(&self, values: &[ArrayRef]) -> Result<impl Iterator<Item = Comoments>> {
        let pairs = floats(&values[0]).values().iter().zip(floats(&values[1]).values());
        Ok(pairs.map(|(&y, &x)| Comoments::of(y, x)))
    }

    fn merge(&self, a: Comoments, b: Comoments) -> Comoments {
        if a.count == 0.0 || b.count == 0.0 {
            return if a.count == 0.0 { b } else { a };
        }
        let (count, dx, dy) = (a.count + b.count, a.x.gap_to(b.x), a.y.gap_to(b.y));
        let share = b.count / count;
        Comoments {
            count,
            x: a.x.towards(b.x, share),
            y: a.y.towards(b.y, share),
            xx: a.xx + b.xx + dx * dx * share * a.count,
            yy: a.yy + b.yy + dy * dy * share * a.count,
            xy: a.xy + b.xy + dx * dy * share * a.count,
        }
    }

    fn write_state(&self, parts: &[Comoments]) -> Vec<ArrayRef> {
        let column = |column: usize| {
            Float64Array::from_iter_values(parts.iter().map(|part| part.columns()[column]))
        };
        (0..COLUMNS.len()).map(|position| Arc::new(column(position)) as _).collect()
    }

    fn read_state(&self, state: &[ArrayRef]) -> Result<impl Iterator<Item = Comoments>> {
        let columns = std::array::from_fn(|column| floats(&state[column]));
        let part = move |row| Comoments::from_columns(columns.map(|column| column.value(row)));
        Ok((0..state[0].len()).map(part))
    }

    fn results(&self, parts: &[Comoments]) -> Result<ArrayRef> {
        let values = parts.iter().map(|part| part.value(self.formula).map(canonical_nan));
        Ok(cast(&Float64Array::from_iter(values), &self.return_type(&[])?)?)
    }
}

/// Its state is one list, of each pair's `y` and then its `x`.
#[derive(Debug)]
struct Distinct {
    function: Paired,
    pairs: BTreeSet<[u64; 2]>,
}

impl Accumulator for Distinct {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let pairs = floats(&values[0]).iter().zip(floats(&values[1]));
        self.pairs.extend(pairs.filter_map(|(y, x)| Some([y?.to_bits(), x?.to_bits()])));
        Ok(())
    }

    fn merge_batch(&mut self, state: &[ArrayRef]) -> Result<()> {
        for list in state[0].as_list::<i32>().iter().flatten() {
            let (pairs, _) = floats(&list).values().as_chunks();
            self.pairs.extend(pairs.iter().map(|pair| pair.map(f64::to_bits)));
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let values = self.pairs.iter().flat_map(|pair| pair.map(f64::from_bits));
        let values = Arc::new(Float64Array::from(Vec::from_iter(values)));
        Ok(vec![SingleRowListArrayBuilder::new(values).build_list_scalar()])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let rows =
            self.pairs.iter().map(|&[y, x]| Comoments::of(f64::from_bits(y), f64::from_bits(x)));
        self.function.result(rows.fold(Comoments::default(), |a, b| self.function.merge(a, b)))
    }

    /// A tree's nodes may be half empty.
    fn size(&self) -> usize {
        size_of::<Self>() + 2 * self.pairs.len() * size_of::<[u64; 2]>()
    }
}
