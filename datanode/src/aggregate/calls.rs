//! Expresses aggregate calls as the kernels' measures.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::physical_expr::PhysicalExprRef;
use wingmate_flight_proto::plan::shape::{self, scalar_call};
use wingmate_flight_proto::semantics::{Scalar, Total, has_comoments};
use wingmate_kernels::{Int, Mask, Measure, Slots};

use super::Call;
use super::codes::{Coded, has_sorted_codes};
use super::comoments::{Comoments, FACTORS};
use super::states::{Counter, State};
use crate::scan::{Numbers, Value};

/// The rows that a call takes; `None` for all.
type Taken = Option<Arc<Mask>>;

/// Sums of the products of greater numbers would overflow their word every few rows.
const MAX_MULTIPLIED: i128 = 1 << 28;

/// The size of a bitmap of keys or distinct values that is worth clearing for so many rows.
pub fn max_bitmap_bits(rows: u128) -> u128 {
    (256 * rows).min(1 << 28)
}

pub struct Binder<'a, 'b> {
    pub numbers: &'a mut Numbers<'b>,
    pub key: Int,
    pub slots: Slots,
    /// About the rows that the table will get.
    pub rows: u128,
    pub measures: Vec<Measure>,
}

impl Binder<'_, '_> {
    /// Keeps to the `previous` segment's way where it can, so that their table lasts.
    pub fn bind(&mut self, call: &Call, previous: Option<&State>) -> State {
        self.native(call, previous).unwrap_or(State::Decoded)
    }

    fn native(&mut self, call: &Call, previous: Option<&State>) -> Option<State> {
        let filter = call
            .filter
            .as_ref()
            .map_or(Some(None), |filter| self.numbers.mask(filter).map(Some))?;
        // Results get their own canonical NaN, and a zero's sign changes none.
        let arguments = call.arguments.iter().map(|argument| match scalar_call(argument) {
            Some((Scalar::Canonical, [inner])) => inner,
            _ => argument,
        });
        match (
            call.function.fun().name(),
            call.function.is_distinct(),
            &Vec::from_iter(arguments)[..],
        ) {
            ("count", true, [argument]) => self.distinct(argument, filter, previous),
            (_, true, _) => None,
            ("count", _, [argument]) => self.count(argument, filter),
            ("min" | "bool_and", _, [argument]) => self.extreme(argument, -1, filter, previous),
            ("max" | "bool_or", _, [argument]) => self.extreme(argument, 1, filter, previous),
            ("var" | "var_pop" | "stddev" | "stddev_pop", _, [argument]) => {
                let number = self.numbers.of(argument)?;
                let (value, flags) =
                    (number.float()?, self.flags(Numbers::both(number.valid, filter))?);
                Some(State::Moments(self.measure(Measure::Moments { value, flags })?))
            }
            ("percentile_cont", _, [argument, _]) => {
                let number = self.numbers.of(argument)?;
                let coded = Coded::number(self.numbers, number, &DataType::Float64, None)?;
                self.list(coded, filter, false)
            }
            (_, _, [argument]) if Total::of(call.function.fun()).is_some() => {
                self.total(argument, filter, previous)
            }
            (_, _, [y, x]) if has_comoments(call.function.fun()) => self.comoments(x, y, filter),
            _ => None,
        }
    }

    fn count(&mut self, argument: &PhysicalExprRef, filter: Taken) -> Option<State> {
        let column = shape::column(argument).map(|column| self.numbers.segment.column(column));
        let valid = match column.filter(|column| has_sorted_codes(column.domain())) {
            Some(column) => column.valid().cloned(),
            None => self.numbers.of(argument)?.valid,
        };
        Some(State::Count(self.counter(&Numbers::both(valid, filter))?))
    }

    fn extreme(
        &mut self,
        argument: &PhysicalExprRef,
        sign: i128,
        filter: Taken,
        previous: Option<&State>,
    ) -> Option<State> {
        let Coded { domain, codes, valid, .. } =
            Coded::for_comparing(self.numbers, argument, previous.and_then(State::domain))
                .filter(|coded| has_sorted_codes(&coded.domain))?;
        let taken = Numbers::both(valid, filter);
        let worst = (sign * i128::from(domain.last)).min(0);
        let best = self.masked(codes.affine(sign, 0)?, &taken, worst)?;
        let (best, rows) = (self.measure(Measure::Max(best))?, self.counter(&taken)?);
        Some(State::Extreme { best, sign, rows, domain })
    }

