"""Random scalar expressions, predicates and aggregates over the tables in a FROM clause."""

from tests.differential.values import literal

COMPARISONS = ["=", "=", "<>", "<", "<=", ">", ">="]
PATTERNS = ["a%", "%h", "%1%", "_", "__", "É%", "%本%", "_sh%", "%"]


class Scope:
    """Draws expressions over `tables`, which maps each alias to its table."""

    def __init__(self, rng, **tables):
        self.rng = rng
        self.columns = [
            (f"{alias}.{name}", column)
            for alias, table in tables.items()
            for name, column in table.columns.items()
        ]
        # Sometimes a query keeps to the columns of an index, or that would never cover one.
        narrow = rng.random() < 0.3
        self.favourites = [
            (f"{alias}.{name}", table.columns[name])
            for alias, table in tables.items()
            for name in (narrow and table.indexed) or table.keys + table.indexed
        ]
        self.favour = 0.95 if narrow else 0.4

    def column(self, accept=lambda type: True):
        """A column's qualified name, and the column."""
        favourites = [(name, column) for name, column in self.favourites if accept(column.type)]
        if favourites and self.rng.random() < self.favour:
            return self.rng.choice(favourites)
        return self.rng.choice([pair for pair in self.columns if accept(pair[1].type)])

    def constant(self, column):
        return literal(column.constant(self.rng), self.rng)

    def scalar(self):
        """An expression of any type, whose value both engines compute exactly."""
        name, column = self.column()
        if self.rng.random() < 0.55:
            return name
        return self.rng.choice(
            [
                *self._functions(name, column),
                f"coalesce({name}, {self.constant(column)})",
                f"nullif({name}, {self.constant(column)})",
                f"{self.rng.choice(['greatest', 'least'])}({name}, {self.constant(column)})",
                self.predicate(1),
                f"CASE WHEN {self.predicate(0)} THEN {name} END",
            ]
        )

    def number(self):
        """An expression that can be summed exactly."""
        rng = self.rng
        name, column = self.column(lambda type: type.summable)
        if rng.random() < 0.5:
            return name
        if column.type.family == "integer":
            # DuckDB gives a literal the type of the column beside it, and would overflow.
            name = f"CAST({name} AS BIGINT)"
        factor = rng.choice([name for name, column in self.columns if column.name == "small"])
        return rng.choice(
            [
                f"({name} * {rng.randint(-9, 9)} + {rng.randint(0, 300)})",
                f"({name} * (CAST({factor} AS BIGINT) % 100))",
                f"(-{name})",
                f"abs({name})",
                f"CASE WHEN {self.predicate(0)} THEN {name} ELSE 0 END",
            ]
        )

    def predicate(self, depth=2):
        roll = self.rng.random() if depth else 1
        if roll < 0.45:
            operator = self.rng.choice(["AND", "OR"])
            return f"({self.predicate(depth - 1)} {operator} {self.predicate(depth - 1)})"
        if roll < 0.55:
            return f"(NOT {self.predicate(depth - 1)})"
        if roll < 0.6:
            return f"({self.predicate(depth - 1)} IS {self.rng.choice(['NOT TRUE', 'FALSE'])})"
        return f"({self._test()})"

    def aggregate(self):
        """An aggregate with an exact result, which can therefore decide an order or a HAVING."""
        rng = self.rng
        call = rng.choice(
            [
                "count(*)",
                "count(*)",
                f"count({self.scalar()})",
                f"count(DISTINCT {self.scalar()})",
                f"sum({self.number()})",
                f"sum({self.number()})",
                f"sum(DISTINCT {self.number()})",
                f"min({self.scalar()})",
                f"max({self.scalar()})",
                f"bool_{rng.choice(['and', 'or'])}({self.predicate(1)})",
            ]
        )
        return f"{call} FILTER (WHERE {self.predicate(1)})" if rng.random() < 0.2 else call

    def _test(self):
        rng = self.rng
        name, column = self.column()
        family = column.type.family
        compare, negated = rng.choice(COMPARISONS), rng.choice(["", "", "NOT "])
        other, _ = self.column(lambda type: type.family == family)
        one, two = self.constant(column), self.constant(column)
        items = [self.constant(column) for _ in range(rng.choice([1, 3, 25]))]
        if rng.random() < 0.15:
            items.append("NULL")
        tests = [
            f"{name} {compare} {one}",
            f"{one} {compare} {name}",
            f"{name} {compare} {other}",
            f"{name} {negated}BETWEEN {one} AND {two}",
            f"{name} {negated}IN ({', '.join(items)})",
            f"{name} IS {negated}NULL",
            f"{name} IS {negated}DISTINCT FROM {one}",
            f"coalesce({name}, {one}) {compare} {two}",
        ]
        match family:
            case "integer":
                tests.append(f"{name} {compare} {one}.{rng.choice([0, 5])}")
                tests.append(f"{name} % {rng.randint(2, 5)} {compare} 1")
                tests.append(f"CAST({name} AS TEXT) {compare} '{one}'")
            case "decimal" if column.type.summable:
                tests.append(f"CAST({name} AS DECIMAL(12,1)) {compare} {one}")
                tests.append(f"CAST({name} AS BIGINT) {compare} {rng.randint(-3, 3)}")
            case "text":
                tests.append(f"{name} {negated}LIKE '{rng.choice(PATTERNS)}'")
                tests.append(f"lower({name}) {compare} {one}")
                tests.append(f"length({name}) {compare} {rng.randint(0, 5)}")
            case "date" | "timestamp" | "instant":
                tests.append(f"EXTRACT(MONTH FROM {name}) {compare} {rng.randint(1, 12)}")
                tests.append(f"date_trunc('{self._unit()}', {name}) {compare} {one}")
        return rng.choice(tests)

    def _functions(self, name, column):
        rng = self.rng
        match column.type.family:
            case "integer":
                divisor = rng.choice([2, 7, 100])
                return [f"({name} % {divisor})", f"({name} / {divisor})", self.number()]
            case "decimal" | "float":
                return [self.number()]
            case "text":
                calls = ["lower({})", "upper({})", "length({})", "substr({}, 2, 2)", "({} || '!')"]
                return [call.format(name) for call in calls]
            case "date" | "timestamp" | "instant":
                part = rng.choice(["YEAR", "MONTH", "DAY", "DOW"])
                truncated = f"date_trunc('{self._unit()}', {name})"
                if column.type.family == "date":
                    # The engines disagree on this result's type.
                    truncated = f"CAST({truncated} AS DATE)"
                return [truncated, f"EXTRACT({part} FROM {name})", f"CAST({name} AS DATE)"]
        return [f"(NOT {name})"]

    def _unit(self):
        return self.rng.choice(["year", "quarter", "month", "day"])
