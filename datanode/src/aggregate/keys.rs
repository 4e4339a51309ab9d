//! Packs a segment's group keys into one integer, and turns such integers back into keys.
//!
//! An expression of one column is not evaluated for each row. Rows are grouped by the column's
//! code, or its time bucket, and the expression is evaluated once for each group that occurs. So is
//! an expression of several columns that have few values.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StructArray, UInt64Array};
use arrow::compute::{concat, take};
use arrow::datatypes::{DataType, Field};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use itertools::Itertools;
use wingmate_flight_proto::plan::shape::{self, Monotone, time_bucket};
use wingmate_flight_proto::value::integer_range;
use wingmate_flight_proto::{Result, error};
use wingmate_kernels::{Column, Domain, Int, Values, digits};

use super::codes::{Coded, has_sorted_codes, lasting_domain};
use super::listed::{branches, coarsened, histogram};
use super::{Aggregates, Call};
use crate::scan::{
    Number, Numbers, Segment, Value, columns_of, evaluate, evaluate_on, may_allocate,
};

/// Up to this many codes, grouping by a column beats evaluating an expression of it for each row.
const MAX_GROUPED_CODES: u64 = 1 << 17;
const MAX_LASTING_BUCKETS: u64 = 1 << 17;
const MIN_COARSENED_CODES: u64 = 64;

/// How packed keys are to be read. Segments with equal layouts can share a table.
#[derive(Debug, PartialEq)]
pub struct KeyLayout {
    /// The digits of a packed key, most significant first.
    pub parts: Vec<Domain>,
    pub keys: Vec<Key>,
}

#[derive(Debug, PartialEq)]
pub enum Key {
    Part(usize),
    /// The key's expression, with the part's value for its one column.
    Evaluated {
        part: usize,
        column: usize,
        /// Whether no two of the part's values give one key.
        distinct: bool,
    },
    /// The key's expression, with a part's value for each of its columns: `(column, part)`, ascending.
    Combined(Vec<(usize, usize)>),
    /// A field of the only part, which holds each row's keys as a struct.
    Field(usize),
}

impl KeyLayout {
    /// The layout, each row's packed key, and whether later segments are likely to have that layout.
    /// With `all_times`, time buckets are numbered for the whole scan.
    pub fn bind(
        numbers: &mut Numbers,
        aggregates: &Aggregates,
        previous: Option<&Self>,
        all_times: bool,
    ) -> Result<(Self, Int, bool)> {
        let exprs = &aggregates.keys;
        // Whether each code of a key is paired with many others, so that fewer codes save much.
        let paired = exprs.len() > 1 || aggregates.calls.iter().any(Call::counts_distinct);
        let (mut parts, mut keys) = (Vec::<Coded>::new(), Vec::new());
        let earlier = |parts: &[Coded]| previous.and_then(|layout| layout.parts.get(parts.len()));
        for expr in exprs {
            keys.push(match source(numbers, expr, paired, all_times, earlier(&parts))? {
                Source::Values(coded) => Key::Part(part_for(coded, &mut parts)),
                Source::Column(coded, column) => {
                    let distinct = matches!(coded.domain.values, Values::Steps { step, .. }
                        if Monotone::new(expr, &numbers.segment.schema).is_some_and(|key| key.tells_apart(step)));
                    Key::Evaluated { part: part_for(coded, &mut parts), column, distinct }
                }
                Source::Columns(columns) => Key::Combined(Vec::from_iter(columns.into_iter().map(|column| {
                    (column, part_for(Coded::stored(numbers, column, earlier(&parts)), &mut parts))
                }))),
            });
        }
        if let Some(packed) = pack(numbers, &parts) {
            let lasts = parts.iter().all(|part| part.lasts);
            let parts = parts.into_iter().map(|part| part.domain).collect();
            return Ok((Self { parts, keys }, packed, lasts));
        }
        // Past 64 bits every row is a group of its own here, and the roll-up does the grouping.
        let rows = numbers.rows.clone().pop_front(usize::MAX);
        let fields = exprs.iter().map(|expr| {
            let values = numbers.segment.evaluate(expr, &rows)?;
            Ok((Arc::new(Field::new("key", values.data_type().clone(), true)), values))
        });
        let column =
            spread(numbers, Arc::new(StructArray::from(fields.collect::<Result<Vec<_>>>()?)))?;
        let layout = Self {
            parts: vec![column.domain().clone()],
            keys: (0..exprs.len()).map(Key::Field).collect(),
        };
        Ok((layout, numbers.program.codes(&column), false))
    }

