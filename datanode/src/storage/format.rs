//! A data file: Parquet with one row group for each segment, and our own index in its footer.
//!
//! The catalog holds the footer's checksum, and the index holds each column chunk's, so any part
//! that is read can be checked alone.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Field, IntervalUnit, Schema};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use bytes::{Buf, Bytes};
use itertools::izip;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::arrow::{ArrowWriter, PARQUET_FIELD_ID_META_KEY, ProjectionMask};
use parquet::basic::{Compression, Encoding};
use parquet::bloom_filter::Sbbf;
use parquet::errors::ParquetError;
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::{KeyValue, ParquetMetaDataReader};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::file::reader::{ChunkReader, Length};
use parquet::schema::types::ColumnPath;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use wingmate_flight_proto::file::{Bounds, ColumnId, FileRef};
use wingmate_flight_proto::value::Value;
use wingmate_kernels::{Column, Domain, Values};
use xxhash_rust::xxh3::xxh3_64;

use crate::cache::Cached;

const INDEX_KEY: &str = "wingmate.segments";
const MAX_LISTED_NUMBERS: u64 = 1 << 12;

/// Why a file could not be written or read.
pub type Damage = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug)]
pub struct Footer {
    pub segments: Vec<SegmentIndex>,
    parquet: ArrowReaderMetadata,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SegmentIndex {
    pub rows: usize,
    /// In the order of the file's columns.
    chunks: Vec<Chunk>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Chunk {
    column: ColumnId,
    pub values: Span,
    pub bloom: Option<Span>,
    pub bounds: Option<Bounds>,
}

/// A part of the file that can be read and checked alone.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Span {
    start: u64,
    end: u64,
    checksum: u64,
}

impl Span {
    fn of(file: &[u8], start: u64, end: u64) -> Self {
        Self { start, end, checksum: xxh3_64(&file[start as usize..end as usize]) }
    }

    pub fn range(self) -> Range<u64> {
        self.start..self.end
    }
}

/// Parquet's split-block Bloom filter, of the values' routing hashes so that one serves every type.
#[derive(Debug)]
pub struct Bloom(Sbbf);

impl Bloom {
    pub fn of(values: &[Value<&[u8]>]) -> Result<Self, Damage> {
        let mut filter = Sbbf::new_with_ndv_fpp(values.len() as u64, 0.005)?;
        values.iter().for_each(|value| filter.insert(&value.hash(0).to_le_bytes()[..]));
        Ok(Self(filter))
    }

    pub fn decode(span: Span, bytes: &[u8]) -> Result<Self, Damage> {
        check(bytes, span.checksum).map(|()| Self(Sbbf::new(bytes)))
    }

    pub fn may_have(&self, value: &Value) -> bool {
        self.0.check(&value.hash(0).to_le_bytes()[..])
    }
}

impl Cached for Bloom {
    fn bytes(&self) -> usize {
        32 * self.0.num_blocks()
    }
}

impl Cached for Footer {
    fn bytes(&self) -> usize {
        2 * self.parquet.metadata().memory_size()
    }
}

impl SegmentIndex {
    pub fn chunk(&self, column: ColumnId) -> Option<&Chunk> {
        self.chunks.iter().find(|chunk| chunk.column == column)
    }
}

fn check(bytes: &[u8], checksum: u64) -> Result<(), Damage> {
    if xxh3_64(bytes) == checksum { Ok(()) } else { Err("a checksum does not match".into()) }
}

/// Checks every part of a whole file.
pub fn verify(file: &FileRef, bytes: &[u8]) -> Result<(), Damage> {
    if bytes.len() as u64 != file.bytes {
        return Err("it has the wrong length".into());
    }
    let footer = Footer::decode(file, &bytes[file.footer().start as usize..])?;
    let chunks = footer.segments.iter().flat_map(|segment| &segment.chunks);
    let mut spans = chunks.flat_map(|chunk| chunk.bloom.into_iter().chain([chunk.values]));
    spans.try_for_each(|span| check(&bytes[span.start as usize..span.end as usize], span.checksum))
}

impl Footer {
    /// `bytes` are the last `footer_bytes` of the file.
    pub fn decode(file: &FileRef, bytes: &[u8]) -> Result<Self, Damage> {
        check(bytes, file.footer_checksum)?;
        let metadata = ParquetMetaDataReader::decode_metadata(&bytes[..bytes.len() - FOOTER_SIZE])?;
        let mut pairs = metadata.file_metadata().key_value_metadata().into_iter().flatten();
        let index = pairs
            .find(|pair| pair.key == INDEX_KEY)
            .and_then(|pair| pair.value.as_ref())
            .ok_or("it has no index")?;
        Ok(Self {
            segments: serde_json::from_str(index)?,
            parquet: ArrowReaderMetadata::try_new(Arc::new(metadata), Default::default())?,
        })
    }

