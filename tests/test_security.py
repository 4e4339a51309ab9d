"""A cluster made by the recipe in docs/security.md lets in its users, and nobody else."""

import stat
from collections import deque

import pyarrow as pa
import pytest
from flightsql import flightsql_pb2 as messages
from flightsql.client import flight_action, flight_descriptor
from google.protobuf.any_pb2 import Any
from pyarrow import flight

from tests.harness import (
    ALREADY_EXISTS,
    INVALID_ARGUMENT,
    NOT_FOUND,
    PERMISSION_DENIED,
    UNAUTHENTICATED,
    eventually,
    fails,
)
from tests.secured import MACHINES, PASSWORD, bearer, run, site_by_recipe


@pytest.fixture(scope="module")
def site(binary, tmp_path_factory):
    with site_by_recipe(binary, tmp_path_factory.mktemp("security")) as site:
        yield site


@pytest.fixture(scope="module")
def admin(site):
    with site.login("admin", site.setting("client.toml", "password")) as db:
        db.execute(f"""
            CREATE USER reader PASSWORD '{PASSWORD}';
            CREATE USER writer PASSWORD '{PASSWORD}' READ WRITE;
            CREATE TABLE t (a INT, b INT) CLUSTERED BY (a) INTO 2 SHARDS;
            INSERT INTO t SELECT n, -n FROM generate_series(1, 100) n""")
        yield db


@pytest.fixture(scope="module")
def reader(site, admin):
    with site.login("reader") as db:
        yield db


@pytest.fixture(scope="module")
def writer(site, admin):
    with site.login("writer") as db:
        yield db


def test_the_recipe_ends_in_a_query_over_several_machines(site, admin):
    printed = (site.directory / "commands.log").read_text()
    for name in ("node1", "node2"):
        assert site.servers[name].url.startswith(f"grpc+tls://{MACHINES[name]}:")
        assert site.servers[name].url in printed
    join = "SELECT count(*) FROM t x JOIN t y ON x.a = -y.b"
    plan = admin.explain(join)
    assert plan.shuffles + plan.broadcasts > 0
    assert admin.value(join) == 100


def test_init_keeps_its_files_private_and_overwrites_none(binary, site):
    files = {file: file.read_bytes() for file in site.keys.iterdir()}
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in [site.keys, *files])
    again = run(binary, "init", site.keys)
    assert again.returncode != 0
    assert "exists" in again.stderr
    assert {file: file.read_bytes() for file in site.keys.iterdir()} == files


@pytest.mark.parametrize("subcommand", ["standalone", "datanode", "frontend"])
def test_a_server_without_credentials_stays_on_loopback(binary, tmp_path, subcommand):
    frontend = ["--catalog", tmp_path, "--datanode", "grpc://127.0.0.1:1"]
    place = frontend if subcommand == "frontend" else ["--data", tmp_path]
    outcome = run(binary, subcommand, *place, "--listen", "0.0.0.0:0")
    assert (outcome.returncode, outcome.stdout) == (1, "")
    assert "wingmate init" in outcome.stderr


TABLE = flight.FlightDescriptor.for_path("t")


def put(client, options):
    writer, _ = client.do_put(TABLE, pa.schema([("a", pa.int32())]), options)
    writer.close()


