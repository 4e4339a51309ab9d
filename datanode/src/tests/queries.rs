//! Random queries on the columns of `data`.

use fastrand::Rng;

const COLUMNS: &[&str] =
    &["id", "few", "i", "j", "wide", "price", "x", "y", "s", "day", "ts", "flag"];
const INTEGERS: &[&str] = &["id", "few", "i", "j", "wide"];
const CONSTANTS: &[&str] = &[
    "0",
    "1",
    "-5",
    "3",
    "100",
    "255",
    "256",
    "1003",
    "2.5",
    "70000",
    "-1073741824",
    "366503875925",
    "1e3",
];
const ORDERS: &[&str] = &["ASC", "DESC", "ASC NULLS FIRST", "DESC NULLS LAST"];
const COMPARISONS: &[&str] = &["=", "<>", "<", "<=", ">", ">="];

fn pick<'a>(random: &mut Rng, from: &[&'a str]) -> &'a str {
    from[random.usize(..from.len())]
}

pub fn query(random: &mut Rng) -> String {
    let filter =
        if random.u8(..4) == 0 { String::new() } else { format!("WHERE {}", predicate(random, 2)) };
    match random.u8(..10) {
        0 => format!("SELECT id, {} AS a FROM t {filter}", pick(random, COLUMNS)),
        1 => {
            let order = pick(random, ORDERS);
            format!(
                "SELECT id, {} AS a FROM t {filter} ORDER BY a {order}, id LIMIT {}",
                if random.bool() { pick(random, COLUMNS).to_owned() } else { number(random) },
                pick(random, &["1", "10", "5000"])
            )
        }
        _ => {
            let mut keys = Vec::from_iter(
                (0..random.choice([0, 0, 1, 1, 1, 2, 3]).unwrap()).map(|_| key(random)),
            );
            keys.sort();
            keys.dedup();
            let groups = if keys.is_empty() {
                String::new()
            } else {
                format!("GROUP BY {}", keys.join(", "))
            };
            let calls = random.usize(usize::from(keys.is_empty())..4);
            let calls = Vec::from_iter((0..calls).map(|_| aggregate(random)));
            let items = Vec::from_iter(
                keys.iter()
                    .chain(&calls)
                    .enumerate()
                    .map(|(number, item)| format!("{item} AS c{number}")),
            );
            format!("SELECT {} FROM t {filter} {groups}", items.join(", "))
        }
    }
}

fn predicate(random: &mut Rng, depth: u8) -> String {
    let (op, constant, not) =
        (pick(random, COMPARISONS), pick(random, CONSTANTS), pick(random, &["", "NOT "]));
    match random.u8(..if depth == 0 { 12 } else { 18 }) {
        0..3 => format!(
            "{} {op} {constant}",
            pick(random, &["id", "few", "i", "j", "wide", "price", "x", "y"])
        ),
        3 => format!("{} IS {not}NULL", pick(random, COLUMNS)),
        4 => {
            let list = Vec::from_iter(
                (0..random.choice([2, 6, 80]).unwrap())
                    .map(|_| (random.i32(-3..150) * 2).to_string()),
            );
            format!(
                "{} {not}IN ({}{})",
                pick(random, INTEGERS),
                list.join(", "),
                pick(random, &["", "", ", NULL"])
            )
        }
        5 => format!(
            "s {not}{} '{}'",
            pick(random, &["LIKE", "ILIKE"]),
            pick(random, &["1%", "%1", "%é1_", "0é%", "%123%", "%12%0"])
        ),
        6 => format!("s {op} '{}'", pick(random, &["0é0", "1", "1é1", "-"])),
        7 if random.bool() => format!("{} {op} {}", integer(random, 1), integer(random, 1)),
        7 => format!(
            "x {op} {}",
            pick(random, &["few", "y", "x * few", "i * 0.125e0", "x - x + few"])
        ),
        8 => format!(
            "{} {op} DATE '1970-01-{:02}'",
            pick(
                random,
                &[
                    "day",
                    "ts",
                    "CAST(ts AS DATE)",
                    "date_trunc('hour', ts)",
                    "ts + INTERVAL '5 hours'"
                ]
            ),
            random.u8(1..4)
        ),
        9 => format!("{not}flag"),
        10 => format!("id % {} {op} 1", pick(random, &["2", "50"])),
        11 => format!("id {not}BETWEEN {} AND {}", random.i32(0..3000), random.i32(1000..6000)),
        12..15 => {
            format!("({} AND {})", predicate(random, depth - 1), predicate(random, depth - 1))
        }
        15..17 => format!("({} OR {})", predicate(random, depth - 1), predicate(random, depth - 1)),
        _ => format!("NOT ({})", predicate(random, depth - 1)),
    }
}

