//! Reads cells as a column's type, and refuses what would change on the way.

use std::str::FromStr;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, BooleanBufferBuilder, ListArray, PrimitiveArray,
    StringBuilder, StructArray,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::*;

use super::block::{Cell, quoted};
use super::json;
use super::moment::{NANOS_PER_SECOND, iso_date};
use super::number::non_finite;
use super::spelling::Spelling;

/// An error has the position of the cell, and what is wrong with it.
type Converted<T = ArrayRef> = Result<T, (usize, String)>;

/// The type that is sent for a column of this type. The server makes the rare ones from it.
pub fn sent_type(column: &DataType) -> DataType {
    use DataType::*;
    let sent =
        |field: &FieldRef| Arc::new(Field::new(field.name(), sent_type(field.data_type()), true));
    match column {
        Boolean | Float32 | Float64 | Decimal128(..) | Decimal256(..) | Date32 | Timestamp(..) => {
            column.clone()
        }
        _ if column.is_integer() => column.clone(),
        Float16 => Float32,
        Date64 => Date32,
        Binary | FixedSizeBinary(_) => Binary,
        List(item) | LargeList(item) | FixedSizeList(item, _) => List(sent(item)),
        Struct(fields) => Struct(fields.iter().map(sent).collect()),
        _ => Utf8,
    }
}

/// `to` is a [`sent_type`].
pub fn convert(cells: &[Cell], to: &DataType, spelling: &Spelling) -> Converted {
    let column = Column { cells, to, spelling };
    match to {
        DataType::Boolean => {
            Ok(Arc::new(column.read(boolean).collect::<Converted<BooleanArray>>()?))
        }
        DataType::Int8 => column.integers::<Int8Type>(),
        DataType::Int16 => column.integers::<Int16Type>(),
        DataType::Int32 => column.integers::<Int32Type>(),
        DataType::Int64 => column.integers::<Int64Type>(),
        DataType::UInt8 => column.integers::<UInt8Type>(),
        DataType::UInt16 => column.integers::<UInt16Type>(),
        DataType::UInt32 => column.integers::<UInt32Type>(),
        DataType::UInt64 => column.integers::<UInt64Type>(),
        DataType::Float32 => column.floats::<Float32Type>(),
        DataType::Float64 => column.floats::<Float64Type>(),
        DataType::Decimal128(precision, scale) => {
            column.decimals::<Decimal128Type>(*precision, *scale)
        }
        DataType::Decimal256(precision, scale) => {
            column.decimals::<Decimal256Type>(*precision, *scale)
        }
        DataType::Date32 => column.dates(),
        DataType::Timestamp(TimeUnit::Second, _) => {
            column.timestamps::<TimestampSecondType>(NANOS_PER_SECOND)
        }
        DataType::Timestamp(TimeUnit::Millisecond, _) => {
            column.timestamps::<TimestampMillisecondType>(1_000_000)
        }
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            column.timestamps::<TimestampMicrosecondType>(1000)
        }
        DataType::Timestamp(TimeUnit::Nanosecond, _) => {
            column.timestamps::<TimestampNanosecondType>(1)
        }
        DataType::Binary => {
            Ok(Arc::new(column.read(hexadecimal).collect::<Converted<BinaryArray>>()?))
        }
        DataType::List(item) => column.lists(item),
        DataType::Struct(fields) => column.structs(fields),
        _ => {
            let bytes = cells.iter().filter_map(Cell::text).map(str::len).sum();
            let mut texts = StringBuilder::with_capacity(cells.len(), bytes);
            cells.iter().for_each(|cell| texts.append_option(cell.text()));
            Ok(Arc::new(texts.finish()))
        }
    }
}

struct Column<'a, 's> {
    cells: &'a [Cell<'a>],
    to: &'a DataType,
    spelling: &'a Spelling<'s>,
}

