//! Parses one statement. What is not listed here is refused, so no clause is ever ignored.

use datafusion::sql::sqlparser::ast::{self, Expr, Insert, Query, TableObject};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword::{self, *};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use wingmate_flight_proto::{Error, Result, bail, error};

use super::tokens::statement_tokens;
use super::{CreateIndex, CreateTable, Parsed, Statement, amend, normalize, unqualified};

pub fn parse(sql: &str) -> Result<Parsed> {
    let (statement, parameters) = parse_whole(sql, Cursor::statement)?;
    Ok(Parsed { statement, parameters })
}

pub fn parse_expr(sql: &str) -> Result<Expr> {
    Ok(parse_whole(sql, Cursor::expr)?.0)
}

/// The table that `text` names, by SQL's rules for quotes and letter case.
pub fn table_name(text: &str) -> Result<String> {
    Ok(parse_whole(text, Cursor::table)?.0)
}

fn parse_whole<T>(sql: &str, parse: fn(&mut Cursor) -> Result<T>) -> Result<(T, usize)> {
    let (tokens, parameters) = statement_tokens(sql)?;
    let mut cursor = Cursor(Parser::new(&GenericDialect).with_tokens_with_locations(tokens));
    let parsed = parse(&mut cursor)?;
    cursor.0.expect_token(&Token::EOF).map_err(syntax)?;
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

struct Cursor(Parser<'static>);

impl Cursor {
    fn statement(&mut self) -> Result<Statement> {
        if self.take(&[CREATE, TABLE]) {
            return self.create_table().map(Statement::CreateTable);
        }
        if self.take(&[CREATE, INDEX]) {
            return self.create_index().map(Statement::CreateIndex);
        }
        if self.take(&[DROP, TABLE]) {
            return Ok(Statement::DropTables {
                if_exists: self.take(&[IF, EXISTS]),
                names: self.separated(Self::table)?,
            });
        }
        if self.take(&[DROP, INDEX]) {
            return Ok(Statement::DropIndexes {
                if_exists: self.take(&[IF, EXISTS]),
                names: self.separated(Self::table)?,
            });
        }
        if self.take(&[ANALYZE]) {
            let named = self.take(&[TABLE]) || !self.at(&Token::EOF);
            return Ok(Statement::Analyze { table: named.then(|| self.table()).transpose()? });
        }
        if self.take(&[EXPLAIN]) {
            return self.explain();
        }
        // Some of these have forms that the parser does not know, which are no mistake of the user's.
        if let Some(verb) = self.0.parse_one_of_keywords(&[ALTER, COPY, REFRESH, SET, SHOW]) {
            bail!(Unsupported, "{verb:?} is not supported");
        }
        if self.take(&[CREATE, EXTERNAL]) {
            bail!(Unsupported, "CREATE EXTERNAL TABLE is not supported");
        }
        let first_word = self.0.peek_token().to_string().to_uppercase();
        let first_words = if matches!(&*first_word, "CREATE" | "DROP") {
            format!("{first_word} {}", self.0.peek_nth_token(1))
        } else {
            first_word
        };
        match self.0.parse_statement().map_err(syntax)? {
            ast::Statement::Query(query) => Ok(Statement::Query(amended(query)?)),
            ast::Statement::Insert(insert) => plain_insert(insert),
            _ => bail!(Unsupported, "{first_words} is not supported"),
        }
    }

    fn explain(&mut self) -> Result<Statement> {
        let mut analyze = self.take(&[ANALYZE]);
        let is_option = |word: &Token| matches!(word, Token::Word(word) if !matches!(word.keyword, SELECT | WITH | VALUES));
        if self.at(&Token::LParen) && is_option(&self.0.peek_nth_token(1).token) {
            for option in self.list(Self::name)? {
                match option.as_str() {
                    "analyze" => analyze = true,
                    // Every plan is shown with its distribution.
                    "dist" => {}
                    other => bail!(Unsupported, "the EXPLAIN option {other} is not supported"),
                }
            }
        }
        match self.0.parse_statement().map_err(syntax)? {
            ast::Statement::Query(query) => {
                Ok(Statement::Explain { analyze, query: amended(query)? })
            }
            _ => bail!(Unsupported, "EXPLAIN is supported only for queries"),
        }
    }

    fn create_table(&mut self) -> Result<CreateTable> {
        let mut table = CreateTable {
            if_not_exists: self.take(&[IF, NOT, EXISTS]),
            name: self.table()?,
            ..CreateTable::default()
        };
        self.refuse(&["AS", "LIKE"], "CREATE TABLE")?;
        self.list(|cursor| {
            if cursor.take(&[CONSTRAINT]) {
                cursor.name()?;
            }
            if cursor.take(&[PRIMARY, KEY]) {
                table.primary_keys.push(cursor.list(Self::name)?);
            } else {
                cursor.refuse(&["UNIQUE", "CHECK", "FOREIGN"], "CREATE TABLE")?;
                table.columns.push(cursor.0.parse_column_def().map_err(syntax)?);
            }
            Ok(())
        })?;
        if self.take(&[PARTITION, BY]) {
            self.refuse(&["HASH", "LIST"], "PARTITION BY")?;
            self.expect(&[RANGE])?;
            self.take(&[COLUMNS]);
            table.range_columns = self.list(Self::name)?;
            self.refuse(&["EVERY"], "PARTITION BY RANGE")?;
            table.partitions = self.list(Self::partition)?;
        }
        if self.take(&[CLUSTERED]) {
            let columns = if self.take(&[BY]) { self.list(Self::name)? } else { Vec::new() };
            self.expect(&[INTO])?;
            let negative = self.0.consume_token(&Token::Minus);
            let count = self.0.parse_literal_uint().map_err(syntax)?;
            table.clustered = Some((columns, if negative { 0 } else { count }));
            if !self.take_word("SHARDS") {
                self.0.expected("SHARDS", self.0.peek_token()).map_err(syntax)?
            }
        }
        table.replicated = self.take_word("REPLICATED");
        if self.take(&[ORDER, BY]) {
            table.order_by = if self.at(&Token::LParen) {
                self.list(Self::sort_key)?
            } else {
                self.separated(Self::sort_key)?
            };
        }
        if self.take(&[WITH]) {
            table.replicas = self.list(Self::replicas)?.pop();
        }
        self.refuse(&["AS"], "CREATE TABLE")?;
        Ok(table)
    }

    fn partition(&mut self) -> Result<(String, Vec<Option<Expr>>)> {
        self.expect(&[PARTITION])?;
        let name = self.name()?;
        self.expect(&[VALUES])?;
        if !(self.take_word("LESS") && self.take_word("THAN")) {
            self.0.expected("LESS THAN", self.0.peek_token()).map_err(syntax)?
        }
        if self.take(&[MAXVALUE]) {
            return Ok((name, vec![None]));
        }
        Ok((
            name,
            self.list(|cursor| (!cursor.take(&[MAXVALUE])).then(|| cursor.expr()).transpose())?,
        ))
    }

    fn replicas(&mut self) -> Result<u32> {
        let option = self.name()?;
        self.0.expect_token(&Token::Eq).map_err(syntax)?;
        match (option.as_str(), self.expr()?.to_string().trim_matches('\'')) {
            ("number_of_replicas", "0") => Ok(0),
            ("number_of_replicas", other) => {
                bail!(Unsupported, "number_of_replicas = {other} is not supported; only 0 is")
            }
            ("retention", _) => bail!(Unsupported, "retention is not supported"),
            _ => bail!(Invalid, "there is no table option {option}"),
        }
    }

    fn create_index(&mut self) -> Result<CreateIndex> {
        let (if_not_exists, name) = (self.take(&[IF, NOT, EXISTS]), self.table()?);
        self.expect(&[ON])?;
        let table = self.table()?;
        self.refuse(&["USING"], "CREATE INDEX")?;
        let mut index = CreateIndex {
            name,
            if_not_exists,
            table,
            columns: self.list(Self::sort_key)?,
            splits: Vec::new(),
        };
        if self.take_word("SPLIT") {
            self.expect(&[AT, VALUES])?;
            index.splits = self.list(|cursor| cursor.list(Self::expr))?;
        }
        self.refuse(&["INCLUDE", "WHERE", "WITH"], "CREATE INDEX")?;
        Ok(index)
    }

    fn sort_key(&mut self) -> Result<(String, bool)> {
        let key = self.0.parse_order_by_expr().map_err(syntax)?;
        match &key.expr {
            Expr::Identifier(column) if key.options.nulls_first.is_none() => {
                Ok((normalize(column), key.options.asc == Some(false)))
            }
            _ => bail!(
                Unsupported,
                "sorting by {key} is not supported: name a column, with ASC or DESC"
            ),
        }
    }

    fn expr(&mut self) -> Result<Expr> {
        let mut expr = self.0.parse_expr().map_err(syntax)?;
        amend::always(&mut expr)?;
        Ok(expr)
    }

    fn name(&mut self) -> Result<String> {
        Ok(normalize(&self.0.parse_identifier().map_err(syntax)?))
    }

    fn table(&mut self) -> Result<String> {
        unqualified(&self.0.parse_object_name(false).map_err(syntax)?)
    }

    /// One or more items in parentheses.
    fn list<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.0.expect_token(&Token::LParen).map_err(syntax)?;
        let items = self.separated(item)?;
        self.0.expect_token(&Token::RParen).map_err(syntax)?;
        Ok(items)
    }

    /// A comma may follow the last item, before a closing parenthesis.
    fn separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.0.consume_token(&Token::Comma) && !self.at(&Token::RParen) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn at(&self, token: &Token) -> bool {
        self.0.peek_token_ref().token == *token
    }

    fn take(&mut self, keywords: &[Keyword]) -> bool {
        self.0.parse_keywords(keywords)
    }

    /// For words that are not the parser's keywords.
    fn take_word(&mut self, expected: &str) -> bool {
        let found = matches!(&self.0.peek_token_ref().token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(expected));
        if found {
            self.0.advance_token();
        }
        found
    }

    fn expect(&mut self, keywords: &[Keyword]) -> Result<()> {
        self.0.expect_keywords(keywords).map_err(syntax)
    }

    fn refuse(&mut self, words: &[&str], within: &str) -> Result<()> {
        match words.iter().find(|word| self.take_word(word)) {
            Some(word) => bail!(Unsupported, "{word} in {within} is not supported"),
            None => Ok(()),
        }
    }
}

fn amended(mut query: Box<Query>) -> Result<Box<Query>> {
    amend::always(&mut query)?;
    Ok(query)
}

fn plain_insert(insert: Insert) -> Result<Statement> {
    let clauses = [
        ("ON CONFLICT", insert.on.is_some()),
        ("RETURNING", insert.returning.is_some() || insert.output.is_some()),
        (
            "OR, IGNORE or OVERWRITE",
            insert.or.is_some() || insert.ignore || insert.overwrite || insert.replace_into,
        ),
        ("PARTITION", insert.partitioned.is_some()),
        (
            "SET, SETTINGS or FORMAT",
            !insert.assignments.is_empty()
                || insert.settings.is_some()
                || insert.format_clause.is_some(),
        ),
        ("an alias or a priority", insert.insert_alias.is_some() || insert.priority.is_some()),
    ];
    if let Some((clause, _)) = clauses.into_iter().find(|(_, present)| *present) {
        bail!(Unsupported, "INSERT with {clause} is not supported");
    }
    let (TableObject::TableName(table), Some(source)) = (&insert.table, insert.source) else {
        bail!(Unsupported, "INSERT is supported only into a table, from VALUES or a query");
    };
    let columns = insert.columns.iter().map(unqualified).collect::<Result<_>>()?;
    Ok(Statement::Insert { table: unqualified(table)?, columns, source: amended(source)? })
}
