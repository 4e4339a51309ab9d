//! Tells datanodes that share a store from those that have copies of it, with the same id. A file
//! that was written through one of those would be looked for in vain through the other.
//!
//! A datanode joins others of its store only once one of them has found a probe that it wrote.

use futures::future::join_all;
use itertools::Itertools;
use tokio::time::timeout;
use wingmate_flight_proto::ticket::{RefuseClone, Request, SharesStore};
use wingmate_flight_proto::{Error, Kind, Result, bail, error};

use super::{Answer, Cluster, HELLO_TIMEOUT};
use crate::catalog::Snapshot;

impl Cluster {
    /// The answers that may be members, and why the others may not. They are in the order of their stores.
    pub(super) async fn without_clones(
        &self,
        snapshot: &Snapshot,
        answers: &[Answer],
    ) -> (Vec<Answer>, Vec<Error>) {
        let stores = Vec::from_iter(answers.chunk_by(|a, b| a.welcome.store == b.welcome.store));
        let verdicts = join_all(stores.into_iter().map(|nodes| self.admit(snapshot, nodes))).await;
        verdicts.into_iter().flatten().partition_result()
    }

    /// Of the datanodes with one store id, those that share the original.
    async fn admit(&self, snapshot: &Snapshot, nodes: &[Answer]) -> Vec<Result<Answer>> {
        let (store, members) = (nodes[0].welcome.store, self.members());
        if nodes.len() == 1 || snapshot.is_retired(store) {
            return nodes.iter().cloned().map(Ok).collect();
        }
        let is_member = |node: &Answer| {
            members.all().nodes.iter().any(|member| member.process == node.welcome.process)
        };
        let member = nodes.iter().filter(|node| is_member(node)).min_by_key(|node| node.silent);
        let original = member.or_else(|| match snapshot.stores.get(&store) {
            Some(recorded) => nodes.iter().find(|node| node.url.as_str() == recorded.url),
            // It has no files yet, so any will do.
            None => nodes.first(),
        });
        let (model, is_sure) = (original.unwrap_or(&nodes[0]), original.is_some());
        let mut checks = Vec::new();
        for node in nodes {
            let is_known = node.url == model.url || is_member(node);
            checks.push(async move {
                if !is_known {
                    self.compare(node, model, is_sure).await?;
                }
                Ok::<_, Error>(node.clone())
            });
        }
        let mut verdicts = join_all(checks).await;
        let is_clone = |verdict: &Result<Answer>| {
            verdict.as_ref().is_err_and(|error| error.kind == Kind::Misconfigured)
        };
        // Where nothing tells which is the original, none is used.
        if !is_sure && verdicts.iter().any(is_clone) {
            verdicts.retain(Result::is_err);
        }
        verdicts
    }

    /// Fails unless the two share a store. A clone of what `is_original` is refused for good.
    async fn compare(&self, node: &Answer, model: &Answer, is_original: bool) -> Result<()> {
        if self.ask(node, &SharesStore(model.node())).await? {
            return Ok(());
        }
        if is_original {
            self.ask(node, &RefuseClone(model.node())).await?;
        }
        bail!(
            Misconfigured,
            "datanodes {} and {} have separate copies of store {}; stop the one with the clone",
            model.url,
            node.url,
            node.welcome.store
        )
    }

    async fn ask<R: Request>(&self, node: &Answer, request: &R) -> Result<R::Reply> {
        let reply = timeout(HELLO_TIMEOUT, self.connections.call(&node.node(), request)).await;
        reply.unwrap_or_else(|_| Err(error!(Unavailable, "datanode {} does not answer", node.url)))
    }
}
