//! Resolves names against one snapshot, and parameters against one row of values.

mod constants;
mod context;
mod query_names;

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use chrono::{DateTime, Utc};
use datafusion::common::alias::AliasGenerator;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{ScalarValue, plan_datafusion_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::sql::planner::{ParserOptions, SqlToRel};
use datafusion::sql::sqlparser::ast::{self, ColumnDef, Visit};
use itertools::Itertools;
use parking_lot::Mutex;
use query_names::QueryNames;
use wingmate_flight_proto::semantics::rewrite_keeping_names;
use wingmate_flight_proto::write::plain_type;
use wingmate_flight_proto::{Error, Result, bail};

use super::name_clash::{self, result_name};
use super::parameters::variable_position;
use super::{expansion, parameter_position, parse_query};
use crate::catalog::{Snapshot, Table, View};
use crate::session::Session;

/// Also ends a view that is defined by itself.
pub(super) const MAX_VIEW_DEPTH: usize = 32;

type PlanResult<T> = datafusion::common::Result<T>;

pub struct Binder {
    pub session: Session,
    /// The views that are being planned.
    view_depth: AtomicUsize,
    /// The statement's one value of `now()`.
    start: DateTime<Utc>,
    aliases: Arc<AliasGenerator>,
    parameters: Vec<ScalarValue>,
    /// The tables that were named so far.
    pub tables: Mutex<Vec<Arc<Table>>>,
    pub query_names: Mutex<QueryNames>,
}

impl Binder {
    pub fn new(session: Session) -> Self {
        let start = SystemTime::now().into();
        Self {
            session,
            view_depth: AtomicUsize::new(0),
            start,
            aliases: Arc::default(),
            parameters: Vec::new(),
            tables: Mutex::default(),
            query_names: Mutex::default(),
        }
    }

    /// A binder with the same snapshot and time.
    pub fn with_parameters(&self, parameters: Vec<ScalarValue>) -> Self {
        Self { parameters, start: self.start, ..Self::new(self.session.clone()) }
    }

    /// A binder that sees these tables under these names.
    pub fn seeing<'a>(&self, tables: impl IntoIterator<Item = (&'a str, Table)>) -> Self {
        let mut binder = self.with_parameters(self.parameters.clone());
        let tables = tables.into_iter().map(|(name, table)| (name.to_owned(), Arc::new(table)));
        Arc::make_mut(&mut binder.session.snapshot).tables.extend(tables);
        binder
    }

    /// The same parameters and time, in a later session of the statement.
    pub fn in_session(&self, session: &Session) -> Self {
        Self { session: session.clone(), ..self.with_parameters(self.parameters.clone()) }
    }

    pub fn is_in_view(&self) -> bool {
        self.view_depth.load(Relaxed) > 0
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.session.snapshot
    }

    pub fn state(&self) -> &SessionState {
        &self.session.frontend.planner
    }

    fn planner(&self) -> SqlToRel<'_, Self> {
        SqlToRel::new_with_options(
            self,
            ParserOptions::from(&self.state().config_options().sql_parser),
        )
    }

    /// The query with parameters of equal value made one, so that `a / ?` is found in `GROUP BY a / ?`.
    pub fn with_equal_parameters_merged(&self, query: &ast::Query) -> ast::Query {
        let (mut query, mut firsts) = (query.clone(), HashMap::new());
        if self.parameters.len() > 1 {
            let _ = ast::visit_expressions_mut(&mut query, |expr| {
                if let Some(value) =
                    parameter_position(expr).and_then(|position| self.parameters.get(position))
                {
                    *expr = firsts
                        .entry((value, value.data_type()))
                        .or_insert_with(|| expr.clone())
                        .clone();
                }
                ControlFlow::<()>::Continue(())
            });
        }
        query
    }

    /// A view's plan, to stand in for its name.
    pub fn view(&self, view: &View) -> Result<LogicalPlan> {
        if self.view_depth.fetch_add(1, Relaxed) >= MAX_VIEW_DEPTH {
            bail!(Invalid, "views are nested more than {MAX_VIEW_DEPTH} deep, or in a circle");
        }
        let query = parse_query(&view.sql)?;
        let plan = name_clash::avoiding_now(&query, |query| self.unanalyzed(query));
        self.view_depth.fetch_sub(1, Relaxed);
        // The place of an error is in the view's text, not in the statement's.
        let plan = plan.map_err(|error| Error::from(error).without_place())?;
        let columns = plan.schema().columns();
        if view.columns.len() > columns.len() {
            bail!(
                Invalid,
                "the view names {} columns, and its query has {}",
                view.columns.len(),
                columns.len()
            );
        }
        let own_names =
            columns.iter().map(|column| result_name(&column.name)).skip(view.columns.len());
        let names = Vec::from_iter(view.columns.iter().map(String::as_str).chain(own_names));
        if let Some(name) = names.iter().duplicates().next() {
            bail!(Invalid, "the view has two columns named {name:?}");
        }
        let named =
            columns.iter().zip(names).map(|(column, name)| Expr::from(column.clone()).alias(name));
        Ok(LogicalPlanBuilder::from(plan).project(named)?.build()?)
    }

    /// A view's columns, with the types that a query of them has.
    pub fn view_schema(&self, view: &View) -> Result<Schema> {
        let plan = self.analyzed(self.view(view)?)?;
        Ok(Self::result_schema(plan.schema().as_arrow()))
    }

    /// DataFusion's logical and physical plans disagree on what may be NULL, and clients hold us to it.
    pub fn result_schema(schema: &Schema) -> Schema {
        let field = |field: &FieldRef| {
            Field::new(result_name(field.name()), plain_type(field.data_type()), true)
        };
        Schema::new(Vec::from_iter(schema.fields().iter().map(field)))
    }

    pub fn unanalyzed(&self, query: ast::Query) -> PlanResult<LogicalPlan> {
        if let ControlFlow::Break(call) =
            ast::visit_expressions(&query, |expr| self.find_misplaced_clause(expr))
        {
            return Err(plan_datafusion_err!(
                "{call} is not an aggregate, so it takes no DISTINCT or FILTER"
            ));
        }
        expansion::check(&query, &self.snapshot().views)?;
        let _ = query.visit(&mut *self.query_names.lock());
        self.planner().sql_statement_to_plan(ast::Statement::Query(Box::new(query)))
    }

    /// DataFusion would ignore these clauses on a scalar function.
    fn find_misplaced_clause(&self, expr: &ast::Expr) -> ControlFlow<String> {
        let ast::Expr::Function(call) = expr else { return ControlFlow::Continue(()) };
        let distinct = matches!(&call.args, ast::FunctionArguments::List(list) if list.duplicate_treatment.is_some());
        let name = || call.name.to_string().to_lowercase();
        if (distinct || call.filter.is_some())
            && self.state().scalar_functions().contains_key(&name())
        {
            return ControlFlow::Break(name());
        }
        ControlFlow::Continue(())
    }

    pub fn data_type(&self, data_type: &ast::DataType) -> Result<DataType> {
        let bare =
            ColumnDef { name: "column".into(), data_type: data_type.clone(), options: Vec::new() };
        Ok(self.planner().build_schema(vec![bare])?.field(0).data_type().clone())
    }

    /// The plan, with its types settled and Wingmate's rules applied.
    pub fn analyzed(&self, plan: LogicalPlan) -> PlanResult<LogicalPlan> {
        let bind = |plan: LogicalPlan| {
            rewrite_keeping_names(plan, |expr| {
                let Expr::ScalarVariable(_, name) = &expr else { return Ok(Transformed::no(expr)) };
                let value = self.parameter(name).map(|value| lit(value.clone()));
                Ok(value.map_or(Transformed::no(expr), Transformed::yes))
            })
        };
        let plan = if self.parameters.is_empty() {
            plan
        } else {
            plan.transform_up_with_subqueries(bind)?.data
        };
        self.state().analyzer().execute_and_check(plan, self.state().config_options(), |_, _| {})
    }

    fn parameter(&self, name: &[String]) -> Option<&ScalarValue> {
        self.parameters.get(variable_position(name.first()?)?)
    }
}
