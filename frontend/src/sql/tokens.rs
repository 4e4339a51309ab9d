//! What is done to SQL before it is parsed.

use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};
use wingmate_flight_proto::{Result, bail, error};

/// A chain such as `a + a + ...` makes a tree as deep as it is long, and walking that takes stack.
const MAX_CHAINED_TOKENS: usize = 20_000;
const MAX_PARAMETERS: usize = u16::MAX as usize;

fn tokenize(sql: &str) -> Result<Vec<TokenWithSpan>> {
    Tokenizer::new(&GenericDialect, sql)
        .tokenize_with_location()
        .map_err(|cause| error!(Invalid, "syntax error: {cause}"))
}

/// The statements of a script, without the empty ones.
pub fn split_script(script: &str) -> Result<Vec<&str>> {
    if !script.contains(';') {
        return Ok(Vec::from_iter(Some(script).filter(|script| !script.trim().is_empty())));
    }
    // Tokens know their line and column, not their offset.
    let (mut characters, mut at) = (script.char_indices().peekable(), Location::new(1, 1));
    let mut offset_of = |location: Location| {
        while let Some((_, character)) = characters.next_if(|_| at < location) {
            at = if character == '\n' {
                Location::new(at.line + 1, 1)
            } else {
                Location::new(at.line, at.column + 1)
            };
        }
        characters.peek().map_or(script.len(), |(offset, _)| *offset)
    };
    let tokens = tokenize(script)?;
    let statements = tokens.split(|token| token.token == Token::SemiColon).filter_map(|tokens| {
        let mut words = tokens.iter().filter(|token| !matches!(token.token, Token::Whitespace(_)));
        let first = words.next()?;
        Some(
            &script[offset_of(first.span.start)
                ..offset_of(words.next_back().unwrap_or(first).span.end)],
        )
    });
    Ok(statements.collect())
}

/// One statement's tokens, and its number of parameters. Each `?` or `$n` becomes the variable
/// `@n`, which the planner can give the type of the value that is bound to it.
pub fn statement_tokens(sql: &str) -> Result<(Vec<TokenWithSpan>, usize)> {
    let mut tokens = tokenize(sql)?;
    let (mut anonymous, mut numbered) = (0, 0);
    // For each open parenthesis, the tokens that were chained before it.
    let (mut enclosing, mut chained) = (Vec::new(), 0);
    for TokenWithSpan { token, .. } in &mut tokens {
        match token {
            Token::Whitespace(_) => continue,
            Token::LParen => enclosing.push(chained + 1),
            Token::RParen => chained = enclosing.pop().unwrap_or(chained),
            Token::Comma => chained = enclosing.last().copied().unwrap_or(0),
            Token::Placeholder(name) => {
                let number =
                    name[1..].parse().ok().filter(|number| (1..=MAX_PARAMETERS).contains(number));
                match number {
                    Some(number) => numbered = numbered.max(number),
                    None if name == "?" => anonymous += 1,
                    None => bail!(
                        Invalid,
                        "{name} is not a parameter: write ? or $1 to ${MAX_PARAMETERS}"
                    ),
                }
                *token = Token::make_word(&format!("@{}", number.unwrap_or(anonymous)), None);
            }
            _ => {}
        }
        chained += 1;
        if chained > MAX_CHAINED_TOKENS {
            bail!(
                Invalid,
                "an expression is too long: it chains more than {MAX_CHAINED_TOKENS} words and signs"
            );
        }
    }
    if anonymous > 0 && numbered > 0 {
        bail!(Invalid, "a statement's parameters are either all ? or all $1, $2, ...");
    }
    Ok((tokens, anonymous + numbered))
}
