//! EXPLAIN: a tree of steps in plain words, and then the query's totals.

mod expr;
mod step;

use std::time::Duration;

use bytesize::ByteSize;
use datafusion::physical_expr::expressions::lit;
use datafusion::physical_expr::{conjunction_opt, split_conjunction};
use datafusion_distributed::NetworkBoundaryExt;
use itertools::Itertools;
use wingmate_flight_proto::ticket::{ScanReport, TaskReport};

use crate::place::{Distributed, Exchange, PlacedScan, Plan};
use crate::plan::Access;

/// More partitions than this are counted, not named.
const MAX_NAMED_CELLS: usize = 40;

/// What running the query showed.
pub struct Analysis {
    /// Each task's stage and report.
    pub reports: Vec<(usize, TaskReport)>,
    pub frontend_memory: u64,
    pub planning: Duration,
    pub running: Duration,
}

pub fn explain(query: &Distributed, analysis: Option<&Analysis>) -> Vec<String> {
    let mut printer = Printer { query, analysis, lines: vec!["On the frontend".to_owned()] };
    printer.print_all(vec![&query.plan], "");
    let mut lines = printer.lines;
    for scan in query.scans.iter().filter(|scan| scan.files.is_empty()) {
        lines.push(format!("Nothing to read in {}: {}", source(scan), kept_cells(scan)));
    }
    lines.push(String::new());
    lines.extend(
        analysis.map(|analysis| format!("planning took {}", milliseconds(analysis.planning))),
    );

    let read_by_frontend = query.frontend_stages();
    let count = |exchange| query.stages.iter().filter(|stage| stage.exchange == exchange).count();
    let cells = |of: fn(&Access) -> usize| query.scans.iter().map(|scan| of(scan)).sum::<usize>();
    lines.extend([
        format!(
            "partitions: {} of {}",
            cells(|scan| scan.cells.len()),
            cells(|scan| scan.relation.cells())
        ),
        format!(
            "tickets: {}",
            read_by_frontend.iter().map(|&stage| query.stages[stage].tasks).sum::<usize>()
        ),
        format!("shuffles: {}", count(Exchange::Shuffle)),
        format!("broadcasts: {}", count(Exchange::Broadcast)),
    ]);
    if let Some(Analysis { reports, frontend_memory, planning, running }) = analysis {
        let rows: u64 = reports
            .iter()
            .filter(|(stage, _)| read_by_frontend.contains(stage))
            .map(|(_, report)| report.rows)
            .sum();
        let memory =
            frontend_memory + reports.iter().map(|(_, report)| report.peak_memory).sum::<u64>();
        lines.extend([
            format!("rows to frontend: {rows}"),
            format!("peak memory: {}", bytes(memory)),
            format!("time: {}", milliseconds(*planning + *running)),
        ]);
    }
    lines
}

struct Printer<'a> {
    query: &'a Distributed,
    analysis: Option<&'a Analysis>,
    lines: Vec<String>,
}

