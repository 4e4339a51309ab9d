//! Which datanodes answer, and which store each one serves.

mod clones;
mod marks;
mod members;
pub mod retire;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use itertools::Itertools;
pub use members::Members;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;
use url::Url;
use wingmate_flight_proto::file::StoreId;
use wingmate_flight_proto::ticket::{Hello, Node, Request, Welcome};
use wingmate_flight_proto::transport::Connections;
use wingmate_flight_proto::{Error, Kind, Result, error};

use crate::catalog::{Catalog, Change, Snapshot, StoreState};
use crate::together::Group;

const HELLO_TIMEOUT: Duration = Duration::from_secs(2);
/// A node that is silent may only be busy. For this long it still gets the work that no other can do.
const MAX_SILENCE: Duration = Duration::from_secs(20);

pub struct Cluster {
    configured: Vec<Url>,
    catalog: Arc<Catalog>,
    pub connections: Arc<Connections>,
    members: watch::Sender<Arc<Members>>,
    /// Each address's last answer, and when it came.
    answers: Mutex<HashMap<Url, (Welcome, Instant)>>,
    /// What each name last resolved to.
    addresses: Mutex<HashMap<Url, Vec<SocketAddr>>>,
    started: Instant,
    refreshes: Arc<Group<(), ()>>,
}

#[derive(Clone)]
struct Answer {
    url: Url,
    welcome: Welcome,
    /// The welcome is an earlier one.
    silent: bool,
}

impl Answer {
    fn node(&self) -> Node {
        Node { url: self.url.clone(), store: self.welcome.store }
    }
}

impl Cluster {
    pub fn new(
        configured: Vec<Url>,
        catalog: Arc<Catalog>,
        connections: Arc<Connections>,
    ) -> Result<Arc<Self>> {
        configured.iter().try_for_each(|url| connections.client(url).map(drop))?;
        let (members, answers, addresses, refreshes) = Default::default();
        Ok(Arc::new(Self {
            configured,
            catalog,
            connections,
            members,
            answers,
            addresses,
            started: Instant::now(),
            refreshes,
        }))
    }

    pub fn members(&self) -> Arc<Members> {
        Arc::clone(&self.members.borrow())
    }

    /// Asks any datanode of a store.
    pub async fn call<R: Request>(&self, store: StoreId, request: &R) -> Result<R::Reply> {
        let node = self.members().or_doubtful(|members| {
            members
                .node(store)
                .cloned()
                .ok_or_else(|| members.unreachable(&format!("store {store}")))
        })?;
        self.connections.call(&node, request).await
    }

    /// Forgets the addresses that have not answered for this long, as pods never return to theirs.
    pub fn forget_addresses(&self, age: Duration) {
        self.answers.lock().retain(|_, (_, time)| time.elapsed() < age.max(MAX_SILENCE));
    }

    /// How long a store has not answered. If another has answered at its address since, it is gone for good.
    pub fn absence(&self, snapshot: &Snapshot, store: StoreId) -> Duration {
        let answers = self.answers.lock();
        let last = answers
            .values()
            .filter(|(welcome, _)| welcome.store == store)
            .map(|(_, time)| *time)
            .max();
        let address = snapshot.stores.get(&store).and_then(|store| store.url.parse().ok());
        match last {
            None if address.is_some_and(|url| answers.contains_key(&url)) => Duration::MAX,
            last => last.unwrap_or(self.started).elapsed(),
        }
    }

    /// Ends, with the error to fail with, when one of these members falls silent.
    pub async fn silence_among(&self, members: &Members) -> Error {
        let silent = |now: &Members| {
            members.nodes.iter().find(|member| now.silent.contains(&member.node.url)).cloned()
        };
        let _ = self.members.subscribe().wait_for(|now| silent(now).is_some()).await;
        let url = silent(&self.members()).map(|member| member.node.url.to_string());
        error!(Unavailable, "datanode {} does not answer", url.unwrap_or_default())
    }

    /// Asks every datanode who it is, and records new stores in the catalog.
    pub async fn refresh(self: &Arc<Self>) -> Result<Arc<Members>> {
        let cluster = Arc::clone(self);
        let run = move |callers: Vec<()>| async move {
            vec![cluster.update_members().await; callers.len()]
        };
        self.refreshes.join((), run).await?;
        Ok(self.members())
    }

    /// Fails if datanodes refuse this frontend's secret or catalog, and none accepts them.
    pub async fn check_accepted(&self) -> Result<()> {
        let (answers, failures) = self.greet_cluster(&self.catalog.last_seen()).await;
        let is_refusal =
            |error: &Error| matches!(error.kind, Kind::Misconfigured | Kind::Unauthenticated);
        failures.into_iter().find(is_refusal).filter(|_| answers.is_empty()).map_or(Ok(()), Err)
    }

    /// The answers and failures of the datanodes behind every configured name.
    async fn greet_cluster(&self, snapshot: &Snapshot) -> (Vec<Answer>, Vec<Error>) {
        let settled = self.settled_marks(snapshot);
        let hello = Hello { cluster: snapshot.cluster, mark: snapshot.mark(), settled };
        let answers =
            join_all(self.configured.iter().map(|url| self.greet_name(url, &hello))).await;
        answers.into_iter().flatten().partition_result()
    }

