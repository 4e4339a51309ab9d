//! A store's own id, and the id of the one catalog that it serves.

use uuid::Uuid;
use wingmate_flight_proto::store::Store;
use wingmate_flight_proto::{Result, bail, error};

/// Gives the store an id, unless it has one.
pub async fn store_id(store: &Store) -> Result<Uuid> {
    claim(store, "store-id", Uuid::new_v4()).await
}

/// Ties the store to a cluster. One that serves another is refused, so that a mistyped address
/// cannot mix two clusters' files.
pub async fn join_cluster(store: &Store, cluster: Uuid) -> Result<()> {
    const NAME: &str = "cluster-id";
    if claim(store, NAME, cluster).await? != cluster {
        bail!(Misconfigured, "its store belongs to another catalog; see {}", store.locate(NAME));
    }
    Ok(())
}

/// The id in an object, which is `offered` if this call is the first to ask.
async fn claim(store: &Store, name: &str, offered: Uuid) -> Result<Uuid> {
    if !store.exists(name)? && store.create(name, format!("{offered}\n").into()).await? {
        return Ok(offered);
    }
    let text = store.read(name).await?.unwrap_or_default();
    Uuid::try_parse_ascii(text.trim_ascii())
        .map_err(|_| error!(Corrupt, "{} is damaged", store.locate(name)))
}
