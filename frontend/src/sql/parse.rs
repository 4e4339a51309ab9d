//! Parses one statement. What is not listed here is refused, so no clause is ever ignored.

mod admin;
mod rows;
mod tables;

use datafusion::sql::sqlparser::ast::{self, Expr, Query};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword::{self, *};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use wingmate_flight_proto::{Error, Result, bail, error};

use super::tokens::{MAX_OPEN_BRACKETS, Offsets, statement_tokens};
use super::{Dropped, Parsed, Show, Statement, check_schema, dialect, normalize, unqualified};
use crate::system;

pub fn parse(sql: &str) -> Result<Parsed> {
    let (statement, parameters) = parse_whole(sql, Cursor::statement)?;
    Ok(Parsed { statement, parameters })
}

pub fn parse_expr(sql: &str) -> Result<Expr> {
    Ok(parse_whole(sql, Cursor::expr)?.0)
}

pub fn parse_query(sql: &str) -> Result<Box<Query>> {
    Ok(parse_whole(sql, Cursor::query)?.0)
}

/// The table that `text` names, by SQL's rules for quotes and letter case.
pub fn table_name(text: &str) -> Result<String> {
    Ok(parse_whole(text, Cursor::table)?.0)
}

fn parse_whole<'a, T>(sql: &'a str, parse: fn(&mut Cursor<'a>) -> Result<T>) -> Result<(T, usize)> {
    let (tokens, parameters) = statement_tokens(sql)?;
    let mut cursor = Cursor {
        parser: Parser::new(&GenericDialect)
            .with_recursion_limit(2 * MAX_OPEN_BRACKETS + 10)
            .with_tokens_with_locations(tokens),
        sql,
    };
    let parsed = parse(&mut cursor)?;
    cursor.parser.expect_token(&Token::EOF).map_err(syntax)?;
    Ok((parsed, parameters))
}

fn syntax(cause: ParserError) -> Error {
    match cause {
        ParserError::TokenizerError(message) | ParserError::ParserError(message) => {
            error!(Invalid, "syntax error: {message}")
        }
        ParserError::RecursionLimitExceeded => {
            error!(Invalid, "the statement is nested too deeply")
        }
    }
}

struct Cursor<'a> {
    parser: Parser<'static>,
    sql: &'a str,
}

impl<'a> Cursor<'a> {
    fn statement(&mut self) -> Result<Statement> {
        let verbs = [
            ALTER, ANALYZE, COPY, CREATE, DESC, DESCRIBE, DROP, EXPLAIN, KILL, REFRESH, SET, SHOW,
            TRUNCATE,
        ];
        let first_word = self.parser.peek_token().to_string().to_uppercase();
        let first_words =
            format!("{first_word} {}", self.parser.peek_nth_token(1).to_string().to_uppercase());
        let statement = match self
            .parser
            .parse_one_of_keywords(&verbs)
            .or_else(|| self.take_word("CANCEL").then_some(KILL))
        {
            Some(CREATE) => self.create()?,
            Some(ALTER) if self.take(&[TABLE]) => Some(self.alter_table()?),
            Some(ALTER) if self.take(&[USER]) => Some(self.set_user(false)?),
            Some(ALTER) if self.take(&[CLUSTER]) => Some(self.alter_cluster()?),
            Some(DROP) => self.drop()?,
            Some(SHOW) => self.show()?.map(Statement::Show),
            Some(DESC | DESCRIBE) => Some(Statement::Show(self.columns()?)),
            Some(EXPLAIN) => Some(self.explain()?),
            Some(REFRESH) => Some(Statement::Refresh { table: self.optional_keyword_and_table()? }),
            Some(TRUNCATE) => Some(Statement::Truncate {
                tables: self.separated(Self::optional_keyword_and_table)?,
            }),
            Some(ANALYZE) if self.at(&Token::EOF) => Some(Statement::Analyze { table: None }),
            Some(ANALYZE) => {
                Some(Statement::Analyze { table: Some(self.optional_keyword_and_table()?) })
            }
            Some(KILL) if self.take(&[QUERY]) => Some(Statement::Cancel { query: self.text()? }),
            Some(COPY | SET) => bail!(Unsupported, "{first_word} is not supported"),
            Some(_) => None,
            None => match self.parser.parse_statement().map_err(syntax)? {
                ast::Statement::Query(query) => Some(Statement::Query(translated(query)?)),
                ast::Statement::Insert(insert) => Some(rows::insert(insert)?),
                ast::Statement::Update(update) => Some(rows::update(update)?),
                ast::Statement::Delete(delete) => Some(rows::delete(delete)?),
                _ => bail!(Unsupported, "{first_word} is not supported"),
            },
        };
        statement.ok_or_else(|| error!(Unsupported, "{first_words} is not supported"))
    }

    fn create(&mut self) -> Result<Option<Statement>> {
        let replace = self.take(&[OR, REPLACE]);
        let statement = match self.parser.parse_one_of_keywords(&[TABLE, VIEW]) {
            Some(TABLE) => self.create_table(replace),
            Some(_) => self.create_view(replace),
            None if replace => {
                bail!(Unsupported, "OR REPLACE is supported only for a TABLE or a VIEW")
            }
            None if self.take(&[EXTERNAL, TABLE]) => self.create_external_table(),
            None if self.take(&[INDEX]) => self.create_index(),
            None if self.take(&[USER]) => self.set_user(true),
            None if self.take_word("TOKEN") => self.create_token(),
            None => return Ok(None),
        };
        statement.map(Some)
    }

