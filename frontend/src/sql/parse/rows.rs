//! INSERT, UPDATE and DELETE, from the library's syntax tree.

use datafusion::sql::sqlparser::ast::{
    self, Assignment, AssignmentTarget, ConflictTarget, Expr, FromTable, Ident, OnConflictAction,
    OnInsert, TableFactor, TableObject, TableWithJoins, UpdateTableFromKind,
};
use wingmate_flight_proto::{Result, bail};

use super::translated;
use crate::sql::{Insert, Modify, OnConflict, Statement, normalize, unqualified};

fn refuse(statement: &str, clauses: &[(&str, bool)]) -> Result<()> {
    match clauses.iter().find(|(_, present)| *present) {
        Some((clause, _)) => bail!(Unsupported, "{statement} with {clause} is not supported"),
        None => Ok(()),
    }
}

pub fn insert(insert: ast::Insert) -> Result<Statement> {
    let replaces = insert.or.is_some() || insert.ignore || insert.overwrite || insert.replace_into;
    let settings = insert.settings.is_some() || insert.format_clause.is_some();
    refuse(
        "INSERT",
        &[
            ("RETURNING", insert.returning.is_some() || insert.output.is_some()),
            ("OR, IGNORE or OVERWRITE", replaces),
            ("PARTITION", insert.partitioned.is_some()),
            ("SET, SETTINGS or FORMAT", settings || !insert.assignments.is_empty()),
            ("an alias or a priority", insert.insert_alias.is_some() || insert.priority.is_some()),
        ],
    )?;
    let (TableObject::TableName(table), Some(source)) = (&insert.table, insert.source) else {
        bail!(Unsupported, "INSERT is supported only into a table, from VALUES or a query");
    };
    let table = unqualified(table)?;
    let (conflict_columns, on_conflict) = match insert.on {
        None => (Vec::new(), OnConflict::Fail),
        Some(OnInsert::OnConflict(ast::OnConflict { conflict_target, action })) => {
            let columns = match conflict_target {
                Some(ConflictTarget::Columns(columns)) => columns.iter().map(normalize).collect(),
                Some(_) => {
                    bail!(Unsupported, "ON CONSTRAINT is not supported; name the key's columns")
                }
                None => Vec::new(),
            };
            let action = match action {
                OnConflictAction::DoNothing => OnConflict::Skip,
                OnConflictAction::DoUpdate(update) => OnConflict::Update(Box::new(Modify {
                    alias: Ident::with_quote('"', &table),
                    table: table.clone(),
                    assignments: assignments(update.assignments)?,
                    others: Vec::new(),
                    condition: update.selection,
                })),
            };
            (columns, action)
        }
        Some(_) => bail!(Unsupported, "ON DUPLICATE KEY is not supported; write ON CONFLICT"),
    };
    let columns = insert.columns.iter().map(unqualified).collect::<Result<_>>()?;
    Ok(Statement::Insert(Insert {
        table,
        columns,
        source: translated(source)?,
        conflict_columns,
        on_conflict,
    }))
}

pub fn update(update: ast::Update) -> Result<Statement> {
    refuse(
        "UPDATE",
        &[
            ("RETURNING", update.returning.is_some() || update.output.is_some()),
            (
                "ORDER BY, LIMIT or OR",
                update.limit.is_some() || update.or.is_some() || !update.order_by.is_empty(),
            ),
        ],
    )?;
    let others = match update.from {
        Some(UpdateTableFromKind::AfterSet(tables) | UpdateTableFromKind::BeforeSet(tables)) => {
            tables
        }
        None => Vec::new(),
    };
    modify(&[update.table], assignments(update.assignments)?, others, update.selection)
}

pub fn delete(delete: ast::Delete) -> Result<Statement> {
    refuse(
        "DELETE",
        &[
            ("RETURNING", delete.returning.is_some() || delete.output.is_some()),
            ("ORDER BY or LIMIT", delete.limit.is_some() || !delete.order_by.is_empty()),
            ("a table before FROM", !delete.tables.is_empty()),
        ],
    )?;
    let (FromTable::WithFromKeyword(tables) | FromTable::WithoutKeyword(tables)) = delete.from;
    modify(&tables, Vec::new(), delete.using.unwrap_or_default(), delete.selection)
}

fn modify(
    targets: &[TableWithJoins],
    assignments: Vec<(String, Expr)>,
    others: Vec<TableWithJoins>,
    condition: Option<Expr>,
) -> Result<Statement> {
    if let [target @ TableWithJoins { relation: TableFactor::Table { name, alias, .. }, .. }] =
        targets
    {
        // Anything more, such as a join or a PARTITION clause, shows in the text.
        let alias = alias.as_ref().filter(|alias| alias.columns.is_empty());
        if target.to_string() == alias.map_or(name.to_string(), |alias| format!("{name} {alias}")) {
            let table = unqualified(name)?;
            let alias =
                alias.map_or_else(|| Ident::with_quote('"', &table), |alias| alias.name.clone());
            return Ok(Statement::Modify(Box::new(Modify {
                table,
                alias,
                assignments,
                others,
                condition,
            })));
        }
    }
    bail!(Unsupported, "UPDATE and DELETE change one plain table; name others after FROM or USING")
}

fn assignments(assignments: Vec<Assignment>) -> Result<Vec<(String, Expr)>> {
    let mut pairs = Vec::new();
    for Assignment { target, value } in assignments {
        let (columns, values) = match (target, value) {
            (AssignmentTarget::ColumnName(column), value) => (vec![column], vec![value]),
            (AssignmentTarget::Tuple(columns), Expr::Tuple(values))
                if columns.len() == values.len() =>
            {
                (columns, values)
            }
            (target, _) => {
                bail!(Unsupported, "SET {target} needs a list with a value for each column")
            }
        };
        for (column, value) in columns.into_iter().zip(values) {
            let [part] = &column.0[..] else {
                bail!(Invalid, "SET names a column without its table, not {column}")
            };
            pairs.push((part.as_ident().map(normalize).unwrap_or_default(), value));
        }
    }
    Ok(pairs)
}