    /// Greets the cluster, and makes members of the datanodes whose answers are accepted.
    async fn update_members(&self) -> Result<()> {
        let snapshot = self.catalog.snapshot().await?;
        let (answers, mut failures) = self.greet_cluster(&snapshot).await;
        let answers =
            answers.into_iter().sorted_by_key(|answer| (answer.welcome.store, answer.url.clone()));
        let answers = Vec::from_iter(answers.unique_by(|answer| answer.welcome.process));
        self.check_marks(&answers).await?;
        let (mut answers, refusals) = self.without_clones(&snapshot, &answers).await;
        failures.extend(refusals);
        self.record(&snapshot, &answers).await?;

        let snapshot = self.catalog.last_seen();
        answers.retain(|answer| !snapshot.is_retired(answer.welcome.store));
        let members = Members::of(&answers, failures.iter().map(Error::to_string).collect());
        self.members.send_if_modified(|known| {
            let changed = **known != members;
            if changed {
                members.failures.iter().for_each(|failure| tracing::warn!("{failure}"));
                tracing::info!(
                    datanodes = members.nodes.len(),
                    "the datanodes that answer have changed"
                );
                *known = Arc::new(members);
            }
            changed
        });
        Ok(())
    }

    async fn record(&self, snapshot: &Snapshot, answers: &[Answer]) -> Result<()> {
        let nodes = Vec::from_iter(answers.iter().map(Answer::node));
        let members = self.members();
        let changes = move |snapshot: &Snapshot| {
            let stores = nodes.chunk_by(|a, b| a.store == b.store).filter_map(|nodes| {
                let (id, url) = (nodes[0].store, nodes[0].url.to_string());
                // Frontends may know one datanode by different addresses, and must not take turns recording them.
                let has_moved = |recorded: &str| {
                    members.node(id) != Some(&nodes[0])
                        && nodes.iter().all(|node| node.url.as_str() != recorded)
                };
                match snapshot.stores.get(&id) {
                    None => Some(Change::SetStore { id, url, state: StoreState::Active }),
                    Some(known) => (!snapshot.is_retired(id) && has_moved(&known.url))
                        .then_some(Change::SetStore { id, url, state: known.state }),
                }
            });
            Vec::from_iter(stores)
        };
        if !changes(snapshot).is_empty() {
            self.catalog.commit(move |snapshot| Ok(changes(snapshot))).await?;
        }
        Ok(())
    }

    /// The datanodes behind one name. Addresses that fail are no matter if a name of two families has an answer.
    async fn greet_name(&self, url: &Url, hello: &Hello) -> Vec<Result<Answer>> {
        let addresses = match self.resolve(url).await {
            Ok(addresses) => addresses,
            Err(error) => return vec![Err(error)],
        };
        let mut answers =
            join_all(addresses.iter().map(|address| self.greet_address(url, address, hello))).await;
        if !addresses.iter().map(SocketAddr::is_ipv4).all_equal()
            && answers.iter().any(Result::is_ok)
        {
            answers.retain(Result::is_ok);
        }
        answers
    }

    /// While a name's lookup fails, its datanodes are likely still where they were.
    async fn resolve(&self, url: &Url) -> Result<Vec<SocketAddr>> {
        let name =
            format!("{}:{}", url.host_str().unwrap_or_default(), url.port().unwrap_or_default());
        let last = self.addresses.lock().get(url).cloned();
        let patience = if last.is_some() { HELLO_TIMEOUT } else { MAX_SILENCE };
        let cause = match timeout(patience, tokio::net::lookup_host(name)).await {
            Ok(Ok(found)) => {
                let found = Vec::from_iter(found.unique());
                self.addresses.lock().insert(url.clone(), found.clone());
                return Ok(found);
            }
            Ok(Err(cause)) => cause.to_string(),
            Err(_) => "the name's lookup timed out".to_owned(),
        };
        last.ok_or_else(|| error!(Unavailable, "datanode {url}: {cause}"))
    }

    /// One datanode. If it is silent, its last answer stands for a while.
    async fn greet_address(
        &self,
        name: &Url,
        address: &SocketAddr,
        hello: &Hello,
    ) -> Result<Answer> {
        let url = Url::parse(&format!("{}://{address}", name.scheme()))
            .map_err(|cause| error!(Unavailable, "datanode {address}: {cause}"))?;
        let Ok(welcome) =
            timeout(HELLO_TIMEOUT, self.connections.call_address(&url, None, hello)).await
        else {
            return match self.answers.lock().get(&url) {
                Some((welcome, time)) if time.elapsed() < MAX_SILENCE => {
                    Ok(Answer { welcome: welcome.clone(), url, silent: true })
                }
                _ => Err(error!(Unavailable, "datanode {url} does not answer")),
            };
        };
        let welcome = welcome?;
        self.answers.lock().insert(url.clone(), (welcome.clone(), Instant::now()));
        Ok(Answer { url, welcome, silent: false })
    }
}