impl Printer<'_> {
    fn print_all(&mut self, plans: Vec<&Plan>, indent: &str) {
        for (position, plan) in plans.iter().enumerate() {
            let (branch, below) =
                if position + 1 == plans.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            self.print(plan, &format!("{indent}{branch}"), &format!("{indent}{below}"));
        }
    }

    fn print(&mut self, plan: &Plan, first: &str, indent: &str) {
        let scan = PlacedScan::of(plan);
        let lines = match (plan.as_network_boundary(), scan) {
            (Some(boundary), _) => self.stage(boundary.input_stage().num(), plan),
            (_, Some(scan)) => self.scan(scan),
            _ => Vec::from_iter(step::describe(plan)),
        };
        let Some((title, details)) = lines.split_first() else {
            return self.print(plan.children()[0], first, indent);
        };
        self.lines.push(format!("{first}{title}"));
        let rail = if plan.children().is_empty() { "   " } else { "│  " };
        self.lines.extend(details.iter().map(|detail| format!("{indent}{rail}{detail}")));
        self.print_all(plan.children(), indent);
    }

    fn stage(&self, number: usize, boundary: &Plan) -> Vec<String> {
        let stage = &self.query.stages[number];
        let exchange = match stage.exchange {
            Exchange::Gather => "Gather".to_owned(),
            Exchange::Shuffle => format!("Shuffle by {}", step::shuffle_keys(boundary)),
            Exchange::Broadcast => "Broadcast".to_owned(),
        };
        let mut lines = vec![format!(
            "{exchange} from stage {}, on {}",
            number + 1,
            counted(stage.tasks, "datanode")
        )];
        lines.extend((!stage.reason.is_empty()).then(|| format!("because {}", stage.reason)));
        let reports = Vec::from_iter(
            self.reports().filter(|(stage, _)| *stage == number).map(|(_, report)| report),
        );
        if let Some(longest) =
            reports.iter().map(|report| Duration::from_nanos(report.nanoseconds)).max()
        {
            let (rows, sent) = reports
                .iter()
                .fold((0, 0), |(rows, sent), report| (rows + report.rows, sent + report.bytes));
            lines.push(format!(
                "sent {} ({}) in {}",
                counted(rows as usize, "row"),
                bytes(sent),
                milliseconds(longest)
            ));
        }
        lines
    }

    fn scan(&self, scan: &PlacedScan) -> Vec<String> {
        let access = &scan.access;
        let name = |column: usize| access.schema.field(column).name();
        let mut lines = vec![format!(
            "Scan {}: {}, {}",
            source(access),
            kept_cells(access),
            counted(access.files.len(), "file")
        )];
        lines.extend((!access.output.is_empty()).then(|| {
            format!("columns: {}", access.output.iter().map(|&column| name(column)).join(", "))
        }));
        let tests = access.filter.iter().flat_map(split_conjunction);
        let filter = conjunction_opt(tests.filter(|test| *test != &lit(true)).cloned());
        lines.extend(filter.map(|filter| format!("filter: {}", expr::sql(&filter))));
        lines.extend(scan.key_filters.iter().map(|filter| {
            format!("join filter: {} is among the build side's keys", name(filter.column))
        }));
        let reports = Vec::from_iter(
            self.reports()
                .flat_map(|(_, report)| &report.scans)
                .filter(|report| report.id == scan.id),
        );
        let total =
            |count: fn(&ScanReport) -> u64| reports.iter().map(|report| count(report)).sum::<u64>();
        if !reports.is_empty() {
            lines.push(format!(
                "rows read: {}, removed by filter: {}, removed by join filter: {}, segments pruned: {}",
                total(|report| report.rows_read),
                total(|report| report.removed_by_filter),
                total(|report| report.removed_by_joins),
                total(|report| report.segments_pruned),
            ));
        }
        lines
    }

    fn reports(&self) -> impl Iterator<Item = &(usize, TaskReport)> {
        self.analysis.into_iter().flat_map(|analysis| &analysis.reports)
    }
}

fn source(access: &Access) -> String {
    let table = &access.table.definition.name;
    access.index.as_ref().map_or_else(|| table.clone(), |index| format!("index {index} of {table}"))
}

fn kept_cells(access: &Access) -> String {
    let layout = &access.relation.layout;
    let folder = |cell| {
        let file = access.files.iter().find(|file| file.cell == cell)?.mounted()?;
        Some(file.folder().split('/').filter(|folder| folder.contains('=')).join("/"))
            .filter(|name| !name.is_empty())
    };
    let mut names = access
        .cells
        .iter()
        .take(MAX_NAMED_CELLS)
        .filter_map(|&cell| layout.cell_name(cell).or_else(|| folder(cell)))
        .join(", ");
    if access.cells.len() > MAX_NAMED_CELLS {
        names += &format!(" and {} more", access.cells.len() - MAX_NAMED_CELLS);
    }
    match access.cells.len() {
        0 => "no partition kept".to_owned(),
        _ if layout.replicated => "replicated".to_owned(),
        _ if names.is_empty() => "not partitioned".to_owned(),
        1 => format!("partition {names}"),
        _ => format!("partitions {names}"),
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn bytes(count: u64) -> String {
    format!("{:.0}", ByteSize(count).display().iec())
}

fn milliseconds(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}
