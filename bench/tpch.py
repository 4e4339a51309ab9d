"""The 22 TPC-H queries, on tables with mixed layouts.

To check a cluster's answers:

    suite = tpch.suite(scale=0.02)
    data = suite.make_data(folder)
    wingmate.load(cluster, suite, data)
    expected = duck.answers(suite, data)
    for query in suite.queries:
        answers.check(query, fetch(query.sql), expected[query.name])
"""

import subprocess
import sysconfig
from functools import partial
from pathlib import Path

from bench.suite import Suite, range_partitions, read_queries, read_tables

FULL_SCALE = 1.0
# Six ranges or shards spread evenly over one, two or three datanodes.
CELLS = 6
ORDER_KEYS_PER_SCALE = 6_000_000


def suite(scale: float = FULL_SCALE) -> Suite:
    ranges = order_key_ranges(scale, CELLS)
    return Suite(
        title=f"TPC-H at scale factor {scale:g}",
        key=f"tpch-{scale:g}",
        generate=partial(_generate, scale),
        tables=read_tables("tpch/tables.sql", ranges=ranges, shards=str(CELLS)),
        queries=read_queries("tpch/queries.sql"),
    )


def order_key_ranges(scale: float, count: int) -> str:
    """Partitions that hold equal shares of the order keys."""
    keys = round(ORDER_KEYS_PER_SCALE * scale)
    return range_partitions(keys * n // count for n in range(1, count))


def tpchgen(scale: float, directory: Path, *args: str) -> None:
    """Runs the generator that is installed beside this Python."""
    program = Path(sysconfig.get_path("scripts")) / "tpchgen-cli"
    options = ["--quiet", f"--scale-factor={scale}", f"--output-dir={directory}"]
    subprocess.run([program, "parquet", *options, *args], check=True)


def _generate(scale: float, directory: Path) -> None:
    # Asking for parts gives each table a folder of its own.
    tpchgen(scale, directory, "--parts=1")
