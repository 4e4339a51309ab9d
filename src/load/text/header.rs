//! Finds the delimiter and the header of a CSV file from its first rows.

use std::collections::HashSet;
use std::io::Read;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use arrow::datatypes::Schema;
use wingmate_config::{Csv, DecimalMark};

use super::block::{Place, quoted};
use super::chunks::{as_text, count_lines, is_line_end, last_line_end};
use super::csv::{Dialect, Field};
use super::moment::Moment;
use super::number::Number;
use crate::load::source::head;
use crate::output::counted;

const SAMPLE_BYTES: usize = 1 << 20;
const SAMPLE_ROWS: usize = 200;
/// The later wins a tie, since a comma is the likeliest to be part of a value.
const DELIMITERS: [u8; 4] = *b",|;\t";

pub struct Header {
    pub dialect: Dialect,
    pub names: Vec<String>,
    /// Those of the names that stand for an empty field.
    pub made_up: Vec<String>,
    /// The bytes and lines before the first row of data.
    pub end: usize,
    pub lines: usize,
    pub note: Option<String>,
}

impl Header {
    pub fn find(text: impl Read, settings: &Csv, table: Option<&Schema>) -> Result<Self> {
        let mut bytes = head(text, SAMPLE_BYTES)?;
        if bytes.len() == SAMPLE_BYTES {
            bytes.truncate(
                last_line_end(&bytes).context("the first line is too long for a header")?,
            );
        }
        let text = as_text(&bytes).map_err(|fault| fault.after(Place::default()))?;
        let start =
            (0..settings.skip.unwrap_or(0).min(text.len())).fold(0, |at, _| next_line(text, at));
        let delimiters = settings.delimiter.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
        let samples = delimiters
            .iter()
            .map(|&delimiter| Sample::read(text, start, delimiter, settings, table));
        // Where nothing splits the rows, there is one column, and a comma in it is a mistake.
        let splitting = samples.clone().filter(|sample| sample.merit() > (0, 0, 0));
        let sample = splitting.max_by_key(Sample::merit).or_else(|| samples.clone().next());
        let sample =
            sample.filter(|sample| !sample.rows.is_empty()).context("the file has no rows")?;

        let has_header = settings.columns.is_empty();
        let position = match sample.named {
            _ if !has_header || settings.skip.is_some() => 0,
            Some((position, _)) => position,
            None => sample.header_by_shape()?,
        };
        let (first, data) =
            (&sample.rows[position], &sample.rows[position + usize::from(has_header)..]);
        let (names, made_up) = match has_header {
            true => column_names(first.fields.iter().map(|field| &*field.text))?,
            false => column_names(settings.columns.iter().map(String::as_str))?,
        };
        let padded = format!("{} ", char::from(sample.dialect.delimiter));
        let is_padded =
            text[first.span.clone()].matches(&padded).count() >= first.fields.len().max(2) - 1;
        let dialect = Dialect {
            trims: settings.trim || (has_header && is_padded),
            quotes_everything: data.iter().flat_map(|row| &row.fields).all(|field| field.is_quoted)
                && first.fields.iter().all(|field| field.is_quoted),
            ..sample.dialect.clone()
        };
        let note = (position > 0).then(|| {
            let lines = counted(count_lines(&bytes[..first.span.start]), "line");
            format!("skipped {lines} above the header; --skip sets another number")
        });
        let end = if has_header { first.span.end } else { start };
        Ok(Self { dialect, names, made_up, end, lines: count_lines(&bytes[..end]), note })
    }

    /// A row may stop short only of columns without a name.
    pub fn required_fields(&self) -> usize {
        self.names.iter().rposition(|name| !self.made_up.contains(name)).map_or(0, |last| last + 1)
    }
}

fn column_names<'a>(given: impl Iterator<Item = &'a str>) -> Result<(Vec<String>, Vec<String>)> {
    let (mut names, mut made_up, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    for (name, number) in given.map(str::trim).zip(1..) {
        ensure!(!name.contains('\0'), "this is not UTF-8 text: its header holds a NUL");
        let unnamed = name.is_empty().then(|| format!("column{number}"));
        made_up.extend(unnamed.clone());
        let name = unnamed.unwrap_or_else(|| name.to_owned());
        ensure!(seen.insert(name.clone()), "the header names column {name:?} twice");
        names.push(name);
    }
    Ok((names, made_up))
}

fn next_line(text: &str, at: usize) -> usize {
    match text[at..].bytes().position(is_line_end) {
        Some(end) => at + end + if text[at + end..].starts_with("\r\n") { 2 } else { 1 },
        None => text.len(),
    }
}

struct Row<'a> {
    span: Range<usize>,
    fields: Vec<Field<'a>>,
}

