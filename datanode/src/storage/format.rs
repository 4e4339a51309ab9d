//! A data file: Parquet with one row group for each segment, and our own index in its footer.
//!
//! The catalog holds the footer's checksum, and the index holds each column chunk's, so any part
//! that is read can be checked alone.

mod chunk_bytes;
mod writer;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, Schema};
use arrow::ipc::reader::StreamReader;
use bytes::Bytes;
pub use chunk_bytes::ChunkBytes;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Encoding;
use parquet::bloom_filter::Sbbf;
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::ParquetMetaDataReader;
use serde::{Deserialize, Serialize};
use wingmate_flight_proto::file::{Bounds, ColumnId, FileRef};
use wingmate_flight_proto::value::Value;
use wingmate_kernels::Column;
pub use writer::FileWriter;
use xxhash_rust::xxh3::xxh3_64;

use crate::cache::Cached;

const INDEX_KEY: &str = "wingmate.segments";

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
            self.for_reading(segment, position)?,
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
        if let Some(decimals) = batch.column(0).as_primitive_opt().and_then(Column::encode_decimals)
        {
            return Ok(decimals);
        }
        // Parquet may rename the fields inside lists and maps.
        Ok(Column::encode(&arrow::compute::cast(batch.column(0), data_type)?)?)
    }

    /// Has a column read in the form that it is stored in, which is faster to encode.
    fn for_reading(&self, segment: usize, position: usize) -> Result<ArrowReaderMetadata, Damage> {
        let group = self.parquet.metadata().row_group(segment);
        let leaf = (0..group.num_columns())
            .find(|&leaf| group.schema_descr().get_column_root_idx(leaf) == position);
        let encodings = leaf.and_then(|leaf| group.column(leaf).page_encoding_stats_mask());
        let mut fields = self.parquet.schema().fields().to_vec();
        let stored = match *fields[position].data_type() {
            DataType::Utf8
                if encodings.is_some_and(|used| used.is_only(Encoding::RLE_DICTIONARY)) =>
            {
                DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into())
            }
            DataType::Decimal128(precision @ 2..=18, scale) => {
                DataType::Decimal64(precision, scale)
            }
            _ => return Ok(self.parquet.clone()),
        };
        Arc::make_mut(&mut fields[position]).set_data_type(stored);
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        Ok(ArrowReaderMetadata::try_new(Arc::clone(self.parquet.metadata()), options)?)
    }
}
