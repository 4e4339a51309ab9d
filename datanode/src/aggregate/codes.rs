//! Gives a key or an argument codes in a domain that later segments can share.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::physical_expr::PhysicalExprRef;
use wingmate_flight_proto::file::Bounds;
use wingmate_flight_proto::plan::shape;
use wingmate_flight_proto::value::{Value as Point, integer_range, values};
use wingmate_kernels::{Column, Domain, Fractions, Int, Mask, Values};

use crate::scan::{Number, Numbers, Segment, Value, evaluate};

/// A column's range in the whole scan may have this many codes, and this many for each of a segment's.
const FREE_LASTING_CODES: u64 = 1024;
const LASTING_CODES_PER_CODE: u64 = 2;

/// A segment is likely to have every one of so few values.
const MAX_STEADY_CODES: u64 = 256;

/// A code for each row, and what the codes mean.
pub struct Coded {
    pub domain: Domain,
    pub codes: Int,
    /// The rows that are not NULL; `None` for all.
    pub valid: Option<Arc<Mask>>,
    /// Whether the domain is likely to be that of every segment.
    pub lasts: bool,
}

impl Coded {
    pub fn new(domain: Domain, codes: Int, valid: Option<Arc<Mask>>) -> Self {
        Self { lasts: domain.last < MAX_STEADY_CODES, domain, codes, valid }
    }

    pub fn lasting_in(self, lasting: &Option<Domain>) -> Self {
        Self { lasts: self.lasts || lasting.as_ref() == Some(&self.domain), ..self }
    }

    /// A column or a number. It keeps the `previous` domain if that holds its values.
    pub fn of(
        numbers: &mut Numbers,
        expr: &PhysicalExprRef,
        previous: Option<&Domain>,
    ) -> Option<Self> {
        match shape::column(expr) {
            Some(column) => Some(Self::stored(numbers, column, previous)),
            None => {
                let number = numbers.of(expr)?;
                Self::computed(numbers, expr, number, previous)
            }
        }
    }

    /// The `number` that `expr` gives.
    pub fn computed(
        numbers: &mut Numbers,
        expr: &PhysicalExprRef,
        number: Number,
        previous: Option<&Domain>,
    ) -> Option<Self> {
        let data_type = expr.data_type(&numbers.segment.schema).ok()?;
        let guess = || guessed_domain(numbers.segment, expr, &number);
        let lasting = previous.is_none().then(guess).flatten();
        Some(
            Self::number(numbers, number, &data_type, previous.or(lasting.as_ref()))?
                .lasting_in(&lasting),
        )
    }

    /// One of the segment's columns.
    pub fn stored(numbers: &mut Numbers, index: usize, previous: Option<&Domain>) -> Self {
        let column = numbers.segment.key(index);
        let has_unit_steps = matches!(column.domain().values, Values::Steps { step: 1, .. });
        let limit =
            column.domain().last.saturating_mul(LASTING_CODES_PER_CODE).max(FREE_LASTING_CODES);
        let lasting =
            has_unit_steps.then(|| lasting_domain(numbers.segment, index, 1, limit)).flatten();
        let is_shared = !Arc::ptr_eq(column, numbers.segment.column(index));
        let coded =
            Self::column(numbers, column, previous.or(lasting.as_ref())).lasting_in(&lasting);
        Self { lasts: coded.lasts || is_shared, ..coded }
    }

    pub fn column(numbers: &mut Numbers, column: &Arc<Column>, previous: Option<&Domain>) -> Self {
        let domain = column.domain();
        let stepped =
            matches!(domain.values, Values::Steps { .. }).then(|| numbers.column(column)).flatten();
        stepped
            .and_then(|number| Self::number(numbers, number, &domain.data_type, previous))
            .unwrap_or_else(|| {
                Self::new(domain.clone(), numbers.program.codes(column), column.valid().cloned())
            })
    }

    pub fn number(
        numbers: &mut Numbers,
        number: Number,
        data_type: &DataType,
        previous: Option<&Domain>,
    ) -> Option<Self> {
        let (program, valid) = (&mut numbers.program, number.valid);
        let value = match number.value {
            Value::Int(value) => value,
            Value::Float(float) => {
                let domain = Domain {
                    data_type: data_type.clone(),
                    values: Values::Floats,
                    nullable: true,
                    last: u64::MAX,
                };
                let codes = program.float_to_code(float);
                let codes = valid
                    .as_ref()
                    .map_or(Some(codes), |valid| program.select(valid, codes, Int::constant(0)?))?;
                return Some(Self::new(domain, codes, valid));
            }
        };
        let kept = previous.filter(|domain| domain.data_type == *data_type).cloned();
        let mut domains = kept.into_iter().chain(roomy_domain(value, valid.is_some(), data_type));
        domains.find_map(|domain| {
            let codes = program.code_in(&domain, value, valid.as_ref())?;
            Some(Self::new(domain, codes, valid.clone()))
        })
    }