    /// The number of packed keys.
    pub fn size(&self) -> u128 {
        self.parts.iter().map(|part| u128::from(part.last) + 1).product()
    }

    /// Whether different packed keys are always different groups. Floats have two zeros.
    pub fn is_unique(&self) -> bool {
        let unique = |part: &Domain| !part.data_type.is_floating() && has_sorted_codes(part);
        self.parts.iter().all(unique)
            && self
                .keys
                .iter()
                .all(|key| matches!(key, Key::Part(_) | Key::Evaluated { distinct: true, .. }))
    }

    /// One part's code in each packed key.
    pub fn codes(&self, part: usize, packed: &[u64]) -> Vec<u64> {
        let size = |part: &Domain| u128::from(part.last) + 1;
        let below = self.parts[part + 1..].iter().map(size).product();
        digits(packed, self.size(), below, size(&self.parts[part]))
    }

    pub fn decode(&self, exprs: &[PhysicalExprRef], packed: &[u64]) -> Result<Vec<ArrayRef>> {
        let values = |part: usize| self.parts[part].decode(self.codes(part, packed));
        let key = |(key, expr): (&Key, _)| match *key {
            Key::Part(part) => Ok(values(part)?),
            Key::Evaluated { part, column, .. } => {
                // Beside other keys a value is in many groups. An error may be of a value in none.
                let listed =
                    self.parts[part].entries(packed.len() / 4).filter(|_| !may_allocate(expr));
                match listed.and_then(|listed| evaluate(expr, column, listed).ok()) {
                    Some(results) => {
                        Ok(take(&results, &UInt64Array::from(self.codes(part, packed)), None)?)
                    }
                    None => evaluate(expr, column, values(part)?),
                }
            }
            Key::Combined(ref columns) => {
                let columns = columns.iter().map(|&(column, part)| Ok((column, values(part)?)));
                evaluate_on(expr, columns.collect::<Result<_>>()?, packed.len())
            }
            Key::Field(field) => match &self.parts[0].values {
                Values::Unordered(rows) => Ok(take(
                    rows.as_struct().column(field),
                    &UInt64Array::from(packed.to_vec()),
                    None,
                )?),
                _ => Err(error!(Internal, "keys past 64 bits are not a struct")),
            },
        };
        self.keys.iter().zip(exprs).map(key).collect()
    }
}

fn pack(numbers: &mut Numbers, parts: &[Coded]) -> Option<Int> {
    parts.iter().try_fold(1u128, |size, part| {
        size.checked_mul(part.size()).filter(|&size| size <= 1 << 64)
    })?;
    parts.iter().try_fold(Int::constant(0)?, |packed, part| {
        numbers.program.add(packed.affine(part.size() as i128, 0)?, part.codes)
    })
}

/// The position of `coded` among `parts`, where it is added unless another key has it too.
fn part_for(coded: Coded, parts: &mut Vec<Coded>) -> usize {
    let same = |part: &Coded| part.codes == coded.codes && part.domain == coded.domain;
    parts.iter().position(same).unwrap_or_else(|| {
        parts.push(coded);
        parts.len() - 1
    })
}

