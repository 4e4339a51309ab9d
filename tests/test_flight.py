"""Plain `pyarrow.flight`, with SQL text in a command descriptor or a ticket."""

import pyarrow as pa
import pytest
from pyarrow import flight

from tests.harness import rows_of

pytestmark = pytest.mark.usefixtures("events")


@pytest.fixture
def client(cluster):
    with flight.connect(cluster.url) as client:
        yield client


def describe(client, sql):
    return client.get_flight_info(flight.FlightDescriptor.for_command(sql))


def by_descriptor(client, sql):
    return client.do_get(describe(client, sql).endpoints[0].ticket).read_all()


def by_ticket(client, sql):
    return client.do_get(flight.Ticket(sql)).read_all()


@pytest.mark.parametrize("run", [by_descriptor, by_ticket])
def test_statements_and_queries(client, run):
    run(client, "CREATE TABLE t (a INT)")
    run(client, "INSERT INTO t SELECT a FROM events WHERE a >= 27")
    assert rows_of(run(client, "SELECT a FROM t ORDER BY a")) == [(27,), (28,), (29,)]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM events",
        "SELECT count(*), max(others) FROM events",
        "SELECT upper(others), count(*) FROM events WHERE a < 0 GROUP BY 1",
        "EXPLAIN SELECT * FROM events",
    ],
)
def test_one_endpoint_whose_stream_has_the_advertised_schema(client, sql):
    info = describe(client, sql)
    (endpoint,) = info.endpoints
    assert endpoint.locations == []
    assert client.do_get(endpoint.ticket).read_all().schema == info.schema


def test_a_write_runs_once_however_often_its_ticket_is_read(client, db):
    info = describe(client, "INSERT INTO events VALUES (1, 'once')")
    assert db.count("events") == 31
    for _ in range(2):
        client.do_get(info.endpoints[0].ticket).read_all()
    assert db.count("events") == 31


@pytest.mark.parametrize("run", [by_descriptor, by_ticket])
@pytest.mark.parametrize(
    ("sql", "error", "word"),
    [
        (b"SELEKT 1", pa.ArrowInvalid, "SELEKT"),
        (b"SELECT * FROM nowhere", pa.ArrowKeyError, "nowhere"),
        (b"\xff\xfe\x00", pa.ArrowInvalid, None),
    ],
)
def test_errors_keep_their_status(client, run, sql, error, word):
    with pytest.raises(error, match=word):
        run(client, sql)
