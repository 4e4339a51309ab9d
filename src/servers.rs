//! Starts frontends and datanodes.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio::net::TcpListener;
use url::Url;
use wingmate_config::{self as config, Engine};
use wingmate_datanode::Datanode;
use wingmate_flight_proto::transport::{Service, serve};
use wingmate_frontend::Frontend;

pub async fn datanode(settings: config::Datanode) -> Result<()> {
    let listener = listen(settings.listen).await?;
    announce_and_serve(
        "datanode",
        Datanode::open(&settings.data, &settings.engine).await?,
        listener,
    )
    .await
}

pub async fn frontend(settings: config::Frontend) -> Result<()> {
    let listener = listen(settings.listen).await?;
    announce_and_serve(
        "frontend",
        Frontend::open(&settings.catalog, settings.datanode).await?,
        listener,
    )
    .await
}

pub async fn standalone(settings: config::Standalone) -> Result<()> {
    let listener = listen(settings.listen).await?;
    let datanode = spawn(Datanode::open(&settings.data, &settings.engine).await?).await?;
    announce_and_serve(
        "standalone",
        Frontend::open(&settings.data.join("catalog"), vec![datanode]).await?,
        listener,
    )
    .await
}

/// A frontend and its datanodes in this process, on free ports. Returns the frontend's address.
pub async fn spawn_cluster(directory: &Path, datanodes: usize) -> Result<Url> {
    let mut urls = Vec::new();
    for number in 1..=datanodes {
        urls.push(
            spawn(
                Datanode::open(&directory.join(format!("datanode-{number}")), &Engine::default())
                    .await?,
            )
            .await?,
        );
    }
    spawn(Frontend::open(&directory.join("catalog"), urls).await?).await
}

async fn spawn(service: Arc<impl Service>) -> Result<Url> {
    let listener = listen((Ipv4Addr::LOCALHOST, 0).into()).await?;
    let url = url_of(&listener)?;
    tokio::spawn(serve(service, listener));
    Ok(url)
}

async fn listen(address: SocketAddr) -> Result<TcpListener> {
    ensure!(
        address.ip().is_loopback(),
        "cannot listen on {address}: there is no authentication, so servers accept only loopback addresses"
    );
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

fn url_of(listener: &TcpListener) -> Result<Url> {
    Ok(format!("grpc://{}", listener.local_addr()?).parse()?)
}

async fn announce_and_serve(
    role: &str,
    service: Arc<impl Service>,
    listener: TcpListener,
) -> Result<()> {
    println!("wingmate {role} listening on {}", url_of(&listener)?);
    Ok(serve(service, listener).await?)
}
