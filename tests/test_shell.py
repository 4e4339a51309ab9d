"""`wingmate sql`: scripts, output formats, and the shell in a terminal."""

import contextlib
import json
import os
import pty
import re
import select
import subprocess
import termios
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.commands import assert_refused, assert_succeeded, run_with_input

PROMPT, CONTINUATION = "wingmate> ", "      ... "
COLUMNS = 60
# The program is the leader of a new session, so the first terminal that it opens becomes its own.
ATTACH = 'exec "$@" <>"$0" >&0 2>&0'


class Terminal:
    def __init__(self, screen):
        self.screen = screen
        self.unread = b""

    def expect(self, text):
        """What appears up to `text`."""
        deadline = time.monotonic() + 30
        while text.encode() not in self.unread:
            ready, _, _ = select.select([self.screen], [], [], max(0, deadline - time.monotonic()))
            assert ready, f"expected {text!r} after {self.unread[-2000:]!r}"
            self.unread += os.read(self.screen, 1 << 16)
        shown, self.unread = self.unread.split(text.encode(), 1)
        return shown.decode()

    def type(self, keys):
        os.write(self.screen, keys.encode())

    def enter(self, keys, prompt=PROMPT):
        """Types a line, and returns what is printed between it and the next prompt."""
        self.type(keys + "\r")
        self.expect("\n")
        return self.expect(prompt)


@pytest.fixture
def terminal(cluster, tmp_path):
    @contextlib.contextmanager
    def start(subcommand, *args):
        screen, device = pty.openpty()
        termios.tcsetwinsize(device, (24, COLUMNS))
        command = [cluster.binary, subcommand, "--url", cluster.url, *args]
        process = subprocess.Popen(
            ["sh", "-c", ATTACH, os.ttyname(device), *command],
            env=os.environ | {"TERM": "xterm", "XDG_STATE_HOME": str(tmp_path)},
            start_new_session=True,
        )
        try:
            yield Terminal(screen), process
        finally:
            process.kill()
            process.wait()
            os.close(screen)
            os.close(device)

    return start


@pytest.fixture
def shell(terminal):
    with terminal("sql") as (shell, _):
        shell.expect(PROMPT)
        yield shell


def output(cluster, format, sql):
    result = run_with_input(cluster, sql.encode(), "sql", "--format", format)
    assert_succeeded(result)
    return result.stdout


@pytest.mark.usefixtures("db")
def test_sql_runs_a_script(cluster):
    script = """CREATE TABLE t (s TEXT); INSERT INTO t VALUES ('a;b');
                SELECT upper(s) AS loud FROM t;"""
    result = cluster.run("sql", "-c", script)
    assert_succeeded(result)
    assert "loud" in result.stdout
    assert "A;B" in result.stdout


def test_sql_stops_at_the_first_error(cluster, db):
    script = "CREATE TABLE t (a INT); SELECT * FROM nowhere; INSERT INTO t VALUES (1)"
    assert_refused(cluster.run("sql", "-c", script), "nowhere")
    assert db.count("t") == 0


def test_an_error_points_at_its_place_in_the_file(cluster, tmp_path):
    script = tmp_path / "script.sql"
    script.write_text("\ufeffSELECT 1;\nSELECT 2; SELECT '漢字' +\t) 1;\n")
    result = cluster.run("sql", "--file", script)
    assert_refused(result, "line 2, column 25")
    assert result.stderr.splitlines()[-2:] == [
        "LINE 2: SELECT 2; SELECT '漢字' + ) 1;",
        "                                  ^",
    ]


def test_a_table_is_aligned_and_shows_no_control_character(cluster):
    sql = "SELECT * FROM (VALUES ('漢字', 5), ('a' || chr(27), NULL)) v(text, number)"
    assert output(cluster, "table", sql).decode().splitlines() == [
        "+---------+--------+",
        "| text    | number |",
        "+---------+--------+",
        "| 漢字    |      5 |",
        "| a\\u{1b} |   NULL |",
        "+---------+--------+",
        "(2 rows)",
    ]


def test_csv_loads_back_as_it_was(cluster, db):
    texts = ["", None, " a ", 'q"q', "x,y;z", "two\r\nlines", "=1+1", "\x1b[2J"]
    data = {"n": range(8), "s": texts, "b": [b"\x00\xff"] * 8, "list": [[0.1, None]] * 8}
    db.ingest("t", pa.table(data), mode="create")
    rows = db.rows("SELECT * FROM t ORDER BY n")
    csv = output(cluster, "csv", "SELECT * FROM t")
    assert_succeeded(run_with_input(cluster, csv, "load", "t", "-"))
    assert db.rows("SELECT * FROM t ORDER BY n") == [row for row in rows for _ in range(2)]


