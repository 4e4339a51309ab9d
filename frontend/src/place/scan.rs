//! Assigns a scan's files to the datanodes that hold them.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion_distributed::{DistributedLeafExec, NetworkBoundaryExt};
use url::Url;
use wingmate_flight_proto::Result;
use wingmate_flight_proto::file::FileRef;
use wingmate_flight_proto::plan::{KeyFilter, Node, Operator, Scan, ScanPart, operator};

use super::keys::{Keys, Scheme};
use super::{Placed, Placer, Plan, Site};
use crate::catalog::DataFile;
use crate::plan::Access;

#[derive(Clone, Debug)]
pub struct PlacedScan {
    /// Its position among the query's scans.
    pub id: usize,
    pub access: Arc<Access>,
    pub key_filters: Vec<KeyFilter>,
    /// The files that each member reads.
    shares: BTreeMap<usize, Vec<FileRef>>,
    /// Once its stage is complete: the datanode of each of the stage's tasks.
    pub urls: Vec<Url>,
}

impl Operator for PlacedScan {
    const NAME: &str = "PlacedScan";
}

impl PlacedScan {
    /// This scan in the place of `plan`.
    pub(super) fn replacing(self, plan: &Plan) -> Plan {
        Node::plan(
            self,
            Vec::new(),
            plan.schema(),
            plan.properties().partitioning.partition_count(),
        )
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
        let mut shares = BTreeMap::<usize, Vec<FileRef>>::new();
        let everywhere = |file: &Arc<DataFile>| {
            members.nodes.iter().all(|node| file.stores.contains(&node.welcome.store))
        };
        let site = if layout.replicated
            && !members.nodes.is_empty()
            && access.files.iter().all(everywhere)
        {
            shares.extend(
                (0..members.nodes.len())
                    .map(|node| (node, access.files.iter().map(|file| file.info.file).collect())),
            );
            Site::Copies
        } else {
            for file in &access.files {
                // All of a cell's files go to one node, and so do those of tables laid out alike.
                let node = match layout.homes.get(file.cell as usize) {
                    Some(&home) => members.serving(&[home], file.cell.into()),
                    None => members.serving(&file.stores, file.info.file.id.as_u64_pair().1),
                };
                let node = node.ok_or_else(|| {
                    members.unreachable(
                        &layout.describe_cell(file.cell, &access.table.definition.name),
                    )
                })?;
                shares.entry(node).or_default().push(file.info.file);
            }
            let outputs = layout.key_columns().map(|id| {
                access.output.iter().position(|&column| Some(column) == access.position(id))
            });
            let keys = Keys::new(outputs, Scheme::Cells(Arc::clone(layout)))
                .filter(|_| !layout.homes.is_empty());
            Site::Split { nodes: shares.keys().copied().collect(), keys: Vec::from_iter(keys) }
        };
        let scan = PlacedScan {
            id,
            access: Arc::clone(access),
            key_filters: Vec::new(),
            shares,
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
            scan.shares.retain(|&holder, _| holder == node);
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
                    column_ids: scan.access.column_ids.clone(),
                    output: scan.access.output.clone(),
                    key_filters: scan.key_filters.clone(),
                    store: member.welcome.store,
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
                urls: members().map(|(_, member)| member.url.clone()).collect(),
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
