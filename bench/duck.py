"""DuckDB: the source of the right answers, and a peer."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import duckdb
import pyarrow as pa

from bench.answers import check
from bench.files import build_once, digest
from bench.suite import Suite
from bench.timing import Expected, Result, time_queries

ENGINE = "DuckDB"
FILE = "data.duckdb"


def answers(suite: Suite, data: Path) -> Expected:
    with _connect(suite, data) as connection:
        return {q.name: _fetch(connection, q.spelled_for("duckdb")) for q in suite.queries}


def measure(suite: Suite, data: Path, expected: Expected, threads: int) -> Result:
    with _connect(suite, data) as connection:
        connection.execute(f"SET threads = {threads}")
        fetch = partial(_fetch, connection)
        timings = time_queries(ENGINE, suite.queries, expected, lambda: nullcontext(fetch), check)
    return Result(ENGINE, duckdb.__version__, timings)


def _fetch(connection: duckdb.DuckDBPyConnection, sql: str) -> pa.Table:
    return connection.sql(sql).to_arrow_table()


def _connect(suite: Suite, data: Path) -> duckdb.DuckDBPyConnection:
    recipe = digest(duckdb.__version__, *(table.columns for table in suite.tables))
    directory = build_once(data.with_name(f"duckdb-{recipe}"), partial(_load, suite, data))
    connection = duckdb.connect(directory / FILE, read_only=True)
    connection.execute("SET enable_progress_bar = false")
    return connection


def _load(suite: Suite, data: Path, directory: Path) -> None:
    with duckdb.connect(directory / FILE) as connection:
        for table in suite.tables:
            connection.execute(f"CREATE TABLE {table.name} ({table.columns})")
            connection.execute(
                f"INSERT INTO {table.name} BY NAME SELECT * FROM read_parquet(?)",
                [[str(file) for file in table.files(data)]],
            )
        connection.execute("CHECKPOINT")
