"""Column types, the values that they hold, and how those are written in SQL."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import pyarrow as pa

WORDS = ["ash", "Ash", "birch", "élan", "Élan", "日本", "z", "a b"]
EPOCH = datetime(1970, 1, 1)
OFFSETS = [UTC, timezone(timedelta(hours=-8)), timezone(timedelta(hours=5, minutes=45))]


@dataclass(frozen=True)
class Type:
    sql: str
    arrow: pa.DataType
    # Types of one family can be compared and joined.
    family: str
    # The nth ordinary value. Tables take theirs from around zero, so that joins find matches.
    nth: Callable[[int], object]
    extremes: tuple = ()
    # Whether sums of its values are exact, in any order, and cannot overflow.
    summable: bool = False


def _integer(sql, arrow, nth, summable):
    top = 1 << arrow.bit_width - 1
    return Type(sql, arrow, "integer", nth, (-top, 1 - top, top - 1, 255, 256), summable)


def _decimal(precision, scale, summable):
    largest = Decimal(f"{'9' * precision}e-{scale}")
    return Type(
        f"DECIMAL({precision},{scale})",
        pa.decimal128(precision, scale),
        "decimal",
        lambda n: Decimal(n * 35).scaleb(-2),
        (largest, largest.copy_negate(), Decimal(1).scaleb(-scale)),
        summable,
    )


ID = Type("BIGINT NOT NULL", pa.int64(), "integer", int, summable=True)

# Every table has a column of each name.
TYPES = {
    "small": _integer("SMALLINT", pa.int16(), int, summable=True),
    "mid": _integer("INT", pa.int32(), lambda n: n * 3, summable=True),
    "big": _integer("BIGINT", pa.int64(), lambda n: n**3 * 1001 if n % 2 else n, summable=False),
    "price": _decimal(9, 2, summable=True),
    "wide": _decimal(30, 4, summable=False),
    "ratio": Type("DOUBLE", pa.float64(), "float", lambda n: n / 4, summable=True),
    "wild": Type(
        "DOUBLE",
        pa.float64(),
        "float",
        lambda n: n / 10,
        (math.nan, math.inf, -math.inf, -0.0, 1.5e300, 5e-324),
    ),
    "word": Type(
        "TEXT",
        pa.string(),
        "text",
        lambda n: WORDS[n % len(WORDS)] + (str(n) if abs(n) > 4 else ""),
        # The long ones differ only past the 64 bytes that Parquet's statistics keep.
        ("", " ", "it's", "50%", "🦆", "é" * 40 + "a", "é" * 40 + "b"),
    ),
    "flag": Type("BOOLEAN", pa.bool_(), "boolean", lambda n: n % 3 == 0),
    "born": Type(
        "DATE",
        pa.date32(),
        "date",
        lambda n: EPOCH.date() + timedelta(days=n * 11),
        (date.min, date.max, date(2000, 2, 29), date(1969, 12, 31)),
    ),
    "seen": Type(
        "TIMESTAMP",
        pa.timestamp("us"),
        "timestamp",
        lambda n: EPOCH + timedelta(minutes=n * 50, microseconds=n % 2),
        (datetime.min, datetime.max, EPOCH - timedelta(microseconds=1)),
    ),
    "sent": Type(
        "TIMESTAMP WITH TIME ZONE",
        pa.timestamp("us", "UTC"),
        "instant",
        lambda n: datetime(2024, 1, 1, tzinfo=UTC) + timedelta(minutes=n * 45),
        (datetime(1901, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)),
    ),
}


def bound(value):
    """The value as a partition bound, which takes its type from its column."""
    match value:
        case str():
            return "'" + value.replace("'", "''") + "'"
        case date():
            return f"'{value}'"
        case Decimal():
            return f"{value:f}"
    return str(value).lower()


def literal(value, rng):
    """The value in an expression."""
    match value:
        case None:
            return "NULL"
        case float() if not 0.01 < abs(value) < 1e9:
            return f"CAST('{'NaN' if math.isnan(value) else value}' AS DOUBLE)"
        case datetime() if value.tzinfo:
            return f"TIMESTAMP WITH TIME ZONE '{value.astimezone(rng.choice(OFFSETS))}'"
        case datetime():
            return f"TIMESTAMP '{value}'"
        case date():
            return f"DATE '{value}'"
    return bound(value)
