//! Answers DataFusion's planner and optimiser about tables, functions, types and the time.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, SchemaRef, TimeUnit};
use chrono::{DateTime, Utc};
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::alias::AliasGenerator;
use datafusion::common::config::ConfigOptions;
use datafusion::common::datatype::DataTypeExt;
use datafusion::common::{ScalarValue, TableReference, plan_datafusion_err};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::{MemTable, ViewTable, provider_as_source};
use datafusion::execution::FunctionRegistry;
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, TypePlanner};
use datafusion::logical_expr::{
    AggregateUDF, Expr, HigherOrderUDF, ScalarUDF, TableSource, WindowUDF, lit,
};
use datafusion::optimizer::OptimizerConfig;
use datafusion::sql::sqlparser::ast::{self, TimezoneInfo};
use wingmate_flight_proto::Result;
use wingmate_flight_proto::semantics::{UTC, timestamp_type};
use wingmate_flight_proto::write::plain_type;

use super::{Binder, PlanResult};
use crate::plan::Provider;
use crate::sql::check_schema;
use crate::system;

impl ContextProvider for Binder {
    fn get_table_source(&self, name: TableReference) -> PlanResult<Arc<dyn TableSource>> {
        if let Some(schema) = name.schema().filter(|schema| system::SCHEMAS.contains(schema)) {
            check_schema(name.catalog(), None)?;
            let rows = system::table(self, schema, name.table())?;
            return Ok(provider_as_source(Arc::new(MemTable::try_new(
                rows.schema(),
                vec![vec![rows]],
            )?)));
        }
        check_schema(name.catalog(), name.schema())?;
        if let Some(view) = self.snapshot().views.get(name.table()) {
            return Ok(provider_as_source(Arc::new(ViewTable::new(self.view(view)?, None))));
        }
        let table = self.snapshot().table(name.table())?;
        self.tables.lock().push(Arc::clone(table));
        Ok(provider_as_source(Arc::new(Provider::new(Arc::clone(table)))))
    }

    fn get_table_function_source(
        &self,
        name: &str,
        arguments: Vec<Expr>,
    ) -> PlanResult<Arc<dyn TableSource>> {
        let function = self
            .state()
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
                self.state(),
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
        self.state().expr_planners()
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(Types))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        self.state().scalar_functions().get(name).cloned()
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        self.state().higher_order_functions().get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.state().aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.state().window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, name: &[String]) -> Option<DataType> {
        self.parameter(name).map(ScalarValue::data_type)
    }

    fn options(&self) -> &ConfigOptions {
        self.state().config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        self.state().scalar_functions().keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        self.state().higher_order_functions().keys().cloned().collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        self.state().aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.state().window_functions().keys().cloned().collect()
    }
}

/// `generate_series` takes timestamps in no other unit.
fn in_nanoseconds(argument: Expr) -> Result<Expr> {
    Ok(match &argument {
        Expr::Literal(time @ ScalarValue::TimestampMicrosecond(_, zone), _) => {
            lit(time.cast_to(&DataType::Timestamp(TimeUnit::Nanosecond, zone.clone()))?)
        }
        _ => argument,
    })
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
            Float(ast::ExactNumberInfo::Precision(25..)) => DataType::Float64,
            Character(_) | CharacterVarying(_) => DataType::Utf8,
            Custom(name, arguments) if name.to_string().eq_ignore_ascii_case("arrow") => {
                plain_type(&arguments.concat().parse()?)
            }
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
        Arc::clone(self.state().config_options())
    }

    fn function_registry(&self) -> Option<&dyn FunctionRegistry> {
        Some(self.state())
    }
}