impl<'a> Column<'a, '_> {
    fn read<T>(
        &self,
        parse: impl Fn(&'a str) -> Result<T, String>,
    ) -> impl Iterator<Item = Converted<Option<T>>> {
        self.cells
            .iter()
            .enumerate()
            .map(move |(row, cell)| cell.trimmed().map(|text| read(row, text, &parse)).transpose())
    }

    /// `quick` reads the usual spelling as `parse` would, and leaves it the rest.
    fn primitives<T: ArrowPrimitiveType>(
        &self,
        quick: impl Fn(&str) -> Option<T::Native>,
        parse: impl Fn(&str) -> Result<Option<T::Native>, String>,
    ) -> Converted {
        let fitting = |text| parse(text)?.ok_or_else(|| format!("does not fit type {}", self.to));
        let mut values = vec![T::Native::default(); self.cells.len()];
        let mut valid = BooleanBufferBuilder::new(values.len());
        valid.append_n(values.len(), true);
        for (row, (cell, value)) in self.cells.iter().zip(&mut values).enumerate() {
            match cell.trimmed() {
                Some(text) => *value = quick(text).map_or_else(|| read(row, text, fitting), Ok)?,
                None => valid.set_bit(row, false),
            }
        }
        let nulls = Some(NullBuffer::new(valid.finish())).filter(|nulls| nulls.null_count() > 0);
        Ok(Arc::new(PrimitiveArray::<T>::new(values.into(), nulls).with_data_type(self.to.clone())))
    }

    fn integers<T: ArrowPrimitiveType<Native: FromStr>>(&self) -> Converted {
        self.primitives::<T>(
            |text| text.parse().ok(),
            |text| Ok(self.spelling.number(text)?.scaled(0)),
        )
    }

    fn floats<T: ArrowPrimitiveType<Native: FromStr + From<f32> + Into<f64>>>(&self) -> Converted {
        let quick = |text: &str| self.spelling.plain(text).and_then(|_| text.parse().ok());
        self.primitives::<T>(quick, |text| match non_finite(text) {
            Some(float) => Ok(Some(float.into())),
            None => Ok(self.spelling.number(text)?.float()),
        })
    }

    fn decimals<T: DecimalType<Native: From<i64>>>(&self, precision: u8, scale: i8) -> Converted {
        let fits = |&value: &T::Native| T::is_valid_decimal_precision(value, precision);
        let quick = |text: &str| {
            let (digits, decimals) = self.spelling.plain(text)?;
            let zeros = u32::try_from(scale).ok()?.checked_sub(decimals)?;
            Some(digits.checked_mul(10i64.checked_pow(zeros)?)?.into()).filter(fits)
        };
        self.primitives::<T>(quick, |text| {
            Ok(self.spelling.number(text)?.scaled(scale).filter(fits))
        })
    }

    fn dates(&self) -> Converted {
        let quick = |text: &str| Some(iso_date(text)?.to_epoch_days());
        self.primitives::<Date32Type>(quick, |text| {
            let (moment, day) = self.spelling.moment(text)?;
            let is_midnight = moment.time.unwrap_or(0) == 0 && moment.offset.unwrap_or(0) == 0;
            Ok(is_midnight.then(|| day.to_epoch_days()))
        })
    }

    fn timestamps<T: ArrowTimestampType>(&self, unit_nanoseconds: i64) -> Converted {
        self.primitives::<T>(
            |_| None,
            |text| {
                let (moment, day) = self.spelling.moment(text)?;
                Ok(moment.since_epoch(day, unit_nanoseconds))
            },
        )
    }

    fn lists(&self, item: &FieldRef) -> Converted {
        let array = |text| json::read_array(text).map_err(|_| "is not a JSON array".to_owned());
        let lists = self.read(array).collect::<Converted<Vec<_>>>()?;
        let nulls = lists.iter().map(Option::is_some).collect();
        let offsets = OffsetBuffer::<i32>::from_lengths(
            lists.iter().map(|list| list.as_ref().map_or(0, Vec::len)),
        );
        let items = Vec::from_iter(lists.into_iter().flatten().flatten());
        let row_of = |item: usize| offsets.partition_point(|&start| start as usize <= item) - 1;
        let items = convert(&items, item.data_type(), self.spelling)
            .map_err(|(item, problem)| (row_of(item), problem))?;
        Ok(Arc::new(ListArray::new(Arc::clone(item), offsets, items, Some(nulls))))
    }

    fn structs(&self, fields: &Fields) -> Converted {
        let object = |text| {
            let (mut members, mut cells) = (Vec::new(), vec![None; fields.len()]);
            json::read_object(text, &mut members).map_err(|_| "is not a JSON object")?;
            for (key, value) in members {
                let (position, _) =
                    fields.find(&key).ok_or_else(|| format!("has the unknown key {key:?}"))?;
                if cells[position].replace(value).is_some() {
                    return Err(format!("has the key {key:?} twice"));
                }
            }
            Ok(cells)
        };
        let mut objects = self.read(object).collect::<Converted<Vec<_>>>()?;
        let nulls = objects.iter().map(Option::is_some).collect();
        let children = fields.iter().enumerate().map(|(position, field)| {
            let cells = objects.iter_mut().map(|cells| cells.as_mut()?[position].take());
            convert(
                &Vec::from_iter(cells.map(Option::unwrap_or_default)),
                field.data_type(),
                self.spelling,
            )
        });
        let structs =
            StructArray::try_new(fields.clone(), children.collect::<Converted<_>>()?, Some(nulls));
        Ok(Arc::new(structs.map_err(|error| (0, error.to_string()))?))
    }
}

/// An error of `parse` completes a sentence that begins with the value.
#[inline(never)]
fn read<'a, T>(
    row: usize,
    text: &'a str,
    parse: impl Fn(&'a str) -> Result<T, String>,
) -> Converted<T> {
    parse(text).map_err(|problem| (row, format!("{} {problem}", quoted(text))))
}

fn boolean(text: &str) -> Result<bool, String> {
    let is_any = |words: [&str; 5]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    let is_true = is_any(["true", "t", "yes", "y", "1"]);
    let is_boolean = is_true || is_any(["false", "f", "no", "n", "0"]);
    is_boolean.then_some(is_true).ok_or_else(|| "is neither true nor false".to_owned())
}

/// As `wingmate sql` and PostgreSQL print bytes.
fn hexadecimal(text: &str) -> Result<Vec<u8>, String> {
    let digit = |digit: &u8| char::from(*digit).to_digit(16);
    let byte = |pair: &[u8]| Some((digit(&pair[0])? * 16 + digit(pair.get(1)?)?) as u8);
    let bytes = text.strip_prefix("\\x").unwrap_or(text).as_bytes().chunks(2).map(byte);
    bytes.collect::<Option<_>>().ok_or_else(|| "is not bytes in hexadecimal".to_owned())
}
