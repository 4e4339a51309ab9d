//! Reads a table's totals as DataFusion's partial states.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Decimal128Array, Decimal256Array, Float64Array, Int64Array, ListArray, UInt64Array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, FieldRef, i256};
use wingmate_flight_proto::{Result, bail};
use wingmate_kernels::{Domain, GroupTable};

/// The measure that counts the rows a call takes; `None` if it takes all of a group's.
pub type Counter = Option<usize>;

/// How one call's state is read from a table. Each `usize` is the position of a measure.
#[derive(Debug, PartialEq)]
pub enum State {
    Count(Counter),
    Total {
        sum: usize,
        /// Set if doubles are added up as the numerators of fractions.
        denominator: Option<f64>,
        rows: Counter,
    },
    /// The greatest code, or the greatest negated code.
    Extreme {
        best: usize,
        sign: i128,
        rows: Counter,
        domain: Domain,
    },
    Moments(usize),
    /// A list of values, from a bitmap or from the rows' codes.
    List {
        codes: usize,
        has_bitmap: bool,
        domain: Domain,
    },
    /// DataFusion's accumulator takes decoded rows, with our group numbers.
    Decoded,
}

impl State {
    pub fn domain(&self) -> Option<&Domain> {
        match self {
            Self::Extreme { domain, .. } | Self::List { domain, .. } => Some(domain),
            _ => None,
        }
    }

    /// The state's columns, of the types in `fields`, for the groups in `slots`, which have `counts` rows.
    pub fn read(
        &self,
        table: &GroupTable,
        slots: &[u32],
        counts: &Int64Array,
        fields: &[FieldRef],
    ) -> Result<Vec<ArrayRef>> {
        let ints = |measure| table.ints(measure, slots, counts.values());
        let count = |counter: &Counter| match counter {
            Some(measure) => {
                Int64Array::from_iter_values(ints(*measure).into_iter().map(|count| count as i64))
            }
            None => counts.clone(),
        };
        let seen = |counter: &Counter, counts: &Int64Array| {
            counter.map(|_| {
                NullBuffer::new(BooleanBuffer::collect_bool(counts.len(), |group| {
                    counts.value(group) > 0
                }))
            })
        };
        let data_type = fields[0].data_type().clone();
        Ok(match self {
            Self::Count(rows) => vec![Arc::new(count(rows))],
            Self::Total { sum, denominator, rows } => {
                let counts = count(rows);
                let seen = seen(rows, &counts);
                let sums: ArrayRef = match data_type {
                    DataType::Float64 => {
                        let sums = match denominator {
                            Some(by) => {
                                ints(*sum).into_iter().map(|sum| to_float(sum) / by).collect()
                            }
                            None => table.floats(*sum, slots),
                        };
                        Arc::new(Float64Array::new(sums.into(), seen))
                    }
                    DataType::Decimal128(..) => Arc::new(
                        Decimal128Array::new(ints(*sum).into(), seen).with_data_type(data_type),
                    ),
                    _ => Arc::new(
                        Decimal256Array::new(
                            ints(*sum).into_iter().map(i256::from_i128).collect(),
                            seen,
                        )
                        .with_data_type(data_type),
                    ),
                };
                [sums, Arc::new(counts)].into_iter().take(fields.len()).collect()
            }
            Self::Extreme { best, sign, rows, domain } => {
                let values = domain
                    .decode(ints(*best).into_iter().map(|best| (best * sign) as u64).collect())?;
                match seen(rows, &count(rows)) {
                    Some(seen) => vec![arrow::compute::nullif(&values, &(!seen.inner()).into())?],
                    None => vec![values],
                }
            }
            Self::Moments(measure) => {
                let moments = table.moments(*measure, slots);
                vec![
                    Arc::new(UInt64Array::from_iter_values(
                        moments.iter().map(|group| group.count),
                    )),
                    Arc::new(Float64Array::from_iter_values(
                        moments.iter().map(|group| group.mean),
                    )),
                    Arc::new(Float64Array::from_iter_values(
                        moments.iter().map(|group| group.squares),
                    )),
                ]
            }
            Self::List { codes: measure, domain, .. } => {
                let DataType::List(item) = data_type else {
                    bail!(Internal, "a state is not the list that was expected")
                };
                let mut codes = Vec::new();
                let offsets = OffsetBuffer::from_lengths(slots.iter().map(|&slot| {
                    let before = codes.len();
                    table.codes(*measure, slot, domain.nullable.into()..=domain.last, &mut codes);
                    codes.len() - before
                }));
                vec![Arc::new(ListArray::try_new(item, offsets, domain.decode(codes)?, None)?)]
            }
            Self::Decoded => bail!(Internal, "a table holds no state for a decoded call"),
        })
    }
}

/// The conversion of all 128 bits is a slow call.
fn to_float(int: i128) -> f64 {
    #[cold]
    #[inline(never)]
    fn wide(int: i128) -> f64 {
        int as f64
    }
    i64::try_from(int).map_or_else(|_| wide(int), |int| int as f64)
}
