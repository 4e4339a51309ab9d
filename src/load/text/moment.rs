//! Dates and timestamps as people write them.

use std::ops::RangeInclusive;

use chrono::{Month, NaiveDate, NaiveTime, Timelike, Weekday};

use super::number::split_digits;

pub const NANOS_PER_SECOND: i64 = 1_000_000_000;
const SECONDS_PER_DAY: i64 = 86_400;

#[derive(Clone, Copy)]
pub enum Day {
    Certain(NaiveDate),
    /// By `DateOrder`. At least one is a date.
    ByOrder([Option<NaiveDate>; 2]),
}

pub struct Moment {
    pub day: Day,
    /// The year has two digits, and so might even be the day.
    pub has_short_year: bool,
    /// Nanoseconds since midnight.
    pub time: Option<i64>,
    /// Seconds ahead of UTC.
    pub offset: Option<i64>,
}

impl Moment {
    pub fn parse(text: &str) -> Option<Self> {
        let mut text = Scanner(text);
        text.skip_weekday();
        let (day, has_short_year) = text.date()?;
        let mut moment = Self { day, has_short_year, time: None, offset: None };
        if !text.0.is_empty() {
            text.0 = text.0.strip_prefix(['T', 't', ' ', ','])?.trim_start();
            moment.time = Some(text.time()?);
        }
        if !text.0.is_empty() {
            moment.offset = Some(text.offset()?);
        }
        text.0.is_empty().then_some(moment)
    }

    /// The units since 1970 in UTC, taking `day` for its day, if they are whole and fit.
    pub fn since_epoch(&self, day: NaiveDate, unit_nanoseconds: i64) -> Option<i64> {
        let seconds = i64::from(day.to_epoch_days()) * SECONDS_PER_DAY - self.offset.unwrap_or(0);
        let time = Some(self.time.unwrap_or(0)).filter(|time| time % unit_nanoseconds == 0)?;
        seconds
            .checked_mul(NANOS_PER_SECOND / unit_nanoseconds)?
            .checked_add(time / unit_nanoseconds)
    }
}

/// Exactly 2024-01-31.
#[inline]
pub fn iso_date(text: &str) -> Option<NaiveDate> {
    let &[y0, y1, y2, y3, b'-', m0, m1, b'-', d0, d1] = text.as_bytes() else { return None };
    let pair = |tens: u8, ones: u8| {
        Some(char::from(tens).to_digit(10)? * 10 + char::from(ones).to_digit(10)?)
    };
    NaiveDate::from_ymd_opt(
        (pair(y0, y1)? * 100 + pair(y2, y3)?) as i32,
        pair(m0, m1)?,
        pair(d0, d1)?,
    )
}

/// The text that is still to be read.
struct Scanner<'a>(&'a str);

impl<'a> Scanner<'a> {
    fn skip_weekday(&mut self) {
        let start = self.0;
        match self.word().parse::<Weekday>() {
            Ok(_) => self.gap(),
            Err(_) => self.0 = start,
        }
    }

    /// The day, and whether its year is short.
    fn date(&mut self) -> Option<(Day, bool)> {
        let certain = |(year, is_short): (i32, bool), month, day| {
            Some((Day::Certain(NaiveDate::from_ymd_opt(year, month, day)?), is_short))
        };
        let first_digits = split_digits(self.0).0.len();
        if first_digits == 0 {
            let month = month_number(self.word())?;
            self.gap();
            let day = self.day()?;
            self.gap();
            return certain(self.year()?, month, day);
        }
        if first_digits == 8 {
            let digits = self.number(8..=8)?;
            return certain(((digits / 10_000) as i32, false), digits / 100 % 100, digits % 100);
        }
        if first_digits == 4 {
            let (year, separator) = (self.year()?, self.separator()?);
            let month = self.number(1..=2).or_else(|| month_number(self.word()))?;
            self.take(separator)?;
            return certain(year, month, self.number(1..=2)?);
        }
        let (start, first) = (self.0, self.day()?);
        let separator = self.separator();
        self.gap();
        let Some(second) = self.number(1..=2) else {
            let month = month_number(self.word())?;
            self.gap();
            return certain(self.year()?, month, first);
        };
        self.take(separator?)?;
        let (year, is_short) = self.year()?;
        // 1.2.10 is a version.
        if is_short && separator == Some('.') && start.len() - self.0.len() < "01.02.10".len() {
            return None;
        }
        match [(second, first), (first, second)]
            .map(|(month, day)| NaiveDate::from_ymd_opt(year, month, day))
        {
            [None, None] => None,
            [Some(day), _] if first == second => Some((Day::Certain(day), is_short)),
            days => Some((Day::ByOrder(days), is_short)),
        }
    }