    /// `bytes` are the column's chunk.
    pub fn decode_column(
        &self,
        segment: usize,
        id: ColumnId,
        bytes: Bytes,
        data_type: &DataType,
    ) -> Result<Column, Damage> {
        let index = &self.segments[segment];
        let position =
            index.chunks.iter().position(|chunk| chunk.column == id).ok_or("it lacks a column")?;
        check(&bytes, index.chunks[position].values.checksum)?;
        let chunk = ChunkBytes(vec![(index.chunks[position].values.start, bytes)]);
        let mut reader = ParquetRecordBatchReaderBuilder::new_with_metadata(
            chunk,
            self.keeping_dictionary(segment, position)?,
        )
        .with_row_groups(vec![segment])
        .with_projection(ProjectionMask::roots(self.parquet.parquet_schema(), [position]))
        .with_batch_size(index.rows)
        .build()?;
        let mut batch = reader.next().ok_or("a segment is empty")??;
        if batch.column(0).data_type() == &DataType::Binary && *data_type != DataType::Binary {
            let stream = batch.column(0).as_binary::<i32>().value(0);
            batch = StreamReader::try_new(stream, None)?.next().ok_or("a segment is empty")??;
        }
        if let Some(text) = batch.column(0).as_dictionary_opt() {
            return Ok(Column::encode_dictionary(text)?);
        }
        // Parquet may rename the fields inside lists and maps.
        Ok(Column::encode(&arrow::compute::cast(batch.column(0), data_type)?)?)
    }

    /// Has a text column read as a dictionary, if its chunk is one throughout.
    fn keeping_dictionary(
        &self,
        segment: usize,
        position: usize,
    ) -> Result<ArrowReaderMetadata, Damage> {
        let group = self.parquet.metadata().row_group(segment);
        let leaf = (0..group.num_columns())
            .find(|&leaf| group.schema_descr().get_column_root_idx(leaf) == position);
        let encodings = leaf.and_then(|leaf| group.column(leaf).page_encoding_stats_mask());
        let mut fields = self.parquet.schema().fields().to_vec();
        if *fields[position].data_type() != DataType::Utf8
            || !encodings.is_some_and(|used| used.is_only(Encoding::RLE_DICTIONARY))
        {
            return Ok(self.parquet.clone());
        }
        let listed = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
        Arc::make_mut(&mut fields[position]).set_data_type(listed);
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        Ok(ArrowReaderMetadata::try_new(Arc::clone(self.parquet.metadata()), options)?)
    }
}

pub struct FileWriter {
    parquet: ArrowWriter<Vec<u8>>,
    schema: Arc<Schema>,
    column_ids: Vec<ColumnId>,
    segments: Vec<SegmentIndex>,
}

impl FileWriter {
    /// The columns of the `first` segment choose the encodings of all.
    pub fn new(
        fields: &[Arc<Field>],
        column_ids: &[ColumnId],
        first: &[Column],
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
        let parquet =
            ArrowWriter::try_new(Vec::new(), Arc::clone(&schema), Some(properties.build()))?;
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

        Values::Dictionary(_) | Values::Fractions { .. } if domain.last > u16::MAX.into() => {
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

/// Parts of a file, each with its offset.
pub struct ChunkBytes(pub Vec<(u64, Bytes)>);

impl ChunkBytes {
    /// From an offset to the end of its part.
    fn from(&self, offset: u64) -> Result<Bytes, ParquetError> {
        let parts = self.0.iter().filter(|(start, _)| *start <= offset);
        match parts.max_by_key(|(start, _)| *start) {
            Some((start, bytes)) if offset - start <= bytes.len() as u64 => {
                Ok(bytes.slice((offset - start) as usize..))
            }
            _ => Err(ParquetError::EOF("a page lies outside its column".to_owned())),
        }
    }
}

impl Length for ChunkBytes {
    fn len(&self) -> u64 {
        self.0.iter().map(|(start, bytes)| start + bytes.len() as u64).max().unwrap_or(0)
    }
}

impl ChunkReader for ChunkBytes {
    type T = <Bytes as ChunkReader>::T;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.from(start)?.get_read(0)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.from(start)?.get_bytes(0, length)
    }
}