def test_a_spreadsheet_gets_no_formula(cluster):
    printed = output(cluster, "spreadsheet", """SELECT '=1+1' AS "@a", -1 AS b, 'é' AS c""")
    assert printed.decode() == """\ufeff"'@a",b,c\n"'=1+1",-1,é\n"""


def test_json_loses_no_value(cluster):
    sql = """SELECT a.x, b.x, CAST('NaN' AS DOUBLE) AS nan, NULL AS nothing
             FROM (SELECT 1 AS x) a, (SELECT 2 AS x) b"""
    expected = {"x": 1, "x_2": 2, "nan": "NaN", "nothing": None}
    assert json.loads(output(cluster, "json", sql)) == expected


def test_parquet(cluster):
    printed = output(cluster, "parquet", "SELECT n FROM generate_series(1, 20000) n ORDER BY n")
    assert pq.read_table(pa.BufferReader(printed))["n"].to_pylist() == list(range(1, 20001))


@pytest.mark.parametrize("format", ["table", "csv", "json"])
def test_rows_stream_to_a_reader_that_may_stop(cluster, format):
    sql = "SELECT n FROM generate_series(1, 1000000000000) n"
    command = [cluster.binary, "sql", "--url", cluster.url, "--format", format, "-c", sql]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert b"n" in process.stdout.read(100)
        process.stdout.close()
        assert process.wait(30) == 0


def test_a_statement_ends_only_at_its_semicolon(shell):
    shell.enter("SELECT upper('a;", CONTINUATION)
    shell.enter("b') -- not yet;", CONTINUATION)
    printed = shell.enter("AS loud; -- now")
    assert "A;\\nB" in printed
    assert "Time: " in printed


@pytest.mark.usefixtures("events")
def test_the_shell_describes_tables(shell):
    assert "events" in shell.enter("\\d")
    assert re.search(r"(?s)\ba\b.*INTEGER.*others.*TEXT", shell.enter("\\d Events;"))
    assert "does not exist" in shell.enter("\\d nowhere")


def test_the_shell_outlives_errors_and_interrupts(shell):
    assert "nowhere" in shell.enter("SELECT * FROM nowhere;")
    shell.enter("SELECT 'never finished", CONTINUATION)
    shell.type("\x03")
    shell.expect(PROMPT)
    shell.type("SELECT n FROM generate_series(1, 1000000000000) n;\r")
    shell.expect("+--")
    shell.type("\x03")
    assert "cancelled" in shell.expect(PROMPT)
    assert "42" in shell.enter("SELECT 6 * 7;")


def test_tab_completes_names(shell, db):
    db.execute('CREATE TABLE voyages (distance INT, "Port Name" TEXT)')
    db.execute("INSERT INTO voyages VALUES (1234, 'Oslo')")
    assert "| Oslo      |     1234 |" in shell.enter("sel\t por\t, v.dis\t FROM voy\t v;")


def test_tables_fit_the_terminal(shell):
    sql = "SELECT n * 1000000007 AS n, repeat('漢', 50) AS s FROM generate_series(1, 2) n;"
    lines = re.findall(r"[+|].*[+|]", shell.enter(sql))
    assert {len(line) + line.count("漢") for line in lines} == {COLUMNS}
    assert "2000000014" in lines[-2]
    assert "…" in lines[-2]
    shell.enter("\\x")
    assert "s | " + "漢" * 50 in shell.enter(sql)


@pytest.mark.parametrize("format", ["table", "csv", "json"])
def test_control_characters_do_not_reach_the_terminal(shell, format):
    shell.enter(f"\\format {format}")
    printed = shell.enter("SELECT chr(27) || '[2J' || chr(155) || chr(7) AS s;")
    assert "[2J" in printed
    assert not re.search("\x1b\\[2J|\x9b|\x07", printed)


def test_history_is_kept_without_passwords(terminal, tmp_path):
    with terminal("sql") as (shell, process):
        shell.expect(PROMPT)
        shell.enter("SELECT", CONTINUATION)
        shell.enter("6 * 7;")
        shell.enter("CREATE USER 1 Password", CONTINUATION)
        shell.enter("'hunter2';")
        shell.type("\x04")
        assert process.wait(30) == 0
    assert "hunter2" not in (tmp_path / "wingmate" / "history").read_text()
    with terminal("sql") as (shell, _):
        shell.expect(PROMPT)
        shell.type("\x1b[A\r")
        assert "42" in shell.expect("Time: ")


@pytest.mark.usefixtures("db")
def test_load_shows_its_progress(terminal, tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with terminal("load", "t", tmp_path / "a.csv") as (screen, _):
        assert "loading" in screen.expect("loaded 1 row")
