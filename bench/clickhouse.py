"""ClickHouse, embedded as chDB: a peer."""

# chDB says that it is typed, but its sessions are not.
# mypy: allow-untyped-calls

import time
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

import chdb
import pyarrow as pa
from chdb.session import Session

from bench import answers
from bench.files import build_once, digest
from bench.suite import Query, Suite
from bench.timing import Expected, Result, time_queries

ENGINE = "ClickHouse"
# Its variance subtracts sums of squares, which loses digits.
FLOAT_TOLERANCE = 1e-6
# Without background merges, OPTIMIZE rewrites each row just once.
TABLE_SETTINGS = (
    "max_bytes_to_merge_at_max_space_in_pool = 1, old_parts_lifetime = 0, "
    "cleanup_delay_period = 1, max_cleanup_delay_period = 1, cleanup_delay_period_random_add = 0"
)
CLEANUP_TIMEOUT_SECONDS = 30
# The condition caches would remember which rows a repeated query matched.
QUERY_SETTINGS = (
    "use_query_condition_cache = 0, use_query_condition_cache_for_top_k = 0, "
    "session_timezone = 'UTC', output_format_arrow_compression_method = 'none'"
)


def measure(suite: Suite, data: Path, expected: Expected, threads: int) -> Result:
    version = chdb.engine_version
    recipe = digest(version, *(table.create_sql for table in suite.clickhouse_tables))
    directory = build_once(data.with_name(f"clickhouse-{recipe}"), partial(_load, suite, data))
    with closing(Session(str(directory))) as session:
        session.query("USE bench")
        session.query(f"SET max_threads = {threads}, {QUERY_SETTINGS}")
        fetch = partial(_fetch, session)
        timings = time_queries(ENGINE, suite.queries, expected, lambda: nullcontext(fetch), _check)
    return Result(ENGINE, version, timings)


def _fetch(session: Session, sql: str) -> pa.Table:
    # Copied, because chDB's own "ArrowTable" points into freed memory when it is not compressed.
    return pa.ipc.open_file(session.query(sql, "Arrow").bytes()).read_all()


def _load(suite: Suite, data: Path, directory: Path) -> None:
    with closing(Session(str(directory))) as session:
        session.query("CREATE DATABASE bench")
        session.query("USE bench")
        session.query("SET session_timezone = 'UTC'")
        for table in suite.clickhouse_tables:
            session.query(f"{table.create_sql} SETTINGS {TABLE_SETTINGS}")
            for file in table.files(data):
                path = str(file).replace("\\", "\\\\").replace("'", "\\'")
                session.query(f"INSERT INTO {table.name} SELECT * FROM file('{path}', Parquet)")
            session.query(f"OPTIMIZE TABLE {table.name} FINAL")
        # The parts that were merged would otherwise be deleted while the queries are timed.
        deadline = time.monotonic() + CLEANUP_TIMEOUT_SECONDS
        merged = "SELECT name FROM system.parts WHERE NOT active"
        while session.query(merged).bytes() and time.monotonic() < deadline:
            time.sleep(0.2)


def _check(query: Query, actual: pa.Table, expected: pa.Table) -> None:
    if actual.num_columns == expected.num_columns:
        columns = map(_as_standard, actual.columns, expected.schema.types)
        actual = pa.table(list(columns), names=actual.column_names)
    answers.check(query, actual, expected, FLOAT_TOLERANCE)


def _as_standard(column: pa.ChunkedArray, expected: pa.DataType) -> pa.ChunkedArray:
    """Undoes the ways in which ClickHouse represents the same value differently."""
    if pa.types.is_timestamp(expected):
        # A DateTime arrives as seconds, and a DateTime64 with a time zone.
        if pa.types.is_integer(column.type):
            column = column.cast(pa.int64()).cast(pa.timestamp("s"))
        return column.cast(expected)
    if pa.types.is_floating(column.type):
        # The mean of no values, and the variance of one, is NaN where the standard says NULL.
        return pa.chunked_array([pa.array(column.to_pylist(), column.type, from_pandas=True)])
    return column
