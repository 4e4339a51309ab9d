"""Datanodes with a mount, and the files under it."""

import contextlib
import uuid

import pyarrow as pa
import pyarrow.parquet as pq

from bench.cluster import Cluster


def mount_of(datanode):
    return datanode.data.with_name(f"{datanode.data.name}-lake")


@contextlib.contextmanager
def mounted_cluster(binary, directory, refresh_interval="1h"):
    """Three datanodes, each with a folder of its own as the mount `lake`."""
    cluster = Cluster(binary, directory, frontend_args=["--refresh-interval", refresh_interval])
    for datanode in cluster.datanodes:
        mount_of(datanode).mkdir()
        datanode.command = [*datanode.command, "--mount", f"lake={mount_of(datanode)}"]
    with cluster:
        yield cluster


class Lake:
    """One new folder in every mount, and the table `t` over it."""

    def __init__(self, cluster, db):
        self.db = db
        folder = uuid.uuid4().hex
        self.location = f"lake/{folder}"
        self.folders = [mount_of(datanode) / folder for datanode in cluster.datanodes]

    def path(self, name, node=0):
        path = self.folders[node] / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, name, node=0, **columns):
        """The file appears whole, as a new one."""
        partial = self.path(".partial", node)
        pq.write_table(pa.table(columns), partial, compression="none")
        return partial.rename(self.path(name, node))

    def create(self, below=""):
        location = f"{self.location}/{below}"
        self.db.execute(f"CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{location}'")

    def refresh(self):
        self.db.execute("REFRESH TABLE t")

    def numbers(self, where="true"):
        return [n for (n,) in self.db.rows(f"SELECT n FROM t WHERE {where} ORDER BY n")]
