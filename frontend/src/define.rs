//! Checks CREATE TABLE and CREATE INDEX, and makes the catalog's entries of them.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use datafusion::sql::sqlparser::ast::{ColumnDef, ColumnOption, Expr};
use itertools::Itertools;
use uuid::Uuid;
use wingmate_flight_proto::file::{ColumnId, StoreId};
use wingmate_flight_proto::value::{Value, is_ordered};
use wingmate_flight_proto::{Result, bail, error};

use crate::catalog::{Column, Definition, Layout, Partition, Ranges, Shards, Snapshot, Table};
use crate::sql::{Binder, CreateIndex, CreateTable, max_chars, normalize};
use crate::write::{Digits, fit, plain_type};

const MAX_CELLS: usize = 100_000;
const MAX_COLUMNS: usize = 10_000;

/// A table with the columns of ingested rows, and no layout.
pub fn table_like(name: &str, schema: &Schema) -> Result<(Definition, Layout)> {
    let columns = schema.fields().iter().zip(1..).map(|(field, id)| {
        // A column of nothing but NULL says nothing of its type; text takes any value later.
        let data_type = if field.data_type().is_null() {
            DataType::Utf8
        } else {
            plain_type(field.data_type())
        };
        Column {
            id,
            name: field.name().clone(),
            data_type,
            nullable: true,
            default: None,
            max_chars: None,
        }
    });
    let definition = Definition {
        name: name.to_owned(),
        columns: columns.collect(),
        primary_key: Vec::new(),
        replicas: None,
    };
    let layout = bare_layout(&definition)?;
    Ok((definition, layout))
}

pub fn table(
    binder: &Binder,
    create: &CreateTable,
    stores: impl FnOnce() -> Result<Vec<StoreId>>,
) -> Result<(Definition, Layout)> {
    let mut primary_keys = create.primary_keys.clone();
    let columns = create
        .columns
        .iter()
        .zip(1..)
        .map(|(column, id)| self::column(binder, column, id, &mut primary_keys));
    let columns = columns.collect::<Result<_>>()?;
    let mut definition = Definition {
        name: create.name.clone(),
        columns,
        primary_key: Vec::new(),
        replicas: create.replicas,
    };
    let mut layout = bare_layout(&definition)?;
    if primary_keys.len() > 1 {
        bail!(Invalid, "table {:?} has more than one PRIMARY KEY", create.name);
    }
    definition.primary_key =
        key_columns(&definition, primary_keys.iter().flatten(), "PRIMARY KEY")?;
    definition
        .columns
        .iter_mut()
        .for_each(|column| column.nullable &= !definition.primary_key.contains(&column.id));

    if !create.range_columns.is_empty() {
        let columns = key_columns(&definition, &create.range_columns, "PARTITION BY")?;
        let partitions = create.partitions.iter().map(|(name, bound)| {
            if bound.len() != columns.len() && bound[..] != [None] {
                bail!(
                    Invalid,
                    "partition {name} has {} values for {} range columns",
                    bound.len(),
                    columns.len()
                );
            }
            let below = key(binder, &definition, &columns, bound, Value::Highest)
                .map_err(|error| error.context(format!("partition {name}")))?;
            Ok(Partition { name: name.clone(), below })
        });
        layout.ranges = Some(ranges(columns.clone(), partitions.collect::<Result<_>>()?)?);
    }
    if let Some((names, count)) = &create.clustered {
        let columns = if names.is_empty() {
            definition.primary_key.clone()
        } else {
            key_columns(&definition, names, "CLUSTERED BY")?
        };
        if columns.is_empty() {
            bail!(Invalid, "CLUSTERED INTO needs BY (columns) or a PRIMARY KEY to route rows by");
        }
        let count = u32::try_from(*count).ok().filter(|&count| count > 0);
        layout.shards = Some(Shards {
            columns,
            count: count.ok_or_else(|| {
                error!(Invalid, "the number of shards must be from 1 to {MAX_CELLS}")
            })?,
        });
    }
    layout.replicated = create.replicated;
    if layout.replicated && layout.key_columns().next().is_some() {
        bail!(
            Invalid,
            "a REPLICATED table is whole on every datanode, so it has no partitions or shards"
        );
    }
    layout.sort = match &layout.ranges {
        Some(ranges) if create.order_by.is_empty() => {
            ranges.columns.iter().map(|&id| (id, false)).collect()
        }
        _ => sort_keys(&definition, &create.order_by, "ORDER BY")?,
    };
    Ok((definition, with_homes(layout, &binder.snapshot, stores)?))
}

