//! Chains of AND and OR. The parser makes everything after `IS DISTINCT FROM` its right operand,
//! and makes long chains as deep as they are long.

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, UnaryOperator, Value};

/// Rebuilds a chain from its operands, as a balanced tree. Other expressions are left alone.
pub fn rebuild(expr: &mut Expr) {
    if is_logical(expr) {
        let mut alternatives = vec![Vec::new()];
        flatten(std::mem::replace(expr, Expr::value(Value::Null)), &mut alternatives);
        let alternatives = alternatives.into_iter().map(|all| balance(all, &BinaryOperator::And));
        *expr = balance(alternatives.collect(), &BinaryOperator::Or);
    }
}

fn is_logical(expr: &Expr) -> bool {
    use BinaryOperator::{And, Or};
    matches!(
        expr,
        Expr::BinaryOp { op: And | Or, .. }
            | Expr::UnaryOp { op: UnaryOperator::Not, .. }
            | Expr::IsDistinctFrom(..)
            | Expr::IsNotDistinctFrom(..)
    )
}

/// Appends the operands of `expr` to an OR of ANDs.
fn flatten(mut expr: Expr, alternatives: &mut Vec<Vec<Expr>>) {
    let mut later = Vec::new();
    while let Expr::BinaryOp { left, op: op @ (BinaryOperator::And | BinaryOperator::Or), right } =
        expr
    {
        later.push((op, right));
        expr = *left;
    }
    let (alternative, position) =
        (alternatives.len() - 1, alternatives[alternatives.len() - 1].len());
    match &mut expr {
        // These bind tighter than AND, so they own only the first operand of what follows them.
        Expr::IsDistinctFrom(_, operand)
        | Expr::IsNotDistinctFrom(_, operand)
        | Expr::UnaryOp { op: UnaryOperator::Not, expr: operand } => {
            flatten(std::mem::replace(operand, Expr::value(Value::Null)), alternatives);
            std::mem::swap(&mut **operand, &mut alternatives[alternative][position]);
            alternatives[alternative][position] = expr;
        }
        _ => alternatives[alternative].push(expr),
    }
    for (op, right) in later.into_iter().rev() {
        if op == BinaryOperator::Or {
            alternatives.push(Vec::new());
        }
        flatten(*right, alternatives);
    }
}

fn balance(mut operands: Vec<Expr>, op: &BinaryOperator) -> Expr {
    if operands.len() == 1 {
        return operands.remove(0);
    }
    let right = Box::new(balance(operands.split_off(operands.len().div_ceil(2)), op));
    Expr::BinaryOp { left: Box::new(balance(operands, op)), op: op.clone(), right }
}
