"""`wingmate load`."""

import csv
import gzip
import io
import os
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.commands import assert_refused, assert_succeeded, run_with_input


@pytest.fixture
def parquet(tmp_path):
    def write(name, **columns):
        pq.write_table(pa.table(columns), tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def load(cluster, db, tmp_path):
    """Loads texts or bytes into `t`, as the files 1.txt, 2.txt, ..."""

    def run(*contents, flags=""):
        paths = [tmp_path / f"{n + 1}.txt" for n in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return cluster.run("load", *flags.split(), "t", *paths)

    return run


def test_load_creates_a_missing_table(cluster, db, parquet):
    files = [
        parquet("one.parquet", a=[1, 2], s=["x", None]),
        parquet("two.parquet", a=[3], s=["z"]),
    ]
    assert_succeeded(cluster.run("load", "t", *files))
    assert db.rows("SELECT * FROM t ORDER BY a") == [(1, "x"), (2, None), (3, "z")]


@pytest.mark.usefixtures("events")
def test_load_appends_by_column_name(cluster, db, parquet):
    file = parquet("more.parquet", others=["new"] * 3, a=[5, 15, 99])
    assert_succeeded(cluster.run("load", "events", file))
    assert db.rows("SELECT a FROM events WHERE others = 'new' ORDER BY a") == [(5,), (15,), (99,)]


def test_a_load_that_is_repeated_with_its_key_adds_nothing(db, load):
    for key, rows in [("monday", 2), ("monday", 2), ("tuesday", 4)]:
        result = load("n\n1\n2\n", flags=f"--idempotency-key load-{key}")
        assert_succeeded(result)
        assert "loaded 2 rows" in result.stdout
        assert db.count("t") == rows
    assert_refused(load("n\n3\n", flags="--idempotency-key load-monday"), "idempotency key")
    assert db.count("t") == 4


@pytest.mark.parametrize("fault", ["cut off", "empty", "missing"])
def test_load_with_one_bad_file_adds_nothing(cluster, db, parquet, fault):
    db.execute("CREATE TABLE t (a INT)")
    good, bad = parquet("good.parquet", a=range(1000)), parquet("bad.parquet", a=range(1000))
    if fault == "missing":
        bad.unlink()
    else:
        os.truncate(bad, bad.stat().st_size // 2 if fault == "cut off" else 0)
    assert_refused(cluster.run("load", "t", good, bad), "bad.parquet")
    assert db.count("t") == 0


def test_load_that_fails_midway_creates_no_table(cluster, db, parquet):
    good, bad = parquet("good.parquet", a=range(50000)), parquet("bad.parquet", a=range(1000))
    # The footer stays valid, so the fault shows only after the first file has been sent.
    with bad.open("r+b") as file:
        file.seek(4)
        file.write(b"\xff" * 64)
    assert_refused(cluster.run("load", "t", good, bad), "bad.parquet")
    assert "t" not in db.tables()


def test_load_checks_page_checksums(cluster, db, tmp_path):
    file, marker = tmp_path / "flipped.parquet", b"a value to damage"
    table = pa.table({"text": [marker.decode()]})
    pq.write_table(
        table, file, compression="none", write_statistics=False, write_page_checksum=True
    )
    file.write_bytes(file.read_bytes().replace(marker, marker.upper()))
    assert_refused(cluster.run("load", "t", file), "flipped.parquet")
    assert "t" not in db.tables()


def test_load_refuses_to_lose_digits(cluster, db, parquet):
    db.execute("CREATE TABLE t (price DECIMAL(9,2))")
    file = parquet("prices.parquet", price=[Decimal("1.500"), Decimal("1.505")])
    assert_refused(cluster.run("load", "t", file), "price")
    assert db.count("t") == 0


@pytest.mark.parametrize(
    ("written", "changed"),
    [
        # The file's count of rows, before its list of one row group.
        (b"\x16\x06\x19\x1c\x19", b"\x16\x00\x19\x1c\x19"),
        # The column's size statistics give way to a list in the field of the Bloom filter's length.
        (b"\x3c\x29\x06\x19\x26\x00\x06\x00", b"\x29\x1c\x1c\x25\x7e\x00\x00"),
        # The offset of the data is followed by a dictionary's of zero, and then the statistics.
        (b"\x26\x08\x3c", b"\x26\x08\x26\x00\x1c"),
    ],
    ids=["no total of rows", "a private field", "a dictionary at zero"],
)
def test_footers_of_other_writers(db, load, written, changed):
    file = io.BytesIO()
    pq.write_table(pa.table({"a": [1, 2, 3]}), file, use_dictionary=False)
    content = file.getvalue()
    assert content.count(written) == 1
    length = int.from_bytes(content[-8:-4], "little") + len(changed) - len(written)
    content = content[:-8].replace(written, changed) + length.to_bytes(4, "little") + b"PAR1"
    assert_succeeded(load(content))
    assert db.value("SELECT sum(a) FROM t") == 6


def test_a_new_table_has_the_columns_of_all_files(cluster, db, parquet, tmp_path):
    narrow = parquet("narrow.parquet", a=pa.array([1], pa.int8()), f=pa.array([0.5], pa.float32()))
    wide = parquet("wide.parquet", F=[0.1], A=[2**40])
    (tmp_path / "more.csv").write_text("day,a\n2024-01-31,7\n")
    assert_succeeded(cluster.run("load", "t", narrow, wide, tmp_path / "more.csv"))
    assert db.rows("SELECT * FROM t ORDER BY a") == [
        (1, 0.5, None),
        (7, None, date(2024, 1, 31)),
        (2**40, 0.1, None),
    ]


CLEAN = "id,name,price,day\n1,Zoë,1234.5,2024-01-02\n2,,-0.25,2024-03-31\n"
CLEAN_ROWS = [(1, "Zoë", 1234.5, date(2024, 1, 2)), (2, None, -0.25, date(2024, 3, 31))]
CLEAN_JSON = """{"id": 1, "name": "Zo\\u00eb", "price": 1234.5, "day": "02/01/2024"}\r\n
{"day": "31/03/2024", "price": -25e-2, "id": 2}"""


def with_days(first, second):
    return CLEAN.replace("2024-01-02", first).replace("2024-03-31", second)


AS_SAVED = {
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16 and tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "cr": CLEAN.replace("\n", "\r").rstrip(),
    "german": "sep=;\nid;name;price;day\n1;Zoë;1.234,5;02.01.2024\n2;;-0,25;31.03.2024\n",
    "title and blanks": "Prices, 2024\n\n" + CLEAN.replace("\n2,", "\n \n,,,\n2,") + "\n",
    "spreadsheet": "Prices,,,,\n" + CLEAN.replace("\n", ",\n").replace("1234.5", '"1,234.5"'),
    "padded": CLEAN.replace(",", ", "),
    "all quoted": "\n".join('"' + row.replace(",", '","') + '"' for row in CLEAN.split()),
    "month first": with_days("1/2/2024", "3/31/2024"),
    "month names": with_days("2-Jan-2024", '"March 31st, 2024"'),
    "gzip": gzip.compress(CLEAN[:30].encode()) + gzip.compress(CLEAN[30:].encode()),
    "json in zstd": pa.compress(CLEAN_JSON.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_creates_and_fills_a_table(db, load, form):
    assert_succeeded(load(AS_SAVED[form]))
    assert_succeeded(load(AS_SAVED[form]))
    assert db.rows("SELECT id, name, price, day FROM t ORDER BY id") == sorted(
        CLEAN_ROWS * 2, key=lambda row: row[0]
    )


@pytest.mark.parametrize("form", ["csv", "parquet in gzip"])
def test_standard_input(cluster, db, parquet, form):
    file = parquet("a.parquet", a=[1, 2])
    data = b"a\n1\n2\n" if form == "csv" else gzip.compress(file.read_bytes())
    assert_succeeded(run_with_input(cluster, data, "load", "t", "-"))
    assert db.rows("SELECT a FROM t ORDER BY a") == [(1,), (2,)]


def test_inferred_types_lose_nothing(db, load):
    instant = datetime(2024, 1, 31, 4, 30, tzinfo=UTC)
    columns = {
        "zip": (["99501", "00501"], ["99501", "00501"]),
        "phone": (["+4930123", "+1555"], ["+4930123", "+1555"]),
        "bigint": ([str(2**63 - 1), str(-(2**63))], [2**63 - 1, -(2**63)]),
        "long": (["1", str(2**63)], [Decimal(1), Decimal(2**63)]),
        "longer": (["1", "9" * 39], ["1", "9" * 39]),
        "late": (["1", "0.30000000000000004"], [1.0, 0.1 + 0.2]),
        "exact": ([str(2**53 + 1), "0.5"], [Decimal(2**53 + 1), Decimal("0.5")]),
        "huge": (["1e999", "1"], ["1e999", "1"]),
        "inf": (["-inf", "1e-7"], [float("-inf"), 1e-7]),
        "flag": (["TRUE", "false"], [True, False]),
        "local": (
            ["2024-01-31", "2024/01/31 12:05 AM"],
            [datetime(2024, 1, 31), datetime(2024, 1, 31, 0, 5)],
        ),
        "zoned": (["2024-01-31T10:00:00+05:30", "2024-01-31 04:30Z"], [instant, instant]),
        "spaces": ([" a ", '""'], [" a ", ""]),
    }
    rows = zip("12", *(texts for texts, _ in columns.values()), strict=True)
    first, second = (f"n,{','.join(columns)}\n{','.join(row)}\n" for row in rows)
    assert_succeeded(load(first, second))
    loaded = db.arrow("SELECT * FROM t ORDER BY n").to_pydict()
    for name, (_, values) in columns.items():
        assert loaded[name] == values, name
        assert type(loaded[name][0]) is type(values[0]), name


def test_a_stray_value_that_makes_a_column_text_is_named(db, load):
    result = load("a,b\n1,x\n2,y\nn/a,z\n")
    assert_succeeded(result)
    assert '"n/a"' in result.stderr
    assert "row 3" in result.stderr
    assert db.rows("SELECT a FROM t ORDER BY b") == [("1",), ("2",), ("n/a",)]


def test_rows_across_chunks(db, load):
    """Only the last row shows the type of `x` and the order of `day`."""
    count, text = 3000, 'a "quoted",\r\nline ' * 50
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["x", "day", "text"])
    writer.writerows([n, "01/02/2024", text] for n in range(count))
    content = file.getvalue() + '0.5,13/02/2024,5" disk\n'
    assert_succeeded(load(content))
    assert db.rows("SELECT day, text, count(*), sum(x) FROM t GROUP BY 1, 2 ORDER BY 1") == [
        (date(2024, 2, 1), text, count, sum(range(count))),
        (date(2024, 2, 13), '5" disk', 1, 0.5),
    ]
    place = f"row {count + 2} (line {count * 51 + 3})"
    assert_refused(load(content + "oops,,\n"), "1.txt", place, '"x"', "oops")
    assert db.count("t") == count + 1


@pytest.mark.parametrize(
    ("content", "flags", "value"),
    [
        ("a\n01/02/2024\n", "--date-order mdy", date(2024, 1, 2)),
        ("a\n31/01/99\n", "--date-order dmy", date(1999, 1, 31)),
        ('a\n"1,234"\n', "--decimal-mark comma", 1.234),
        ("7,8\n", "--columns a,b", 7),
        ("a,5\n7,8\n", "--skip 0", 7),
        ("by,me\na,b,c\n7,8,9\n", "--skip 1", 7),
        ('a\n"Hi" she said\n', "--no-quotes", '"Hi" she said'),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(db, load, content, flags, value):
    assert_refused(load(content), "1.txt", flags.split()[0])
    assert "t" not in db.tables()
    assert_succeeded(load(content, flags=flags))
    assert db.value("SELECT a FROM t") == value


def test_flags_for_nulls_spaces_and_the_delimiter(db, load):
    assert_succeeded(load('a:b:c\n NA : x :"NA"\n', flags="--null NA --trim --delimiter :"))
    assert db.rows("SELECT * FROM t") == [(None, "x", "NA")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("N,s\n1,a\n\n1.5,b\n", ["row 2 (line 4)", '"N"', "1.5"]),
        ("n\n2147483648\n", ["row 1", "does not fit"]),
        ("price\n1.505\n", ['"price"', "1.505"]),
        ("day\n2024-02-30\n", ["is not a date"]),
        ("day\n2024-02-03 10:00\n", ["does not fit"]),
        ("day\n13/01/2024\n01/13/2024\n", ["13/01/2024", "01/13/2024"]),
        ("n,s\n1,a\n2\n", ["row 2", "1 field"]),
        ("n,s\n1,a,b\n", ["row 1", "3 fields"]),
        ("n,s,\n1,a,b\n", ["row 1", "no name"]),
        ('n,s\n1,"a\n2,b\n', ["row 1", "never closed"]),
        ("n,n\n1,2\n", ["twice"]),
        ("n,s,other\n1,a,b\n", ['"other"']),
        (b"n,s\n1,\xe9\n", ["line 2", "UTF-8"]),
        (gzip.compress(b"n\n1\n")[:-4], []),
        ('{"n": 1}\n{"n": 2\n', ["row 2", "JSON"]),
        ('{"n": 1, "n": 2}\n', ["twice"]),
        ('[{"n": 1}]', ["array"]),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_loaded(db, load, content, words):
    db.execute("CREATE TABLE t (n INT, s TEXT, price DECIMAL(9,2), day DATE)")
    assert_refused(load("n\n1\n", content), "2.txt", *words)
    assert db.count("t") == 0


def test_text_is_read_as_the_tables_types(db, load):
    db.execute("""CREATE TABLE t (code TEXT, n INT, price DECIMAL(9,2), ok BOOLEAN, day DATE,
                                  source TEXT DEFAULT 'none')""")
    assert_succeeded(load('DAY,Ok,price,n,code\n20240131,yes,"1,234.500",12.0,1.0\n'))
    expected = ("1.0", 12, Decimal("1234.50"), True, date(2024, 1, 31), "none")
    assert db.rows("SELECT * FROM t") == [expected]


def test_json_keeps_strings_long_numbers_and_nested_values(db, load):
    assert_succeeded(load('{"s": "12", "n": 12345678901234567890123, "o": {"a": [1.10]}}\n'))
    assert db.rows("SELECT * FROM t") == [("12", 12345678901234567890123, '{"a": [1.10]}')]


def test_json_fills_lists_and_structs(db, load):
    db.ingest("t", pa.table({"n": [0], "items": [[{"a": 1, "b": "x"}]]}), mode="create")
    assert_succeeded(load('{"n": 1, "items": [{"b": "y", "a": 2}, null, {}]}\n{"n": 2}'))
    assert db.rows("SELECT items FROM t WHERE n > 0 ORDER BY n") == [
        ([{"a": 2, "b": "y"}, None, {"a": None, "b": None}],),
        (None,),
    ]
    assert_refused(load('{"items": [{}, {}]}\n{"items": [{"a": 2.5}]}'), "row 2", "2.5")
