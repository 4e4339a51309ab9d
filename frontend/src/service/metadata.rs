//! Flight SQL's questions about the server and its tables.

use arrow::array::RecordBatch;
use arrow_flight::sql::metadata::SqlInfoDataBuilder;
use arrow_flight::sql::{Command, SqlInfo, SqlSupportedTransaction};
use wingmate_flight_proto::{Result, bail};

use crate::catalog::Catalog;
use crate::sql::{CATALOG, SCHEMA};

const TABLE_TYPE: &str = "TABLE";

pub async fn answer(catalog: &Catalog, command: Command) -> Result<RecordBatch> {
    Ok(match command {
        Command::CommandGetSqlInfo(command) => {
            let mut info = SqlInfoDataBuilder::new();
            info.append(SqlInfo::FlightSqlServerName, "Wingmate");
            info.append(SqlInfo::FlightSqlServerVersion, env!("CARGO_PKG_VERSION"));
            info.append(SqlInfo::FlightSqlServerArrowVersion, arrow::ARROW_VERSION);
            info.append(SqlInfo::FlightSqlServerReadOnly, false);
            info.append(SqlInfo::FlightSqlServerSql, true);
            info.append(SqlInfo::FlightSqlServerSubstrait, false);
            info.append(SqlInfo::FlightSqlServerTransaction, SqlSupportedTransaction::None as i32);
            info.append(SqlInfo::FlightSqlServerBulkIngestion, true);
            info.append(SqlInfo::SqlIdentifierQuoteChar, "\"");
            command.into_builder(&info.build()?).build()?
        }
        Command::CommandGetCatalogs(command) => {
            let mut catalogs = command.into_builder();
            catalogs.append(CATALOG);
            catalogs.build()?
        }
        Command::CommandGetDbSchemas(command) => {
            let mut schemas = command.into_builder();
            schemas.append(CATALOG, SCHEMA);
            schemas.build()?
        }
        Command::CommandGetTableTypes(command) => {
            let mut types = command.into_builder();
            types.append(TABLE_TYPE);
            types.build()?
        }
        Command::CommandGetTables(command) => {
            let mut tables = command.into_builder();
            for (name, table) in &catalog.snapshot().await?.tables {
                tables.append(CATALOG, SCHEMA, name, TABLE_TYPE, &table.definition.schema())?;
            }
            tables.build()?
        }
        other => bail!(
            Unsupported,
            "{} is not supported",
            other.type_url().rsplit('.').next().unwrap_or_default()
        ),
    })
}
