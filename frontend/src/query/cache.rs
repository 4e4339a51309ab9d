//! Remembers plans, for as long as what they were made from is unchanged.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use crate::catalog::View;
use crate::cluster::Members;
use crate::place::Distributed;
use crate::service::Request;
use crate::session::Session;
use crate::sql::Binder;

pub(super) struct Planned {
    pub schema: SchemaRef,
    pub distributed: Distributed,
}

/// What a plan was made from.
pub(super) struct Sources {
    /// The version of each table that it reads.
    tables: Vec<(String, u64)>,
    views: Arc<BTreeMap<String, View>>,
    members: Arc<Members>,
}

impl Sources {
    pub fn of(binder: &Binder, members: Arc<Members>) -> Self {
        let tables = binder.tables.lock();
        let tables = tables.iter().map(|table| (table.name().to_owned(), table.version)).collect();
        Self { tables, views: Arc::clone(&binder.snapshot().views), members }
    }

    fn are_current(&self, session: &Session) -> bool {
        let unchanged = |(name, version): &(String, u64)| {
            session.snapshot.tables.get(name).is_some_and(|table| table.version == *version)
        };
        self.tables.iter().all(unchanged)
            && Arc::ptr_eq(&self.views, &session.snapshot.views)
            && Arc::ptr_eq(&self.members, &session.members())
    }
}

struct Entry {
    sources: Sources,
    schema: SchemaRef,
    /// A plan that may not run again is not kept, as it may hold rows of its one run.
    reusable: Option<Arc<Planned>>,
}

/// Plans by their request's bytes. It holds no results.
pub struct PlanCache(Cache<Bytes, Arc<Entry>, BySize>);

impl Default for PlanCache {
    fn default() -> Self {
        Self(Cache::with_weighter(128, 128 << 20, BySize))
    }
}

impl PlanCache {
    /// Whether the request was planned before, however long ago.
    pub(super) fn contains(&self, request: &Request) -> bool {
        self.0.contains_key(&request.content())
    }

    pub(super) fn schema(&self, session: &Session, request: &Request) -> Option<SchemaRef> {
        Some(Arc::clone(&self.current(session, request)?.schema))
    }

    pub(super) fn plan(&self, session: &Session, request: &Request) -> Option<Arc<Planned>> {
        self.current(session, request)?.reusable.clone()
    }

    pub(super) fn insert(
        &self,
        request: &Request,
        sources: Sources,
        planned: &Arc<Planned>,
        reusable: bool,
    ) {
        let (schema, reusable) =
            (Arc::clone(&planned.schema), reusable.then(|| Arc::clone(planned)));
        self.0.insert(request.content(), Arc::new(Entry { sources, schema, reusable }));
    }

    fn current(&self, session: &Session, request: &Request) -> Option<Arc<Entry>> {
        self.0.get(&request.content()).filter(|entry| entry.sources.are_current(session))
    }
}

#[derive(Clone)]
struct BySize;

impl Weighter<Bytes, Arc<Entry>> for BySize {
    /// A rough size in bytes: plans grow with their text, and keep their tables' lists of files alive.
    fn weight(&self, request: &Bytes, entry: &Arc<Entry>) -> u64 {
        let scans = entry.reusable.iter().flat_map(|planned| &planned.distributed.scans);
        let files: usize = scans.map(|scan| scan.relation.files.len()).sum();
        (32_000 + 200 * request.len() + 100 * files) as u64
    }
}
