//! The types that a statement's parameters should have, for clients that ask before they bind.

use std::ops::ControlFlow;

use arrow::datatypes::DataType;
use datafusion::sql::sqlparser::ast::{self, Expr, LimitClause, Query, SetExpr, Value};
use wingmate_flight_proto::column::Column;
use wingmate_flight_proto::write::plain_type;

use super::{Binder, OnConflict, Parsed, Statement};
use crate::write::{inserted_columns, selection};

/// `None` where the statement does not tell. A value of any type may still be bound.
pub fn parameter_types(binder: &Binder, parsed: &Parsed) -> Vec<Option<DataType>> {
    let mut types = Types(vec![None; parsed.parameters]);
    types.of_statement(binder, &parsed.statement);
    types.0
}

/// The position of the parameter that an expression is.
pub fn parameter_position(expr: &Expr) -> Option<usize> {
    match expr {
        Expr::Identifier(name) if name.quote_style.is_none() => variable_position(&name.value),
        _ => None,
    }
}

/// The position of the parameter that became the variable `@n`.
pub fn variable_position(name: &str) -> Option<usize> {
    name.strip_prefix('@')?.parse::<usize>().ok()?.checked_sub(1)
}

struct Types(Vec<Option<DataType>>);

impl Types {
    fn of_statement(&mut self, binder: &Binder, statement: &Statement) -> Option<()> {
        let table = |name| binder.snapshot().table(name).ok();
        match statement {
            Statement::Query(query) | Statement::Explain { query, .. } => {
                self.of_query(binder, query)
            }
            Statement::Modify(modify) => {
                let definition = &table(&modify.table)?.definition;
                self.of_query(binder, &selection(modify, &modify.table, Vec::new()).ok()?);
                self.assigned(&modify.assignments, |name| definition.column_named(name).ok())
            }
            Statement::Insert(insert) => {
                let definition = &table(&insert.table)?.definition;
                if let OnConflict::Update(modify) = &insert.on_conflict {
                    self.assigned(&modify.assignments, |name| definition.column_named(name).ok());
                }
                let SetExpr::Values(values) = &*insert.source.body else {
                    return self.of_query(binder, &insert.source);
                };
                for row in &values.rows {
                    let columns =
                        inserted_columns(definition, &insert.columns, row.content.len()).ok()?;
                    for (value, column) in row.content.iter().zip(columns) {
                        self.set(parameter_position(value), &column.data_type);
                    }
                }
                Some(())
            }
            _ => None,
        }
    }

    fn assigned<'a>(
        &mut self,
        pairs: &[(String, Expr)],
        column: impl Fn(&str) -> Option<&'a Column>,
    ) -> Option<()> {
        for (name, value) in pairs {
            let data_type = &column(name)?.data_type;
            match value {
                Expr::BinaryOp { right, .. } if data_type.is_numeric() => {
                    self.set(parameter_position(right), data_type)
                }
                value => self.set(parameter_position(value), data_type),
            }
        }
        Some(())
    }

    /// DataFusion infers the types of placeholders from what they are compared with.
    fn of_query(&mut self, binder: &Binder, query: &Query) -> Option<()> {
        let mut query = query.clone();
        if let Some(LimitClause::LimitOffset { limit, offset, .. }) = &query.limit_clause {
            for count in limit.iter().chain(offset.iter().map(|offset| &offset.value)) {
                self.set(parameter_position(count), &DataType::Int64);
            }
        }
        let _ = ast::visit_expressions(&query, |expr| {
            if let Expr::Cast { expr, data_type, .. } = expr
                && let Ok(data_type) = binder.data_type(data_type)
            {
                self.set(parameter_position(expr), &data_type);
            }
            ControlFlow::<()>::Continue(())
        });
        let _ = ast::visit_expressions_mut(&mut query, |expr| {
            if let Some(position) = parameter_position(expr) {
                *expr = Expr::value(Value::Placeholder(format!("${}", position + 1)));
            }
            ControlFlow::<()>::Continue(())
        });
        for (name, data_type) in binder.unanalyzed(query).ok()?.get_parameter_types().ok()? {
            if let Some(data_type) = data_type.filter(|data_type| !data_type.is_null()) {
                self.set(name[1..].parse::<usize>().ok()?.checked_sub(1), &data_type);
            }
        }
        Some(())
    }

    fn set(&mut self, position: Option<usize>, data_type: &DataType) {
        if let Some(known) = position.and_then(|position| self.0.get_mut(position)) {
            *known = Some(plain_type(data_type));
        }
    }
}
