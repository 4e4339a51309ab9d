//! UPDATE and DELETE. One query chooses the rows: it writes their new values, and notes their
//! positions. The files that held them are then written again without those.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::TableReference;
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Expr, Ident, Query, SelectItem, SetExpr,
};
use itertools::Itertools;
use wingmate_flight_proto::column::{Column, POSITION};
use wingmate_flight_proto::{Error, Result, bail};

use super::draft::Draft;
use super::keys;
use super::rows::{default_expr, is_default};
use super::stage::{Files, Spread};
use crate::catalog::{DataFile, Definition, Table};
use crate::plan;
use crate::sql::{Binder, Modify, normalize, parse_query, quoted, translate};

/// Names that no user would give: of the column of positions, and of the tables that have it.
pub const POSITION_NAME: &str = "(position of row)";
const CHANGED: &str = "(changed rows)";
const INCOMING: &str = "(incoming rows)";

pub fn with_positions(table: Table) -> Table {
    let mut definition = Definition::clone(&table.definition);
    definition
        .columns
        .push(Column { nullable: false, ..Column::new(POSITION, POSITION_NAME, DataType::UInt64) });
    Table { definition: Arc::new(definition), ..table }
}

/// The query of `values` for each row of `table` that the statement changes.
pub fn selection(modify: &Modify, table: &str, values: Vec<Expr>) -> Result<Query> {
    let mut query = *parse_query(&format!(
        "SELECT 1 FROM {} AS {}",
        quoted(table),
        quoted(&normalize(&modify.alias))
    ))?;
    if let SetExpr::Select(select) = &mut *query.body {
        let item = |(number, expr)| SelectItem::ExprWithAlias {
            expr,
            alias: Ident::new(format!("(value {number})")),
        };
        if !values.is_empty() {
            select.projection = values.into_iter().enumerate().map(item).collect();
        }
        select.from.extend_from_slice(&modify.others);
        select.selection.clone_from(&modify.condition);
    }
    translate(&mut query)?;
    Ok(query)
}

/// An error may list the columns that there are.
fn without_position(error: Error, table: &Ident) -> Error {
    let position = datafusion::common::Column::new(
        Some(TableReference::bare(normalize(table))),
        POSITION_NAME,
    );
    Error {
        message: error.message.replace(&format!(", {}", position.quoted_flat_name()), ""),
        ..error
    }
}

fn column_of(table: &Ident, name: &str) -> Expr {
    Expr::CompoundIdentifier(vec![table.clone(), Ident::with_quote('"', name)])
}

impl Draft {
    /// With `incoming` rows, this is the DO UPDATE of the rows that have their keys.
    pub(super) async fn modify(
        &mut self,
        binder: &Binder,
        modify: &Modify,
        incoming: Option<Files>,
    ) -> Result<u64> {
        let (session, table) = (self.session.clone(), self.table());
        let mut tables = vec![(table.name(), table.for_reading())];
        let (modify, files) = match incoming {
            None => (modify.clone(), table.rows.files.clone()),
            Some(incoming) => {
                let files = keys::overlapping(&table, &table.rows.files, &incoming);
                tables.push((INCOMING, table.with_files(incoming)));
                (joined_to_incoming(&table.definition, modify)?, files)
            }
        };
        tables.push((CHANGED, with_positions(table.with_files(files.clone()))));
        let mut values = new_values(&table.definition, &modify)?;
        values.push(column_of(&modify.alias, POSITION_NAME));
        let binder = binder.in_session(&session).seeing(tables);
        let planned = plan::query(&binder, &selection(&modify, CHANGED, values)?).await;
        let (rows, _) = planned.map_err(|error| without_position(error, &modify.alias))?;

        let target = match modify.assignments.is_empty() {
            true => None,
            false => Some(session.target(&table, &table.rows.layout, Spread::WhereRead).await?),
        };
        let (changed, positions) = session.sink(target, rows).await?;
        if positions.repeated && !changed.is_empty() {
            bail!(
                Invalid,
                "a row of table {:?} matches more than one row of the FROM clause",
                table.name()
            );
        }
        let (touched, rest) = session.cut(&table, &files, positions).await?;
        self.remove(&touched);
        self.add(&rest);
        if table
            .definition
            .key()
            .any(|key| modify.assignments.iter().any(|(name, _)| *name == key.name))
        {
            self.add_with_new_keys(&changed).await?;
        } else {
            self.add(&changed);
        }
        Ok(DataFile::rows(&touched) - DataFile::rows(&rest))
    }
}

/// Each column's value after an UPDATE; none for a DELETE.
fn new_values(table: &Definition, modify: &Modify) -> Result<Vec<Expr>> {
    let names = modify.assignments.iter().map(|(name, _)| name);
    if let Some(name) = names.clone().duplicates().next() {
        bail!(Invalid, "column {name:?} is set twice");
    }
    names.into_iter().try_for_each(|name| table.column_named(name).map(drop))?;
    let value =
        |column: &Column| match modify.assignments.iter().find(|(name, _)| *name == column.name) {
            Some((_, value)) if is_default(value) => default_expr(column),
            Some((_, value)) => Ok(value.clone()),
            None => Ok(column_of(&modify.alias, &column.name)),
        };
    table.columns.iter().filter(|_| !modify.assignments.is_empty()).map(value).collect()
}

/// DO UPDATE as an UPDATE with a FROM clause.
fn joined_to_incoming(table: &Definition, update: &Modify) -> Result<Modify> {
    let (mut modify, excluded) = (update.clone(), Ident::new("excluded"));
    for key in table.key() {
        let is_same = |value: &Expr| matches!(value, Expr::CompoundIdentifier(parts) if parts.last().map(normalize).as_ref() == Some(&key.name));
        if modify.assignments.iter().any(|(name, value)| *name == key.name && !is_same(value)) {
            bail!(
                Unsupported,
                "DO UPDATE cannot change column {:?}, which is part of the primary key",
                key.name
            );
        }
    }
    // A bare name is the stored row's. In a subquery it may be another table's.
    for expr in modify.assignments.iter_mut().map(|(_, value)| value).chain(&mut modify.condition) {
        if ast::visit_relations(expr, |_| ControlFlow::Break(())).is_continue() {
            let _ = ast::visit_expressions_mut(expr, |expr| {
                if let Expr::Identifier(name) = expr
                    && let Ok(column) = table.column_named(&normalize(name))
                {
                    *expr = column_of(&update.alias, &column.name);
                }
                ControlFlow::<()>::Continue(())
            });
        }
    }
    let binary =
        |left, op, right| Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) };
    let same_key = table.key().map(|key| {
        binary(
            column_of(&update.alias, &key.name),
            BinaryOperator::Eq,
            column_of(&excluded, &key.name),
        )
    });
    let conditions =
        same_key.chain(modify.condition.take().map(|condition| Expr::Nested(Box::new(condition))));
    modify.condition = conditions.reduce(|left, right| binary(left, BinaryOperator::And, right));
    if let SetExpr::Select(select) =
        *parse_query(&format!("SELECT 1 FROM {} AS {excluded}", quoted(INCOMING)))?.body
    {
        modify.others = select.from;
    }
    Ok(modify)
}
