//! The datanode's side of Flight.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arrow_flight::{Action, FlightData};
use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tonic::Streaming;
use tonic::metadata::MetadataMap;
use uuid::Uuid;
use wingmate_config::Engine;
use wingmate_flight_proto::file::StoreId;
use wingmate_flight_proto::memory::ProcessMemory;
use wingmate_flight_proto::metrics::{Registry, gauge};
use wingmate_flight_proto::mount::Mounted;
use wingmate_flight_proto::ticket::{
    self, CheckFile, CheckMounted, Committed, CopyFile, DeleteFiles, DescribeMounted, HasProbe,
    HashMounted, Hello, Inventory, ListMounted, MountedColumns, PutFile, ReadFile, RefuseClone,
    Request, SharesStore, Ticket, Welcome, Write,
};
use wingmate_flight_proto::transport::{Call, Connections, Replies, Security, Service, one_reply};
use wingmate_flight_proto::{Result, bail};
use wingmate_kernels::SimdLevel;

use crate::files::Files;
use crate::tasks::Tasks;
use crate::{FILES_AT_ONCE, check_store};

pub struct Datanode {
    process: Uuid,
    threads: usize,
    files: Arc<Files>,
    tasks: Tasks,
    memory: Arc<ProcessMemory>,
    security: Security,
    connections: Arc<Connections>,
    leaving: AtomicBool,
}

impl Datanode {
    pub async fn open(
        data: &str,
        engine: &Engine,
        memory: Arc<ProcessMemory>,
        security: Security,
    ) -> Result<Arc<Self>> {
        let levels = SimdLevel::available();
        let Some(level) =
            levels.iter().find(|level| engine.simd == "best" || engine.simd == level.name)
        else {
            let names = Vec::from_iter(levels.iter().map(|level| level.name));
            bail!(Misconfigured, "--simd {}: this CPU has {}", engine.simd, names.join(", "));
        };
        level.activate();
        let (files, connections) = (Files::open(data, engine).await?, Connections::new(&security)?);
        Ok(Arc::new(Self {
            process: Uuid::new_v4(),
            threads: engine.threads.get(),
            tasks: Tasks::new(&files, &connections, &memory, engine.kernels),
            leaving: AtomicBool::new(false),
            files,
            memory,
            security,
            connections,
        }))
    }

    async fn welcome(&self, hello: Hello) -> Result<Welcome> {
        let storage = &self.files.storage;
        Ok(Welcome {
            seen: storage.identity.meet(&hello).await?,
            store: storage.identity.id,
            process: self.process,
            threads: self.threads,
            memory: self.memory.limit as u64,
            leaving: self.leaving.load(Relaxed),
            damaged: storage.damaged_copies(),
        })
    }

    async fn act(&self, action: &Action) -> Result<Bytes> {
        let Files { storage, mounts, cache } = &*self.files;
        // Decodes the request that the action names, and encodes its reply.
        macro_rules! answer {
            ($($request:ident $pattern:pat => $reply:expr,)*) => {$(
                if action.r#type == $request::NAME {
                    let (store, $pattern): (Option<StoreId>, $request) = ticket::decode(&action.body)?;
                    store.map_or(Ok(()), |store| check_store(storage, store))?;
                    let reply: <$request as Request>::Reply = $reply.await?;
                    return Ok(ticket::encode(&reply));
                }
            )*};
        }
        answer! {
            Hello hello => self.welcome(hello),
            Committed Committed(mark) => storage.identity.remember(mark),
            SharesStore SharesStore(other) => async {
                let probe = HasProbe(Uuid::new_v4());
                storage.identity.probe(probe.0, self.connections.call(&other, &probe)).await
            },
            HasProbe HasProbe(id) => storage.identity.has_probe(id),
            RefuseClone RefuseClone(original) => storage.identity.refuse_clone(original),
            ReadFile copy => storage.read_whole(&copy),
            CheckFile CheckFile(copy) => async { storage.read_whole(&copy).await.map(drop) },
            PutFile put => storage.put(&put.copy, put.bytes),
            CopyFile CopyFile { from, source, begun } => {
                let bytes = self.connections.call(&from, &source).await?;
                async move { storage.put(&ReadFile { begun, ..source }, bytes).await }
            },
            Inventory Inventory(expected) => storage.inventory(expected),
            DeleteFiles DeleteFiles(objects) => storage.delete(objects),
            ListMounted ListMounted(location) => mounts.list(&location),
            CheckMounted CheckMounted(files) => async {
                each(&files, |file| mounts.check(file)).await.map(drop)
            },
            MountedColumns MountedColumns(files) => {
                async { each(&files, async |file| Ok(mounts.file(file).await?.columns())).await }
            },
            DescribeMounted table => mounts.describe(&table.files, &table.columns),
            HashMounted HashMounted(files) => each(&files, |file| mounts.hash(file)),
        }
        if action.r#type != "status" {
            bail!(
                Unsupported,
                "a datanode has no action {:?}; clients connect to a frontend",
                action.r#type
            );
        }
        let ((bytes, capacity), simd) = (cache.usage(), SimdLevel::current().name);
        let status = serde_json::json!({
            "cache_bytes": bytes, "cache_capacity": capacity, "simd": simd,
            "memory_bytes": self.memory.used(), "tasks": self.tasks.running(),
        });
        Ok(status.to_string().into())
    }
}

