//! Where our SQL differs from DataFusion's: rewrites the syntax that it would misread or not take,
//! and refuses the clauses that it would ignore.

mod concatenation;
mod logical_chains;
mod using;

use std::ops::ControlFlow::{self, Break, Continue};

use datafusion::sql::sqlparser::ast::*;
use wingmate_flight_proto::{Error, Result, error};

use super::name_clash::name_cast;
use super::{CATALOG, SCHEMA, call, normalize};

/// Every query and expression passes through this before it is planned.
pub fn translate(tree: &mut (impl Visit + VisitMut)) -> Result<()> {
    let is_value = |name: &Ident| normalize(name) == "value";
    let uses_value = visit_expressions(tree, |expr| match expr {
        Expr::Identifier(name) if is_value(name) => Break(()),
        Expr::CompoundIdentifier(names) if names.iter().any(is_value) => Break(()),
        _ => Continue(()),
    });
    VisitMut::visit(tree, &mut Translator { uses_value: uses_value.is_break() })
        .break_value()
        .map_or(Ok(()), Err)
}

struct Translator {
    uses_value: bool,
}

fn refuse_if(present: bool, clause: &str) -> ControlFlow<Error> {
    if present { Break(error!(Unsupported, "{clause} is not supported")) } else { Continue(()) }
}

/// Each may make the plan one level deeper, and planning takes more than linear time in that.
fn check_tables(count: usize, clause: &str) -> ControlFlow<Error> {
    const MAX_TABLES: usize = 256;
    if count > MAX_TABLES {
        Break(error!(Invalid, "a {clause} clause has more than {MAX_TABLES} tables"))
    } else {
        Continue(())
    }
}

/// Planning takes the square of such a chain's length: some seconds at this limit.
fn check_terms(expr: &Expr) -> ControlFlow<Error> {
    const MAX_TERMS: usize = 500;
    let mut terms = std::iter::successors(Some(expr), |expr| match expr {
        Expr::BinaryOp {
            left,
            op: BinaryOperator::Plus | BinaryOperator::Minus | BinaryOperator::Multiply,
            ..
        } => Some(left),
        _ => None,
    });
    match terms.nth(MAX_TERMS) {
        Some(_) => Break(error!(Invalid, "a sum or product has more than {MAX_TERMS} terms")),
        None => Continue(()),
    }
}

/// The value of a function by which tools ask where they are.
fn server_constant(call: &Function) -> Option<&'static str> {
    if !matches!(&call.args, FunctionArguments::List(list) if list.args.is_empty()) {
        return None;
    }
    match call.to_string().to_lowercase().as_str() {
        "version()" => Some(concat!("Wingmate ", env!("CARGO_PKG_VERSION"))),
        "current_schema()" => Some(SCHEMA),
        "current_database()" | "current_catalog()" => Some(CATALOG),
        _ => None,
    }
}

