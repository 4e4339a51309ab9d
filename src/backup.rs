//! `wingmate backup` and `wingmate restore`.
//!
//! A backup holds `files/ID.parquet`, which its snapshots share, and `snapshots/N.json`, each
//! written after all of its files.
//!
//! One backup may prune while another counts on the same files. The first announces what it will
//! delete and then looks for new snapshots; the second writes its snapshot and then looks for
//! announcements and missing files. So at least one of them sees the other.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arrow_flight::{Action, FlightData, FlightDescriptor};
use bytes::Bytes;
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use uuid::Uuid;
use wingmate_config::{Backup, Restore};
use wingmate_datanode::is_whole;
use wingmate_flight_proto::store::{Location, Store};
use wingmate_flight_proto::ticket;
use wingmate_frontend::backup::{BACKUP, Manifest, Part, RESTORE, Restored};

use crate::client::Client;

const FILES: &str = "files";
const SNAPSHOTS: &str = "snapshots";
const PRUNING: &str = "pruning";
/// Each backup reads a share of the files that it keeps, so that this many in a row read them all.
const BACKUPS_PER_CHECK: u64 = 7;

fn file_name(id: Uuid) -> String {
    format!("{FILES}/{id}.parquet")
}

fn snapshot_name(number: u64) -> String {
    format!("{SNAPSHOTS}/{number}.json")
}

pub async fn backup(settings: Backup) -> Result<()> {
    let mut client = Client::connect(&settings.server).await?;
    let store = Location::parse(&settings.location)?.open(&[FILES, SNAPSHOTS, PRUNING]).await?;
    let mut present = stored_files(&*store).await?;
    let newest = store.numbers(SNAPSHOTS).await?.pop();
    let mut number = newest.unwrap_or(0) + 1;
    let (manifest, bytes) = loop {
        let bytes = fetch(&mut client, &*store, &present).await?;
        let manifest = Manifest::decode(&bytes, "the manifest")?;
        if !drop_damaged_files(&*store, &manifest, number, &mut present).await? {
            break (manifest, bytes);
        }
    };
    // A frontend that lost its catalog is empty, and `restore` takes the newest snapshot.
    if let Some(newest) = newest.filter(|_| manifest.totals().0 == 0)
        && read_manifest(&*store, newest).await?.0.cluster != manifest.cluster
    {
        bail!(
            "this cluster has no tables, and snapshot {newest} is another cluster's; restore it, or back up elsewhere"
        );
    }
    while !store.create(&snapshot_name(number), bytes.clone()).await? {
        // An earlier try whose reply was lost may have taken the number.
        if store.read(&snapshot_name(number), None).await?.as_ref() == Some(&bytes) {
            break;
        }
        number += 1;
    }
    if let Err(error) = check_not_pruned(&*store, &manifest).await {
        store.delete(&snapshot_name(number)).await?;
        return Err(error);
    }
    let ((tables, rows), files) = (manifest.totals(), manifest.file_refs().count());
    let copied = manifest.file_refs().filter(|file| !present.contains(&file.id)).count();
    println!(
        "Snapshot {number}: {tables} tables, {rows} rows, {files} files, of which {copied} were copied."
    );
    match settings.keep {
        Some(count) => prune(&*store, manifest.cluster, count.get(), present).await,
        None => Ok(()),
    }
}

/// Stores the files of a snapshot that are not `present`, and returns its manifest.
async fn fetch(client: &mut Client, store: &dyn Store, present: &HashSet<Uuid>) -> Result<Bytes> {
    let parts = client.flight.do_action(Action::new(BACKUP, ticket::encode(present))).await;
    let mut parts = parts.map_err(|status| client.explain(status))?.into_inner();
    loop {
        let part = parts.message().await.map_err(|status| client.explain(status))?;
        match ticket::decode(&part.context("the server ended the backup early")?.body)? {
            Part::File(id, bytes) => store.create(&file_name(id), bytes).await?,
            Part::Manifest(manifest) => return Ok(manifest),
        };
    }
}

/// Deletes the files from earlier backups that fail their check. Returns whether there were any.
async fn drop_damaged_files(
    store: &dyn Store,
    manifest: &Manifest,
    number: u64,
    present: &mut HashSet<Uuid>,
) -> Result<bool> {
    let before = present.len();
    for file in Vec::from_iter(manifest.file_refs().filter(|file| present.contains(&file.id))) {
        let name = file_name(file.id);
        let is_due = file.id.as_u64_pair().1 % BACKUPS_PER_CHECK == number % BACKUPS_PER_CHECK;
        let range = (!is_due).then(|| file.footer().start..file.bytes + 1);
        let bytes = store.read(&name, range).await?.unwrap_or_default();
        let is_intact = if is_due { is_whole(&file, &bytes) } else { file.has_footer(&bytes) };
        if !is_intact {
            eprintln!("{} is damaged, and is copied again", store.locate(&name));
            store.delete(&name).await?;
            present.remove(&file.id);
        }
    }
    Ok(present.len() < before)
}

