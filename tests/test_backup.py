"""`wingmate backup` and `wingmate restore`."""

import re
import shutil
import subprocess
import threading
import tomllib

import pytest

from bench.cluster import Cluster
from tests.damage import DAMAGES, cut_in_half, flip_a_data_bit, flip_bit
from tests.harness import ALREADY_EXISTS, Client, eventually, fails, ranges, scratch_client
from tests.writing import LAYOUTS, at_once, data_files

TABLES = [f"t{n}" for n in range(len(LAYOUTS))]


def succeed(cluster, *command):
    result = cluster.run(*command)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refused(cluster, *command):
    result = cluster.run(*command)
    assert result.returncode != 0, result.stdout
    return result.stderr


def contents(db):
    names = [name for name, _ in db.rows("SHOW TABLES")]
    return {
        name: (db.value(f"SHOW CREATE TABLE {name}"), db.rows(f"SELECT * FROM {name} ORDER BY 1"))
        for name in names
    }


@pytest.fixture(scope="module")
def saved(binary, tmp_path_factory):
    """A backup of a cluster that has since been deleted, and what that held."""
    directory, backup = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("backup")
    with Cluster(binary, directory, 2) as cluster, Client(cluster) as db:
        for table, layout in zip(TABLES, LAYOUTS.values(), strict=True):
            db.execute(f"""
                CREATE TABLE {table} (id INT PRIMARY KEY, v INT, gone TEXT) {layout};
                INSERT INTO {table} SELECT n, n * 7 % 60, 'old' FROM generate_series(1, 60) n;
                ALTER TABLE {table} DROP COLUMN gone;
                ALTER TABLE {table} ADD COLUMN gone TEXT DEFAULT 'new'
            """)
        db.execute("""
            CREATE INDEX by_v ON t0 (v, id) SPLIT AT VALUES ((30));
            ALTER TABLE t1 SPLIT PARTITION p0 AT (9) INTO (low, p0);
            CREATE TABLE empty (a INT) WITH (number_of_replicas = 2);
            CREATE VIEW few AS SELECT id FROM t0 WHERE v < 3
        """)
        held = contents(db)
        assert "7 tables, 360 rows" in succeed(cluster, "backup", backup)
    shutil.rmtree(directory)
    return backup, held


@pytest.fixture(scope="module")
def single(binary, tmp_path_factory):
    with Cluster(binary, tmp_path_factory.mktemp("single"), 0) as cluster:
        yield cluster


@pytest.fixture
def db(single):
    with scratch_client(single) as client:
        client.execute(f"CREATE TABLE t (a INT, b INT) {ranges('a', 10)}")
        client.execute("INSERT INTO t VALUES (1, 1), (11, 1)")
        yield client


@pytest.mark.parametrize("datanodes", [0, 3])
def test_a_backup_alone_fills_a_cluster_of_another_size(binary, tmp_path, saved, datanodes):
    backup, held = saved
    with Cluster(binary, tmp_path, datanodes) as cluster, Client(cluster) as db:
        assert "7 tables, 360 rows" in succeed(cluster, "restore", backup)
        assert contents(db) == held
        assert db.explain("SELECT id FROM t0 WHERE v = 7").mentions("index by_v")
        assert db.value("SELECT count(*) FROM system.partitions WHERE copies < wanted_copies") == 0
        assert db.value("SELECT min(files) FROM system.nodes") > 0
        for table in TABLES:
            with fails(ALREADY_EXISTS, "duplicate primary key"):
                db.execute(f"INSERT INTO {table} (id) VALUES (33)")
            assert db.execute(f"UPDATE {table} SET v = 1 WHERE id = 33") == 1
        assert "empty cluster" in refused(cluster, "restore", backup)


def test_a_later_backup_copies_only_new_files_and_keeps_the_earlier(single, db, tmp_path):
    assert re.search(r"Snapshot 1:.* 2 were copied", succeed(single, "backup", tmp_path))
    db.execute("UPDATE t SET b = 2 WHERE a = 1")
    assert re.search(r"Snapshot 2:.* 1 were copied", succeed(single, "backup", tmp_path))
    for choice, total in [([], 3), (["--snapshot", "1"], 2)]:
        db.execute("DROP TABLE t")
        succeed(single, "restore", tmp_path, *choice)
        assert db.value("SELECT sum(b) FROM t") == total

    succeed(single, "backup", tmp_path, "--keep", "1")
    assert [file.name for file in tmp_path.glob("snapshots/*")] == ["3.json"]
    assert len(list(tmp_path.glob("files/*"))) == 2
    db.execute("DROP TABLE t")
    assert "1.json is missing" in refused(single, "restore", tmp_path, "--snapshot", "1")
    succeed(single, "restore", tmp_path)
    assert db.value("SELECT sum(b) FROM t") == 2


