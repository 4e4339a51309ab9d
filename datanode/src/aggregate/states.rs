//! Reads a table's totals as DataFusion's partial states.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Decimal128Array, Decimal256Array, Float64Array, Int64Array, ListArray, UInt64Array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use arrow::compute::{cast, nullif};
use arrow::datatypes::{DataType, FieldRef, i256};
use wingmate_flight_proto::{Result, bail};
use wingmate_kernels::{Domain, GroupTable};

use super::comoments::Comoments;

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
    Comoments(Comoments),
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
        Ok(match self {
            Self::Count(rows) => vec![Arc::new(count(rows))],
            Self::Total { sum, denominator, rows } => {
                let counts = count(rows);
                let seen = seen(rows, &counts);
                let column = |field: &FieldRef| {
                    let (data_type, seen) = (field.data_type().clone(), seen.clone());
                    Result::<ArrayRef>::Ok(match (&data_type, denominator) {
                        (DataType::Int64 | DataType::UInt64, _) => cast(&counts, &data_type)?,
                        (DataType::Float64, None) => {
                            Arc::new(Float64Array::new(table.floats(*sum, slots).into(), seen))
                        }
                        _ => sums(ints(*sum), *denominator, seen, data_type)?,
                    })
                };
                fields.iter().map(column).collect::<Result<_>>()?
            }
            Self::Extreme { best, sign, rows, domain } => {
                let values = domain
                    .decode(ints(*best).into_iter().map(|best| (best * sign) as u64).collect())?;
                match seen(rows, &count(rows)) {
                    Some(seen) => vec![nullif(&values, &(!seen.inner()).into())?],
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
            Self::Comoments(state) => state.read(&count(&state.rows), ints),
            Self::List { codes: measure, has_bitmap, domain } => {
                let DataType::List(item) = fields[0].data_type().clone() else {
                    bail!(Internal, "a state is not the list that was expected")
                };
                let mut codes = Vec::with_capacity(
                    counts.values().iter().sum::<i64>() as usize * usize::from(!has_bitmap),
                );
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

fn sums(
    sums: Vec<i128>,
    denominator: Option<f64>,
    seen: Option<NullBuffer>,
    data_type: DataType,
) -> Result<ArrayRef> {
    Ok(match (&data_type, denominator) {
        (DataType::Float64, Some(by)) => Arc::new(Float64Array::new(
            sums.into_iter().map(|sum| to_float(sum) / by).collect(),
            seen,
        )),
        (DataType::Decimal128(..), _) => {
            Arc::new(Decimal128Array::new(sums.into(), seen).with_data_type(data_type))
        }
        (DataType::Decimal256(..), _) => {
            let sums = sums.into_iter().map(i256::from_i128).collect();
            Arc::new(Decimal256Array::new(sums, seen).with_data_type(data_type))
        }
        (DataType::Duration(_), _) => {
            let Ok(sums) = sums.into_iter().map(i64::try_from).collect::<Result<Vec<_>, _>>()
            else {
                bail!(Invalid, "arithmetic overflow: a sum does not fit {data_type}")
            };
            cast(&Int64Array::new(sums.into(), seen), &data_type)?
        }
        _ => bail!(Internal, "a sum cannot be kept as {data_type}"),
    })
}

/// The conversion of all 128 bits is a slow call.
pub fn to_float(int: i128) -> f64 {
    #[cold]
    #[inline(never)]
    fn wide(int: i128) -> f64 {
        int as f64
    }
    i64::try_from(int).map_or_else(|_| wide(int), |int| int as f64)
}
