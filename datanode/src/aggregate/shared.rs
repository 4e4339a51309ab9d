//! One dictionary for a column in all of a table's cached segments.
//!
//! With a dictionary for each segment, or none, every group is hashed once for each segment that
//! has it. With a shared one, text and scattered integers index one array for the whole scan.
//! Making it costs about as much as a query without it, so it is made only for a column that has
//! already been grouped by at that cost. It is an encoding in the cache, and holds no totals.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use datafusion::execution::memory_pool::MemoryReservation;
use parking_lot::Mutex;
use uuid::Uuid;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::file::ColumnId;
use wingmate_kernels::{Column, Mask, Recoded, Values};

use super::Aggregates;
use crate::cache::{Cache, Cached, Part};
use crate::scan::{Scanner, Segment};

/// Making a dictionary may take this part of the cache's size.
const CACHE_PARTS: usize = 4;
/// It is made once the rows grouped without it are this part of the rows that it would add, and
/// half of those that it would recode again.
const NEW_ROW_PARTS: usize = 16;
/// Integers in so narrow a range index one array as they are.
const MAX_INDEXED_CODE: u64 = 1 << 23;
/// At worst: just after the index has grown.
const INDEX_BYTES_PER_VALUE: usize = 256;

/// Those of a scan's columns that are grouped by.
#[derive(Debug, Default)]
pub struct SharedDictionaries(Vec<(usize, Arc<SharedDictionary>)>);

impl SharedDictionaries {
    pub async fn find(
        scanner: &Scanner,
        aggregates: &Aggregates,
        memory: &MemoryReservation,
    ) -> Result<Self> {
        let (scan, mut dictionaries) = (&scanner.scan, Vec::new());
        for column in aggregates.coded_columns(&scan.schema) {
            let (cache, id) = (&scanner.files.cache, scan.part.column_ids[column]);
            let current =
                SharedDictionary::current(cache, scan.part.relation, id, memory.new_empty());
            dictionaries.push((column, current.await?));
        }
        Ok(Self(dictionaries))
    }

    /// Gives a segment the shared codes that exist for it. Its `rows` are being grouped.
    pub fn recode(&self, segment: &mut Segment, rows: &Mask) {
        for (column, dictionary) in &self.0 {
            if let Some(recoded) = dictionary.recoded(segment.column(*column), rows.count()) {
                segment.set_recoded(*column, recoded);
            }
        }
    }
}

/// Segments are known by the address of their own encoding, which the `Weak` keeps from being used
/// again. So nothing here can be stale, whatever becomes of files.
#[derive(Debug, Default)]
struct SharedDictionary {
    /// `None` where the segment's own dictionary is the shared one.
    recoded: HashMap<usize, (Weak<Column>, Option<Arc<Column>>)>,
    /// The other segments that queries have grouped, and how many rows of each.
    missing: Mutex<HashMap<usize, (Weak<Column>, usize)>>,
    /// The attempts to make a new one that ran out of memory. Each makes the next wait longer.
    failures: AtomicU32,
    bytes: usize,
}

impl Cached for SharedDictionary {
    fn bytes(&self) -> usize {
        self.bytes + 2 * size_of::<Column>() * self.recoded.len()
    }
}

impl SharedDictionary {
    /// The column's dictionary, made anew if that is due and `memory` allows.
    async fn current(
        cache: &Cache,
        relation: Uuid,
        column: ColumnId,
        memory: MemoryReservation,
    ) -> Result<Arc<Self>> {
        let part = Part::SharedDictionary { column: column.into() };
        let known = cache.get(relation, part, async { Ok(Self::default()) }).await?;
        let Some(columns) = known.take_due() else { return Ok(known) };
        // The most that it could need: every value distinct, held twice, and an index to them.
        let needed = columns
            .iter()
            .map(|column| 2 * column.bytes() + INDEX_BYTES_PER_VALUE * column.rows().max(1024))
            .sum::<usize>();
        let mut max_bytes = needed.min(cache.usage().1 as usize / CACHE_PARTS);
        while memory.try_resize(max_bytes).is_err() && max_bytes > 0 {
            max_bytes /= 2;
        }
        let make = move || (Self::new(&columns, max_bytes), memory).0;
        Ok(match cache.compute(make).await?? {
            Some(made) => cache.insert(relation, part, made),
            None => {
                known.failures.fetch_add(1, Relaxed);
                known
            }
        })
    }

    fn new(columns: &[Arc<Column>], max_bytes: usize) -> Result<Option<Self>> {
        let Some(Recoded { columns: shared, bytes }) =
            Column::share_dictionary(columns, max_bytes)?
        else {
            return Ok(None);
        };
        let mut shared = shared.into_iter();
        let recoded = columns.iter().map(|own| {
            // An original that fits as it is must not be kept from eviction.
            (
                address(own),
                (Arc::downgrade(own), shared.next().filter(|shared| !Arc::ptr_eq(shared, own))),
            )
        });
        Ok(Some(Self { recoded: recoded.collect(), bytes, ..Self::default() }))
    }

    /// A segment's column in the shared codes, if it has them. `rows` of it are being grouped.
    fn recoded(&self, own: &Arc<Column>, rows: usize) -> Option<Arc<Column>> {
        if let Some((_, recoded)) = self.recoded.get(&address(own)) {
            return recoded.clone();
        }
        let domain = own.domain();
        let listed =
            matches!(domain.values, Values::Dictionary(_)) && !domain.data_type.is_floating();
        if listed || (own.is_scattered() && domain.last > MAX_INDEXED_CODE) {
            self.missing
                .lock()
                .entry(address(own))
                .or_insert_with(|| (Arc::downgrade(own), 0))
                .1 += rows;
        }
        None
    }

    /// The segments for a new dictionary, if one is due. Only one of several queries is told so.
    fn take_due(&self) -> Option<Vec<Arc<Column>>> {
        let mut missing = self.missing.lock();
        missing.retain(|_, (own, _)| own.strong_count() > 0);
        let mut columns = Vec::from_iter(missing.values().filter_map(|(own, _)| own.upgrade()));
        // A mounted file may have changed the column's type.
        let data_type = columns.first()?.domain().data_type.clone();
        let old = Vec::from_iter(self.recoded.values().filter_map(|(own, _)| own.upgrade()));
        let rows =
            |columns: &[Arc<Column>]| columns.iter().map(|column| column.rows()).sum::<usize>();
        let grouped: usize = missing.values().map(|(_, rows)| rows).sum();
        let patience = 64usize.saturating_pow(self.failures.load(Relaxed));
        if columns.len() + old.len() < 2
            || grouped / patience < rows(&columns) / NEW_ROW_PARTS + rows(&old) / 2
        {
            return None;
        }
        missing.clear();
        columns.extend(old);
        columns.retain(|column| column.domain().data_type == data_type);
        Some(columns)
    }
}

fn address(column: &Arc<Column>) -> usize {
    Arc::as_ptr(column).addr()
}
