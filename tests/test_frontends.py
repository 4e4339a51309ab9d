"""Several frontends on one catalog, of which a client may reach any with any call."""

import contextlib
import select
import signal
import socket
import socketserver
import subprocess
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
import pyarrow as pa
import pytest
from flightsql import flightsql_pb2 as sql
from flightsql.client import flight_action, flight_descriptor
from google.protobuf.any_pb2 import Any
from pyarrow import flight

from bench.cluster import Cluster
from tests.harness import (
    ALREADY_EXISTS,
    NOT_FOUND,
    Client,
    eventually,
    fails,
    rows_of,
    scratch_client,
)


@pytest.fixture(scope="module")
def frontends(binary, tmp_path_factory):
    with Cluster(binary, tmp_path_factory.mktemp("frontends"), datanodes=2) as cluster:
        yield cluster.frontend, cluster.add_frontend()


@pytest.fixture
def pair(frontends):
    with scratch_client(frontends[0]) as one, Client(frontends[1]) as other:
        yield one, other


class Balancer(grpc.GenericRpcHandler):
    """Sends each kind of call to another frontend than the call before it in a statement."""

    def __init__(self, channels):
        first, second = channels
        self.routes = {"DoAction": first, "DoPut": second, "GetFlightInfo": first, "DoGet": second}

    def service(self, call):
        forward = self.routes[call.method.rpartition("/")[2]].stream_stream(call.method)

        def relay(requests, context):
            try:
                yield from forward(requests)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(relay)


@pytest.fixture
def balanced(frontends):
    with contextlib.ExitStack() as stack:
        channels = [
            grpc.insecure_channel(
                server.url.removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)]
            )
            for server in frontends
        ]
        for channel in channels:
            stack.enter_context(channel)
        server = grpc.server(stack.enter_context(ThreadPoolExecutor(4)), [Balancer(channels)])
        server.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        stack.callback(server.stop, None)
        yield stack.enter_context(Client(server))