CALLS = {
    "get": lambda client, options: client.do_get(flight.Ticket(b"SELECT 1"), options).read_all(),
    "put": put,
    "info": lambda client, options: client.get_flight_info(TABLE, options),
    "schema": lambda client, options: client.get_schema(TABLE, options),
    "list": lambda client, options: list(client.list_flights(options=options)),
    "action": lambda client, options: list(client.do_action(("status", b""), options)),
    "exchange": lambda client, options: client.do_exchange(TABLE, options)[1].read_all(),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("server", ["gateway", "node1"])
def test_every_call_needs_credentials(site, admin, server, call):
    wrong = [None, bearer("wrong"), bearer("a.b.c")]
    if server == "node1":
        wrong.append(bearer(site.login_token("reader")))
    with site.flight(server) as client:
        for options in wrong:
            with pytest.raises((flight.FlightError, OSError), match="unauthenticated error"):
                CALLS[call](client, options)


@pytest.mark.parametrize("user", ["reader", "nobody"])
def test_a_wrong_password_does_not_tell_who_exists(site, admin, user):
    with fails(UNAUTHENTICATED, "the user or the password is wrong"):
        site.login(user, "wrong-horse")


def test_clients_need_tls_and_the_authority(site):
    url = site.servers["gateway"].url
    for address in (url, url.replace("+tls", "")):
        with flight.connect(address) as client, pytest.raises(flight.FlightUnavailableError):
            list(client.list_flights())


def test_a_frontend_with_another_secret_is_turned_away(site, admin):
    with pytest.raises(RuntimeError, match="its cluster's secret"):
        site.add_frontend("stranger", "--secret", "the secret of another cluster")


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO t VALUES (0, 0)",
        "UPDATE t SET b = 0",
        "DELETE FROM t",
        "TRUNCATE t",
        "DROP TABLE t",
        "ALTER TABLE t SET (number_of_replicas = 0)",
        "CREATE TABLE u AS SELECT 1 AS a",
        "CREATE VIEW v AS SELECT 1",
        "CREATE INDEX i ON t (b)",
        "SELECT 1; DELETE FROM t; SELECT 1",
    ],
)
def test_a_read_only_user_changes_nothing(reader, sql):
    with fails(PERMISSION_DENIED, "read-only"):
        reader.execute(sql)
    assert reader.rows("SELECT count(*), sum(b) FROM t") == [(100, -5050)]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * INTO u FROM t",
        "EXPLAIN ANALYZE DELETE FROM t",
        "WITH gone AS (DELETE FROM t RETURNING a) SELECT * FROM gone",
        "WITH one AS (SELECT 1) INSERT INTO t SELECT 0, 0 FROM one",
    ],
)
def test_a_query_hides_no_write(reader, sql):
    with pytest.raises(Exception, match="Unimplemented|InvalidArgument|PermissionDenied"):
        reader.rows(sql)
    assert (reader.tables(), reader.count("t")) == ({"t"}, 100)


def test_only_a_read_write_user_ingests(reader, writer):
    rows = pa.table({"a": [1]})
    with fails(PERMISSION_DENIED):
        reader.ingest("loaded", rows, "create")
    assert writer.ingest("loaded", rows, "create") == 1
    with fails(PERMISSION_DENIED):
        reader.ingest("loaded", rows)
    writer.execute("DROP TABLE loaded")


@pytest.mark.parametrize(
    "sql",
    [
        f"CREATE USER friend PASSWORD '{PASSWORD}'",
        "ALTER USER writer ADMIN",
        "ALTER USER reader PASSWORD 'another-horse'",
        "DROP USER reader",
        "CREATE TOKEN mine FOR writer",
        "DROP TOKEN theirs",
        "ALTER CLUSTER DRAIN DATANODE 'grpc://127.0.0.1:1'",
    ],
)
def test_only_an_administrator_manages_users_and_datanodes(writer, sql):
    with fails(PERMISSION_DENIED, "administrator"):
        writer.execute(sql)


@pytest.mark.parametrize(
    ("sql", "status"),
    [
        (f"CREATE USER reader PASSWORD '{PASSWORD}'", ALREADY_EXISTS),
        ("CREATE USER hasty PASSWORD 'short'", INVALID_ARGUMENT),
        ("CREATE USER hasty READ ONLY", INVALID_ARGUMENT),
        ("ALTER USER admin READ ONLY", INVALID_ARGUMENT),
        ("ALTER USER nobody ADMIN", NOT_FOUND),
        ("CREATE TOKEN orphan FOR nobody", NOT_FOUND),
        ("DROP TOKEN unknown", NOT_FOUND),
    ],
)
def test_a_statement_about_users_that_makes_no_sense(admin, sql, status):
    with fails(status):
        admin.execute(sql)


def test_a_login_follows_its_user_on_every_frontend(site, admin):
    admin.execute(f"CREATE USER guest PASSWORD '{PASSWORD}' READ WRITE")
    token = site.login_token("guest")
    with site.client("second", token) as db:
        db.execute("DELETE FROM t WHERE a < 0")
        admin.execute("ALTER USER guest READ ONLY")
        with fails(PERMISSION_DENIED):
            db.execute("DELETE FROM t WHERE a < 0")
    with site.flight() as client:
        change = flight.Ticket(b"ALTER USER guest PASSWORD 'another-horse'")
        client.do_get(change, bearer(token)).read_all()
    assert not site.accepts(token)
    with fails(UNAUTHENTICATED):
        site.login("guest")
    with site.login("guest", "another-horse") as db:
        admin.execute("DROP USER guest")
        with fails(UNAUTHENTICATED):
            db.rows("SELECT 1")


