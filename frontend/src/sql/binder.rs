//! Resolves names against one snapshot, and parameters against one row of values.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::SystemTime;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use chrono::{DateTime, Utc};
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::alias::AliasGenerator;
use datafusion::common::config::ConfigOptions;
use datafusion::common::datatype::DataTypeExt;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue, TableReference, plan_datafusion_err};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::execution::FunctionRegistry;
use datafusion::execution::SessionState;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, TypePlanner};
use datafusion::logical_expr::{
    AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, LogicalPlanBuilder, ScalarUDF, TableSource,
    WindowUDF, lit,
};
use datafusion::optimizer::OptimizerConfig;
use datafusion::optimizer::simplify_expressions::{ExprSimplifier, SimplifyContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::sql::planner::{ParserOptions, SqlToRel};
use datafusion::sql::sqlparser::ast::{self, ColumnDef, TimezoneInfo};
use parking_lot::Mutex;
use wingmate_flight_proto::semantics::{UTC, timestamp_type};
use wingmate_flight_proto::{Result, bail};

use super::{amend, check_schema};
use crate::catalog::{Snapshot, Table};
use crate::plan::Provider;

type PlanResult<T> = datafusion::common::Result<T>;

pub struct Binder {
    pub session: Arc<SessionState>,
    pub snapshot: Arc<Snapshot>,
    /// The statement's one value of `now()`.
    start: DateTime<Utc>,
    aliases: Arc<AliasGenerator>,
    parameters: Vec<ScalarValue>,
    /// The tables that were named so far.
    pub tables: Mutex<Vec<Arc<Table>>>,
}

impl Binder {
    pub fn new(session: Arc<SessionState>, snapshot: Arc<Snapshot>) -> Self {
        let start = SystemTime::now().into();
        Self {
            session,
            snapshot,
            start,
            aliases: Arc::default(),
            parameters: Vec::new(),
            tables: Mutex::default(),
        }
    }

    /// A binder with the same snapshot and time.
    pub fn with_parameters(&self, parameters: Vec<ScalarValue>) -> Self {
        Self {
            parameters,
            start: self.start,
            ..Self::new(Arc::clone(&self.session), Arc::clone(&self.snapshot))
        }
    }

    fn planner(&self) -> SqlToRel<'_, Self> {
        SqlToRel::new_with_options(
            self,
            ParserOptions::from(&self.session.config_options().sql_parser),
        )
    }

    /// The plan, with its types settled and Wingmate's rules applied.
    pub fn query(&self, query: ast::Query) -> PlanResult<LogicalPlan> {
        if let ControlFlow::Break(call) =
            ast::visit_expressions(&query, |expr| self.find_misplaced_clause(expr))
        {
            return Err(plan_datafusion_err!(
                "{call} is not an aggregate, so it takes no DISTINCT or FILTER"
            ));
        }
        self.analyzed(self.planner().sql_statement_to_plan(ast::Statement::Query(Box::new(query)))?)
    }

    /// DataFusion would ignore these clauses on a scalar function.
    fn find_misplaced_clause(&self, expr: &ast::Expr) -> ControlFlow<String> {
        let ast::Expr::Function(call) = expr else { return ControlFlow::Continue(()) };
        let distinct = matches!(&call.args, ast::FunctionArguments::List(list) if list.duplicate_treatment.is_some());
        let name = || call.name.to_string().to_lowercase();
        if (distinct || call.filter.is_some())
            && self.session.scalar_functions().contains_key(&name())
        {
            return ControlFlow::Break(name());
        }
        ControlFlow::Continue(())
    }

    /// A result column's name as the user wrote it.
    pub fn result_name(name: &str) -> &str {
        name.split_once(amend::REPEAT_MARK).map_or(name, |(name, _)| name)
    }

    pub fn data_type(&self, column: &ColumnDef) -> Result<DataType> {
        let bare = ColumnDef { options: Vec::new(), ..column.clone() };
        Ok(self.planner().build_schema(vec![bare])?.field(0).data_type().clone())
    }

    /// An expression of no column, ready to be evaluated for any number of rows.
    pub fn compile(&self, expr: ast::Expr) -> Result<PhysicalExprRef> {
        let expr = self.planner().sql_to_expr(expr, &DFSchema::empty(), &mut Default::default())?;
        Ok(self.session.create_physical_expr(self.simplified(expr)?, &DFSchema::empty())?)
    }

    pub fn constant(&self, expr: ast::Expr) -> Result<ScalarValue> {
        let expr =
            match self.planner().sql_to_expr(expr, &DFSchema::empty(), &mut Default::default())? {
                Expr::ScalarVariable(_, name) => {
                    lit(self.parameter(&name).cloned().unwrap_or(ScalarValue::Null))
                }
                literal @ Expr::Literal(..) => literal,
                other => self.simplified(other)?,
            };
        if let Expr::Literal(value, _) = expr {
            return Ok(value);
        }
        let one_row = RecordBatch::try_new_with_options(
            Arc::new(Schema::empty()),
            Vec::new(),
            &RecordBatchOptions::new().with_row_count(Some(1)),
        )?;
        let value =
            self.session.create_physical_expr(expr, &DFSchema::empty())?.evaluate(&one_row)?;
        Ok(ScalarValue::try_from_array(&value.into_array(1)?, 0)?)
    }

    fn simplified(&self, expr: Expr) -> Result<Expr> {
        if expr.exists(|expr| {
            Ok(matches!(expr, Expr::ScalarSubquery(_) | Expr::Exists(_) | Expr::InSubquery(_)))
        })? {
            bail!(Unsupported, "a subquery is not supported here");
        }
        let plan = self.analyzed(LogicalPlanBuilder::empty(true).project([expr])?.build()?)?;
        let context = SimplifyContext::builder()
            .with_config_options(Arc::clone(self.session.config_options()));
        let simplifier =
            ExprSimplifier::new(context.with_query_execution_start_time(Some(self.start)).build());
        Ok(simplifier.simplify(plan.expressions().remove(0).unalias())?)
    }

    fn analyzed(&self, plan: LogicalPlan) -> PlanResult<LogicalPlan> {
        let bind = |plan: LogicalPlan| {
            let names = NamePreserver::new(&plan);
            plan.map_expressions(|expr| {
                let name = names.save(&expr);
                let bound = expr.transform_up(|expr| match &expr {
                    Expr::ScalarVariable(_, name) => {
                        Ok(self.parameter(name).map_or(Transformed::no(expr.clone()), |value| {
                            Transformed::yes(lit(value.clone()))
                        }))
                    }
                    _ => Ok(Transformed::no(expr)),
                })?;
                Ok(bound.update_data(|expr| name.restore(expr)))
            })
        };
        let plan = if self.parameters.is_empty() {
            plan
        } else {
            plan.transform_up_with_subqueries(bind)?.data
        };
        self.session.analyzer().execute_and_check(plan, self.session.config_options(), |_, _| {})
    }

    fn parameter(&self, name: &[String]) -> Option<&ScalarValue> {
        self.parameters.get(name.first()?.strip_prefix('@')?.parse::<usize>().ok()?.checked_sub(1)?)
    }
}

