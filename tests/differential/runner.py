"""Loads one seed's tables into both engines, and runs its queries on both."""

import random

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import flight

from tests.differential.compare import difference
from tests.differential.queries import random_query
from tests.differential.tables import random_tables
from tests.harness import scratch_client

# Where DuckDB's defaults differ from Wingmate's rules.
DUCKDB_SETTINGS = """
    SET integer_division = true;
    SET default_null_order = 'nulls_last_on_asc_first_on_desc';
    SET TimeZone = 'UTC';
    SET threads = 1;
"""


def mismatches(cluster, seed, count, directory):
    """Yields a report for each wrong answer. `directory` gets the tables' definitions and rows."""
    rng = random.Random(seed)
    tables = random_tables(rng)
    definitions = _save(tables, directory)
    # A ticket of SQL is one call where ADBC makes four, which tells in a long run.
    with (
        scratch_client(cluster) as db,
        duckdb.connect() as duck,
        flight.connect(cluster.url) as raw,
    ):
        duck.execute(DUCKDB_SETTINGS)
        for table in tables:
            _load(table, db, duck)
        for number in range(1, count + 1):
            query = random_query(rng, tables)
            if problem := _check(query, raw, duck):
                place = f"seed {seed}, query {number}, tables in {definitions}"
                yield f"{place}\n{query.sql};\n{problem}"
                cluster.start()  # In case the query ended a server.


def _save(tables, directory):
    directory.mkdir(parents=True, exist_ok=True)
    lines = ["-- Fill each table with `wingmate load NAME NAME.parquet`."]
    for table in tables:
        pq.write_table(table.to_arrow(), directory / f"{table.name}.parquet")
        lines += [f"{sql};" for sql in (table.create, table.create_index) if sql]
    definitions = directory / "tables.sql"
    definitions.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return definitions


def _load(table, db, duck):
    rows = table.to_arrow()
    duck.execute(table.create_plain)
    duck.from_arrow(rows).insert_into(table.name)

    # Two commits give a partition several files, and an index both old rows and new.
    first = table.size * 3 // 4
    db.execute(table.create)
    _ingest(db, table.name, rows[:first])
    if table.create_index:
        db.execute(table.create_index)
    _ingest(db, table.name, rows[first:])


def _ingest(db, name, rows):
    # Given no batches, the driver sends no request.
    if rows.num_rows:
        db.ingest(name, rows)


def _check(query, raw, duck):
    try:
        actual = raw.do_get(flight.Ticket(query.sql.encode())).read_all()
    except pa.ArrowException as error:
        return f"failed: {error}"

    def compare():
        expected = duck.sql(query.reference or query.sql).to_arrow_table()
        return difference(actual, expected, query.ordered)

    try:
        # DuckDB's optimiser has rare faults of its own, so a mismatch must also hold without it.
        return compare() and _without_optimiser(duck, compare)
    except duckdb.Error as error:
        return f"DuckDB failed, so the generator is at fault: {error}"


def _without_optimiser(duck, action):
    duck.execute("PRAGMA disable_optimizer")
    try:
        return action()
    finally:
        duck.execute("PRAGMA enable_optimizer")
