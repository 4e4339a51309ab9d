"""Times the peers, one after the other.

Each is embedded in a Python process of its own, which has ended before the next engine starts. So
no engine's background threads or memory can disturb another's times.
"""

import logging
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench import duck
from bench.suite import Suite
from bench.timing import Expected, Result

Measure = Callable[[Suite, Path, Expected, int], Result]


def measure(suite: Suite, data: Path, expected: Expected, threads: int) -> list[Result]:
    peers: list[Measure] = [duck.measure]
    if suite.clickhouse_tables:
        peers.append(_measure_clickhouse)
    results = []
    for peer in peers:
        os.sync()  # Writing back dirty pages would take CPU time from the queries.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), show_progress) as process:
            results.append(process.submit(peer, suite, data, expected, threads).result())
    return results


def show_progress() -> None:
    """Sends this process's progress lines to stderr, which leaves stdout to the report."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("bench").setLevel(logging.INFO)


def _measure_clickhouse(suite: Suite, data: Path, expected: Expected, threads: int) -> Result:
    # Imported here to keep the library out of the process that times Wingmate.
    from bench import clickhouse

    return clickhouse.measure(suite, data, expected, threads)
