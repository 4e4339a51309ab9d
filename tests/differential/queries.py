"""Random queries. Each has exactly one right answer: an ORDER BY always breaks every tie."""

from collections import Counter
from dataclasses import dataclass

from tests.differential.expressions import Scope

MOST_JOINED_ROWS = 40_000


@dataclass(frozen=True)
class Query:
    sql: str
    ordered: bool = False
    # What DuckDB runs, where that is another query with the same answer.
    reference: str | None = None


def random_query(rng, tables):
    weights = {_rows: 4, _totals: 3, _groups: 7, _rollup: 1, _window: 2, _set: 1, _three_ways: 2}
    weights |= {_leading_rows: 2, _picks: 1}
    (shape,) = rng.choices(list(weights), list(weights.values()))
    return shape(rng, tables)


def _rows(rng, tables):
    source, scope = _source(rng, tables)
    items = [scope.scalar() for _ in range(rng.randint(1, 4))]
    select = rng.choice(["SELECT", "SELECT", "SELECT DISTINCT"])
    return _maybe_ordered(rng, f"{select} {_aliased(items)} FROM {source}", len(items))


def _totals(rng, tables):
    source, scope = _source(rng, tables)
    items = [scope.aggregate() for _ in range(rng.randint(1, 4))]
    return Query(f"SELECT {_aliased(items + _averages(rng, scope))} FROM {source}")


def _groups(rng, tables):
    source, scope = _source(rng, tables)
    keys = list(dict.fromkeys(scope.scalar() for _ in range(rng.choice([1, 1, 2, 3]))))
    exact = keys + [scope.aggregate() for _ in range(rng.randint(1, 3))]
    positions = ", ".join(str(n + 1) for n in range(len(keys)))
    sql = f"SELECT {_aliased(exact + _averages(rng, scope))} FROM {source} GROUP BY {positions}"
    if rng.random() < 0.25:
        sql += " HAVING " + rng.choice(
            ["count(*) > 1", "count(*) = 1", f"sum({scope.number()}) > 0"]
        )
    if rng.random() < 0.1:
        key = f"c{len(exact) - 1}"
        return Query(f"SELECT {key}, count(*) AS n FROM ({sql}) g GROUP BY {key}")
    return _maybe_ordered(rng, sql, len(exact))


def _rollup(rng, tables):
    source, scope = _source(rng, tables)
    keys = list(dict.fromkeys([scope.column()[0], scope.scalar()]))
    listed = ", ".join(keys)
    sets = rng.choice([f"ROLLUP ({listed})", f"CUBE ({listed})", f"GROUPING SETS (({listed}), ())"])
    items = [*keys, f"grouping({keys[0]})", scope.aggregate()]
    sql = f"SELECT {_aliased(items)} FROM {source} GROUP BY {sets}"
    return _maybe_ordered(rng, sql, len(items))


def _window(rng, tables):
    source, scope = _filtered_table(rng, rng.choice(tables), "a")
    partition = rng.choice(["", *[f"PARTITION BY {scope.scalar()}"] * 3])
    with_ties = f"{partition} ORDER BY {scope.column()[0]}{_direction(rng)}"
    total = f"{with_ties}, a.id"
    call = rng.choice(
        [
            f"row_number() OVER ({total})",
            f"{rng.choice(['rank', 'dense_rank'])}() OVER ({with_ties})",
            f"lag({scope.column()[0]}) OVER ({total})",
            f"count(*) OVER ({partition})",
            f"max({scope.column()[0]}) OVER ({partition})",
            f"sum({scope.number()}) OVER ({total} ROWS BETWEEN 2 PRECEDING AND CURRENT ROW)",
        ]
    )
    return _maybe_ordered(rng, f"SELECT {_aliased(['a.id', call])} FROM {source}", 2)


def _leading_rows(rng, tables):
    source, scope = _filtered_table(rng, rng.choice(tables), "a")
    keys = ", ".join(dict.fromkeys(scope.scalar() for _ in range(rng.choice([0, 1, 1, 1, 2]))))
    with_ties = f"{keys and 'PARTITION BY ' + keys} ORDER BY {scope.column()[0]}{_direction(rng)}"
    call = rng.choice([f"row_number() OVER ({with_ties}, a.id)", f"rank() OVER ({with_ties})"])
    limit = rng.choice(["= 1", "= 2", "<= 3", "< 40"])
    return Query(f"SELECT * FROM (SELECT a.id, {call} AS n FROM {source}) w WHERE n {limit}")


def _picks(rng, tables):
    source, scope = _filtered_table(rng, rng.choice(tables), "a")
    order = f"ORDER BY {scope.column()[0]}{_direction(rng)}, a.id"
    key, value = scope.scalar(), scope.column()[0]
    sql, reference = (
        f"SELECT {key} AS c0, {first}({value} {order}) AS c1, {last}(a.id {order}) AS c2,"
        f" count(*) AS c3 FROM {source} GROUP BY 1"
        for first, last in [("first_value", "last_value"), ("first", "last")]
    )
    return Query(sql, reference=reference)


def _set(rng, tables):
    name = rng.choice(list(tables[0].columns))
    left, right = (_filtered_table(rng, rng.choice(tables), alias)[0] for alias in "ab")
    operator = rng.choice(["UNION", "UNION ALL", "INTERSECT", "EXCEPT"])
    sql = f"SELECT a.{name} AS c0 FROM {left} {operator} SELECT b.{name} AS c0 FROM {right}"
    return _maybe_ordered(rng, sql, 1)


