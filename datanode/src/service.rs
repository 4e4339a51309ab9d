//! The datanode's side of Flight.

use std::path::Path;
use std::sync::Arc;

use arrow_flight::{Action, FlightData};
use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tonic::Streaming;
use uuid::Uuid;
use wingmate_config::Engine;
use wingmate_flight_proto::file::StoreId;
use wingmate_flight_proto::ticket::{self, CopyFile, Hello, Ticket, Welcome, Write};
use wingmate_flight_proto::transport::{Connections, Replies, Service, from_datanode, one_reply};
use wingmate_flight_proto::{Error, Result, bail, error};
use wingmate_kernels::SimdLevel;

use crate::identity;
use crate::storage::Storage;
use crate::tasks::Tasks;

pub struct Datanode {
    welcome: Welcome,
    storage: Arc<Storage>,
    tasks: Tasks,
    connections: Arc<Connections>,
}

impl Datanode {
    pub async fn open(data: &Path, engine: &Engine) -> Result<Arc<Self>> {
        let levels = SimdLevel::available();
        let Some(level) =
            levels.iter().find(|level| engine.simd == "best" || engine.simd == level.name)
        else {
            let names = Vec::from_iter(levels.iter().map(|level| level.name));
            bail!(Misconfigured, "--simd {}: this CPU has {}", engine.simd, names.join(", "));
        };
        level.activate();
        let storage = Arc::new(Storage::open(data, engine)?);
        let connections = Arc::default();
        Ok(Arc::new(Self {
            welcome: Welcome {
                store: identity::store_id(&storage.store).await?,
                process: Uuid::new_v4(),
                threads: engine.threads.get(),
            },
            tasks: Tasks::new(Arc::clone(&storage), Arc::clone(&connections), engine.kernels),
            storage,
            connections,
        }))
    }

    /// The address may have passed to another datanode since the frontend asked who has it.
    fn check_store(&self, expected: StoreId) -> Result<()> {
        if expected != self.welcome.store {
            bail!(Unavailable, "it does not serve store {expected}");
        }
        Ok(())
    }

    async fn copy_file(&self, copy: CopyFile) -> Result<()> {
        self.check_store(copy.to)?;
        let from =
            copy.from_url.parse().map_err(|cause| error!(Invalid, "{}: {cause}", copy.from_url))?;
        let ticket = arrow_flight::Ticket::new(ticket::encode(&Ticket::File(copy.file)));
        let fetch = async {
            Ok::<_, Error>(
                self.connections
                    .client(&from)?
                    .do_get(ticket)
                    .await?
                    .into_inner()
                    .message()
                    .await?,
            )
        };
        let file = fetch.await.map_err(|error| from_datanode(&from, error))?.unwrap_or_default();
        self.storage.put_copy(&copy.file, file.data_body).await
    }
}

#[async_trait]
impl Service for Datanode {
    async fn do_get(self: Arc<Self>, ticket: Bytes) -> Result<Replies<FlightData>> {
        match ticket::decode(&ticket)? {
            Ticket::Run(task) => self.tasks.run(task, self.welcome.store),
            Ticket::Partition { task, partition, head } => {
                self.tasks.partition(task, partition, head).await
            }
            Ticket::File(file) => Ok(one_reply(
                FlightData::new().with_data_body(self.storage.read_whole(&file).await?),
            )),
        }
    }

    async fn do_exchange(
        self: Arc<Self>,
        first: FlightData,
        rest: Streaming<FlightData>,
    ) -> Result<Replies<FlightData>> {
        let report =
            self.tasks.hold(ticket::decode(&first.app_metadata)?, self.welcome.store, rest).await?;
        Ok(report
            .map_ok(|report| FlightData::new().with_app_metadata(ticket::encode(&report)))
            .boxed())
    }

    async fn do_put(
        self: Arc<Self>,
        first: FlightData,
        rest: Streaming<FlightData>,
    ) -> Result<Replies<Bytes>> {
        let write: Write = ticket::decode(&first.flight_descriptor.unwrap_or_default().cmd)?;
        self.check_store(write.store)?;
        let files = self.storage.write(write, rest).await?;
        Ok(stream::iter(files).map(|file| Ok(ticket::encode(&file))).boxed())
    }

    async fn do_action(self: Arc<Self>, action: Action) -> Result<Replies<Bytes>> {
        Ok(one_reply(match action.r#type.as_str() {
            ticket::HELLO => {
                identity::join_cluster(
                    &self.storage.store,
                    ticket::decode::<Hello>(&action.body)?.cluster,
                )
                .await?;
                ticket::encode(&self.welcome)
            }
            ticket::COPY_FILE => {
                ticket::encode(&self.copy_file(ticket::decode(&action.body)?).await?)
            }
            "status" => {
                let (bytes, capacity) = self.storage.cache_usage();
                let simd = SimdLevel::current().name;
                serde_json::json!({ "cache_bytes": bytes, "cache_capacity": capacity, "simd": simd }).to_string().into()
            }
            other => bail!(
                Unsupported,
                "a datanode has no action {other:?}; clients connect to a frontend"
            ),
        }))
    }
}
