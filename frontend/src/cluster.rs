//! Which datanodes answer, and which store each one serves.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use itertools::Itertools;
use parking_lot::RwLock;
use tokio::time::timeout;
use url::Url;
use wingmate_flight_proto::file::StoreId;
use wingmate_flight_proto::ticket::{HELLO, Hello, Welcome};
use wingmate_flight_proto::transport::Connections;
use wingmate_flight_proto::{Error, Result, bail, error};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::catalog::{Catalog, Change};

const HELLO_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Cluster {
    configured: Vec<Url>,
    pub connections: Arc<Connections>,
    members: RwLock<Arc<Members>>,
}

/// The datanodes that answered, in the order of their stores. It is replaced only when they change.
#[derive(Debug, Default)]
pub struct Members {
    pub nodes: Vec<Member>,
    /// Why each of the others did not.
    pub failures: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub url: Url,
    pub welcome: Welcome,
}

impl Cluster {
    pub fn new(configured: Vec<Url>) -> Result<Self> {
        let connections = Arc::<Connections>::default();
        configured.iter().try_for_each(|url| connections.client(url).map(drop))?;
        Ok(Self { configured, connections, members: RwLock::default() })
    }

    pub fn members(&self) -> Arc<Members> {
        Arc::clone(&self.members.read())
    }

    /// Asks every datanode who it is, and records new stores in the catalog.
    pub async fn refresh(&self, catalog: &Catalog) -> Result<Arc<Members>> {
        let (snapshot, known) = (catalog.snapshot().await?, self.members());
        let hello = Hello { cluster: snapshot.cluster };
        let answers =
            join_all(self.configured.iter().map(|url| self.greet_all(url, &hello, &known))).await;
        let (nodes, failures): (Vec<_>, Vec<_>) = answers.into_iter().partition_result();
        let nodes = nodes
            .into_iter()
            .flatten()
            .sorted_by_key(|node| (node.welcome.store, node.url.clone()));
        let nodes = Vec::from_iter(nodes.unique_by(|node| node.welcome.process));
        let failures = Vec::from_iter(failures.iter().map(Error::to_string));

        let new = nodes.iter().filter(|node| !snapshot.stores.contains_key(&node.welcome.store));
        let changes =
            Vec::from_iter(new.map(|node| Change::AddStore {
                id: node.welcome.store,
                url: node.url.to_string(),
            }));
        if !changes.is_empty() {
            catalog.commit(changes).await?;
        }
        let mut members = self.members.write();
        if members.nodes != nodes || members.failures != failures {
            failures.iter().for_each(|failure| tracing::warn!("{failure}"));
            tracing::info!("datanodes that answer: {}", nodes.len());
            *members = Arc::new(Members { nodes, failures });
        }
        Ok(Arc::clone(&members))
    }

    /// The datanodes behind one name, if any answers.
    async fn greet_all(&self, url: &Url, hello: &Hello, known: &Members) -> Result<Vec<Member>> {
        let name =
            format!("{}:{}", url.host_str().unwrap_or_default(), url.port().unwrap_or_default());
        let addresses = tokio::net::lookup_host(name)
            .await
            .map_err(|cause| error!(Unavailable, "datanode {url}: {cause}"))?;
        let answers =
            join_all(addresses.unique().map(|address| self.greet(address, hello, known))).await;
        let (nodes, failures): (Vec<_>, Vec<_>) = answers.into_iter().partition_result();
        match failures.into_iter().next() {
            Some(failure) if nodes.is_empty() => Err(failure),
            _ => Ok(nodes),
        }
    }

    async fn greet(&self, address: SocketAddr, hello: &Hello, known: &Members) -> Result<Member> {
        let url = Url::parse(&format!("grpc://{address}"))
            .map_err(|cause| error!(Unavailable, "datanode {address}: {cause}"))?;
        match timeout(HELLO_TIMEOUT, self.connections.call(&url, HELLO, hello)).await {
            Ok(welcome) => Ok(Member { welcome: welcome?, url }),
            // One that is only busy stays a member. One that is gone fails its connection in time.
            Err(_) => known
                .nodes
                .iter()
                .find(|node| node.url == url)
                .cloned()
                .ok_or_else(|| error!(Unavailable, "datanode {url} does not answer")),
        }
    }
}

impl Members {
    /// The stores that can be reached, ascending.
    pub fn stores(&self) -> Result<Vec<StoreId>> {
        if self.nodes.is_empty() {
            bail!(Unavailable, "no datanode can be reached{}", self.causes());
        }
        Ok(self.nodes.iter().map(|node| node.welcome.store).dedup().collect())
    }

    /// A node that serves one of `stores`. Equal keys get the same one, which keeps its cache warm.
    pub fn serving(&self, stores: &[StoreId], key: u64) -> Option<usize> {
        let holders =
            self.nodes.iter().enumerate().filter(|(_, node)| stores.contains(&node.welcome.store));
        holders
            .max_by_key(|(_, node)| xxh3_64_with_seed(node.url.as_str().as_bytes(), key))
            .map(|(index, _)| index)
    }

    /// The error for data whose store no member serves.
    pub fn unreachable(&self, what: &str) -> Error {
        error!(Unavailable, "{what} is on a datanode that cannot be reached{}", self.causes())
    }

    /// The threads that every node has.
    pub fn threads(&self) -> usize {
        self.nodes.iter().map(|node| node.welcome.threads).min().unwrap_or(1)
    }

    fn causes(&self) -> String {
        self.failures.iter().map(|failure| format!("; {failure}")).collect()
    }
}