    fn total(
        &mut self,
        argument: &PhysicalExprRef,
        filter: Taken,
        previous: Option<&State>,
    ) -> Option<State> {
        let number = self.numbers.of(argument)?;
        let taken = Numbers::both(number.valid, filter);
        let stays_float = matches!(previous, Some(State::Total { denominator: None, .. }));
        let (sum, denominator) = match number.value {
            Value::Int(value) => (Measure::Sum(self.masked(value, &taken, 0)?), None),
            Value::Float(value) => {
                match self.numbers.program.fraction(value).filter(|_| !stays_float) {
                    Some((numerator, denominator)) => {
                        (Measure::Sum(self.masked(numerator, &taken, 0)?), Some(denominator))
                    }
                    None => {
                        let (program, taken) = (&mut self.numbers.program, taken.as_ref());
                        let zero = program.float_constant(0.0);
                        let value =
                            taken.map_or(value, |taken| program.select_float(taken, value, zero));
                        (Measure::FloatSum(value), None)
                    }
                }
            }
        };
        Some(State::Total { sum: self.measure(sum)?, denominator, rows: self.counter(&taken)? })
    }

    fn comoments(
        &mut self,
        x: &PhysicalExprRef,
        y: &PhysicalExprRef,
        filter: Taken,
    ) -> Option<State> {
        let (x, y) = (self.numbers.of(x)?, self.numbers.of(y)?);
        let program = &self.numbers.program;
        let fractions = [program.fraction(x.float()?)?, program.fraction(y.float()?)?];
        let is_small = |(value, _): &(Int, f64)| {
            value.bounds().0.abs().max(value.bounds().1.abs()) < MAX_MULTIPLIED
        };
        if !fractions.iter().all(is_small) {
            return None;
        }
        let taken = Numbers::both(Numbers::both(x.valid, y.valid), filter);
        let [x, y] = fractions.map(|(value, _)| self.masked(value, &taken, 0));
        let values = [x?, y?];
        let [xx, yy, xy] =
            FACTORS.map(|(a, b)| self.numbers.program.multiply(values[a], values[b]));
        let [x, y, xx, yy, xy] = [x, y, xx, yy, xy].map(|value| self.measure(Measure::Sum(value?)));
        Some(State::Comoments(Comoments {
            rows: self.counter(&taken)?,
            sums: [x?, y?],
            products: [xx?, yy?, xy?],
            denominators: fractions.map(|(_, denominator)| denominator),
        }))
    }

    fn distinct(
        &mut self,
        argument: &PhysicalExprRef,
        filter: Taken,
        previous: Option<&State>,
    ) -> Option<State> {
        let coded = Coded::of(self.numbers, argument, previous.and_then(State::domain)).filter(
            |coded| has_sorted_codes(&coded.domain) && !coded.domain.data_type.is_floating(),
        )?;
        // One more code stands for the rows that the FILTER leaves out.
        let codes = coded.size() + u128::from(filter.is_some());
        let has_bitmap = match (self.slots, previous) {
            (_, Some(State::List { has_bitmap: false, domain, .. })) if *domain == coded.domain => {
                false
            }
            (Slots::Dense(groups), _) => groups as u128 * codes <= max_bitmap_bits(self.rows),
            _ => false,
        };
        if !has_bitmap {
            return self.list(coded, filter, true);
        }
        let code = self.masked(coded.codes, &filter, coded.size() as i128)?;
        let pair = self.numbers.program.add(self.key.affine(codes as i128, 0)?, code)?;
        let codes = self.measure(Measure::Distinct { pair, codes: codes as usize })?;
        Some(State::List { codes, has_bitmap, domain: coded.domain })
    }

    fn list(&mut self, coded: Coded, filter: Taken, distinct: bool) -> Option<State> {
        let flags = self.flags(Numbers::both(coded.valid, filter))?;
        let codes = self.measure(Measure::Listed { code: coded.codes, flags, distinct })?;
        Some(State::List { codes, has_bitmap: false, domain: coded.domain })
    }

    fn flags(&mut self, taken: Taken) -> Option<Int> {
        taken.map_or(Int::constant(1), |taken| Some(self.numbers.program.flags(&taken)))
    }

    fn masked(&mut self, value: Int, taken: &Taken, otherwise: i128) -> Option<Int> {
        taken.as_ref().map_or(Some(value), |taken| {
            self.numbers.program.select(taken, value, Int::constant(otherwise)?)
        })
    }

    fn counter(&mut self, taken: &Taken) -> Option<Counter> {
        let Some(taken) = taken else { return Some(None) };
        let flags = self.numbers.program.flags(taken);
        self.measure(Measure::Sum(flags)).map(Some)
    }

    /// Calls that need the same measure, such as `sum(x)` and `avg(x)`, share it.
    fn measure(&mut self, measure: Measure) -> Option<usize> {
        self.measures.iter().position(|known| *known == measure).or_else(|| {
            measure.is_supported().then(|| self.measures.push(measure))?;
            Some(self.measures.len() - 1)
        })
    }
}
