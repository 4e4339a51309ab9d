//! Splits CSV into cells, without copying them. The `csv` crate would accept a quote that is never
//! closed, and does not say which fields were quoted.

use std::borrow::Cow;

use super::block::{Block, Cell, Fault, quoted};
use super::chunks::{is_line_end, last_line_end};
use crate::output::counted;

#[derive(Clone)]
pub struct Dialect {
    pub delimiter: u8,
    pub has_quotes: bool,
    /// Every field is in quotes, so they do not set text apart from NULL.
    pub quotes_everything: bool,
    /// Spaces outside quotes are not part of a field.
    pub trims: bool,
    pub nulls: Vec<String>,
}

pub struct Field<'a> {
    pub text: Cow<'a, str>,
    pub is_quoted: bool,
}

impl Dialect {
    /// `required` is the number of fields that a row must have; any beyond `names` must be blank.
    pub fn parse<'a>(
        &self,
        text: &'a str,
        names: &'a [String],
        required: usize,
    ) -> Result<Block<'a>, Fault> {
        let (mut block, mut at) = (Block::new(text, names), 0);
        while at < text.len() {
            let (start, rows) = (at, block.rows());
            block.row_starts.push(start);
            // `filled` passes the last column only if a field beyond it is not blank.
            let (mut found, mut filled) = (0, 0);
            let end = self.read_row(
                text,
                at,
                #[inline(always)]
                |field| {
                    let column = block.columns.get_mut(found);
                    found += 1;
                    if (filled == 0 || column.is_none()) && !self.is_blank(&field) {
                        filled = found;
                    }
                    if let Some(column) = column {
                        // Unlike `push`, this makes room first, and so builds the cell in its place.
                        column.extend(std::iter::once_with(|| self.cell(field)));
                    }
                },
            );
            at = end.map_err(|problem| block.last_row_fault(problem))?;
            if filled == 0 {
                block.row_starts.pop();
            } else if found < required || filled > names.len() {
                let row = quoted(text[start..at].trim_end());
                let (found, expected) = (counted(found, "field"), counted(names.len(), "column"));
                return Err(
                    block.last_row_fault(format!("{row} has {found}, but the file has {expected}"))
                );
            }
            if filled == 0 || found < names.len() || rows == 0 {
                for column in &mut block.columns {
                    column.resize(block.row_starts.len(), Cell::Null);
                    column.reserve(if rows == 0 && filled > 0 {
                        text.len() / (at + 1) * 5 / 4
                    } else {
                        0
                    });
                }
            }
        }
        Ok(block)
    }

    fn is_literal(&self, field: &Field) -> bool {
        field.is_quoted && !self.quotes_everything
    }

    fn is_blank(&self, field: &Field) -> bool {
        !self.is_literal(field) && field.text.trim_start().is_empty()
    }

    #[inline(always)]
    fn cell<'a>(&self, field: Field<'a>) -> Cell<'a> {
        let means_null = field.text.is_empty() || self.nulls.iter().any(|null| *null == field.text);
        if means_null && !self.is_literal(&field) { Cell::Null } else { Cell::Untyped(field.text) }
    }

    /// Reads the row that starts at `at`, and returns where the next one does.
    pub fn read_row<'a>(
        &self,
        text: &'a str,
        mut at: usize,
        mut add: impl FnMut(Field<'a>),
    ) -> Result<usize, &'static str> {
        let bytes = text.as_bytes();
        let skip_padding =
            |at: usize| at + bytes[at..].iter().take_while(|&&byte| self.is_padding(byte)).count();

        loop {
            let start = skip_padding(at);
            if self.has_quotes && bytes.get(start) == Some(&b'"') {
                let (close, has_escapes) =
                    closing_quote(bytes, start).ok_or("a quote is never closed; if quotes are ordinary characters here, give --no-quotes")?;
                let inside = &text[start + 1..close];
                let text =
                    if has_escapes { inside.replace("\"\"", "\"").into() } else { inside.into() };
                add(Field { text, is_quoted: true });
                at = close + 1;
                at += bytes[at..]
                    .iter()
                    .take_while(|&&byte| byte == b' ' && !self.ends_field(byte))
                    .count();
            } else {
                at = start + self.field_length(&bytes[start..]);
                let field = &text[start..at];
                let field = if self.trims { field.trim_end_matches(' ') } else { field };
                add(Field { text: field.into(), is_quoted: false });
            }
            match bytes[at..] {
                [] => return Ok(at),
                [b'\r', b'\n', ..] => return Ok(at + 2),
                [byte, ..] if is_line_end(byte) => return Ok(at + 1),
                [byte, ..] if byte == self.delimiter => at += 1,
                _ => {
                    return Err(
                        "text follows a closing quote; double each quote inside a field, or give --no-quotes",
                    );
                }
            }
        }
    }

    fn field_length(&self, bytes: &[u8]) -> usize {
        position(bytes, [self.delimiter, b'\n', b'\r']).unwrap_or(bytes.len())
    }

    /// The end of the last whole row. `bytes` begin with a row.
    pub fn last_row_end(&self, bytes: &[u8]) -> Option<usize> {
        let (mut last_end, mut at) = (None, 0);
        loop {
            let open =
                position(&bytes[at..], [b'"']).filter(|_| self.has_quotes).map(|open| at + open);
            let outside = &bytes[at..open.map_or(bytes.len(), |open| open + 1)];
            last_end = last_line_end(outside).map(|end| at + end).or(last_end);
            let Some(open) = open else { return last_end };
            // Within a field, as in 5" disk, a quote opens nothing.
            let before = bytes[..open].iter().rfind(|&&byte| !self.is_padding(byte));
            at = match before
                .is_none_or(|&byte| self.ends_field(byte))
                .then(|| closing_quote(bytes, open))
            {
                None => open + 1,
                Some(Some((close, _))) => close + 1,
                Some(None) => return last_end,
            };
        }
    }

    fn ends_field(&self, byte: u8) -> bool {
        byte == self.delimiter || is_line_end(byte)
    }

    fn is_padding(&self, byte: u8) -> bool {
        self.trims && byte == b' ' && self.delimiter != b' '
    }
}

/// Its position, and whether there are doubled quotes before it.
fn closing_quote(bytes: &[u8], open: usize) -> Option<(usize, bool)> {
    let (mut at, mut has_escapes) = (open + 1, false);
    loop {
        at += position(&bytes[at..], [b'"'])?;
        if bytes.get(at + 1) != Some(&b'"') {
            return Some((at, has_escapes));
        }
        (at, has_escapes) = (at + 2, true);
    }
}

/// The first of any of the `wanted` bytes. Eight are tested at once: subtracting one from each
/// byte of a word sets the top bit of the lowest that was zero.
fn position<const N: usize>(bytes: &[u8], wanted: [u8; N]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let (words, rest) = bytes.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let matches = wanted.iter().fold(0, |matches, &byte| {
            let differences = u64::from_le_bytes(*word) ^ (ONES * u64::from(byte));
            matches | (differences.wrapping_sub(ONES) & !differences & (ONES << 7))
        });
        if matches != 0 {
            return Some(index * 8 + matches.trailing_zeros() as usize / 8);
        }
    }
    rest.iter().position(|byte| wanted.contains(byte)).map(|at| words.len() * 8 + at)
}