def test_a_login_expires_and_a_service_token_lasts_until_revoked(site, admin):
    service = admin.value("CREATE TOKEN grafana FOR reader")
    brief = site.add_frontend("brief", "--token-lifetime", "1s")
    login = site.login_token("reader", "brief")
    eventually(lambda: not site.accepts(login, "second"))
    assert all(site.accepts(service, name) for name in ("gateway", "second", "brief"))
    brief.kill()
    assert admin.rows("SELECT * FROM system.tokens") == [("grafana", "reader")]
    admin.execute("DROP TOKEN grafana")
    assert not site.accepts(service, "second")


def test_a_service_token_cannot_outlive_its_user_or_set_a_password(site, admin):
    create = f"CREATE USER tool PASSWORD '{PASSWORD}'"
    token = admin.value(f"{create}; CREATE TOKEN tool FOR tool")
    with site.client(token=token) as db, fails(PERMISSION_DENIED):
        db.execute("ALTER USER tool PASSWORD 'another-horse'")
    admin.execute(f"DROP USER tool; {create}")
    assert not site.accepts(token)


def test_tickets_and_prepared_statements_are_their_users_own(site, admin):
    mine, theirs = (bearer(site.login_token(user)) for user in ("reader", "writer"))
    with site.flight() as client, site.flight("second") as second:
        ticket = client.get_flight_info(TABLE, mine).endpoints[0].ticket
        request = messages.ActionCreatePreparedStatementRequest(query="SELECT * FROM t")
        (reply,) = client.do_action(flight_action("CreatePreparedStatement", request), mine)
        result = messages.ActionCreatePreparedStatementResult()
        assert Any.FromString(reply.body.to_pybytes()).Unpack(result)
        handle = result.prepared_statement_handle
        prepared = flight_descriptor(
            messages.CommandPreparedStatementQuery(prepared_statement_handle=handle)
        )

        assert second.do_get(ticket, mine).read_all().num_rows == 100
        assert second.get_flight_info(prepared, mine).schema.names == ["a", "b"]
        with pytest.raises(flight.FlightUnauthorizedError):
            second.do_get(ticket, theirs)
        with pytest.raises(flight.FlightUnauthorizedError):
            second.get_flight_info(prepared, theirs)


def test_users_see_and_cancel_only_their_own_statements(site, admin, reader, writer):
    endless = b"SELECT * FROM generate_series(1, 1000000000000)"
    find = "SELECT id FROM system.queries WHERE state = 'running' AND user_name = 'reader'"
    with site.flight() as client:
        rows = client.do_get(flight.Ticket(endless), bearer(site.login_token("reader")))
        query = admin.value(find)
        assert writer.rows(find) == []
        with fails(PERMISSION_DENIED):
            writer.execute(f"CANCEL QUERY '{query}'")
        reader.execute(f"CANCEL QUERY '{query}'")
        # `read_all` would turn the status into a KeyboardInterrupt.
        with pytest.raises((flight.FlightCancelledError, pa.ArrowCancelled)):
            deque(rows, maxlen=0)
    assert writer.rows("SELECT * FROM system.users") == [("writer", "READ WRITE")]


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE USER one PASSWORD '{}'",
        "-- Bob's login\nCREATE USER two PASSWORD '{}'",
        "/* new */CREATE USER \"three\" PASSWORD'{}'",
        "CREATE USER four PASSWORD {}",
        "CREATE USER five '{}'",
        "CREATE USER six PASSWORD '{}",
    ],
)
def test_a_password_is_never_shown(site, admin, sql):
    password, shown = f"hidden{len(sql)}word", ""
    try:
        admin.execute(sql.format(password))
    except admin.connection.Error as error:
        shown = str(error)
    shown += str(admin.rows("SELECT sql, error FROM system.queries"))
    assert password not in shown + (site.directory / "gateway.log").read_text()


def test_no_secret_is_in_a_log_a_plan_or_the_catalog(binary, site, admin):
    service = admin.value("CREATE TOKEN audited FOR reader")
    login = site.login_token("reader")
    assert site.accepts(service)
    assert site.accepts(login)
    admin.execute("DROP TOKEN audited")
    shown = admin.analyze("SELECT b, count(*) FROM t GROUP BY b").text
    shown += str(admin.rows("SELECT * FROM system.queries"))
    shown += run(binary, "frontend", "--config", site.keys / "frontend.toml", "--help").stdout
    shown += run(binary, "sql", "--config", site.keys / "client.toml", "--help").stdout
    for file in [*site.directory.glob("*.log"), *site.directory.glob("gateway/**/*.json")]:
        shown += file.read_text()
    secret = site.setting("datanode.toml", "secret")
    password = site.setting("client.toml", "password")
    assert [text for text in (secret, password, PASSWORD, service, login) if text in shown] == []
