//! Notices a catalog that lacks commits, as when an older copy was put back, and keeps their files.
//!
//! To such a catalog an acknowledged file looks like one of a failed write. So a store is told of a
//! commit that names its copies before the client is, and keeps that *mark*. It becomes a member,
//! and so is collected from, only once the catalog accounts for all of its marks.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::time::timeout;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::ticket::{Committed, Mark};

use super::{Answer, Cluster, HELLO_TIMEOUT};
use crate::catalog::{Change, Snapshot};

impl Cluster {
    /// As the catalog's own `commit`, for changes that may name new copies.
    pub async fn commit(
        self: &Arc<Self>,
        proposal: impl Fn(&Snapshot) -> Result<Vec<Change>> + Send + Sync + 'static,
    ) -> Result<bool> {
        let stores = Arc::new(Mutex::new(BTreeSet::new()));
        let named = Arc::clone(&stores);
        let noting_stores = move |snapshot: &Snapshot| {
            let changes = proposal(snapshot)?;
            *named.lock() = changes.iter().flat_map(Change::stores).collect();
            Ok(changes)
        };
        let changed = self.catalog.commit(noting_stores).await?;
        let stores = std::mem::take(&mut *stores.lock());
        let news = Committed(self.catalog.last_seen().mark());
        let tell = |store| timeout(HELLO_TIMEOUT, self.call(store, &news));
        let told = join_all(stores.into_iter().map(tell)).await;
        // The commit stands whatever fails here. A greeting tells every store that still answers.
        if told.iter().any(|reply| !matches!(reply, Ok(Ok(())))) {
            let _ = self.refresh().await;
        }
        Ok(changed)
    }

    pub(super) async fn check_marks(&self, answers: &[Answer]) -> Result<()> {
        let newest_unknown = |snapshot: &Snapshot| {
            let marks = answers.iter().flat_map(|answer| &answer.welcome.seen);
            marks.filter(|mark| !snapshot.accounts_for(**mark)).map(|mark| mark.version).max()
        };
        if newest_unknown(&self.catalog.last_seen()).is_none() {
            return Ok(());
        }
        // The mark may be of a commit that another frontend has just made.
        let snapshot = self.catalog.snapshot().await?;
        if let Some(seen) = newest_unknown(&snapshot) {
            self.catalog.commit_change(Change::Keep { before: seen + 1 }).await?;
            tracing::error!(
                catalog = snapshot.version,
                seen,
                "the catalog lacks commits that a store has seen, so acknowledged writes may be missing"
            );
        }
        Ok(())
    }

    pub(super) fn settled_marks(&self, snapshot: &Snapshot) -> Vec<Mark> {
        let (answers, era) = (self.answers.lock(), snapshot.mark().era);
        let marks = answers.values().flat_map(|(welcome, _)| &welcome.seen).copied();
        marks
            .filter(|&mark| mark.era != era && snapshot.accounts_for(mark))
            .sorted()
            .dedup()
            .collect()
    }
}
