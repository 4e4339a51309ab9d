"""Runs many generated queries against DuckDB, and goes on after a mismatch.

The binary is WINGMATE_BIN, or else the debug build.
"""

import argparse
import random
import shutil
import sys
import tempfile
from pathlib import Path

from bench.cluster import Cluster
from tests.differential.runner import mismatches
from tests.harness import find_binary

# Then the next seed brings new tables, so that any mismatch is quick to reproduce.
QUERIES_PER_SEED = 500


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first seed")
    parser.add_argument("--queries", type=int, default=10_000)
    args = parser.parse_args()

    binary = find_binary()
    root = Path(tempfile.mkdtemp(prefix="wingmate-differential-"))
    total = 0
    for seed, done in enumerate(range(0, args.queries, QUERIES_PER_SEED), start=args.seed):
        count = min(QUERIES_PER_SEED, args.queries - done)
        directory = root / f"seed-{seed}"
        before = total
        with Cluster(binary, directory) as cluster:
            for report in mismatches(cluster, seed, count, directory):
                total += 1
                print(report, end="\n\n", flush=True)
        if total == before:
            shutil.rmtree(directory)
        print(f"after seed {seed}: {done + count} queries, {total} mismatches", file=sys.stderr)
    if total == 0:
        root.rmdir()
    return 1 if total else 0


if __name__ == "__main__":
    sys.exit(main())
