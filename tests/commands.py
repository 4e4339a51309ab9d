"""What the tests of the `wingmate` commands share."""

import subprocess


def run_with_input(cluster, data, subcommand, *args):
    """Output stays bytes; only the messages are text."""
    command = [cluster.binary, subcommand, "--url", cluster.url, *args]
    result = subprocess.run(command, input=data, capture_output=True, timeout=120)
    result.stderr = result.stderr.decode()
    return result


def assert_succeeded(result):
    assert result.returncode == 0, result.stderr


def assert_refused(result, *words):
    assert result.returncode != 0
    for word in words:
        assert word in result.stderr, result.stderr
    assert "panicked" not in result.stderr
