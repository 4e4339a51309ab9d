//! DataFusion refuses two expressions with one name, as in `SELECT a, a`, which SQL allows.

use std::collections::HashSet;
use std::future::ready;
use std::ops::ControlFlow::{self, Continue};

use datafusion::common::{DataFusionError, Result, SchemaError};
use datafusion::sql::sqlparser::ast::*;
use futures::FutureExt;

use super::{call, normalize};

/// Follows the name of a result column that repeats an earlier one's, until the result is sent.
const REPEAT_MARK: char = '\u{1}';
/// The function that gives a cast a name of its own; see [`disambiguated`].
const NAMED_CAST: &str = "cast_as";

/// Plans the query as it is written and, if names clash, once more with names of their own.
pub async fn avoiding<T, F>(query: &Query, plan: impl Fn(Query) -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    match plan(query.clone()).await {
        Err(error) if is_name_clash(&error) => {}
        planned => return planned,
    }
    plan(disambiguated(query)).await
}

/// As [`avoiding`], for planning that never waits.
pub fn avoiding_now<T>(query: &Query, plan: impl Fn(Query) -> Result<T>) -> Result<T> {
    avoiding(query, |query| ready(plan(query))).now_or_never().expect("each attempt is ready")
}

fn is_name_clash(error: &DataFusionError) -> bool {
    match error.find_root() {
        DataFusionError::SchemaError(error, _) => {
            !matches!(**error, SchemaError::FieldNotFound { .. })
        }
        DataFusionError::Plan(message) => message.contains("unique expression names"),
        _ => false,
    }
}

/// Marks repeated result columns, and gives casts, which DataFusion leaves out of names, a name of
/// their own.
fn disambiguated(query: &Query) -> Query {
    let mut query = query.clone();
    let _ = VisitMut::visit(&mut query, &mut Disambiguate);
    query
}

/// A result column's name as the user wrote it.
pub fn result_name(name: &str) -> &str {
    name.split_once(REPEAT_MARK).map_or(name, |(name, _)| name)
}

pub fn name_cast(expr: &mut Expr) {
    if let Expr::Nested(inner) = expr {
        name_cast(inner);
    } else if let Expr::Cast { kind, data_type, .. } = expr {
        let name = format!("{}{data_type}", if *kind == CastKind::TryCast { "TRY " } else { "" });
        *expr = call(NAMED_CAST, [expr.clone(), Expr::value(Value::SingleQuotedString(name))]);
    }
}

struct Disambiguate;

impl VisitorMut for Disambiguate {
    type Break = ();

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        let wildcards = Vec::from_iter(select.projection.iter().filter_map(|item| match item {
            SelectItem::Wildcard(_) => Some(None),
            SelectItem::QualifiedWildcard(
                SelectItemQualifiedWildcardKind::ObjectName(table),
                _,
            ) => Some(table.0.last()?.as_ident().map(normalize)),
            _ => None,
        }));
        let expanded = |table: Option<&Ident>| {
            wildcards
                .iter()
                .any(|of| of.is_none() || table.is_none() || *of == table.map(normalize))
        };
        let (mut names, mut exprs) = (HashSet::new(), HashSet::new());
        for (position, item) in select.projection.iter_mut().enumerate() {
            let (expr, name, repeated) = match &*item {
                SelectItem::ExprWithAlias { expr, alias } => (expr, normalize(alias), false),
                SelectItem::UnnamedExpr(expr @ Expr::Identifier(name)) => {
                    (expr, normalize(name), expanded(None))
                }
                SelectItem::UnnamedExpr(expr @ Expr::CompoundIdentifier(parts)) => {
                    (expr, normalize(&parts[parts.len() - 1]), expanded(parts.get(parts.len() - 2)))
                }
                SelectItem::UnnamedExpr(expr) => {
                    (expr, expr.to_string(), !exprs.insert(expr.to_string().to_lowercase()))
                }
                _ => continue,
            };
            if !names.insert(name.clone()) || repeated {
                *item = SelectItem::ExprWithAlias {
                    expr: expr.clone(),
                    alias: Ident::with_quote('"', format!("{name}{REPEAT_MARK}{position}")),
                };
            }
        }
        Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        name_cast(expr);
        Continue(())
    }
}
