//! Some rows of a text file as columns of cells, and places in such a file.

use std::borrow::Cow;
use std::fmt::{self, Display};

use anyhow::anyhow;

use super::chunks::count_lines;

/// Owns its text only if that had escapes.
#[derive(Clone, Default)]
pub enum Cell<'a> {
    #[default]
    Null,
    /// A CSV field or a JSON literal, which may spell any type.
    Untyped(Cow<'a, str>),
    /// A JSON string, which may be a date but does not suggest a number.
    String(Cow<'a, str>),
}

impl Cell<'_> {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Null => None,
            Self::Untyped(text) | Self::String(text) => Some(text),
        }
    }

    /// What types other than text read. For them, blank is NULL.
    #[inline]
    pub fn trimmed(&self) -> Option<&str> {
        let text = self.text()?;
        let is_plain = |end: Option<&u8>| end.is_some_and(u8::is_ascii_graphic);
        if is_plain(text.as_bytes().first()) && is_plain(text.as_bytes().last()) {
            return Some(text);
        }
        Some(text.trim()).filter(|text| !text.is_empty())
    }
}

pub struct Block<'a> {
    text: &'a str,
    pub names: Cow<'a, [String]>,
    pub columns: Vec<Vec<Cell<'a>>>,
    /// Offsets in the text.
    pub row_starts: Vec<usize>,
}

impl<'a> Block<'a> {
    pub fn new(text: &'a str, names: &'a [String]) -> Self {
        let columns = vec![Vec::new(); names.len()];
        Self { text, names: names.into(), columns, row_starts: Vec::new() }
    }

    pub fn rows(&self) -> usize {
        self.row_starts.len()
    }

    pub fn column(&self, name: &str) -> Option<&[Cell<'a>]> {
        self.names.iter().position(|known| known == name).map(|at| &self.columns[at][..])
    }

    pub fn expect_empty(&self, name: &str) -> Result<(), Fault> {
        match self.column(name).into_iter().flatten().position(|cell| cell.trimmed().is_some()) {
            Some(row) => Err(self.fault(row, Some(name), "the header gives this column no name")),
            None => Ok(()),
        }
    }

    /// Whether the last row has the label that spreadsheets put beside their sums.
    pub fn ends_with_total(&self) -> bool {
        let label = self.columns.iter().find_map(|cells| cells.last()?.trimmed());
        let label = label.unwrap_or_default().trim_end_matches(':');
        ["total", "totals", "grand total", "sum"]
            .iter()
            .any(|word| word.eq_ignore_ascii_case(label))
    }

    pub fn place(&self, row: usize) -> Place {
        Place { row, line: count_lines(&self.text.as_bytes()[..self.row_starts[row]]) }
    }

    pub fn fault(&self, row: usize, column: Option<&str>, problem: impl Display) -> Fault {
        let Place { row, line } = self.place(row);
        let column = column.map(|name| format!(", column {name:?}")).unwrap_or_default();
        Fault { row: Some(row), line, rest: format!("{column}: {problem}") }
    }

    /// A fault in the row that was begun last.
    pub fn last_row_fault(&self, problem: impl Display) -> Fault {
        self.fault(self.rows() - 1, None, problem)
    }
}

/// Counted from zero, and at first within a block, whose thread does not know what came before it.
/// Rows are those of data, as in the server's messages.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub row: usize,
    pub line: usize,
}

impl Place {
    pub fn after(self, start: Self) -> Self {
        Self { row: start.row + self.row, line: start.line + self.line }
    }
}

impl Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "row {} (line {})", self.row + 1, self.line + 1)
    }
}

pub struct Fault {
    row: Option<usize>,
    line: usize,
    /// The message from the end of the place on.
    rest: String,
}

impl Fault {
    pub fn on_line(line: usize, problem: impl Display) -> Self {
        Self { row: None, line, rest: format!(": {problem}") }
    }

    pub fn after(self, start: Place) -> anyhow::Error {
        let place = Place { row: self.row.unwrap_or(0), line: self.line }.after(start);
        match self.row {
            Some(_) => anyhow!("{place}{}", self.rest),
            None => anyhow!("line {}{}", place.line + 1, self.rest),
        }
    }
}

/// A value for a message: in quotes, and not too long.
pub fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
