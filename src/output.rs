//! Prints results.

use std::io::{BufWriter, ErrorKind, IsTerminal, Write, stdout};
use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::Int64Type;
use arrow::record_batch::RecordBatchWriter;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use arrow::util::pretty::pretty_format_batches_with_schema;
use futures::TryStreamExt;
use parquet::arrow::ArrowWriter;
use wingmate_config::Format;

use crate::client::Rows;

pub async fn print(rows: Rows, format: Format) -> Result<()> {
    let mut out = BufWriter::new(stdout());
    match format {
        Format::Table => print_table(rows).await?,
        Format::Csv => stream(arrow::csv::Writer::new(&mut out), rows).await?,
        Format::Json => {
            let builder = arrow::json::WriterBuilder::new().with_explicit_nulls(true);
            stream(builder.build::<_, arrow::json::writer::LineDelimited>(&mut out), rows).await?
        }
        Format::Parquet => {
            ensure!(
                !stdout().is_terminal(),
                "Parquet is not for a terminal; redirect the output to a file"
            );
            stream(ArrowWriter::try_new(&mut out, Arc::clone(&rows.schema), None)?, rows).await?
        }
    }
    Ok(out.flush()?)
}

async fn stream(mut writer: impl RecordBatchWriter, mut rows: Rows) -> Result<()> {
    // A result without rows still has its header.
    writer.write(&RecordBatch::new_empty(rows.schema))?;
    while let Some(batch) = rows.batches.try_next().await? {
        writer.write(&batch)?;
    }
    Ok(writer.close()?)
}

async fn print_table(rows: Rows) -> Result<()> {
    let as_text = |column: &ArrayRef| {
        let formatter = ArrayFormatter::try_new(column, &FormatOptions::new().with_null("NULL"))?;
        let cells = (0..column.len())
            .map(|row| Ok(Some(printable(&formatter.value(row).try_to_string()?, false))));
        Ok(Arc::new(cells.collect::<Result<StringArray>>()?) as ArrayRef)
    };
    let names =
        Vec::from_iter(rows.schema.fields().iter().map(|field| printable(field.name(), false)));
    let text = |batch: &RecordBatch| {
        let columns = batch.columns().iter().map(as_text).collect::<Result<Vec<_>>>()?;
        anyhow::Ok(RecordBatch::try_from_iter(names.iter().zip(columns))?)
    };
    let header = text(&RecordBatch::new_empty(Arc::clone(&rows.schema)))?.schema();
    let batches: Vec<_> = rows.batches.and_then(async |batch| text(&batch)).try_collect().await?;
    // A plan's lines are already laid out. The columns of a query can all be NULL.
    if names == ["plan"] && !rows.schema.field(0).is_nullable() {
        let mut lines =
            batches.iter().flat_map(|batch| batch.column(0).as_string::<i32>()).flatten();
        return Ok(lines.try_for_each(|line| writeln!(stdout(), "{line}"))?);
    }
    Ok(writeln!(stdout(), "{}", pretty_format_batches_with_schema(header, &batches)?)?)
}

/// For a statement that returns only the number of rows that it wrote.
pub async fn print_count(mut rows: Rows) -> Result<()> {
    let count = rows
        .batches
        .try_next()
        .await?
        .map_or(0, |batch| batch.column(0).as_primitive::<Int64Type>().value(0));
    Ok(match count {
        0 => writeln!(stdout(), "OK"),
        _ => writeln!(stdout(), "OK, {} written", counted_rows(count)),
    }?)
}

pub fn counted_rows(count: i64) -> String {
    format!("{count} {}", if count == 1 { "row" } else { "rows" })
}

/// Escapes control characters, which a terminal would obey.
pub fn printable(text: &str, keep_newlines: bool) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !(keep_newlines && character == '\n') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        cause.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == ErrorKind::BrokenPipe)
    })
}