    fn day(&mut self) -> Option<u32> {
        let day = self.number(1..=2)?;
        self.0 = ["st", "nd", "rd", "th"]
            .iter()
            .find_map(|suffix| self.0.strip_prefix(suffix))
            .unwrap_or(self.0);
        Some(day)
    }

    /// A short one is within 1969 to 2068, as in POSIX.
    fn year(&mut self) -> Option<(i32, bool)> {
        match self.number(4..=4) {
            Some(year) => Some((year as i32, false)),
            None => self
                .number(2..=2)
                .map(|year| (year as i32 + if year < 69 { 2000 } else { 1900 }, true)),
        }
    }

    fn time(&mut self) -> Option<i64> {
        let mut hour = self.number(1..=2)?;
        self.take(':')?;
        let minute = self.number(2..=2)?;
        let second = self.take(':').map_or(Some(0), |()| self.number(2..=2))?;
        let mut nanoseconds = 0;
        if self.take('.').or_else(|| self.take(',')).is_some() {
            let digits = split_digits(self.0).0.len();
            nanoseconds = self.number(1..=9)? * 10u32.pow(9 - digits as u32);
        }
        self.0 = self.0.trim_start();
        for (half, hours) in [("am", 0), ("pm", 12)] {
            if self.0.get(..2).is_some_and(|word| word.eq_ignore_ascii_case(half)) {
                hour = (1..=12).contains(&hour).then_some(hour % 12 + hours)?;
                self.0 = self.0[2..].trim_start();
                break;
            }
        }
        let seconds = NaiveTime::from_hms_opt(hour, minute, second)?.num_seconds_from_midnight();
        Some(i64::from(seconds) * NANOS_PER_SECOND + i64::from(nanoseconds))
    }

    fn offset(&mut self) -> Option<i64> {
        match self.word() {
            "Z" | "z" | "UTC" | "GMT" if self.0.is_empty() => return Some(0),
            "" | "UTC" | "GMT" => {}
            _ => return None,
        }
        let sign = self.take('+').map(|()| 1).or_else(|| self.take('-').map(|()| -1))?;
        let (hours, minutes) = match self.number(4..=4) {
            Some(both) => (both / 100, both % 100),
            None => (self.number(1..=2)?, self.take(':').map_or(Some(0), |()| self.number(2..=2))?),
        };
        (hours < 24 && minutes < 60).then_some(sign * i64::from(hours * 3600 + minutes * 60))
    }

    /// Takes nothing unless the number has that many digits.
    fn number(&mut self, length: RangeInclusive<usize>) -> Option<u32> {
        let (digits, rest) = split_digits(self.0);
        length.contains(&digits.len()).then(|| {
            self.0 = rest;
            digits.bytes().fold(0, |number, digit| number * 10 + u32::from(digit - b'0'))
        })
    }

    fn word(&mut self) -> &'a str {
        let word;
        (word, self.0) =
            self.0.split_at(self.0.bytes().take_while(u8::is_ascii_alphabetic).count());
        word
    }

    fn separator(&mut self) -> Option<char> {
        ['-', '/', '.'].into_iter().find(|&separator| self.take(separator).is_some())
    }

    /// What may stand beside the name of a month or a weekday.
    fn gap(&mut self) {
        self.0 = self.0.trim_start_matches([' ', ',', '-', '/', '.']);
    }

    fn take(&mut self, expected: char) -> Option<()> {
        self.0 = self.0.strip_prefix(expected)?;
        Some(())
    }
}

fn month_number(name: &str) -> Option<u32> {
    let name = if name.eq_ignore_ascii_case("sept") { "sep" } else { name };
    name.parse().ok().map(|month: Month| month.number_from_month())
}