impl Row<'_> {
    fn values(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|field| field.text.trim()).filter(|text| !text.is_empty())
    }

    /// The number of fields up to its last value.
    fn reach(&self) -> usize {
        self.fields
            .iter()
            .rposition(|field| !field.text.trim().is_empty())
            .map_or(0, |last| last + 1)
    }
}

/// The first rows that are not blank, as one delimiter splits them.
struct Sample<'a> {
    text: &'a str,
    dialect: Dialect,
    rows: Vec<Row<'a>>,
    /// The commonest number of fields above one, and how many rows have it.
    width: usize,
    regular_rows: usize,
    /// The row that names the most of the table's columns, and how many.
    named: Option<(usize, usize)>,
}

impl<'a> Sample<'a> {
    fn read(
        text: &'a str,
        mut at: usize,
        delimiter: u8,
        settings: &Csv,
        table: Option<&Schema>,
    ) -> Self {
        let dialect = Dialect {
            delimiter,
            has_quotes: !settings.no_quotes,
            quotes_everything: false,
            trims: true,
            nulls: settings.null.clone(),
        };
        let mut rows = Vec::new();
        while at < text.len() && rows.len() < SAMPLE_ROWS {
            let mut fields = Vec::new();
            let end = dialect.read_row(text, at, |field| fields.push(field)).unwrap_or_else(|_| {
                let end = next_line(text, at);
                fields = vec![Field { text: text[at..end].into(), is_quoted: false }];
                end
            });
            rows.extend(Some(Row { span: at..end, fields }).filter(|row| row.reach() > 0));
            at = end;
        }
        let widths = || rows.iter().map(|row| row.fields.len());
        let with_count = |width| (widths().filter(|&other| other == width).count(), width);
        let (regular_rows, width) =
            widths().filter(|&width| width > 1).map(with_count).max().unwrap_or((0, 1));
        let named = table.and_then(|table| {
            let names = HashSet::<_>::from_iter(
                table.fields().iter().map(|field| field.name().to_lowercase()),
            );
            let count = |row: &Row| {
                HashSet::<_>::from_iter(row.values().map(str::to_lowercase))
                    .intersection(&names)
                    .count()
            };
            let best = rows.iter().map(count).enumerate().rev().max_by_key(|(_, count)| *count);
            // Data may happen to hold a column's name, but a header holds little else.
            best.filter(|&(row, count)| count * 2 > rows[row].values().count())
        });
        Self { text, dialect, rows, width, regular_rows, named }
    }

    /// How well the delimiter fits. Zero if it only occurs in a few values of a single column.
    fn merit(&self) -> (usize, usize, usize) {
        let titles = self.rows.iter().take_while(|row| row.fields.len() == 1).count();
        let is_regular = titles == 0
            || (self.regular_rows > 1 && self.regular_rows * 2 > self.rows.len() - titles);
        let named = self.named.map_or(0, |(_, count)| count);
        if is_regular { (named, self.regular_rows, self.width) } else { (named, 0, 0) }
    }

    /// The first row that spans the table, if all above it is plainly a title.
    fn header_by_shape(&self) -> Result<usize> {
        let regular = self.rows.iter().filter(|row| row.fields.len() == self.width);
        let reach = regular.map(Row::reach).max().filter(|_| self.merit().1 > 0).unwrap_or(0);
        let position = self.rows.iter().position(|row| row.reach() >= reach).unwrap_or(0);
        let line = |row: &Row| count_lines(&self.text.as_bytes()[..row.span.start]) + 1;
        let header = &self.rows[position];
        // A title has one value in each row, or a label and a value if a blank line follows.
        let (mut most_values, has_data) = (1, position + 1 < self.rows.len());
        for pair in self.rows[..=position].windows(2).rev() {
            if has_data && pair[0].span.end < pair[1].span.start {
                most_values = 2;
            }
            ensure!(
                pair[0].values().count() <= most_values,
                "line {} has {}, but line {} has {}; if the header is not the first line, give the number of lines above it with --skip",
                line(&pair[0]),
                counted(pair[0].reach(), "field"),
                line(header),
                header.reach()
            );
        }
        if let Some(value) = header.values().find(|text| is_data(text)) {
            let line = line(header);
            bail!(
                "line {line} does not look like a header, because of {}; if it is one, give --skip {}, and if there is none, name the columns with --columns",
                quoted(value),
                line - 1
            );
        }
        Ok(position)
    }
}

/// A number or a date, other than a year, which often heads a column.
fn is_data(text: &str) -> bool {
    let is_year = text.parse().is_ok_and(|year: u16| (1900..2200).contains(&year));
    !is_year && (Number::parse(text, DecimalMark::Point).is_some() || Moment::parse(text).is_some())
}
