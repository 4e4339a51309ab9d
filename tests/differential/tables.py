"""Random tables: their rows, layouts and indexes."""

from dataclasses import dataclass, field

import pyarrow as pa

from tests.differential.values import ID, TYPES, Type, bound
from tests.harness import ranges

# The large ones have several blocks in a partition, and enough groups to be worth a shuffle.
SIZES = [0, 5, 40, 150, 600, 2500, 12_000, 25_000]
LAYOUTS = ["none", "replicated", "range", "two-column range", "hash", "two-column hash", "both"]


@dataclass
class Column:
    name: str
    type: Type
    values: list
    # What a constant is drawn from: values that occur, and values that just do not.
    candidates: list
    bounds: list = field(default_factory=list)

    def constant(self, rng):
        return rng.choice(rng.choice([self.bounds or self.candidates, self.candidates]))


@dataclass
class Table:
    name: str
    columns: dict[str, Column]
    layout: str = ""
    # The columns of its layout and of its index, which queries favour.
    keys: list[str] = field(default_factory=list)
    indexed: list[str] = field(default_factory=list)
    create_index: str | None = None

    @property
    def size(self):
        return len(self.columns["id"].values)

    @property
    def create_plain(self):
        columns = ", ".join(f"{c.name} {c.type.sql}" for c in self.columns.values())
        return f"CREATE TABLE {self.name} ({columns})"

    @property
    def create(self):
        return f"{self.create_plain} {self.layout}"

    def to_arrow(self):
        return pa.table({c.name: pa.array(c.values, c.type.arrow) for c in self.columns.values()})


def random_tables(rng):
    tables = [Table(f"t{n}", _columns(rng, size)) for n, size in enumerate(SIZES)]
    *others, twin = rng.sample(tables, len(tables))
    for table, kind in zip(others, LAYOUTS, strict=True):
        _lay_out(rng, table, kind)
    # Two tables are laid out alike, so that their joins can be local.
    model = rng.choice([table for table in others if table.keys])
    twin.layout, twin.keys = model.layout, model.keys
    for key in model.keys:
        twin.columns[key].bounds = model.columns[key].bounds
    for table in rng.sample(tables, len(tables) // 2):
        _index(rng, table)
    return tables


def _columns(rng, size):
    columns = {"id": Column("id", ID, list(range(size)), list(range(-1, size + 1)))}
    for name, type in TYPES.items():
        reach = rng.choice([1, 4, 30, 1 + size // 10, 1 + size])
        ordinary = [type.nth(n) for n in range(-reach, reach + 1)]
        # Some columns have no extremes, or none would be stored in narrow lanes.
        extremes = rng.choice([(), type.extremes])
        null_share = rng.choice([0, 0, 0.05, 0.05, 0.5, 0.98])
        values = rng.choices(ordinary, k=size)
        if rng.random() < 0.25:
            values.sort()
        for row in range(size):
            if rng.random() < null_share:
                values[row] = None
            elif extremes and rng.random() < max(0.002, 8 / (size + 20)):
                values[row] = rng.choice(extremes)
        candidates = [*rng.choices(ordinary, k=20), *type.extremes, type.nth(reach + 1)]
        columns[name] = Column(name, type, values, candidates)
    return columns


def _lay_out(rng, table, kind):
    first, second = rng.sample(_key_names(table), 2)
    if rng.random() < 0.3 and second != "id":
        first = "id"
    shards = f"INTO {rng.randint(1, 7)} SHARDS"
    match kind:
        case "replicated":
            table.layout = "REPLICATED"
        case "range":
            table.keys = [first]
            table.layout = _ranges(rng, table, [first])
        case "two-column range":
            table.keys = [first, second]
            table.layout = _ranges(rng, table, table.keys)
        case "hash":
            table.keys = [first]
            table.layout = f"CLUSTERED BY ({first}) {shards}"
        case "two-column hash":
            table.keys = [first, second]
            table.layout = f"CLUSTERED BY ({first}, {second}) {shards}"
        case "both":
            table.keys = [first, second]
            table.layout = f"{_ranges(rng, table, [first])} CLUSTERED BY ({second}) {shards}"
    if rng.random() < 0.3:
        table.layout += f" ORDER BY ({rng.choice(_key_names(table))})"


def _index(rng, table):
    table.indexed = rng.sample(_key_names(table), rng.randint(1, 3))
    splits = ", ".join(f"({split})" for split in _bounds(rng, table, table.indexed[:1]))
    table.create_index = (
        f"CREATE INDEX {table.name}_index ON {table.name} ({', '.join(table.indexed)})"
        f" SPLIT AT VALUES ({splits})"
    )


def _key_names(table):
    return [name for name in table.columns if name != "flag"]


def _ranges(rng, table, keys):
    return ranges(", ".join(keys), *_bounds(rng, table, keys))


def _bounds(rng, table, keys):
    """Ascending bounds, mostly on values that occur. The others leave partitions empty."""
    columns = [table.columns[key] for key in keys]

    def draw(column):
        plain = [v for v in column.candidates if not isinstance(v, float) or 0.01 < abs(v) < 1e9]
        return rng.choice(plain)

    points = sorted({tuple(map(draw, columns)) for _ in range(rng.randint(1, 5))})
    for column, values in zip(columns, zip(*points, strict=True), strict=True):
        column.bounds.extend(values)
    return [", ".join(map(bound, point)) for point in points]