class Forward(socketserver.BaseRequestHandler):
    """Like a Kubernetes Service, ties each connection to a frontend that is ready just then."""

    def handle(self):
        url = urlsplit(self.server.ready.url)
        with (
            socket.create_connection((url.hostname, url.port)) as frontend,
            contextlib.suppress(ConnectionError),
        ):
            peers = {self.request: frontend, frontend: self.request}
            while True:
                source = select.select(peers, [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                peers[source].sendall(data)


@pytest.fixture
def one_address():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as service:
        service.daemon_threads = True
        service.url = f"grpc://127.0.0.1:{service.server_address[1]}"
        threading.Thread(target=service.serve_forever, args=[0.05]).start()
        yield service
        service.shutdown()


def test_each_sees_at_once_what_the_other_acknowledged(pair):
    one, other = pair
    one.execute("CREATE TABLE t (n INT)")
    for n in range(1, 11):
        writer, reader = pair if n % 2 else reversed(pair)
        writer.execute(f"INSERT INTO t VALUES ({n})")
        assert reader.count("t") == n
    other.execute("DELETE FROM t WHERE n > 1")
    assert one.rows("SELECT * FROM t") == [(1,)]
    other.execute("ALTER TABLE t ADD COLUMN s TEXT")
    assert one.rows("SELECT * FROM t") == [(1, None)]
    other.execute("DROP TABLE t")
    with fails(NOT_FOUND):
        one.rows("SELECT * FROM t")
    other.execute("CREATE TABLE t (s TEXT)")
    other.execute("INSERT INTO t VALUES ('new')")
    assert one.rows("SELECT * FROM t") == [("new",)]


def test_of_two_that_race_for_a_key_one_wins(pair):
    def insert(db):
        won = 0
        for key in range(15):
            try:
                won += db.execute(f"INSERT INTO t VALUES ({key})")
            except Exception as error:
                if f"({ALREADY_EXISTS};" not in str(error):
                    raise
        return won

    pair[0].execute("CREATE TABLE t (id INT PRIMARY KEY)")
    with ThreadPoolExecutor() as pool:
        assert sum(pool.map(insert, pair)) == 15
    assert pair[1].rows("SELECT id FROM t ORDER BY id") == [(key,) for key in range(15)]


def test_tickets_and_prepared_statements_work_on_any_frontend(pair, balanced):
    balanced.execute("CREATE TABLE t (n BIGINT)")
    assert balanced.execute("INSERT INTO t VALUES (?)", [1]) == 1
    assert balanced.ingest("t", pa.table({"n": [2, 3]})) == 2
    with balanced.connection.cursor() as cursor:
        for least, total in [(1, 6), (3, 3), (2, 5)]:
            cursor.execute("SELECT sum(n) FROM t WHERE n >= ?", [least])
            assert cursor.fetchall() == [(total,)]


def test_a_first_handle_never_runs_with_values_that_were_replaced_elsewhere(frontends):
    with flight.connect(frontends[0].url) as one, flight.connect(frontends[1].url) as other:
        request = sql.ActionCreatePreparedStatementRequest(query="SELECT ? + 1")
        (reply,) = one.do_action(flight_action("CreatePreparedStatement", request))
        prepared = sql.ActionCreatePreparedStatementResult()
        assert Any.FromString(reply.body.to_pybytes()).Unpack(prepared)
        handle = prepared.prepared_statement_handle
        query = flight_descriptor(
            sql.CommandPreparedStatementQuery(prepared_statement_handle=handle)
        )

        def bind(client, value):
            values = pa.table({"n": [value]})
            with client.do_put(query, values.schema)[0] as writer:
                writer.write_table(values)

        def run(client):
            return rows_of(
                client.do_get(client.get_flight_info(query).endpoints[0].ticket).read_all()
            )

        for earlier, later in [(one, other), (other, one)]:
            bind(earlier, 10)
            bind(later, 20)
            with pytest.raises(pa.ArrowInvalid, match="no values are bound"):
                run(earlier)
            assert run(later) == [(21,)]


def test_tokens_and_tickets_work_on_any_frontend(binary, tmp_path):
    subprocess.run([binary, "init", tmp_path / "keys"], check=True, capture_output=True)
    node, login = (
        tomllib.loads((tmp_path / "keys" / name).read_text())
        for name in ("frontend.toml", "client.toml")
    )
    secret = [f"--secret={node['secret']}"]
    with (
        Cluster(binary, tmp_path, 1, secret, [*secret, f"--admin={node['admin']}"]) as cluster,
        flight.connect(cluster.url) as one,
        flight.connect(cluster.add_frontend().url) as other,
    ):

        def run(client, ticket, header):
            return rows_of(
                client.do_get(ticket, flight.FlightCallOptions(headers=[header])).read_all()
            )

        admin = one.authenticate_basic_token(login["user"], login["password"])
        query = flight.FlightDescriptor.for_command("SELECT 7")
        info = one.get_flight_info(query, flight.FlightCallOptions(headers=[admin]))
        assert run(other, info.endpoints[0].ticket, admin) == [(7,)]

        run(one, flight.Ticket("CREATE USER ann PASSWORD 'a long password' READ ONLY"), admin)
        ((token,),) = run(other, flight.Ticket("CREATE TOKEN board FOR ann"), admin)
        ann = (b"authorization", f"Bearer {token}".encode())
        assert run(one, flight.Ticket("SELECT 8"), ann) == [(8,)]
        run(other, flight.Ticket("DROP TOKEN board"), admin)
        with pytest.raises(flight.FlightUnauthenticatedError):
            run(one, flight.Ticket("SELECT 8"), ann)


def test_a_rolling_restart_of_frontends_fails_nothing(binary, tmp_path, one_address):
    done, written = threading.Event(), []

    def work():
        with Client(one_address) as db:
            db.execute("CREATE TABLE t (n BIGINT)")
            while not done.is_set():
                written.append(db.execute("INSERT INTO t VALUES (?)", [len(written)]))
                assert db.count("t") == len(written)

    def wait_for_work():
        before = len(written)
        eventually(lambda: worker.done() or len(written) > before + 1)

    with (
        Cluster(binary, tmp_path, 1, frontend_args=["--drain-delay", "1ms"]) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        one, other = cluster.frontend, cluster.add_frontend()
        one_address.ready = one
        worker = pool.submit(work)
        try:
            for leaving, staying in [(one, other), (other, one)] * 2:
                wait_for_work()
                one_address.ready = staying
                leaving.signal(signal.SIGTERM)
                assert leaving.wait(30) == 0
                leaving.start()
            wait_for_work()
        finally:
            done.set()
        worker.result()
        assert len(written) >= 10