    fn drop(&mut self) -> Result<Option<Statement>> {
        use Dropped::*;
        let kinds =
            [("TABLE", Table), ("INDEX", Index), ("VIEW", View), ("USER", User), ("TOKEN", Token)];
        let Some((_, kind)) = kinds.into_iter().find(|(word, _)| self.take_word(word)) else {
            return Ok(None);
        };
        Ok(Some(Statement::Drop {
            kind,
            if_exists: self.take(&[IF, EXISTS]),
            names: self.separated(Self::table)?,
        }))
    }

    fn show(&mut self) -> Result<Option<Show>> {
        Ok(if self.take(&[TABLES]) {
            if self.parser.parse_one_of_keywords(&[FROM, IN]).is_some() {
                check_schema(None, Some(&self.name()?))?;
            }
            Some(Show::Tables)
        } else if self.take(&[COLUMNS, FROM]) || self.take(&[COLUMNS, IN]) {
            Some(self.columns()?)
        } else if self.take(&[CREATE, TABLE]) || self.take(&[CREATE, VIEW]) {
            Some(Show::Create { table: self.table()? })
        } else {
            None
        })
    }

    fn columns(&mut self) -> Result<Show> {
        self.take(&[TABLE]);
        let name = self.parser.parse_object_name(false).map_err(syntax)?;
        match Vec::from_iter(name.0.iter().filter_map(|part| part.as_ident().map(normalize)))
            .as_slice()
        {
            [schema, table] if system::SCHEMAS.contains(&schema.as_str()) => {
                Ok(Show::SystemColumns { schema: schema.clone(), table: table.clone() })
            }
            _ => Ok(Show::Columns { table: unqualified(&name)? }),
        }
    }

    fn explain(&mut self) -> Result<Statement> {
        let mut analyze = self.take(&[ANALYZE]);
        let is_option = |word: &Token| matches!(word, Token::Word(word) if !matches!(word.keyword, SELECT | WITH | VALUES));
        if self.at(&Token::LParen) && is_option(&self.parser.peek_nth_token(1).token) {
            for option in self.list(Self::name)? {
                match option.as_str() {
                    "analyze" => analyze = true,
                    // Every plan is shown with its distribution.
                    "dist" => {}
                    other => bail!(Unsupported, "the EXPLAIN option {other} is not supported"),
                }
            }
        }
        match self.parser.parse_statement().map_err(syntax)? {
            ast::Statement::Query(query) => {
                Ok(Statement::Explain { analyze, query: translated(query)? })
            }
            _ => bail!(Unsupported, "EXPLAIN is supported only for queries"),
        }
    }

    fn query(&mut self) -> Result<Box<Query>> {
        translated(self.parser.parse_query().map_err(syntax)?)
    }

    /// The statement's text from the next token on.
    fn rest(&self) -> &'a str {
        &self.sql[Offsets::new(self.sql).of(self.parser.peek_token_ref().span.start)..]
    }

    fn text(&mut self) -> Result<String> {
        let Token::SingleQuotedString(text) = self.parser.peek_token().token else {
            return self.expected("text in single quotes");
        };
        self.parser.advance_token();
        Ok(text)
    }

    fn optional_keyword_and_table(&mut self) -> Result<String> {
        self.take(&[TABLE]);
        self.table()
    }

    fn expr(&mut self) -> Result<Expr> {
        let mut expr = self.parser.parse_expr().map_err(syntax)?;
        dialect::translate(&mut expr)?;
        Ok(expr)
    }

    fn name(&mut self) -> Result<String> {
        Ok(normalize(&self.parser.parse_identifier().map_err(syntax)?))
    }

    fn table(&mut self) -> Result<String> {
        unqualified(&self.parser.parse_object_name(false).map_err(syntax)?)
    }

    /// One or more items in parentheses.
    fn list<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.parser.expect_token(&Token::LParen).map_err(syntax)?;
        let items = self.separated(item)?;
        self.parser.expect_token(&Token::RParen).map_err(syntax)?;
        Ok(items)
    }

    fn list_or_separated<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        if self.at(&Token::LParen) { self.list(item) } else { self.separated(item) }
    }

    /// A comma may follow the last item, before a closing parenthesis.
    fn separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.parser.consume_token(&Token::Comma) && !self.at(&Token::RParen) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn at(&self, token: &Token) -> bool {
        self.parser.peek_token_ref().token == *token
    }

    fn take(&mut self, keywords: &[Keyword]) -> bool {
        self.parser.parse_keywords(keywords)
    }

    /// For words that are not the parser's keywords.
    fn take_word(&mut self, expected: &str) -> bool {
        let found = matches!(&self.parser.peek_token_ref().token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(expected));
        if found {
            self.parser.advance_token();
        }
        found
    }

    fn expect(&mut self, keywords: &[Keyword]) -> Result<()> {
        self.parser.expect_keywords(keywords).map_err(syntax)
    }

    fn expect_word(&mut self, word: &str) -> Result<()> {
        if self.take_word(word) { Ok(()) } else { self.expected(word) }
    }

    fn expected<T>(&self, what: &str) -> Result<T> {
        self.parser.expected(what, self.parser.peek_token()).map_err(syntax)
    }

    fn refuse(&mut self, words: &[&str], within: &str) -> Result<()> {
        match words.iter().find(|word| self.take_word(word)) {
            Some(word) => bail!(Unsupported, "{word} in {within} is not supported"),
            None => Ok(()),
        }
    }
}

fn translated(mut query: Box<Query>) -> Result<Box<Query>> {
    dialect::translate(&mut query)?;
    Ok(query)
}
