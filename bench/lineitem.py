"""The headline suite: nine aggregations on eleven columns of TPC-H's lineitem."""

import shutil
from functools import partial
from pathlib import Path

import duckdb

from bench import tpch
from bench.suite import Suite, Table, read_queries, read_tables

FULL_SCALE = 10.0
RANGES = 8
FILES = 8


def suite(scale: float = FULL_SCALE) -> Suite:
    (table,) = read_tables("lineitem/tables.sql", ranges=tpch.order_key_ranges(scale, RANGES))
    return Suite(
        title=f"TPC-H lineitem at scale factor {scale:g}",
        key=f"lineitem-{scale:g}",
        generate=partial(_generate, scale, table),
        tables=[table],
        queries=read_queries("lineitem/queries.sql"),
        clickhouse_tables=read_tables("lineitem/clickhouse.sql"),
        leading_queries=5,
    )


def _generate(scale: float, table: Table, directory: Path) -> None:
    columns = ", ".join(line.split()[0] for line in table.columns.strip().splitlines())
    (directory / table.name).mkdir()
    wide = directory / "wide"
    with duckdb.connect() as connection:
        # The generator cannot leave columns out. Its files are read once, so they are written as
        # cheaply as possible, and one at a time to bound the disk space.
        for part in range(1, FILES + 1):
            tpch.tpchgen(
                scale,
                wide,
                "--tables=lineitem",
                f"--parts={FILES}",
                f"--part={part}",
                "--compression=UNCOMPRESSED",
                "--column-encoding=l_comment=PLAIN,l_orderkey=PLAIN,l_partkey=PLAIN,"
                "l_suppkey=PLAIN,l_extendedprice=PLAIN",
            )
            (source,) = wide.rglob("*.parquet")
            rows = connection.read_parquet(str(source)).project(columns)
            rows.write_parquet(str(directory / table.name / f"{part}.parquet"))
            shutil.rmtree(wide)
