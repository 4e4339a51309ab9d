"""Dashboard queries on 32 days of web logs: data of another shape than TPC-H's.

There are two sets of queries. `tuning` is for profiling. `fresh` shows how far the speed carries to
queries that nothing was tuned to, so it stays meaningful only while nobody profiles it.
"""

from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import duckdb

from bench.files import digest
from bench.suite import Suite, range_partitions, read_queries, read_sql, read_tables

FULL_SCALE = 1.0
QUERY_SETS = ("tuning", "fresh")
ROWS_PER_SCALE = 40_000_000
START = datetime.fromisoformat("2025-03-01")
DAYS = 32
RANGES = 8
FILES = 8


def suite(scale: float = FULL_SCALE, queries: str = "tuning") -> Suite:
    bounds = (f"'{START + timedelta(days=DAYS * n / RANGES)}'" for n in range(1, RANGES))
    rows = round(ROWS_PER_SCALE * scale)
    select = read_sql("logs/generate.sql").format(rows=rows, start=START, days=DAYS)
    return Suite(
        title=f"Web logs at scale {scale:g}, {queries} queries",
        key=f"logs-{scale:g}-{digest(select)}",
        generate=partial(_generate, select, rows),
        tables=read_tables("logs/tables.sql", ranges=range_partitions(bounds)),
        queries=read_queries(f"logs/{queries}.sql"),
        clickhouse_tables=read_tables("logs/clickhouse.sql"),
    )


def _generate(select: str, rows: int, directory: Path) -> None:
    (directory / "logs").mkdir()
    with duckdb.connect() as connection:
        for part in range(FILES):
            connection.execute(
                f"COPY ({select}) TO $file (FORMAT parquet)",
                {
                    "first": rows * part // FILES,
                    "stop": rows * (part + 1) // FILES,
                    "file": str(directory / "logs" / f"{part}.parquet"),
                },
            )
