"""A cluster with TLS and users, made by the recipe in docs/security.md."""

import contextlib
import re
import shlex
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path

from adbc_driver_flightsql import DatabaseOptions
from pyarrow import flight

from bench.cluster import Server
from tests.harness import ROOT, Client

PASSWORD = "correct-horse"
# Each machine of the recipe, and the loopback address that plays it.
MACHINES = {"gateway": "127.0.0.2", "node1": "127.0.0.3", "node2": "127.0.0.4"}
# So that all that could be logged is.
VERBOSE = {"WINGMATE_LOG": "debug", "WINGMATE_SLOW_QUERY": "1ms"}


def recipe():
    """The recipe's commands, each with the machine in its comment."""
    block = re.search(r"```sh\n(.*?)```", (ROOT / "docs/security.md").read_text(), re.DOTALL)[1]
    return re.findall(r"^wingmate (.*?) +# on (\w+)", block.replace("\\\n", ""), re.MULTILINE)


def run(binary, *arguments):
    return subprocess.run(
        [binary, *arguments], capture_output=True, text=True, timeout=120, check=False
    )


@dataclass
class Site:
    directory: Path
    servers: dict

    @property
    def keys(self):
        return self.directory / "keys"

    def setting(self, file, name):
        return tomllib.loads((self.keys / file).read_text())[name]

    def start(self, name, command, host="127.0.0.1"):
        log = self.directory / f"{name}.log"
        self.servers[name] = server = Server(command, self.directory, log, VERBOSE)
        server.url = f"grpc://{host}:0"
        server.start()
        return server

    def add_frontend(self, name, *settings):
        return self.start(name, [*self.servers["gateway"].command, *settings])

    def client(self, server="gateway", token=None, **login):
        options = {DatabaseOptions.TLS_ROOT_CERTS.value: (self.keys / "ca.crt").read_text()}
        if token:
            options[DatabaseOptions.AUTHORIZATION_HEADER.value] = f"Bearer {token}"
        return Client(self.servers[server], db_kwargs=options | login)

    def login(self, user, password=PASSWORD):
        return self.client(username=user, password=password)

    def flight(self, server="gateway"):
        authority = (self.keys / "ca.crt").read_bytes()
        name = {"override_hostname": "node.wingmate.internal"} if server.startswith("node") else {}
        return flight.connect(self.servers[server].url, tls_root_certs=authority, **name)

    def login_token(self, user, server="gateway"):
        with self.flight(server) as client:
            _, header = client.authenticate_basic_token(user, PASSWORD)
        return header.decode().removeprefix("Bearer ")

    def accepts(self, token, server="gateway"):
        with self.flight(server) as client:
            try:
                client.do_get(flight.Ticket(b"SELECT 1"), bearer(token)).read_all()
            except flight.FlightUnauthenticatedError:
                return False
        return True


def bearer(token):
    return flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {token}".encode())])


@contextlib.contextmanager
def site_by_recipe(binary, directory):
    """The recipe, with its paths in a temporary directory, and a second frontend."""
    site = Site(directory, {})
    try:
        for command, machine in recipe():
            command = command.replace("/etc/wingmate", str(site.keys))
            command = command.replace("/var/lib/wingmate", str(site.directory / machine))
            command = command.replace("--host gateway", f"--host {MACHINES['gateway']}")
            for name, server in site.servers.items():
                command = command.replace(f"grpc+tls://{name}:50052", server.url)
            subcommand, *arguments = shlex.split(command)
            if subcommand in ("datanode", "frontend"):
                site.start(machine, [binary, subcommand, *arguments], MACHINES[machine])
                continue
            if subcommand == "sql":
                arguments += ["--url", site.servers["gateway"].url]
            outcome = run(binary, subcommand, *arguments)
            assert outcome.returncode == 0, outcome.stderr
            with (site.directory / "commands.log").open("a") as log:
                log.write(outcome.stdout + outcome.stderr)
        site.add_frontend("second")
        yield site
    finally:
        for server in site.servers.values():
            server.kill()