pub fn index(
    binder: &Binder,
    create: &CreateIndex,
    table: &Table,
    stores: impl FnOnce() -> Result<Vec<StoreId>>,
) -> Result<Layout> {
    let sort = sort_keys(&table.definition, &create.columns, "an index")?;
    let columns = Vec::from_iter(sort.iter().map(|&(id, _)| id));
    let mut layout = Layout {
        id: Uuid::new_v4(),
        table: table.rows.layout.id,
        columns: columns.clone(),
        ..Layout::default()
    };
    if let Some(longest) = create.splits.iter().map(Vec::len).max() {
        let range_columns = columns.get(..longest).ok_or_else(|| {
            error!(Invalid, "SPLIT AT has more values than index {:?} has columns", create.name)
        })?;
        let split = |values: &Vec<Expr>| {
            key(
                binder,
                &table.definition,
                range_columns,
                &Vec::from_iter(values.iter().cloned().map(Some)),
                Value::Null,
            )
        };
        let mut bounds: Vec<_> = create
            .splits
            .iter()
            .map(split)
            .collect::<Result<_>>()
            .map_err(|error| error.context("SPLIT AT"))?;
        // The splits of a descending index may be written in its order.
        if sort[0].1 && bounds.first() > bounds.last() {
            bounds.reverse();
        }
        if !bounds.is_sorted_by(|lower, upper| lower < upper) {
            let splits =
                create.splits.iter().map(|values| format!("({})", values.iter().join(", ")));
            bail!(Invalid, "the values of SPLIT AT are out of order: {}", splits.format(", "));
        }
        bounds.push(vec![Value::Highest; longest]);
        let partitions = bounds
            .into_iter()
            .enumerate()
            .map(|(number, below)| Partition { name: format!("p{number}"), below });
        layout.ranges = Some(Ranges::new(range_columns.to_vec(), partitions.collect()));
    }
    with_homes(Layout { sort, ..layout }, &binder.snapshot, stores)
}

fn column(
    binder: &Binder,
    declared: &ColumnDef,
    id: ColumnId,
    primary_keys: &mut Vec<Vec<String>>,
) -> Result<Column> {
    let max_chars = max_chars(&declared.data_type);
    let data_type = plain_type(&binder.data_type(declared)?);
    let mut column = Column {
        id,
        name: normalize(&declared.name),
        data_type,
        nullable: true,
        default: None,
        max_chars,
    };
    let is = |wanted: fn(&ColumnOption) -> bool| {
        declared.options.iter().filter(|option| wanted(&option.option)).count()
    };
    if is(|option| matches!(option, ColumnOption::Null | ColumnOption::NotNull)) > 1
        || is(|option| matches!(option, ColumnOption::Default(_))) > 1
    {
        bail!(
            Invalid,
            "column {:?} has more than one NULL, NOT NULL or DEFAULT clause",
            column.name
        );
    }
    for option in &declared.options {
        match &option.option {
            ColumnOption::Null => {}
            ColumnOption::NotNull => column.nullable = false,
            ColumnOption::PrimaryKey(key) if key.characteristics.is_none() => {
                primary_keys.push(vec![column.name.clone()])
            }
            ColumnOption::Default(expr) => column.default = Some(expr.to_string()),
            other => bail!(Unsupported, "column {:?}: {other} is not supported", column.name),
        }
    }
    if column.default.is_some() {
        let tried = binder
            .constant(column.default_expr()?)
            .and_then(|value| fit(&value.to_array()?, &column, Digits::Round));
        tried.map_err(|error| error.context(format!("the DEFAULT of column {:?}", column.name)))?;
    }
    Ok(column)
}

