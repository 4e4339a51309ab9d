//! Encodes a cell's rows as a file, and as columns for the cache.
//!
//! Only one column of one segment at a time is made contiguous, which keeps fresh memory small.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{concat, take};
use bytes::Bytes;
use wingmate_flight_proto::file::{Bounds, ColumnStats, FileInfo};
use wingmate_flight_proto::sketch::Sketch;
use wingmate_flight_proto::ticket::Write;
use wingmate_flight_proto::transport::array_bytes;
use wingmate_flight_proto::value::{is_ordered, values};
use wingmate_kernels::{Column, Mask};

use super::format::{Bloom, Damage, FileWriter};
use crate::SEGMENT_ROWS;

/// A smaller segment is read faster than its Bloom filter would be.
const MIN_BLOOM_ROWS: usize = 1024;

/// The file's description and bytes, and its segments' columns for the cache.
pub fn encode_file(
    rows: Vec<RecordBatch>,
    write: &Write,
) -> Result<(FileInfo, Bytes, Vec<Vec<Column>>), Damage> {
    let (schema, count) = (rows[0].schema(), rows.iter().map(RecordBatch::num_rows).sum::<usize>());
    let (mut writer, mut segments) = (None, Vec::new());
    let mut all_stats = BTreeMap::<_, Vec<ColumnStats>>::new();
    let segment_count = count.div_ceil(SEGMENT_ROWS);
    for batches in divide(rows, count.div_ceil(segment_count)) {
        let (mut columns, mut notes) = (Vec::new(), Vec::new());
        for (position, id) in write.column_ids.iter().enumerate() {
            let array = whole_column(&batches, position)?;
            let column = Column::encode(&array)?;
            let stats = statistics(&column, &array)?;
            let is_key = write.key.contains(id) && array.len() >= MIN_BLOOM_ROWS;
            let keys = is_key.then(|| column.occurring_values()).transpose()?;
            let bloom = keys.as_ref().and_then(|keys| values(keys)).map(|keys| Bloom::of(&keys));
            notes.push((stats.as_ref().map(|stats| stats.bounds.clone()), bloom.transpose()?));
            stats.into_iter().for_each(|stats| all_stats.entry(*id).or_default().push(stats));
            columns.push(column);
        }
        let writer = match &mut writer {
            Some(writer) => writer,
            none => none.insert(FileWriter::new(
                schema.fields(),
                &write.column_ids,
                &columns,
                segment_count,
            )?),
        };
        writer.write_segment(batches, notes)?;
        segments.push(columns);
    }
    let (file, bytes) = writer.ok_or("it has no rows")?.finish()?;
    let columns =
        all_stats.into_iter().map(|(id, stats)| (id, ColumnStats::union(stats.iter()))).collect();
    Ok((FileInfo { file, rows: count as u64, columns }, bytes, segments))
}

fn divide(batches: Vec<RecordBatch>, segment_rows: usize) -> Vec<Vec<RecordBatch>> {
    let (mut segments, mut room) = (Vec::<Vec<_>>::new(), 0);
    for mut batch in batches {
        while batch.num_rows() > 0 {
            if room == 0 {
                segments.push(Vec::new());
                room = segment_rows;
            }
            let (taken, last) = (room.min(batch.num_rows()), segments.len() - 1);
            segments[last].push(batch.slice(0, taken));
            (batch, room) = (batch.slice(taken, batch.num_rows() - taken), room - taken);
        }
    }
    segments
}

fn whole_column(batches: &[RecordBatch], position: usize) -> Result<ArrayRef, Damage> {
    let array =
        concat(&Vec::from_iter(batches.iter().map(|batch| batch.column(position).as_ref())))?;
    if is_ordered(array.data_type()) {
        return Ok(array);
    }
    // The cache keeps such a column as it is, and must not keep the messages alive with it.
    Ok(take(&array, &UInt32Array::from_iter_values(0..array.len() as u32), None)?)
}

fn statistics(column: &Column, array: &ArrayRef) -> Result<Option<ColumnStats>, Damage> {
    const PIECE_ROWS: usize = 8192;
    if !is_ordered(&column.domain().data_type) {
        return Ok(None);
    }
    let (occurring, all) = (column.occurring_values()?, Mask::all(column.rows()));
    let pieces = (0..occurring.len()).step_by(PIECE_ROWS).map(|start| {
        let piece = occurring.slice(start, PIECE_ROWS.min(occurring.len() - start));
        Sketch::of(&values(&piece).unwrap_or_default())
    });
    let ends = [false, true].into_iter().filter_map(|greatest| column.nth_best(1, greatest, &all));
    let ends = column.domain().decode(ends.collect())?;
    Ok(Some(ColumnStats {
        bounds: Bounds::new(&values(&ends).unwrap_or_default(), array.null_count() as u64),
        bytes: array_bytes(array) as u64,
        distinct: Sketch::union(&Vec::from_iter(pieces)),
    }))
}
