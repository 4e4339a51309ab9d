//! Lets Parquet's reader see the parts of a file that were fetched as the whole.

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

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