/// What to group by for a key.
enum Source {
    Values(Coded),
    /// The codes stand for a column, on which the key is still to be evaluated.
    Column(Coded, usize),
    Columns(Vec<usize>),
}

fn source(
    numbers: &mut Numbers,
    expr: &PhysicalExprRef,
    paired: bool,
    all_times: bool,
    previous: Option<&Domain>,
) -> Result<Source> {
    let segment = numbers.segment;
    if let Some(column) = shape::column(expr) {
        return Ok(Source::Values(Coded::stored(numbers, column, previous)));
    }
    let data_type = expr.data_type(&segment.schema)?;
    let integer = integer_range(&data_type).and_then(|_| numbers.computed(expr));
    if let Some(coded) = integer.and_then(|number| Coded::computed(numbers, expr, number, previous))
    {
        return Ok(Source::Values(coded));
    }
    if let Some(coded) = branches(numbers, expr, previous) {
        return Ok(Source::Values(coded));
    }
    if let Some(index) = Segment::only_column(expr) {
        let column = segment.key(index);
        let has_many_texts = column.domain().data_type == DataType::Utf8
            && column.domain().last >= MIN_COARSENED_CODES;
        if let Some(coded) = (paired && has_many_texts).then(|| coarsened(numbers, expr)).flatten()
        {
            return Ok(Source::Values(coded));
        }
        let small = column.domain().last < MAX_GROUPED_CODES
            || matches!(column.domain().values, Values::Dictionary(_));
        let coded = bucketed(numbers, expr, index, all_times, previous)
            .or_else(|| small.then(|| Coded::stored(numbers, index, previous)));
        if let Some(coded) = coded {
            return Ok(Source::Column(coded, index));
        }
    }
    if let Some(coded) = histogram(numbers, expr, previous) {
        return Ok(Source::Values(coded));
    }
    let columns = Vec::from_iter(columns_of(expr).into_iter().sorted());
    let combinations: f64 =
        columns.iter().map(|&column| segment.key(column).domain().last as f64 + 1.0).product();
    if columns.len() > 1 && !is_volatile(expr) && combinations <= segment.rows as f64 {
        return Ok(Source::Columns(columns));
    }
    let mut pending = numbers.rows.clone();
    let mut pieces = Vec::new();
    while let rows @ [_, ..] = pending.pop_front(crate::BATCH_ROWS).as_slice() {
        pieces.push(segment.evaluate(expr, rows)?);
    }
    let column = spread(numbers, concat(&Vec::from_iter(pieces.iter().map(AsRef::as_ref)))?)?;
    Ok(Source::Values(Coded::column(numbers, &column, previous)))
}

/// A column with the given values in the rows that matter.
fn spread(numbers: &Numbers, values: ArrayRef) -> Result<Arc<Column>> {
    let column = Column::encode(&values)
        .map_err(|cause| error!(Internal, "cannot encode a key: {cause}"))?;
    Ok(Arc::new(column.spread(numbers.rows.clone(), numbers.segment.rows)))
}

/// The start of each row's time bucket.
fn bucketed(
    numbers: &mut Numbers,
    expr: &PhysicalExprRef,
    index: usize,
    all_times: bool,
    previous: Option<&Domain>,
) -> Option<Coded> {
    let (width, column) =
        (time_bucket(expr, &numbers.segment.schema)?, numbers.segment.column(index));
    let lasting =
        lasting_domain(numbers.segment, index, width, MAX_LASTING_BUCKETS).filter(|_| all_times);
    let (time, data_type) = (numbers.column(column)?, &column.domain().data_type);
    let start = numbers.program.divide(time.int()?, width)?.affine(width.into(), 0)?;
    let number = (start.bounds().0 >= integer_range(data_type)?.0)
        .then_some(Number { value: Value::Int(start), ..time })?;
    Some(
        Coded::number(numbers, number, data_type, lasting.as_ref().or(previous))?
            .lasting_in(&lasting),
    )
}