async fn each<'a, T, F: Future<Output = Result<T>>>(
    files: &'a [Mounted],
    ask: impl Fn(&'a Mounted) -> F,
) -> Result<Vec<T>> {
    stream::iter(Vec::from_iter(files.iter().map(ask))).buffered(FILES_AT_ONCE).try_collect().await
}

#[async_trait]
impl Service for Datanode {
    type Call = NodeCall;

    async fn accept(self: Arc<Self>, headers: &MetadataMap) -> Result<NodeCall> {
        self.security.check_node(headers)?;
        Ok(NodeCall(self))
    }

    fn leave(&self) {
        self.leaving.store(true, Relaxed);
    }

    /// A shuffle calls on its sources until it ends, and a write ends in calls for its copies.
    async fn idle(&self) {
        const QUIET_CHECKS: usize = 4;
        let mut quiet = 0;
        while quiet < QUIET_CHECKS {
            quiet = if self.tasks.running() == 0 { quiet + 1 } else { 0 };
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    fn metrics(&self, registry: &mut Registry) {
        let (bytes, capacity) = self.files.cache.usage();
        gauge(registry, "cache_bytes", "Memory that the cache of encoded columns holds", bytes);
        gauge(registry, "cache_limit_bytes", "The setting --cache", capacity);
        gauge(registry, "tasks_running", "Parts of queries that run here", self.tasks.running());
    }
}

/// A call from another node of the cluster.
pub struct NodeCall(Arc<Datanode>);

#[async_trait]
impl Call for NodeCall {
    async fn do_get(self, ticket: Bytes) -> Result<Replies<FlightData>> {
        match ticket::decode(&ticket)? {
            Ticket::Run(task) => self.0.tasks.run(task),
            Ticket::Partition { task, partition, head } => {
                self.0.tasks.partition(task, partition, head).await
            }
        }
    }

    async fn do_exchange(
        self,
        first: FlightData,
        rest: Streaming<FlightData>,
    ) -> Result<Replies<FlightData>> {
        let report = self.0.tasks.hold(ticket::decode(&first.app_metadata)?, rest).await?;
        Ok(report
            .map_ok(|report| FlightData::new().with_app_metadata(ticket::encode(&report)))
            .boxed())
    }

    async fn do_put(
        self,
        first: FlightData,
        rest: Streaming<FlightData>,
    ) -> Result<Replies<Bytes>> {
        let write: Write = ticket::decode(&first.flight_descriptor.unwrap_or_default().cmd)?;
        check_store(&self.0.files.storage, write.store)?;
        let _running = self.0.tasks.count_as_running();
        let files = self.0.files.storage.write(write, rest, &self.0.memory).await?;
        Ok(stream::iter(files).map(|file| Ok(ticket::encode(&file))).boxed())
    }

    async fn do_action(self, action: Action) -> Result<Replies<Bytes>> {
        self.0.act(&action).await.map(one_reply)
    }
}
