"""Each setting is a flag, a WINGMATE_* variable and a key in the --config file."""

import subprocess

import pytest

from bench.cluster import Server
from tests.harness import MIB, datanode_status


@pytest.fixture
def start_datanode(binary, tmp_path):
    servers = []

    def start(*args, config=None):
        if config is not None:
            (tmp_path / "wingmate.toml").write_text(config)
            args = [*args, "--config", tmp_path / "wingmate.toml"]
        data = tmp_path / "data"
        server = Server([binary, "datanode", "--data", data, *args], data, tmp_path / "log")
        servers.append(server)
        server.start()
        return server

    yield start
    for server in servers:
        server.kill()


@pytest.mark.parametrize(
    ("variable", "flag", "expected"), [(None, None, 1), ("2MiB", None, 2), ("2MiB", "3MiB", 3)]
)
def test_a_flag_beats_a_variable_which_beats_the_file(
    start_datanode, monkeypatch, variable, flag, expected
):
    if variable:
        monkeypatch.setenv("WINGMATE_CACHE", variable)
    datanode = start_datanode(*(["--cache", flag] if flag else []), config='cache = "1MiB"')
    assert datanode_status(datanode)["cache_capacity"] == expected * MIB


@pytest.mark.parametrize(
    ("args", "config", "word"),
    [
        (["--cache", "plenty"], None, "plenty"),
        ([], 'cache = "plenty"', "plenty"),
        ([], 'cahce = "1MiB"', "cahce"),
        ([], "cache = ", "wingmate.toml"),
        (["--config", "absent.toml"], None, "absent.toml"),
    ],
)
def test_a_bad_setting_stops_the_server(start_datanode, args, config, word):
    with pytest.raises(RuntimeError, match=f"(?s)exited before it listened.*{word}"):
        start_datanode(*args, config=config)


def test_a_client_takes_its_url_from_a_variable(cluster, monkeypatch):
    monkeypatch.setenv("WINGMATE_URL", cluster.url)
    output = subprocess.check_output(
        [cluster.binary, "sql", "-c", "SELECT 1111 * 3 AS n"], text=True, timeout=60
    )
    assert "3333" in output
