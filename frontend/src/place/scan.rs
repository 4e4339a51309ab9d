//! Assigns a scan's files to the datanodes that hold them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::Statistics;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion_distributed::{DistributedLeafExec, NetworkBoundaryExt};
use itertools::Itertools;
use url::Url;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::column::POSITION;
use wingmate_flight_proto::layout::Cell;
use wingmate_flight_proto::plan::shape::Monotone;
use wingmate_flight_proto::plan::{KeyFilter, Node, Operator, Scan, ScanFile, ScanPart, operator};
use wingmate_flight_proto::prune::ValueSet;

use super::keys::{Keys, Scheme};
use super::{Placed, Placer, Plan, Site};
use crate::catalog::{DataFile, Holder};
use crate::plan::Access;

#[derive(Clone, Debug)]
pub struct PlacedScan {
    /// Its position among the query's scans.
    pub id: usize,
    pub access: Arc<Access>,
    pub key_filters: Vec<KeyFilter>,
    /// The files that each member reads.
    shares: Arc<BTreeMap<usize, Vec<ScanFile>>>,
    /// Once its stage is complete: the datanode of each of the stage's tasks.
    pub urls: Vec<Url>,
}

impl Operator for PlacedScan {
    const NAME: &str = "PlacedScan";

    fn statistics(&self) -> Option<Statistics> {
        self.access.statistics()
    }
}

impl PlacedScan {
    /// The scan that `plan` is, in a complete stage.
    pub fn of(plan: &Plan) -> Option<&Arc<Self>> {
        operator(plan.downcast_ref::<DistributedLeafExec>()?.original())
    }

    /// This scan in the place of `plan`.
    pub(super) fn replacing(self, plan: &Plan) -> Plan {
        Node::plan(
            self,
            Vec::new(),
            plan.schema(),
            plan.properties().partitioning.partition_count(),
        )
    }

    /// `Some` if no value of an expression of an output column can be on two members.
    pub(super) fn divides_by(&self, key: Monotone) -> Option<()> {
        let column = self.access.column_ids[self.access.output[key.column]];
        let stats = |file: &'_ Arc<DataFile>| {
            file.info.columns.get(&column).map(|stats| stats.bounds.clone())
        };
        let bounds = self.access.files.iter().map(|file| Some((file.id(), stats(file)?)));
        let bounds = bounds.collect::<Option<HashMap<_, _>>>()?;
        let mut taken = ValueSet::default();
        for files in self.shares.values() {
            let reached = files.iter().map(|file| key.steps_within(bounds.get(&file.source.id())?));
            let own = ValueSet::union(reached.collect::<Option<Vec<_>>>()?);
            if own.ranges().iter().any(|(low, end)| taken.overlaps(low, end)) {
                return None;
            }
            taken = ValueSet::union([taken, own]);
        }
        Some(())
    }
}