fn integer(random: &mut Rng, depth: u8) -> String {
    let operand = |random: &mut Rng| integer(random, depth - 1);
    match if depth == 0 { 0 } else { random.u8(..10) } {
        0..3 => pick(random, &["id", "few", "few", "i", "j"]).to_owned(),
        3 => format!("({} {} {})", operand(random), pick(random, &["+", "-"]), operand(random)),
        4 => format!("({} * (few + 3))", operand(random)),
        5 => format!("(7 - {} * 2)", operand(random)),
        6 => format!(
            "({} {} {})",
            operand(random),
            pick(random, &["/", "%"]),
            pick(random, &["3", "10", "1000"])
        ),
        7 => format!(
            "CASE WHEN {} THEN {} {} END",
            predicate(random, 0),
            operand(random),
            pick(random, &["", "ELSE 0", "ELSE few"])
        ),
        8 => "length(s)".to_owned(),
        _ => format!("abs({})", operand(random)),
    }
}

fn number(random: &mut Rng) -> String {
    match random.u8(..11) {
        8 => format!(
            "{}({})",
            pick(random, &["abs", "floor", "-"]),
            pick(random, &["x", "y", "y - x"])
        ),
        9 => pick(
            random,
            &[
                "y",
                "y",
                "y * few",
                "few / y",
                "round(y, 1)",
                "sqrt(y + 9)",
                "power(y, 2)",
                "ln(y + id)",
                "exp(sin(y) * cos(id + y))",
                "coalesce(y, x)",
            ],
        )
        .to_owned(),
        10 => pick(
            random,
            &[
                "greatest(x, y)",
                "least(i, few)",
                "extract(epoch FROM ts)",
                "CAST(ts - TIMESTAMP '1970-01-02' AS BIGINT)",
            ],
        )
        .to_owned(),
        0..3 => integer(random, 2),
        3 => pick(random, &["price", "price * (1 - few * 0.01)", "price + i", "-price"]).to_owned(),
        4 => format!("(x {} {})", pick(random, &["+", "*"]), pick(random, &["2", "few", "0.5"])),
        5 => format!("CASE WHEN {} THEN x END", predicate(random, 0)),
        _ => pick(random, &["x", "wide", "j", "i"]).to_owned(),
    }
}

fn key(random: &mut Rng) -> String {
    match random.u8(..12) {
        10.. => format!(
            "({}({}){})",
            pick(random, &["floor", "ceil", "trunc", "round"]),
            pick(random, &["x / 4e6", "x / 3", "(id - few * 500) / 8e0", "i / 1e7 + few"]),
            pick(random, &["", " * 25", " > 2"])
        ),
        0..5 => pick(random, COLUMNS).to_owned(),
        5 => "few".to_owned(),
        6 => format!("({} + 0)", integer(random, 1)),
        7 => format!(
            "CASE WHEN {} THEN 'a' WHEN {} THEN 'b' {} END",
            predicate(random, 0),
            predicate(random, 0),
            pick(random, &["", "ELSE 'a'"])
        ),
        8 => format!("date_trunc('{}', ts)", pick(random, &["second", "hour", "day", "month"])),
        _ => pick(
            random,
            &[
                "left(s, 1)",
                "date_bin(INTERVAL '7 minutes', ts)",
                "extract(hour FROM ts)",
                "extract(year FROM day)",
                "x > 1",
                "coalesce(i, few)",
                "round(y / 100, 1)",
                "CAST(ts + INTERVAL '1 hour' AS DATE)",
                "(few > 2 OR flag)",
                "concat(flag, '-', few)",
                "coalesce(s, CAST(few AS TEXT))",
                "floor(log2(y + few))",
            ],
        )
        .to_owned(),
    }
}

fn aggregate(random: &mut Rng) -> String {
    let call = match random.u8(..15) {
        13.. => format!(
            "{}({} ORDER BY {} {}, -id)",
            pick(random, &["first_value", "last_value"]),
            pick(random, COLUMNS),
            if random.bool() {
                pick(random, COLUMNS).to_owned()
            } else {
                format!("{} + few", number(random))
            },
            pick(random, ORDERS)
        ),
        12 => format!(
            "{}({}, {})",
            pick(random, &["regr_sxx", "regr_syy", "regr_avgx", "regr_avgy", "regr_count"]),
            pick(random, &["few", "id", "y", "i"]),
            pick(random, &["few", "id - 70", "y"])
        ),
        0 => "count(*)".to_owned(),
        1 => format!("count({}{})", pick(random, &["", "DISTINCT "]), pick(random, COLUMNS)),
        2..7 => format!("{}({})", pick(random, &["sum", "sum", "avg"]), number(random)),
        7..9 => format!("{}({})", pick(random, &["min", "max"]), pick(random, COLUMNS)),
        9 => format!("{}({})", pick(random, &["min", "max"]), number(random)),
        10 => format!(
            "{}({})",
            pick(random, &["var_samp", "stddev_pop"]),
            pick(random, &["few", "id", "id * 0.5 + few"])
        ),
        _ => pick(
            random,
            &[
                "bool_or(flag)",
                "bool_and(i > few)",
                "bit_xor(j)",
                "sum(DISTINCT few)",
                "median(y)",
                "percentile_cont(x, 0.9)",
                "count(DISTINCT CAST(ts - INTERVAL '1 hour' AS DATE))",
                "count(DISTINCT s)",
            ],
        )
        .to_owned(),
    };
    if random.u8(..5) == 0 {
        format!("{call} FILTER (WHERE {})", predicate(random, 1))
    } else {
        call
    }
}
