//! Brings each file's copies to the stores that should hold them: after a loss or damage, when a
//! datanode joins or is drained, and when a table's number of copies changes. A copy is let go of
//! only once every wanted one is there.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use uuid::Uuid;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::file::StoreId;
use wingmate_flight_proto::ticket::{CheckFile, CopyFile};

use super::collect::{Stores, expected};
use crate::catalog::{Change, DataFile, Holder, Relation, Snapshot, Table};
use crate::cluster::Members;
use crate::session::Session;

const FILES_PER_COMMIT: usize = 32;

/// Has each datanode look for missing copies when it starts. It holds those that have.
#[derive(Default)]
pub struct Auditor(HashSet<Uuid>);

impl Auditor {
    pub async fn run(&mut self, session: &Session) -> Result<()> {
        let members = session.members();
        self.0.retain(|&process| members.nodes.iter().any(|member| member.process == process));
        for member in &members.nodes {
            let store = member.node.store;
            // That also makes it forget the damage that has been mended.
            let is_mended = reports_mended_damage(&members, &session.snapshot, store);
            if is_mended || !self.0.contains(&member.process) {
                session
                    .frontend
                    .cluster
                    .others(store, expected(&session.snapshot, store).collect())
                    .await?;
                self.0.insert(member.process);
            }
        }
        Ok(())
    }
}

/// Has each store read one of its copies, at random, since no query may ever read a second copy.
/// A datanode reports the damage that it finds.
pub async fn scrub(session: Session) -> Result<()> {
    let (cluster, mut outcome) = (&session.frontend.cluster, Ok(()));
    for store in cluster.reachable() {
        let files = session.snapshot.relations().flat_map(|(_, relation)| &relation.files);
        let copies = Vec::from_iter(files.filter_map(|file| file.copy(file.holder(store)?)));
        if let Some(chosen) = (Uuid::new_v4().as_u128() as usize).checked_rem(copies.len()) {
            outcome = cluster.call(store, &CheckFile(copies[chosen])).await.and(outcome);
        }
    }
    outcome
}

fn reports_mended_damage(members: &Members, snapshot: &Snapshot, store: StoreId) -> bool {
    let reported = members.damaged.iter().filter(|(holder, _)| *holder == store).count();
    reported > 0
        && expected(snapshot, store)
            .filter(|&object| members.damaged.contains(&(store, object)))
            .count()
            < reported
}

/// The catalog's version and the members with which nothing was left to move.
#[derive(Default)]
pub struct Repairer(Option<(u64, Arc<Members>)>);

impl Repairer {
    pub async fn run(&mut self, session: &Session) -> Result<()> {
        let (snapshot, members) = (&session.snapshot, session.members());
        let is_same = |(version, known): &(u64, Arc<Members>)| {
            *version == snapshot.version && Arc::ptr_eq(known, &members)
        };
        // Time alone changes what is owed to a store that is away.
        if !self.0.as_ref().is_some_and(is_same)
            && run(session).await? == 0
            && snapshot.active_stores().all(|store| members.node(store).is_some())
        {
            self.0 = Some((snapshot.version, members));
        }
        Ok(())
    }
}

/// Returns the number of files whose copies it changed.
pub async fn run(session: &Session) -> Result<usize> {
    let _turn = session.frontend.turns.repairing.lock().await;
    let (snapshot, members) = (session.frontend.catalog.last_seen(), session.members());
    let (mut changed, mut outcome) = (0, Ok(()));
    for (table, relation) in
        snapshot.relations().filter(|(table, _)| table.definition.external.is_none())
    {
        let moves = moves(session, &snapshot, &members, table, relation);
        for moves in moves.chunks(FILES_PER_COMMIT) {
            let (session, mut done) =
                (Session { patient: false, ..session.renewed().await? }, Vec::new());
            for Move { file, copy_to, keep } in moves {
                match session.unless_silent(make_copies(&session, &members, file, copy_to)).await {
                    Ok(mut holders) => {
                        holders.extend(keep.iter().cloned());
                        done.push((Arc::clone(file), holders));
                    }
                    Err(error) => outcome = Err(error),
                }
            }
            changed += done.len();
            let table = Arc::clone(table);
            session
                .frontend
                .cluster
                .commit(move |snapshot| Ok(set_holders(snapshot, &table, &done)))
                .await?;
            if !Arc::ptr_eq(&members, &session.members()) {
                return outcome.map(|()| changed);
            }
        }
    }
    outcome.map(|()| changed)
}

struct Move {
    file: Arc<DataFile>,
    copy_to: Vec<StoreId>,
    keep: Vec<Holder>,
}

