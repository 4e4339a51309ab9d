//! Binds `||` more loosely than arithmetic, as PostgreSQL does. The parser binds it like `*`.

use datafusion::sql::sqlparser::ast::BinaryOperator::{self, *};
use datafusion::sql::sqlparser::ast::{Expr, Value};

/// Its operands must have been through this.
pub(super) fn loosen(expr: &mut Expr) {
    if let Expr::BinaryOp { left, op: op @ (Plus | Minus | Multiply | Divide | Modulo), right } =
        expr
    {
        let take = |operand: &mut Expr| std::mem::replace(operand, Expr::value(Value::Null));
        *expr = arithmetic(take(left), op, take(right));
    }
}

fn arithmetic(left: Expr, op: &BinaryOperator, right: Expr) -> Expr {
    let join =
        |left, op, right| Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) };
    match (left, right) {
        (left, Expr::BinaryOp { left: near, op: StringConcat, right: far }) => {
            join(arithmetic(left, op, *near), StringConcat, *far)
        }
        (Expr::BinaryOp { left: far, op: StringConcat, right: near }, right) => {
            join(*far, StringConcat, arithmetic(*near, op, right))
        }
        (left, right) => join(left, op.clone(), right),
    }
}
