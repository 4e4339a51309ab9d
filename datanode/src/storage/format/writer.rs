//! Writes a data file, one segment at a time.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BinaryArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Field, IntervalUnit, Schema};
use arrow::ipc::writer::StreamWriter;
use bytes::{Buf, Bytes};
use itertools::izip;
use parquet::arrow::{ArrowWriter, PARQUET_FIELD_ID_META_KEY};
use parquet::basic::{Compression, Encoding};
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::schema::types::ColumnPath;
use uuid::Uuid;
use wingmate_flight_proto::file::{Bounds, ColumnId, FileRef};
use wingmate_kernels::{Column, Domain, Values};
use xxhash_rust::xxh3::xxh3_64;

use super::{Bloom, Chunk, Damage, INDEX_KEY, SegmentIndex, Span};

const MAX_LISTED_NUMBERS: u64 = 1 << 12;

pub struct FileWriter {
    parquet: ArrowWriter<Vec<u8>>,
    schema: Arc<Schema>,
    column_ids: Vec<ColumnId>,
    segments: Vec<SegmentIndex>,
}

impl FileWriter {
    /// The columns of the `first` segment choose the encodings of all `segments`.
    pub fn new(
        fields: &[Arc<Field>],
        column_ids: &[ColumnId],
        first: &[Column],
        segments: usize,
    ) -> Result<Self, Damage> {
        let stored = fields.iter().zip(column_ids).map(|(field, id)| {
            let data_type = if parquet_holds(field.data_type()) {
                field.data_type().clone()
            } else {
                DataType::Binary
            };
            Field::new(field.name(), data_type, true)
                .with_metadata([(PARQUET_FIELD_ID_META_KEY.to_owned(), id.to_string())].into())
        });
        let schema = Arc::new(Schema::new(Vec::from_iter(stored)));
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_max_row_group_row_count(None)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_offset_index_disabled(true);
        let properties =
            fields.iter().zip(first).fold(properties, |properties, (field, column)| {
                with_encoding(properties, field.name().as_str().into(), column.domain())
            });
        // Room that is never touched costs nothing, unlike growing.
        let file = Vec::with_capacity(segments * first.iter().map(Column::bytes).sum::<usize>());
        let parquet = ArrowWriter::try_new(file, Arc::clone(&schema), Some(properties.build()))?;
        Ok(Self { parquet, schema, column_ids: column_ids.to_vec(), segments: Vec::new() })
    }

    pub fn write_segment(
        &mut self,
        mut batches: Vec<RecordBatch>,
        notes: Vec<(Option<Bounds>, Option<Bloom>)>,
    ) -> Result<(), Damage> {
        if !batches[0].columns().iter().all(|array| parquet_holds(array.data_type())) {
            batches = vec![concat_batches(batches[0].schema_ref(), &batches)?];
        }
        // Each batch is freed as soon as it is written.
        for batch in batches {
            let stored =
                batch.columns().iter().map(|array| match parquet_holds(array.data_type()) {
                    true => Ok(Arc::clone(array)),
                    false => as_ipc_stream(array),
                });
            self.parquet.write(&RecordBatch::try_new(
                Arc::clone(&self.schema),
                stored.collect::<Result<_, _>>()?,
            )?)?;
        }
        self.parquet.flush()?;
        self.parquet.sync()?;
        let group = self.parquet.flushed_row_groups().last().ok_or("a segment is empty")?;
        let (rows, mut ranges) = (group.num_rows() as usize, vec![(u64::MAX, 0); notes.len()]);
        for (leaf, chunk) in group.columns().iter().enumerate() {
            let (range, (start, length)) =
                (&mut ranges[group.schema_descr().get_column_root_idx(leaf)], chunk.byte_range());
            *range = (range.0.min(start), range.1.max(start + length));
        }
        let mut chunks = Vec::new();
        for (column, (start, end), (bounds, bloom)) in izip!(self.column_ids.clone(), ranges, notes)
        {
            let values = Span::of(self.parquet.inner(), start, end);
            let bloom = bloom.map(|bloom| self.write_bloom(&bloom)).transpose()?;
            chunks.push(Chunk { column, values, bloom, bounds });
        }
        self.segments.push(SegmentIndex { rows, chunks });
        Ok(())
    }