fn bare_layout(definition: &Definition) -> Result<Layout> {
    if !(1..=MAX_COLUMNS).contains(&definition.columns.len()) {
        bail!(Invalid, "table {:?} must have from 1 to {MAX_COLUMNS} columns", definition.name);
    }
    if let Some(name) = definition.columns.iter().map(|column| &column.name).duplicates().next() {
        bail!(Invalid, "table {:?} has two columns named {name:?}", definition.name);
    }
    let id = Uuid::new_v4();
    Ok(Layout {
        id,
        table: id,
        columns: definition.columns.iter().map(|column| column.id).collect(),
        ..Layout::default()
    })
}

fn key_columns<'a>(
    definition: &Definition,
    names: impl IntoIterator<Item = &'a String>,
    clause: &str,
) -> Result<Vec<ColumnId>> {
    let mut ids = Vec::new();
    for name in names {
        let column = definition.column_named(name)?;
        if ids.contains(&column.id) {
            bail!(Invalid, "column {name:?} is named twice in {clause}");
        }
        if !is_ordered(&column.data_type) {
            bail!(
                Invalid,
                "column {name:?} has type {}, which cannot be used in {clause}",
                column.data_type
            );
        }
        ids.push(column.id);
    }
    Ok(ids)
}

fn sort_keys(
    definition: &Definition,
    keys: &[(String, bool)],
    clause: &str,
) -> Result<Vec<(ColumnId, bool)>> {
    let ids = key_columns(definition, keys.iter().map(|(name, _)| name), clause)?;
    Ok(ids.into_iter().zip(keys.iter().map(|&(_, descending)| descending)).collect())
}

/// A bound's values, up to its first MAXVALUE, and then `padding`.
fn key(
    binder: &Binder,
    definition: &Definition,
    columns: &[ColumnId],
    values: &[Option<Expr>],
    padding: Value,
) -> Result<Vec<Value>> {
    let mut key = Vec::new();
    for (expr, &id) in values.iter().map_while(Option::as_ref).zip(columns) {
        let column = Column { nullable: true, max_chars: None, ..definition.column(id).clone() };
        let value =
            Value::at(&fit(&binder.constant(expr.clone())?.to_array()?, &column, Digits::Keep)?, 0);
        key.push(
            value
                .filter(|value| *value != Value::Null)
                .ok_or_else(|| error!(Invalid, "a bound cannot be NULL"))?,
        );
    }
    key.resize(columns.len(), padding);
    Ok(key)
}

fn ranges(columns: Vec<ColumnId>, partitions: Vec<Partition>) -> Result<Ranges> {
    if let Some(name) = partitions.iter().map(|partition| &partition.name).duplicates().next() {
        bail!(Invalid, "two partitions are named {name}");
    }
    if let Some((lower, upper)) =
        partitions.iter().tuple_windows().find(|(lower, upper)| lower.below >= upper.below)
    {
        bail!(
            Invalid,
            "bounds are out of order: that of partition {} must be above that of {}",
            upper.name,
            lower.name
        );
    }
    Ok(Ranges::new(columns, partitions))
}

/// Deals the cells out to the stores in turn. A layout that divides like an existing one takes its
/// stores instead, so that joins between them need no shuffle.
fn with_homes(
    mut layout: Layout,
    snapshot: &Snapshot,
    stores: impl FnOnce() -> Result<Vec<StoreId>>,
) -> Result<Layout> {
    if layout.key_columns().next().is_none() {
        return Ok(layout);
    }
    if layout.cells() > MAX_CELLS {
        bail!(
            Invalid,
            "{} partitions times shards are too many; the limit is {MAX_CELLS}",
            layout.cells()
        );
    }
    let mut stores = stores()?;
    let relations =
        snapshot.tables.values().flat_map(|table| table.indexes.values().chain([&table.rows]));
    let existing: Vec<&Arc<Layout>> = relations.map(|relation| &relation.layout).collect();
    let reachable = |other: &Layout| {
        !other.homes.is_empty() && other.homes.iter().all(|home| stores.contains(home))
    };
    layout.homes =
        match existing.iter().find(|other| other.divides_like(&layout) && reachable(other)) {
            Some(alike) => alike.homes.clone(),
            None => {
                let cells = existing.iter().flat_map(|other| &other.homes).counts();
                stores.sort_by_key(|store| cells.get(store).copied());
                stores.into_iter().cycle().take(layout.cells()).collect()
            }
        };
    Ok(layout)
}