    /// As [`Self::of`], for `min` and `max`, which have 64 bits whatever the domain. Numbers get one
    /// that fits every segment.
    pub fn for_comparing(
        numbers: &mut Numbers,
        expr: &PhysicalExprRef,
        previous: Option<&Domain>,
    ) -> Option<Self> {
        let data_type = expr.data_type(&numbers.segment.schema).ok()?;
        if data_type.is_floating()
            && let Some(number) = numbers.of(expr)
        {
            let stays = previous.is_some_and(|domain| domain.values == Values::Floats);
            let fraction = (!stays && data_type == DataType::Float64)
                .then(|| Self::fraction(numbers, &number));
            return fraction.flatten().or_else(|| Self::number(numbers, number, &data_type, None));
        }
        let widest = integer_range(&data_type).and_then(|(min, max)| {
            let base = min.max(i64::MIN.into());
            let last = (max - base).min(u64::MAX.into()) as u64;
            let values = Values::Steps { base, step: 1 };
            let domain = Domain { data_type, values, nullable: false, last };
            let number = numbers.computed(expr)?;
            let codes = numbers.program.code_in(&domain, number.int()?, None)?;
            Some(Self::new(domain, codes, number.valid))
        });
        widest.or_else(|| Self::of(numbers, expr, None))
    }

    fn fraction(numbers: &Numbers, number: &Number) -> Option<Self> {
        let (numerator, denominator) = numbers.program.fraction(number.float()?)?;
        let base = -Fractions::MAX_NUMERATOR;
        let values = Values::Fractions(Fractions { base, step: 1, denominator, minus_zero: None });
        let (codes, last) = (numerator.affine(1, (-base).into())?, 2 * base.unsigned_abs());
        let domain = Domain { data_type: DataType::Float64, values, nullable: false, last };
        (codes.bounds().0 >= 0 && codes.bounds().1 <= last.into())
            .then(|| Self::new(domain, codes, number.valid.clone()))
    }

    /// The number of codes, which may be 2^64.
    pub fn size(&self) -> u128 {
        u128::from(self.domain.last) + 1
    }
}

pub fn has_sorted_codes(domain: &Domain) -> bool {
    !matches!(domain.values, Values::Unordered(_))
}

/// The value's range with a margin on each side, as the next segment's is seldom just the same.
fn roomy_domain(value: Int, nullable: bool, data_type: &DataType) -> Option<Domain> {
    let ((low, high), (min, max)) = (value.bounds(), integer_range(data_type)?);
    let step = value.stride().max(1) as i128;
    let margin = |room: i128| ((high - low) / step / 64).min(room.max(0) / step) * step;
    // NULL's code fits inside the type's range too, or a key of all 64 bits would not fit at all.
    let null = i128::from(nullable) * step;
    let base = low - null - margin((low - null).saturating_sub(min));
    let last = (high + margin(max.saturating_sub(high)) - base) / step;
    let values = Values::Steps { base, step: step.try_into().ok()? };
    Some(Domain { data_type: data_type.clone(), values, nullable, last: last.try_into().ok()? })
}

/// The multiples of `step` that a column reaches in the whole scan, if fewer than `limit`. One table
/// then lasts even where each segment has other days or hours.
pub fn lasting_domain(segment: &Segment, column: usize, step: u64, limit: u64) -> Option<Domain> {
    let Bounds { low: Point::Int(low), end: Point::Int(end), nulls } =
        segment.outline.bounds[column].as_ref()?
    else {
        return None;
    };
    let (nullable, data_type) = (*nulls > 0, segment.schema.field(column).data_type().clone());
    // One step for this domain's NULL, and one for the segment's own.
    let first = low.div_euclid(step.into()).checked_sub(2 * i128::from(nullable))?;
    let last = u64::try_from((end - 1).div_euclid(step.into()).checked_sub(first)?).ok()?;
    let values = Values::Steps { base: first.checked_mul(step.into())?, step };
    (last < limit).then_some(Domain { data_type, values, nullable, last })
}

/// For an expression of one column: its values from one of the column's bounds in the whole scan
/// to the other. Those are all, if it keeps the column's order.
fn guessed_domain(segment: &Segment, expr: &PhysicalExprRef, number: &Number) -> Option<Domain> {
    let (column, value) = (Segment::only_column(expr)?, number.int()?);
    let input = lasting_domain(segment, column, 1, u64::MAX)
        .filter(|input| !input.data_type.is_floating())?;
    let ends = input.decode(vec![2 * u64::from(input.nullable), input.last]).ok()?;
    let results = evaluate(expr, column, ends).ok()?;
    let [Point::Int(first), Point::Int(second)] = values(&results)?[..] else { return None };
    let (nullable, step) = (number.valid.is_some(), u64::try_from(value.stride().max(1)).ok()?);
    let base = first.min(second).checked_sub(2 * i128::from(nullable) * i128::from(step))?;
    let last = u64::try_from(first.max(second).checked_sub(base)? / i128::from(step)).ok()?;
    let (data_type, values) = (results.data_type().clone(), Values::Steps { base, step });
    (last < FREE_LASTING_CODES).then_some(Domain { data_type, values, nullable, last })
}