    /// Between row groups, where other readers pass over it.
    fn write_bloom(&mut self, bloom: &Bloom) -> Result<Span, Damage> {
        let (start, mut bits) = (self.parquet.bytes_written(), Vec::new());
        bloom.0.write_bitset(&mut bits)?;
        self.parquet.write_all(&bits)?;
        self.parquet.sync()?;
        Ok(Span::of(self.parquet.inner(), start as u64, (start + bits.len()) as u64))
    }

    pub fn finish(mut self) -> Result<(FileRef, Bytes), Damage> {
        self.parquet.append_key_value_metadata(KeyValue::new(
            INDEX_KEY.to_owned(),
            serde_json::to_string(&self.segments)?,
        ));
        let bytes = self.parquet.into_inner()?;
        let footer_bytes =
            (&bytes[bytes.len() - FOOTER_SIZE..]).get_u32_le() as usize + FOOTER_SIZE;
        let file = FileRef {
            id: Uuid::now_v7(),
            bytes: bytes.len() as u64,
            footer_bytes: footer_bytes as u64,
            footer_checksum: xxh3_64(&bytes[bytes.len() - footer_bytes..]),
        };
        Ok((file, bytes.into()))
    }
}

/// Parquet would try a dictionary on everything and then compress it, which takes longer than all
/// the rest of a write, and slows a cold read.
fn with_encoding(
    properties: WriterPropertiesBuilder,
    path: ColumnPath,
    domain: &Domain,
) -> WriterPropertiesBuilder {
    let fits_64_bits =
        !matches!(domain.data_type, DataType::Boolean | DataType::Decimal128(19.., _));
    match &domain.values {
        Values::Steps { .. }
            if fits_64_bits
                && parquet_holds(&domain.data_type)
                && domain.last >= MAX_LISTED_NUMBERS =>
        {
            properties
                .set_column_dictionary_enabled(path.clone(), false)
                .set_column_encoding(path.clone(), Encoding::DELTA_BINARY_PACKED)
                .set_column_compression(path, Compression::UNCOMPRESSED)
        }
        Values::Floats => properties
            .set_column_dictionary_enabled(path.clone(), false)
            .set_column_compression(path, Compression::UNCOMPRESSED),

        Values::Dictionary(_) | Values::Fractions(_) if domain.last > u16::MAX.into() => {
            properties.set_column_dictionary_enabled(path, false)
        }
        _ => properties,
    }
}

/// Whether Parquet gives every value of the type back unchanged.
fn parquet_holds(data_type: &DataType) -> bool {
    use DataType::*;
    match data_type {
        List(item) | LargeList(item) | Map(item, _) => parquet_holds(item.data_type()),
        Struct(fields) => {
            !fields.is_empty() && fields.iter().all(|field| parquet_holds(field.data_type()))
        }
        Decimal128(precision, scale) | Decimal256(precision, scale) => {
            (0..=*precision as i8).contains(scale)
        }
        FixedSizeBinary(bytes) => *bytes > 0,
        Interval(unit) => *unit != IntervalUnit::MonthDayNano,
        Boolean | Utf8 | Binary | Date32 | Date64 | Time32(_) | Time64(_) | Timestamp(..)
        | Duration(_) => true,
        other => other.is_integer() || other.is_floating(),
    }
}

/// A binary column whose first row is the whole array as an Arrow IPC stream.
fn as_ipc_stream(array: &ArrayRef) -> Result<ArrayRef, Damage> {
    let batch = RecordBatch::try_from_iter_with_nullable([("values", Arc::clone(array), true)])?;
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
    writer.write(&batch)?;
    let stream = writer.into_inner()?;
    Ok(Arc::new(BinaryArray::from_iter((0..array.len()).map(|row| (row == 0).then_some(&stream)))))
}