impl Placer<'_> {
    pub(super) fn scan(&mut self, access: &Arc<Access>, schema: SchemaRef) -> Result<Placed> {
        let id = self.scans.len();
        self.scans.push(Arc::clone(access));
        if access.files.is_empty() {
            return Ok(Placed::single(Arc::new(EmptyExec::new(schema))));
        }
        let (layout, members) = (&access.relation.layout, self.members);
        let numbers = access
            .position(POSITION)
            .map(|_| access.relation.files.iter().map(|file| file.id()).zip(0..));
        let numbers = HashMap::<_, u32>::from_iter(numbers.into_iter().flatten());
        let mut shares = BTreeMap::<usize, Vec<ScanFile>>::new();
        let mut assign = |node, file: &DataFile, holder: &Holder| {
            shares.entry(node).or_default().push(ScanFile {
                source: file.source_on(holder),
                number: numbers.get(&file.id()).copied().unwrap_or(0),
                skipped: access.skipped.get(&file.id()).cloned(),
            });
        };
        let stores = Vec::from_iter(members.nodes.iter().map(|member| member.node.store));
        let has_all = |store, files: &[&Arc<DataFile>]| {
            files
                .iter()
                .all(|file| file.holder(store).is_some_and(|holder| members.can_read(file, holder)))
        };
        let files = Vec::from_iter(&access.files);
        let copied = layout.replicated
            && !stores.is_empty()
            && stores.iter().all(|&store| has_all(store, &files));
        let mut cell_nodes = layout.is_keyed().then(BTreeMap::new);
        let homes = self.snapshot.homes(layout);
        for (cell, files) in files
            .into_iter()
            .into_group_map_by(|file| file.cell)
            .into_iter()
            .sorted_by_key(|(cell, _)| *cell)
        {
            // All of a cell's files go to one node, and so do those of tables laid out alike.
            let home = || {
                homes
                    .of(cell)
                    .find(|&store| has_all(store, &files))
                    .and_then(|store| members.serving(store, cell))
            };
            let nodes = if copied {
                (0..stores.len()).collect()
            } else {
                Vec::from_iter(layout.is_keyed().then(home).flatten())
            };
            for (&node, file) in nodes.iter().cartesian_product(&files) {
                file.holder(stores[node]).into_iter().for_each(|holder| assign(node, file, holder));
            }
            match (&mut cell_nodes, nodes.first()) {
                (Some(known), Some(&node)) => drop(known.insert(cell, node)),
                _ => cell_nodes = None,
            }
            for file in files.into_iter().filter(|_| nodes.is_empty()) {
                let scattered = Cell::scattered(file.id());
                let reader = members
                    .best_holders(file)
                    .find_map(|holder| Some((members.serving(holder.store, scattered)?, holder)));
                let (node, holder) = reader.ok_or_else(|| {
                    members.unreachable(&self.snapshot.describe(&access.table, layout, file))
                })?;
                assign(node, file, holder);
            }
        }
        let outputs = layout
            .key_columns()
            .map(|id| access.output.iter().position(|&column| Some(column) == access.position(id)));
        let keys = cell_nodes.and_then(|nodes| {
            Keys::new(outputs, Scheme::Cells(Arc::clone(layout), Arc::new(nodes)))
        });
        let site = match copied {
            true => Site::Copies,
            false => {
                Site::Split { nodes: shares.keys().copied().collect(), keys: Vec::from_iter(keys) }
            }
        };
        let scan = PlacedScan {
            id,
            access: Arc::clone(access),
            key_filters: Vec::new(),
            shares: Arc::new(shares),
            urls: Vec::new(),
        };
        Ok(Placed { plan: Node::plan(scan, Vec::new(), schema, members.threads()), site })
    }

    /// Takes the rows of replicated tables from one datanode only.
    pub(super) fn on_one_node_if_copied(&self, placed: Placed) -> Result<Placed> {
        let Site::Copies = placed.site else { return Ok(placed) };
        let node =
            self.scans.first().map_or(0, |scan| {
                scan.relation.layout.id.as_u128() % self.members.nodes.len() as u128
            }) as usize;
        let plan = map_scans(placed.plan, |scan, plan| {
            let mut scan = scan.clone();
            Arc::make_mut(&mut scan.shares).retain(|&holder, _| holder == node);
            Ok(scan.replacing(plan))
        })?;
        Ok(Placed { plan, site: Site::Split { nodes: [node].into(), keys: Vec::new() } })
    }

    /// Gives each scan of a stage one variant for each of the stage's `nodes`.
    pub(super) fn assign_scans(&self, stage: Plan, nodes: &[usize]) -> Result<Plan> {
        map_scans(stage, |scan, plan| {
            let members = || nodes.iter().map(|&node| (node, &self.members.nodes[node]));
            let variants = members().map(|(node, member)| {
                let part = ScanPart {
                    id: scan.id,
                    relation: scan.access.relation.layout.id,
                    column_ids: scan.access.column_ids.clone(),
                    backfills: scan
                        .access
                        .column_ids
                        .iter()
                        .map(|&id| scan.access.table.definition.column(id).backfill.clone())
                        .collect(),
                    output: scan.access.output.clone(),
                    key_filters: scan.key_filters.clone(),
                    store: member.node.store,
                    files: scan.shares.get(&node).cloned().unwrap_or_default(),
                    threads: self.members.threads(),
                };
                Scan {
                    schema: Arc::clone(&scan.access.schema),
                    filter: scan.access.filter.clone(),
                    part,
                }
                .into_plan()
            });
            let original = PlacedScan {
                urls: members().map(|(_, member)| member.node.url.clone()).collect(),
                ..scan.clone()
            };
            Ok(Arc::new(DistributedLeafExec::try_new(
                original.replacing(plan),
                variants.collect::<Result<Vec<_>, _>>()?,
            )?))
        })
    }
}

/// Replaces each scan of the stage that is being built.
fn map_scans(
    plan: Plan,
    replace: impl Fn(&PlacedScan, &Plan) -> datafusion::common::Result<Plan>,
) -> Result<Plan> {
    use datafusion::common::tree_node::TreeNodeRecursion::Jump;
    let mapped = plan.transform_down(|plan| match operator::<PlacedScan>(&plan) {
        Some(scan) => Ok(Transformed::new(replace(scan, &plan)?, true, Jump)),
        None if plan.is_network_boundary() => Ok(Transformed::new(plan, false, Jump)),
        None => Ok(Transformed::no(plan)),
    });
    Ok(mapped?.data)
}
