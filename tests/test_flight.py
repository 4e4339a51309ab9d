"""Plain `pyarrow.flight`, with SQL text in a command descriptor or a ticket, or a table's path."""

import pyarrow as pa
import pytest
from flightsql import flightsql_pb2 as messages
from flightsql.client import flight_action, flight_descriptor
from google.protobuf.any_pb2 import Any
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


def put(client, path, table):
    writer, _ = client.do_put(flight.FlightDescriptor.for_path(*path), table.schema)
    with writer:
        writer.write_table(table)


@pytest.mark.parametrize("path", [["My T"], ["public", "My T"], ["wingmate", "public", "My T"]])
def test_a_path_is_a_table_to_write_and_read(client, path):
    data, descriptor = pa.table({"Id": [1], "s": ["x"]}), flight.FlightDescriptor.for_path(*path)
    put(client, path, data.slice(0, 0))
    assert client.get_schema(descriptor).schema == data.schema
    put(client, path, data)
    put(client, path, data.select(["s", "Id"]))
    (endpoint,) = client.get_flight_info(descriptor).endpoints
    assert client.do_get(endpoint.ticket).read_all() == pa.concat_tables([data, data])


def test_a_put_with_one_bad_value_adds_nothing(client, db):
    batches = [pa.record_batch({"a": [a]}) for a in (1, 1 << 40)]
    with pytest.raises(pa.ArrowInvalid, match=str(1 << 40)):
        put(client, ["events"], pa.Table.from_batches(batches))
    assert db.count("events") == 30


@pytest.mark.parametrize("path", [["nowhere"], ["EVENTS"], ["other", "events"]])
def test_a_path_that_names_no_table(client, path):
    with pytest.raises(pa.ArrowKeyError, match=path[0]):
        client.get_flight_info(flight.FlightDescriptor.for_path(*path))


def test_list_flights(client):
    (info,) = (info for info in client.list_flights() if info.descriptor.path == [b"events"])
    table = client.do_get(info.endpoints[0].ticket).read_all()
    assert (table.schema, table.num_rows) == (info.schema, info.total_records)
    assert table.num_rows == 30


def test_get_schema_runs_nothing(client, db):
    for sql, names in [("SELECT a AS b FROM events", ["b"]), ("DELETE FROM events", ["count"])]:
        assert client.get_schema(flight.FlightDescriptor.for_command(sql)).schema.names == names
    assert db.count("events") == 30


def test_values_bound_under_the_first_handle_serve_one_run(client):
    request = messages.ActionCreatePreparedStatementRequest(query="SELECT ? + 1")
    (reply,) = client.do_action(flight_action("CreatePreparedStatement", request))
    prepared = messages.ActionCreatePreparedStatementResult()
    assert Any.FromString(reply.body.to_pybytes()).Unpack(prepared)
    handle = prepared.prepared_statement_handle
    query = messages.CommandPreparedStatementQuery(prepared_statement_handle=handle)
    descriptor, values = flight_descriptor(query), pa.table({"n": [1]})
    with client.do_put(descriptor, values.schema)[0] as writer:
        writer.write_table(values)

    client.get_schema(descriptor)
    (endpoint,) = client.get_flight_info(descriptor).endpoints
    assert rows_of(client.do_get(endpoint.ticket).read_all()) == [(2,)]
    with pytest.raises(pa.ArrowInvalid, match="no values are bound"):
        client.get_flight_info(descriptor)
