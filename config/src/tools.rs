//! The settings of the commands that are not servers.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use url::Url;

use crate::{FRONTEND_ADDRESS, Hidden};

/// How a command reaches a frontend.
#[derive(Debug, Args)]
pub struct Server {
    /// The frontend to connect to, as grpc://HOST:PORT or grpc+tls://HOST:PORT
    #[arg(long, default_value = format!("grpc://{FRONTEND_ADDRESS}"))]
    pub url: Url,
    /// The user to log in as
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
    /// That user's password; better set in a file or a variable
    #[arg(long, value_name = "TEXT", hide_default_value = true)]
    pub password: Option<Hidden>,
    /// A service token, in place of a user and password
    #[arg(long, value_name = "TEXT", hide_default_value = true)]
    pub token: Option<Hidden>,
    /// The authority that signed the frontend's certificate, in PEM (default: those of the system)
    #[arg(long, value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct Backup {
    #[command(flatten)]
    pub server: Server,
    /// Where the backup lies; files that it already has are not copied again
    #[arg(value_name = "DIR_OR_URL")]
    pub location: String,
    /// Afterwards, delete all but this many snapshots
    #[arg(long, value_name = "N")]
    pub keep: Option<NonZeroUsize>,
}

#[derive(Debug, Args)]
pub struct Restore {
    #[command(flatten)]
    pub server: Server,
    /// Where the backup lies
    #[arg(value_name = "DIR_OR_URL")]
    pub location: String,
    /// The number of the snapshot (default: the newest)
    #[arg(long, value_name = "N")]
    pub snapshot: Option<u64>,
}

#[derive(Debug, Args)]
pub struct Init {
    /// The directory to write to
    #[arg(value_name = "DIR")]
    pub directory: PathBuf,
    /// A name or address by which clients will reach the frontends, besides localhost
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    pub host: Vec<String>,
}

#[derive(Debug, Args)]
pub struct Sql {
    #[command(flatten)]
    pub server: Server,
    /// The statements to run; without it or --file, they are read from standard input
    #[arg(short, long, value_name = "SQL", allow_hyphen_values = true)]
    pub command: Option<String>,
    /// A file of statements to run
    #[arg(short, long, conflicts_with = "command")]
    pub file: Option<PathBuf>,
    /// How to print results
    #[arg(long, value_enum, default_value_t = Format::Table)]
    pub format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    /// Exact values, for programs
    Csv,
    /// CSV in which no text can be taken for a formula
    Spreadsheet,
    /// One object on each line
    Json,
    Parquet,
}

impl std::str::FromStr for Format {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        ValueEnum::from_str(name, true)
    }
}

#[derive(Debug, Args)]
pub struct Load {
    #[command(flatten)]
    pub server: Server,
    /// The table's name, as SQL would spell it
    pub table: String,
    /// Parquet, CSV or JSON lines, plain or in gzip or zstd; - is standard input
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Makes the load safe to repeat: a second one with this key adds nothing
    #[arg(long, value_name = "KEY")]
    pub idempotency_key: Option<String>,
    /// The files' format [default: by their content and name]
    #[arg(long, value_enum, value_name = "FORMAT")]
    pub input_format: Option<InputFormat>,
    /// How to read 01/02/2024 [default: as the file's other dates show]
    #[arg(long, value_enum, value_name = "ORDER")]
    pub date_order: Option<DateOrder>,
    #[command(flatten)]
    pub csv: Csv,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum InputFormat {
    Csv,
    /// One object on each line
    Json,
    Parquet,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum DateOrder {
    /// Day, month, year
    Dmy,
    /// Month, day, year
    Mdy,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "CSV")]
pub struct Csv {
    /// The character between fields, or tab [default: whichever of , ; | and tab fits]
    #[arg(long, value_name = "CHAR", value_parser = delimiter)]
    pub delimiter: Option<u8>,
    /// The number of lines above the header [default: any title]
    #[arg(long, value_name = "LINES")]
    pub skip: Option<usize>,
    /// The columns' names, for files without a header
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub columns: Vec<String>,
    /// Text that means NULL, as an empty field does; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub null: Vec<String>,
    /// How to read 1,234 and 1.234 [default: as the file's other numbers show]
    #[arg(long, value_enum, value_name = "MARK")]
    pub decimal_mark: Option<DecimalMark>,
    /// Remove the spaces around text that is not in quotes
    #[arg(long)]
    pub trim: bool,
    /// Read " as an ordinary character
    #[arg(long)]
    pub no_quotes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum DecimalMark {
    /// 1,234.5
    Point,
    /// 1.234,5
    Comma,
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("give one ASCII character, other than a quote or a line end"),
    }
}