fn moves(
    session: &Session,
    snapshot: &Snapshot,
    members: &Members,
    table: &Table,
    relation: &Relation,
) -> Vec<Move> {
    let (layout, frontend) = (&relation.layout, &session.frontend);
    let (homes, copies) = (snapshot.homes(layout), snapshot.copies(table, layout));
    // A store that is only restarting keeps its share.
    let is_present = |&store: &StoreId| {
        members.node(store).is_some()
            || frontend.cluster.absence(snapshot, store) < frontend.settings.repair_after
    };
    let mut loads =
        BTreeMap::from_iter(snapshot.active_stores().filter(is_present).map(|store| (store, 0)));
    for (file, holder) in
        relation.files.iter().flat_map(|file| file.holders.iter().map(move |holder| (file, holder)))
    {
        loads.entry(holder.store).and_modify(|load| *load += file.info.file.bytes);
    }
    let mut moves = Vec::new();
    for file in relation.files.iter().filter(|file| members.readable_copies(file) > 0) {
        let wanted = match layout.is_keyed() || layout.replicated {
            true => {
                homes.of(file.cell).filter(|store| loads.contains_key(store)).take(copies).collect()
            }
            false => balanced(file, copies, &mut loads, members),
        };
        let lacks = |store: StoreId| {
            file.holder(store).is_none_or(|holder| members.is_damaged(file, holder))
        };
        let copy_to = Vec::from_iter(
            wanted.iter().copied().filter(|&store| lacks(store) && members.node(store).is_some()),
        );
        let complete =
            wanted.len() == copies && wanted.iter().all(|&store| members.node(store).is_some());
        let keeps = |holder: &&Holder| {
            !copy_to.contains(&holder.store) && (!complete || wanted.contains(&holder.store))
        };
        let keep = Vec::from_iter(file.holders.iter().filter(keeps).cloned());
        if !copy_to.is_empty() || keep.len() < file.holders.len() {
            moves.push(Move { file: Arc::clone(file), copy_to, keep });
        }
    }
    moves.sort_by_key(|next| next.file.cell);
    moves
}

/// For a file that may lie anywhere: its stores so far, filled up from the emptiest, and with the
/// fullest of them swapped for the emptiest if that is well worth it.
fn balanced(
    file: &DataFile,
    copies: usize,
    loads: &mut BTreeMap<StoreId, u64>,
    members: &Members,
) -> Vec<StoreId> {
    let held =
        file.holders.iter().map(|holder| holder.store).filter(|store| loads.contains_key(store));
    let (mut wanted, bytes) = (Vec::from_iter(held.take(copies)), file.info.file.bytes);
    loop {
        let free = loads
            .iter()
            .filter(|(store, _)| !wanted.contains(store) && members.node(**store).is_some());
        let Some((&emptiest, &least)) = free.min_by_key(|(_, load)| **load) else { return wanted };
        let full = wanted.len() == copies;
        if full {
            let Some(fullest) = wanted.iter().copied().max_by_key(|store| loads[store]) else {
                return wanted;
            };
            if loads[&fullest].saturating_sub(least) <= (bytes + bytes / 2).max(loads[&fullest] / 4)
            {
                return wanted;
            }
            wanted.retain(|&store| store != fullest);
            loads.entry(fullest).and_modify(|load| *load -= bytes);
        }
        wanted.push(emptiest);
        loads.insert(emptiest, least + bytes);
        if full {
            return wanted;
        }
    }
}

async fn make_copies(
    session: &Session,
    members: &Members,
    file: &DataFile,
    stores: &[StoreId],
) -> Result<Vec<Holder>> {
    let source = members
        .best_holders(file)
        .find_map(|holder| Some((members.node(holder.store)?, file.copy(holder)?)));
    let (from, source) = source.ok_or_else(|| members.unreachable("a file"))?;
    let begun = session.snapshot.version;
    for &store in stores {
        session
            .frontend
            .cluster
            .call(store, &CopyFile { from: from.clone(), source, begun })
            .await?;
    }
    Ok(stores.iter().map(|&store| Holder::stored(store, begun)).collect())
}

/// Only for the files whose holders nobody else has changed meanwhile.
fn set_holders(
    snapshot: &Snapshot,
    table: &Table,
    done: &[(Arc<DataFile>, Vec<Holder>)],
) -> Vec<Change> {
    let Ok(table) = snapshot.same_table(table) else { return Vec::new() };
    let done =
        HashMap::<_, _>::from_iter(done.iter().map(|(file, holders)| (file.id(), (file, holders))));
    let files = BTreeMap::from_iter(
        table.relations().flat_map(|relation| &relation.files).filter_map(|now| {
            let (then, holders) = done.get(&now.id())?;
            (then.holders == now.holders).then(|| (now.id(), (*holders).clone()))
        }),
    );
    Vec::from_iter(
        (!files.is_empty()).then(|| Change::SetHolders { table: table.name().to_owned(), files }),
    )
}
