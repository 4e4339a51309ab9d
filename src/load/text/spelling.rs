//! Settles what can be read in two ways, 01/02/2024 and 1,234: by a flag, or else by the other
//! values of the column, or else by the other columns of the file.

use std::cell::OnceCell;

use chrono::NaiveDate;
use wingmate_config::{DateOrder, DecimalMark};

use super::block::quoted;
use super::moment::{Day, Moment};
use super::number::{Number, plain};
use super::profile::Survey;

/// What is known of a file before its values are read.
#[derive(Clone, Copy)]
pub struct Rules {
    pub date_order: Option<DateOrder>,
    pub decimal_mark: Option<DecimalMark>,
    /// Where commas part the fields, "1,5" is more often a list than a number.
    pub comma_is_likely: bool,
}

impl Rules {
    pub fn number(self, text: &str) -> Option<Reading<Number<'_>>> {
        if let Some(mark) = self.decimal_mark {
            return Number::parse(text, mark).map(Reading::Certain);
        }
        let point = Number::parse(text, DecimalMark::Point);
        if point.is_some_and(|number| number.has_no_marks()) {
            return point.map(Reading::Certain);
        }
        let may_be_comma = self.comma_is_likely || (point.is_some() && text.contains(','));
        let comma = may_be_comma.then(|| Number::parse(text, DecimalMark::Comma)).flatten();
        Reading::of([point, comma])
    }

    pub fn day(self, moment: &Moment) -> Option<Reading<NaiveDate>> {
        match (moment.day, self.date_order) {
            (Day::Certain(day), _) => Some(Reading::Certain(day)),
            (Day::ByOrder(days), Some(order)) => days[order as usize].map(Reading::Certain),
            (Day::ByOrder(days), None) => Reading::of(days),
        }
    }
}

/// A value under each of two conventions, numbered as `DateOrder` and `DecimalMark` are.
#[derive(Clone, Copy)]
pub enum Reading<T> {
    Certain(T),
    /// Possible under one only, and so evidence for it.
    Only(usize, T),
    Either([T; 2]),
}

impl<T: Copy> Reading<T> {
    fn of(values: [Option<T>; 2]) -> Option<Self> {
        match values {
            [Some(first), Some(second)] => Some(Self::Either([first, second])),
            [Some(value), None] => Some(Self::Only(0, value)),
            [None, value] => value.map(|value| Self::Only(1, value)),
        }
    }

    pub fn under(self, convention: usize) -> T {
        match self {
            Self::Certain(value) | Self::Only(_, value) => value,
            Self::Either(values) => values[convention],
        }
    }
}

/// For each of two conventions, a value that only it can read.
#[derive(Clone, Default)]
pub struct Evidence([Option<String>; 2]);

impl Evidence {
    pub fn observe<T>(&mut self, reading: &Reading<T>, text: &str) {
        if let Reading::Only(convention, _) = reading {
            self.0[*convention].get_or_insert_with(|| quoted(text));
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (known, example) in self.0.iter_mut().zip(&other.0) {
            *known = known.take().or_else(|| example.clone());
        }
    }

    /// The convention that it proves, if any. An error has examples of both.
    pub fn verdict(&self) -> Result<Option<usize>, String> {
        match &self.0 {
            [Some(first), Some(second)] => Err(format!("the column has both {first} and {second}")),
            examples => Ok(examples.iter().position(Option::is_some)),
        }
    }

    /// A column's own evidence, or without any, that of its file if that agrees with itself.
    pub fn or_else<'a>(&self, others: impl Iterator<Item = &'a Self>) -> Self {
        if self.verdict() != Ok(None) {
            return self.clone();
        }
        let mut all = Self::default();
        others.for_each(|other| all.merge(other));
        if all.verdict().is_ok() { all } else { Self::default() }
    }
}

/// Reads the numbers and dates of one column. The file is surveyed only when a value needs it.
pub struct Spelling<'a> {
    rules: Rules,
    column: &'a str,
    survey: &'a dyn Fn() -> Option<&'a Survey>,
    marks: OnceCell<Evidence>,
    orders: OnceCell<Evidence>,
}

impl<'a> Spelling<'a> {
    pub fn new(rules: Rules, column: &'a str, survey: &'a dyn Fn() -> Option<&'a Survey>) -> Self {
        Self { rules, column, survey, marks: OnceCell::new(), orders: OnceCell::new() }
    }

    /// As [`plain`], unless the point might separate thousands.
    #[inline]
    pub fn plain(&self, text: &str) -> Option<(i64, u32)> {
        let has_points = self
            .rules
            .decimal_mark
            .map_or(!self.rules.comma_is_likely, |mark| matches!(mark, DecimalMark::Point));
        plain(text).filter(|&(_, decimals)| has_points || decimals == 0)
    }

    /// An error completes a sentence that begins with the value.
    pub fn number<'t>(&self, text: &'t str) -> Result<Number<'t>, String> {
        const ADVICE: &str = "give --decimal-mark point or comma";
        let readings = match self.rules.number(text) {
            Some(Reading::Either(readings)) => readings,
            Some(Reading::Certain(number) | Reading::Only(_, number)) => return Ok(number),
            None if Number::parse(text, DecimalMark::Comma).is_some() => {
                return Err("is a number only in CSV with --decimal-mark comma".to_owned());
            }
            None => return Err("is not a number".to_owned()),
        };
        let marks = self.marks.get_or_init(|| self.evidence(Survey::marks));
        match marks.verdict() {
            Ok(Some(mark)) => Ok(readings[mark]),
            // As every program writes it, when nothing speaks for a comma.
            Ok(None) if !text.contains(',') => Ok(readings[DecimalMark::Point as usize]),
            Ok(None) => {
                Err(format!("is ambiguous: its comma may mark decimals or thousands; {ADVICE}"))
            }
            Err(conflict) => Err(format!("is ambiguous: {conflict}; {ADVICE}")),
        }
    }

    pub fn moment(&self, text: &str) -> Result<(Moment, NaiveDate), String> {
        const ADVICE: &str = "give --date-order dmy or mdy";
        let moment = Moment::parse(text).ok_or("is not a date")?;
        if moment.has_short_year && self.rules.date_order.is_none() {
            return Err(format!(
                "is ambiguous: its year has two digits; to read it as 1969 to 2068, {ADVICE}"
            ));
        }
        let reading =
            self.rules.day(&moment).ok_or("is not a date in the order of --date-order")?;
        if let Reading::Certain(day) = reading {
            return Ok((moment, day));
        }
        match self.orders.get_or_init(|| self.evidence(Survey::orders)).verdict() {
            Ok(Some(order)) => Ok((moment, reading.under(order))),
            Ok(None) => Err(format!(
                "is ambiguous: no row shows whether the day or the month comes first; {ADVICE}"
            )),
            Err(conflict) => Err(format!("is ambiguous: {conflict}; {ADVICE}")),
        }
    }

    fn evidence(&self, of_column: fn(&Survey, &str) -> Evidence) -> Evidence {
        (self.survey)().map(|survey| of_column(survey, self.column)).unwrap_or_default()
    }
}