def _three_ways(rng, tables):
    """A predicate, its negation and its NULL case together give the whole table."""
    table = rng.choice(tables)
    predicate = Scope(rng, a=table).predicate(3)
    whole = f"SELECT count(*) AS n, sum(a.id) AS total FROM {table.name} a"
    cases = [predicate, f"NOT {predicate}", f"{predicate} IS NULL"]
    parts = " UNION ALL ".join(f"{whole} WHERE {case}" for case in cases)
    return Query(f"SELECT sum(n), sum(total) FROM ({parts}) parts", reference=whole)


def _source(rng, tables):
    """A FROM clause with any WHERE clause, and the scope that it gives."""
    roll = rng.random()
    if roll < 0.3:
        return _join(rng, tables)
    if roll < 0.45:
        return _with_subquery(rng, tables)
    return _filtered_table(rng, rng.choice(tables), "a")


def _filtered_table(rng, table, alias):
    scope = Scope(rng, **{alias: table})
    return f"{table.name} {alias}{_where(rng, scope, 0.75)}", scope


def _join(rng, tables):
    left, right, keys = _joinable(rng, tables)
    joined = {"a": left, "b": right}
    operator = (
        "="
        if rng.random() < 0.85 or not _small(left, right)
        else rng.choice(["<", "IS NOT DISTINCT FROM"])
    )
    conditions = [f"(a.{one} {operator} b.{other})" for one, other in keys]
    if rng.random() < 0.3:
        conditions.append(Scope(rng, **joined).predicate(1))
    sql = f"{left.name} a {_join_kind(rng)} {right.name} b ON {' AND '.join(conditions)}"
    if rng.random() < 0.25:
        # On a unique key, so that the result cannot multiply.
        joined["c"] = rng.choice(tables)
        key = f"{rng.choice('ab')}.{rng.choice(['id', 'small', 'mid'])}"
        sql += f" {_join_kind(rng)} {joined['c'].name} c ON c.id = {key}"
    scope = Scope(rng, **joined)
    return sql + _where(rng, scope, 0.5), scope


def _with_subquery(rng, tables):
    outer, inner, keys = _joinable(rng, tables)
    one, other = keys[0]
    scope = Scope(rng, a=outer)
    rows = f"FROM {inner.name} b WHERE {Scope(rng, b=inner).predicate(1)}"
    matching = rows + "".join(f" AND b.{b} = a.{a}" for a, b in keys)
    negated = rng.choice(["", "NOT "])
    test = rng.choice(
        [
            f"a.{one} {negated}IN (SELECT b.{other} {rows})",
            f"a.{one} {negated}IN (SELECT b.{other} {rows})",
            f"{negated}EXISTS (SELECT 1 {matching})",
            f"{negated}EXISTS (SELECT 1 {matching} AND b.id <> a.id)",
            f"a.{one} >= (SELECT {rng.choice(['min', 'max'])}(b.{other}) {rows})",
            f"(SELECT count(*) {matching}) {rng.choice(['= 0', '< 2', '> 1'])}",
        ]
    )
    if rng.random() < 0.4:
        test += f" AND {scope.predicate(1)}"
    return f"{outer.name} a WHERE {test}", scope


def _joinable(rng, tables):
    """Two tables and pairs of their columns, whose join is of a modest size."""
    while True:
        left, right = rng.choice(tables), rng.choice(tables)
        if left.keys and rng.random() < 0.4:
            right = rng.choice([table for table in tables if table.layout == left.layout])
            keys = [(key, key) for key in rng.choice([left.keys, left.keys, left.keys[-1:]])]
        else:
            _, one = Scope(rng, a=left).column()
            _, other = Scope(rng, b=right).column(lambda t, one=one: t.family == one.type.family)
            keys = [(one.name, other.name)]
        if _joined_rows(left, right, keys) <= MOST_JOINED_ROWS:
            return left, right, keys


def _joined_rows(left, right, keys):
    ours, theirs = (
        Counter(zip(*(table.columns[name].values for name in names), strict=True))
        for table, names in zip((left, right), zip(*keys, strict=True), strict=True)
    )
    return sum(count * theirs[key] for key, count in ours.items() if None not in key)


def _small(left, right):
    return left.size * right.size <= MOST_JOINED_ROWS


def _join_kind(rng):
    return rng.choice(["JOIN", "JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"])


def _where(rng, scope, chance):
    return f" WHERE {scope.predicate()}" if rng.random() < chance else ""


def _averages(rng, scope):
    """Inexact, so they come last, where they decide no order."""
    return [f"avg({scope.number()})"] if rng.random() < 0.3 else []


def _aliased(items):
    return ", ".join(f"{item} AS c{n}" for n, item in enumerate(items))


def _direction(rng):
    return rng.choice(["", " DESC"]) + rng.choice(["", "", " NULLS FIRST", " NULLS LAST"])


def _maybe_ordered(rng, sql, exact_columns):
    if rng.random() < 0.5:
        return Query(sql)
    columns = rng.sample(range(exact_columns), exact_columns)
    sql += " ORDER BY " + ", ".join(f"c{n}{_direction(rng)}" for n in columns)
    if rng.random() < 0.8:
        sql += f" LIMIT {rng.choice([1, 3, 10, 200, 1500])}"
    if rng.random() < 0.2:
        sql += f" OFFSET {rng.choice([1, 4, 50])}"
    return Query(sql, ordered=True)