#[derive(Debug)]
struct Types;

impl TypePlanner for Types {
    fn plan_type_field(&self, sql_type: &ast::DataType) -> PlanResult<Option<FieldRef>> {
        use ast::DataType::*;
        let data_type = match sql_type {
            Timestamp(None, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone) => {
                timestamp_type(Some(UTC.into()))
            }
            Timestamp(None, _) | Datetime(None) => timestamp_type(None),
            Blob(None) | Binary(None) | Varbinary(None) => DataType::Binary,
            Character(_) | CharacterVarying(_) => DataType::Utf8,
            _ => return Ok(None),
        };
        Ok(Some(data_type.into_nullable_field_ref()))
    }
}

impl OptimizerConfig for Binder {
    fn query_execution_start_time(&self) -> Option<DateTime<Utc>> {
        Some(self.start)
    }

    fn alias_generator(&self) -> &Arc<AliasGenerator> {
        &self.aliases
    }

    fn options(&self) -> Arc<ConfigOptions> {
        Arc::clone(self.session.config_options())
    }

    fn function_registry(&self) -> Option<&dyn FunctionRegistry> {
        Some(&*self.session)
    }
}

impl ContextProvider for Binder {
    fn get_table_source(&self, name: TableReference) -> PlanResult<Arc<dyn TableSource>> {
        check_schema(name.catalog(), name.schema())?;
        let table = self.snapshot.table(name.table())?;
        self.tables.lock().push(Arc::clone(table));
        Ok(provider_as_source(Arc::new(Provider::new(Arc::clone(table)))))
    }

    fn get_table_function_source(
        &self,
        name: &str,
        arguments: Vec<Expr>,
    ) -> PlanResult<Arc<dyn TableSource>> {
        let function = self
            .session
            .table_functions()
            .get(name)
            .ok_or_else(|| plan_datafusion_err!("there is no table function {name}"))?;
        let arguments = arguments
            .into_iter()
            .map(|argument| self.simplified(argument).and_then(in_nanoseconds))
            .collect::<Result<Vec<_>>>()?;
        Ok(provider_as_source(
            function.create_table_provider_with_args(TableFunctionArgs::new(
                &arguments,
                &*self.session,
            ))?,
        ))
    }

    fn create_cte_work_table(
        &self,
        name: &str,
        schema: SchemaRef,
    ) -> PlanResult<Arc<dyn TableSource>> {
        Ok(provider_as_source(Arc::new(CteWorkTable::new(name, schema))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        self.session.expr_planners()
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(Types))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        self.session.scalar_functions().get(name).cloned()
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        self.session.higher_order_functions().get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.session.aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.session.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, name: &[String]) -> Option<DataType> {
        self.parameter(name).map(ScalarValue::data_type)
    }

    fn options(&self) -> &ConfigOptions {
        self.session.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        self.session.scalar_functions().keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        self.session.higher_order_functions().keys().cloned().collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        self.session.aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.session.window_functions().keys().cloned().collect()
    }
}

/// `generate_series` takes timestamps in no other unit.
fn in_nanoseconds(argument: Expr) -> Result<Expr> {
    Ok(match &argument {
        Expr::Literal(time @ ScalarValue::TimestampMicrosecond(_, zone), _) => lit(time
            .cast_to(&DataType::Timestamp(arrow::datatypes::TimeUnit::Nanosecond, zone.clone()))?),
        _ => argument,
    })
}