impl VisitorMut for Translator {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        refuse_if(
            !query.locks.is_empty() || query.for_clause.is_some(),
            "FOR UPDATE, FOR SHARE or FOR JSON",
        )?;
        refuse_if(counts_duplicates(&query.body), "INTERSECT ALL or EXCEPT ALL")?;
        check_tables(query.with.as_ref().map_or(0, |with| with.cte_tables.len()), "WITH")?;
        using::spell_out_order(query)?;
        if let Some(fetch) = query.fetch.take() {
            refuse_if(fetch.with_ties || fetch.percent, "FETCH with PERCENT or WITH TIES")?;
            let no_limit =
                LimitClause::LimitOffset { limit: None, offset: None, limit_by: Vec::new() };
            let LimitClause::LimitOffset { limit: limit @ None, .. } =
                query.limit_clause.get_or_insert(no_limit)
            else {
                return refuse_if(true, "FETCH together with LIMIT");
            };
            *limit =
                Some(fetch.quantity.unwrap_or(Expr::value(Value::Number("1".to_owned(), false))));
        }
        refuse_if(query.settings.is_some() || query.format_clause.is_some(), "SETTINGS or FORMAT")?;
        refuse_if(
            !matches!(
                *query.body,
                SetExpr::Select(_)
                    | SetExpr::Query(_)
                    | SetExpr::SetOperation { .. }
                    | SetExpr::Values(_)
            ),
            "this kind of query",
        )
    }

    /// Hides the casts that the user wrote, so that those the planner adds to VALUES can be told apart.
    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        for values in values_in(&mut query.body) {
            values.rows.iter_mut().flat_map(|row| &mut row.content).for_each(name_cast);
        }
        Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        let (GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) =
            &select.group_by;
        refuse_if(!modifiers.is_empty(), "WITH ROLLUP, CUBE or TOTALS after GROUP BY")?;
        let filters_names = |item: &SelectItem| match item {
            SelectItem::Wildcard(star) | SelectItem::QualifiedWildcard(_, star) => {
                star.opt_ilike.is_some()
            }
            _ => false,
        };
        refuse_if(select.projection.iter().any(filters_names), "ILIKE after *")?;
        check_tables(select.from.iter().map(|table| 1 + table.joins.len()).sum(), "FROM")?;
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.projection.push(SelectItem::Wildcard(Default::default()));
        }
        using::spell_out(select)?;
        refuse_if(select.into.is_some(), "SELECT INTO")?;
        refuse_if(
            select.prewhere.is_some() || !select.connect_by.is_empty(),
            "PREWHERE or CONNECT BY",
        )
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        if let TableFactor::Derived { sample, .. } = factor {
            return refuse_if(sample.is_some(), "TABLESAMPLE");
        }
        let TableFactor::Table {
            name,
            alias,
            args,
            version,
            with_ordinality,
            partitions,
            sample,
            with_hints,
            index_hints,
            ..
        } = factor
        else {
            return Continue(());
        };
        refuse_if(sample.is_some(), "TABLESAMPLE")?;
        refuse_if(
            !with_hints.is_empty() || !index_hints.is_empty(),
            "a hint after a table's name",
        )?;
        refuse_if(!partitions.is_empty(), "PARTITION after a table's name")?;
        refuse_if(version.is_some() || *with_ordinality, "AS OF or WITH ORDINALITY")?;
        // As in PostgreSQL, the alias of a series also names its column, unless that goes by `value`.
        if let (Some(alias), Some(_)) = (alias, args)
            && alias.columns.is_empty()
            && !self.uses_value
            && matches!(name.to_string().to_lowercase().as_str(), "generate_series" | "range")
        {
            alias.columns.push(TableAliasColumnDef { name: alias.name.clone(), data_type: None });
        }
        Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        check_terms(expr)?;
        logical_chains::rebuild(expr);
        Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        match expr {
            Expr::Function(call) if let Some(text) = server_constant(call) => {
                *expr = Expr::value(Value::SingleQuotedString(text.to_owned()))
            }
            // Other numbers are exact decimals.
            Expr::Value(ValueWithSpan { value: Value::Number(digits, _), .. })
                if digits.contains(['e', 'E'])
                    || digits
                        .trim_start_matches('0')
                        .bytes()
                        .filter(u8::is_ascii_digit)
                        .count()
                        > 38 =>
            {
                let text =
                    Box::new(Expr::value(Value::SingleQuotedString(digits.replace('_', ""))));
                *expr = Expr::Cast {
                    kind: CastKind::Cast,
                    expr: text,
                    data_type: DataType::DoublePrecision,
                    array: false,
                    format: None,
                };
            }
            Expr::Cast { data_type, .. } => {
                if let Some(length) = max_chars(data_type) {
                    *expr = call(
                        "left",
                        [expr.clone(), Expr::value(Value::Number(length.to_string(), false))],
                    );
                }
            }
            Expr::Function(call) => {
                refuse_if(call.parameters != FunctionArguments::None, "a second list of arguments")?
            }
            Expr::BinaryOp { .. } => concatenation::loosen(expr),
            Expr::AtTimeZone { timestamp, time_zone } => {
                *expr = call("timezone", [*time_zone.clone(), *timestamp.clone()])
            }
            _ => {}
        }
        Continue(())
    }
}

/// The `n` of `VARCHAR(n)` and its like.
pub fn max_chars(data_type: &DataType) -> Option<u64> {
    use DataType::{Char, Character, CharacterVarying, Varchar};
    let (Varchar(Some(length))
    | Char(Some(length))
    | Character(Some(length))
    | CharacterVarying(Some(length))) = data_type
    else {
        return None;
    };
    if let CharacterLength::IntegerLength { length, .. } = length { Some(*length) } else { None }
}

/// DataFusion plans these as semi and anti joins, which ignore how often a row occurs.
fn counts_duplicates(body: &SetExpr) -> bool {
    let SetExpr::SetOperation { op, set_quantifier, left, right } = body else { return false };
    (*op != SetOperator::Union && *set_quantifier == SetQuantifier::All)
        || counts_duplicates(left)
        || counts_duplicates(right)
}

fn values_in(body: &mut SetExpr) -> Vec<&mut Values> {
    match body {
        SetExpr::Values(values) => vec![values],
        SetExpr::SetOperation { left, right, .. } => {
            values_in(left).into_iter().chain(values_in(right)).collect()
        }
        _ => Vec::new(),
    }
}