async fn check_not_pruned(store: &dyn Store, manifest: &Manifest) -> Result<()> {
    let needed = HashSet::<_>::from_iter(manifest.file_refs().map(|file| file.id));
    for name in store.list(PRUNING).await? {
        let name = format!("{PRUNING}/{name}");
        let ids = store.read(&name, None).await?.unwrap_or_default();
        let mut ids = ids.split(|&byte| byte == b'\n').flat_map(Uuid::try_parse_ascii);
        if ids.any(|id| needed.contains(&id)) {
            bail!(
                "another backup is deleting files that this one needs; run it again, and if no other is running, first delete {}",
                store.locate(&name)
            );
        }
    }
    if !needed.is_subset(&stored_files(store).await?) {
        bail!("another backup has deleted files that this one needs; run it again");
    }
    Ok(())
}

pub async fn restore(settings: Restore) -> Result<()> {
    let (location, mut client) = (&settings.location, Client::connect(&settings.server).await?);
    let store = Location::parse(location)?.open_existing();
    let newest = store
        .numbers(SNAPSHOTS)
        .await
        .with_context(|| format!("there is no backup in {location}"))?
        .pop();
    let number = settings
        .snapshot
        .or(newest)
        .with_context(|| format!("there is no backup in {location}"))?;
    let (manifest, bytes) = read_manifest(&*store, number).await?;

    let (sender, parts) = mpsc::channel(1);
    let first = FlightData::new().with_descriptor(FlightDescriptor::new_cmd(RESTORE));
    let parts = ReceiverStream::new(parts)
        .map(|part: Part| FlightData::new().with_data_body(ticket::encode(&part)));
    let put = async {
        let replies = client.flight.do_put(stream::iter([first]).chain(parts)).await;
        let reply =
            replies.map_err(|status| client.explain_write(status))?.into_inner().message().await?;
        anyhow::Ok(ticket::decode::<Restored>(&reply.unwrap_or_default().app_metadata)?)
    };
    let (Restored { tables, left_out }, ()) = tokio::try_join!(
        put,
        send_parts(store, bytes, manifest.file_refs().map(|file| file.id).collect(), sender)
    )?;
    println!("Restored snapshot {number}: {tables} tables, {} rows.", manifest.totals().1);
    left_out.iter().for_each(|line| eprintln!("{line}"));
    Ok(())
}

/// Stops early if the server does, whose error then says why.
async fn send_parts(
    store: Arc<dyn Store>,
    manifest: Bytes,
    files: Vec<Uuid>,
    sender: mpsc::Sender<Part>,
) -> Result<()> {
    let mut open = sender.send(Part::Manifest(manifest)).await.is_ok();
    for id in files {
        open =
            open && sender.send(Part::File(id, read(&*store, &file_name(id)).await?)).await.is_ok();
    }
    Ok(())
}

/// Deletes all but a cluster's newest snapshots, and those of the `old` files that only the deleted
/// ones named. Another cluster's snapshots may be all that is left of it, so they stay.
async fn prune(
    store: &dyn Store,
    cluster: Uuid,
    mut keep: usize,
    mut old: HashSet<Uuid>,
) -> Result<()> {
    let mut dropped = Vec::new();
    for number in store.numbers(SNAPSHOTS).await?.into_iter().rev() {
        let (manifest, _) = read_manifest(store, number).await?;
        if manifest.cluster == cluster && keep == 0 {
            dropped.push(snapshot_name(number));
        } else {
            keep -= usize::from(manifest.cluster == cluster);
            manifest.file_refs().for_each(|file| _ = old.remove(&file.id));
        }
    }
    for name in dropped {
        store.delete(&name).await?;
    }
    let announcement = format!("{PRUNING}/{}", Uuid::new_v4());
    let ids = String::from_iter(old.iter().map(|id| format!("{id}\n")));
    store.create(&announcement, ids.into()).await?;
    let deleted = delete_unnamed(store, old).await;
    store.delete(&announcement).await?;
    deleted
}

/// Deletes those of the files that no snapshot names by now.
async fn delete_unnamed(store: &dyn Store, mut files: HashSet<Uuid>) -> Result<()> {
    for number in store.numbers(SNAPSHOTS).await? {
        let (manifest, _) = read_manifest(store, number).await?;
        manifest.file_refs().for_each(|file| _ = files.remove(&file.id));
    }
    for id in files {
        store.delete(&file_name(id)).await?;
    }
    Ok(())
}

async fn stored_files(store: &dyn Store) -> Result<HashSet<Uuid>> {
    Ok(store
        .list(FILES)
        .await?
        .iter()
        .filter_map(|name| name.strip_suffix(".parquet")?.parse().ok())
        .collect())
}

async fn read_manifest(store: &dyn Store, number: u64) -> Result<(Manifest, Bytes)> {
    let bytes = read(store, &snapshot_name(number)).await?;
    Ok((Manifest::decode(&bytes, &store.locate(&snapshot_name(number)))?, bytes))
}

async fn read(store: &dyn Store, name: &str) -> Result<Bytes> {
    let Some(bytes) = store.read(name, None).await? else {
        bail!("{} is missing", store.locate(name))
    };
    Ok(bytes)
}
