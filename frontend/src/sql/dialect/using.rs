//! The column that a join's USING merges from both sides. DataFusion picks one side's, which after
//! an outer join is NULL in rows that come only from the other.

use std::collections::BTreeMap;
use std::ops::ControlFlow::{self, Continue};

use datafusion::sql::sqlparser::ast::*;
use wingmate_flight_proto::Error;

use super::refuse_if;
use crate::sql::{call, normalize};

/// Spells out the merged columns in the ORDER BY of `query`, other than those it selects.
pub fn spell_out_order(query: &mut Query) -> ControlFlow<Error> {
    let (SetExpr::Select(select), Some(OrderBy { kind: OrderByKind::Expressions(keys), .. })) =
        (&*query.body, &mut query.order_by)
    else {
        return Continue(());
    };
    let mut merged = Merged::of(select)?;
    for key in keys {
        if merged.after_outer_join
            && !matches!(&key.expr, Expr::Identifier(name) if selects(select, name))
        {
            VisitMut::visit(key, &mut merged)?;
        }
    }
    Continue(())
}

pub fn spell_out(select: &mut Select) -> ControlFlow<Error> {
    let mut merged = Merged::of(select)?;
    if merged.columns.is_empty() {
        return Continue(());
    }
    // After inner joins the sides are equal, and only WHERE takes the name to be ambiguous.
    if !merged.after_outer_join {
        return VisitMut::visit(&mut select.selection, &mut merged);
    }
    for item in &mut select.projection {
        if let SelectItem::UnnamedExpr(Expr::Identifier(name)) = item
            && merged.columns.contains_key(&normalize(name))
        {
            *item = SelectItem::ExprWithAlias {
                expr: Expr::Identifier(name.clone()),
                alias: name.clone(),
            };
        }
    }
    VisitMut::visit(select, &mut merged)?;
    for item in &mut select.projection {
        if let SelectItem::Wildcard(star) = item {
            let replace = star.opt_replace.get_or_insert(ReplaceSelectItem { items: Vec::new() });
            replace.items.extend(merged.columns.iter().map(|(name, column)| {
                Box::new(ReplaceSelectElement {
                    expr: column.clone(),
                    column_name: Ident::with_quote('"', name),
                    as_keyword: true,
                })
            }));
        }
    }
    Continue(())
}

fn selects(select: &Select, name: &Ident) -> bool {
    select.projection.iter().any(|item| match item {
        SelectItem::ExprWithAlias { alias: output, .. }
        | SelectItem::UnnamedExpr(Expr::Identifier(output)) => normalize(output) == normalize(name),
        _ => false,
    })
}

/// As a visitor, replaces the names of merged columns outside subqueries.
#[derive(Default)]
struct Merged {
    columns: BTreeMap<String, Expr>,
    after_outer_join: bool,
    depth: usize,
}

impl Merged {
    fn of(select: &Select) -> ControlFlow<Error, Self> {
        let has_star = select.projection.iter().any(|item| matches!(item, SelectItem::Wildcard(_)));
        let mut merged = Self::default();
        select.from.iter().try_for_each(|from| merged.add(from, has_star))?;
        Continue(merged)
    }

    fn add(&mut self, from: &TableWithJoins, has_star: bool) -> ControlFlow<Error> {
        use JoinOperator::{FullOuter, Inner, Join, Left, LeftOuter, Right, RightOuter};
        for factor in from.joins.iter().map(|join| &join.relation).chain([&from.relation]) {
            if let TableFactor::NestedJoin { table_with_joins, .. } = factor {
                self.add(table_with_joins, has_star)?;
            }
        }
        for (position, join) in from.joins.iter().enumerate() {
            let (constraint, keeps_left, keeps_right) = match &join.join_operator {
                Join(constraint) | Inner(constraint) => (constraint, false, false),
                Left(constraint) | LeftOuter(constraint) => (constraint, true, false),
                Right(constraint) | RightOuter(constraint) => (constraint, false, true),
                FullOuter(constraint) => (constraint, true, true),
                _ => continue,
            };
            let JoinConstraint::Using(names) = constraint else {
                let joins_on_merged = self.columns.values().any(is_coalesced);
                refuse_if(
                    *constraint == JoinConstraint::Natural
                        && (keeps_right || (keeps_left && has_star) || joins_on_merged),
                    "NATURAL with this outer join (name its columns with USING)",
                )?;
                continue;
            };
            self.after_outer_join |= keeps_left || keeps_right;
            for name in names.iter().filter_map(|name| name.0.last()?.as_ident()) {
                let earlier = self.columns.get(&normalize(name)).cloned();
                refuse_if(
                    earlier.as_ref().is_some_and(is_coalesced),
                    "USING a column that a RIGHT or FULL JOIN has merged (join with ON)",
                )?;
                let left = earlier
                    .or(column_of(&from.relation, name).filter(|_| position == 0))
                    .or(column_of(&join.relation, name).filter(|_| !keeps_left && !keeps_right))
                    .unwrap_or(Expr::Identifier(name.clone()));
                let column = match column_of(&join.relation, name) {
                    Some(right) if keeps_right => call("coalesce", [left, right]),
                    _ => {
                        refuse_if(keeps_right, "RIGHT or FULL JOIN USING a table with no name")?;
                        left
                    }
                };
                self.columns.insert(normalize(name), column);
            }
        }
        Continue(())
    }
}

fn is_coalesced(column: &Expr) -> bool {
    matches!(column, Expr::Function(_))
}

fn column_of(table: &TableFactor, column: &Ident) -> Option<Expr> {
    let table = match table {
        TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { alias: Some(alias), .. }
        | TableFactor::NestedJoin { alias: Some(alias), .. } => &alias.name,
        TableFactor::Table { name, args: None, .. } => name.0.last()?.as_ident()?,
        _ => return None,
    };
    Some(Expr::CompoundIdentifier(vec![table.clone(), column.clone()]))
}

impl VisitorMut for Merged {
    type Break = Error;

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
        self.depth += 1;
        Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
        self.depth -= 1;
        Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        if let (0, Expr::Identifier(name)) = (self.depth, &*expr)
            && let Some(column) = self.columns.get(&normalize(name))
        {
            *expr = column.clone();
        }
        Continue(())
    }
}