def test_a_backup_adds_no_snapshot_whose_files_another_is_deleting(single, db, tmp_path):
    succeed(single, "backup", tmp_path, "--keep", "1")
    assert not list(tmp_path.glob("pruning/*"))
    announcement = tmp_path / "pruning" / "other"
    announcement.write_text(f"{max(tmp_path.glob('files/*')).stem}\n")
    assert str(announcement) in refused(single, "backup", tmp_path)
    assert [file.name for file in tmp_path.glob("snapshots/*")] == ["1.json"]

    db.execute("UPDATE t SET b = 2")
    assert "Snapshot 2" in succeed(single, "backup", tmp_path)


def test_a_backup_beside_writes_is_one_snapshot(single, db, tmp_path):
    done, written = threading.Event(), []

    def work(client, number):
        while number == 0 and not done.is_set():
            written.append(client.execute("UPDATE t SET b = b + 1"))
        if number == 1:
            try:
                eventually(lambda: written)
                before = len(written)
                succeed(single, "backup", tmp_path)
                return before
            finally:
                done.set()

    _, before = at_once([single] * 2, work)
    db.execute("DROP TABLE t")
    succeed(single, "restore", tmp_path)
    (first,), (second,) = db.rows("SELECT b FROM t")
    assert first == second > before


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_backup_restores_nothing(single, db, tmp_path, damage):
    succeed(single, "backup", tmp_path)
    db.execute("DROP TABLE t")
    file = max(tmp_path.glob("files/*"))
    damage(file)
    assert file.stem in refused(single, "restore", tmp_path)
    flip_bit(tmp_path / "snapshots" / "1.json", -10)
    assert "1.json is damaged" in refused(single, "restore", tmp_path)
    assert not db.tables()


def test_a_damaged_file_is_not_backed_up(single, db, tmp_path):
    before = data_files(single)
    db.execute("INSERT INTO t VALUES (2, 2)")
    (file,) = data_files(single) - before
    flip_a_data_bit(file)
    assert re.search(f"{file.name}|partition p0", refused(single, "backup", tmp_path))
    assert "no backup" in refused(single, "restore", tmp_path)


def test_the_next_backup_mends_a_file_that_was_cut_short(single, db, tmp_path):
    succeed(single, "backup", tmp_path)
    cut_in_half(max(tmp_path.glob("files/*")))
    assert "1 were copied" in succeed(single, "backup", tmp_path)
    db.execute("DROP TABLE t")
    succeed(single, "restore", tmp_path, "--snapshot", "1")
    assert db.value("SELECT sum(a) FROM t") == 12


def test_seven_backups_mend_a_fault_in_the_middle_of_a_file(single, db, tmp_path):
    succeed(single, "backup", tmp_path)
    flip_a_data_bit(max(tmp_path.glob("files/*")))
    assert sum("1 were copied" in succeed(single, "backup", tmp_path) for _ in range(7)) == 1


def test_a_cluster_that_lost_its_catalog_spares_the_backups(binary, single, db, tmp_path):
    backup = tmp_path / "backup"
    succeed(single, "backup", backup)
    with Cluster(binary, tmp_path / "new", 0) as new, Client(new) as new_db:
        assert "another cluster" in refused(new, "backup", backup, "--keep", "1")
        new_db.execute("CREATE TABLE other (a INT)")
        for _ in range(2):
            succeed(new, "backup", backup, "--keep", "1")
        assert {file.name for file in backup.glob("snapshots/*")} == {"1.json", "3.json"}
        new_db.execute("DROP TABLE other")
        succeed(new, "restore", backup, "--snapshot", "1")
        assert new_db.count("t") == 2


def test_a_restore_leaves_the_clusters_own_users_alone(binary, tmp_path):
    subprocess.run([binary, "init", tmp_path / "keys"], check=True, capture_output=True)
    node, client = (
        tomllib.loads((tmp_path / "keys" / name).read_text())
        for name in ("frontend.toml", "client.toml")
    )
    keys = [f"--secret={node['secret']}", f"--admin={node['admin']}"]
    login, backup = ["--user=admin", f"--password={client['password']}"], tmp_path / "backup"
    with Cluster(binary, tmp_path, 0, frontend_args=keys) as cluster:
        for user in ("ann", "bob"):
            succeed(cluster, "sql", *login, "-c", f"CREATE USER {user} PASSWORD 'the old one'")
        succeed(cluster, "backup", *login, backup)
        succeed(
            cluster, "sql", *login, "-c", "ALTER USER ann PASSWORD 'the new one'; DROP USER bob"
        )
        assert 'user "ann" was left out' in cluster.run("restore", *login, backup).stderr
        for user, password in [("ann", "the new one"), ("bob", "the old one")]:
            succeed(cluster, "sql", "--user", user, "--password", password, "-c", "SELECT 1")
