//! Prints expressions as a user would write them.

use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr,
    NotExpr,
};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use datafusion::physical_expr_common::physical_expr::fmt_sql;
use itertools::Itertools;
use wingmate_flight_proto::plan::shape::{literal, scalar_call};
use wingmate_flight_proto::semantics::Scalar;

const MAX_LISTED_VALUES: usize = 10;

pub fn sql(expr: &PhysicalExprRef) -> String {
    within(expr, 0)
}

/// With parentheses if the expression binds less tightly than `precedence`.
fn within(expr: &PhysicalExprRef, precedence: u8) -> String {
    let binary = |left, op: Operator, right| {
        let associates = matches!(op, Operator::And | Operator::Or);
        let text = format!(
            "{} {op} {}",
            within(left, op.precedence()),
            within(right, op.precedence() + u8::from(!associates))
        );
        if op.precedence() < precedence { format!("({text})") } else { text }
    };
    let operand = |expr| within(expr, u8::MAX);
    let not = |negated: bool| if negated { "NOT " } else { "" };
    if let Some((function, arguments)) = scalar_call(expr) {
        match (function.operator(), function) {
            (Some(op), _) => return binary(&arguments[0], op, &arguments[1]),
            (_, Scalar::Negate) => return format!("-{}", operand(&arguments[0])),
            (_, Scalar::Timezone) => {}
            _ => return within(&arguments[0], precedence),
        }
    }
    if let Some(column) = expr.downcast_ref::<Column>() {
        name(column.name())
    } else if let Some(value) = literal(expr) {
        constant(value)
    } else if let Some(expr) = expr.downcast_ref::<BinaryExpr>() {
        binary(expr.left(), *expr.op(), expr.right())
    } else if let Some(cast) = expr.downcast_ref::<CastExpr>() {
        format!("CAST({} AS {})", sql(cast.expr()), cast.cast_type())
    } else if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>() {
        format!("{}({})", call.name(), call.args().iter().map(sql).join(", "))
    } else if let Some(test) = expr.downcast_ref::<InListExpr>() {
        let more = (test.list().len() > MAX_LISTED_VALUES)
            .then(|| format!("and {} more", test.list().len() - MAX_LISTED_VALUES));
        format!(
            "{} {}IN ({})",
            operand(test.expr()),
            not(test.negated()),
            test.list().iter().take(MAX_LISTED_VALUES).map(sql).chain(more).join(", ")
        )
    } else if let Some(like) = expr.downcast_ref::<LikeExpr>() {
        format!(
            "{} {}{}LIKE {}",
            operand(like.expr()),
            not(like.negated()),
            if like.case_insensitive() { "I" } else { "" },
            operand(like.pattern())
        )
    } else if let Some(case) = expr.downcast_ref::<CaseExpr>() {
        let branches = case
            .when_then_expr()
            .iter()
            .map(|(when, then)| format!("WHEN {} THEN {}", sql(when), sql(then)));
        let parts = case
            .expr()
            .map(sql)
            .into_iter()
            .chain(branches)
            .chain(case.else_expr().map(|otherwise| format!("ELSE {}", sql(otherwise))));
        format!("CASE {} END", parts.format(" "))
    } else if expr.is::<IsNullExpr>() || expr.is::<IsNotNullExpr>() {
        format!("{} IS {}NULL", operand(expr.children()[0]), not(expr.is::<IsNotNullExpr>()))
    } else if expr.is::<NotExpr>() {
        format!("NOT {}", operand(expr.children()[0]))
    } else {
        fmt_sql(expr.as_ref()).to_string()
    }
}

fn constant(value: &ScalarValue) -> String {
    let text = value
        .to_array()
        .ok()
        .and_then(|array| array_value_to_string(&array, 0).ok())
        .unwrap_or_default();
    match value.data_type() {
        _ if value.is_null() => "NULL".to_owned(),
        data_type if data_type.is_numeric() || data_type == DataType::Boolean => text,
        _ => {
            format!("'{}'", text.replace('\'', "''").escape_debug().to_string().replace("\\'", "'"))
        }
    }
}

/// A name that DataFusion made up, without the types that it wraps constants in.
pub fn name(generated: &str) -> String {
    let mut name = generated
        .replace("count(Int64(1))", "count(*)")
        .replace("__common_expr_", "shared_")
        .replace('\n', " ");
    for (open, close, quote) in
        [("Utf8(\"", "\")", "'"), ("Int64(", ")", ""), ("Float64(", ")", ""), ("Utf8(", ")", "")]
    {
        let unwrapped = |name: &str| {
            let (before, rest) = name.split_once(open)?;
            let (constant, after) = rest.split_once(close)?;
            Some(format!("{before}{quote}{constant}{quote}{after}"))
        };
        while let Some(shorter) = unwrapped(&name) {
            name = shorter;
        }
    }
    name
}
