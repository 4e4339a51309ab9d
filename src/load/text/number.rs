//! Numbers as people write them, read exactly.

use std::io::{self, Write};
use std::str::FromStr;

use arrow::datatypes::ArrowNativeTypeOp;
use wingmate_config::DecimalMark;

/// Every decimal of this many digits survives a trip through a double.
const DOUBLE_DIGITS: usize = 15;

#[derive(Clone, Copy)]
pub struct Number<'a> {
    text: &'a str,
    is_negative: bool,
    /// With any separators of thousands.
    whole: &'a str,
    whole_digits: usize,
    fraction: Option<&'a str>,
    exponent: Option<i16>,
}

impl<'a> Number<'a> {
    pub fn parse(text: &'a str, mark: DecimalMark) -> Option<Self> {
        let (decimal, thousands) = match mark {
            DecimalMark::Point => ('.', ','),
            DecimalMark::Comma => (',', '.'),
        };
        let negated = text.strip_prefix(['-', '\u{2212}']);
        let unsigned = negated.or_else(|| text.strip_prefix('+')).unwrap_or(text);
        let (first_group, mut rest) = split_digits(unsigned);
        let mut whole_digits = first_group.len();
        // An ordinary space is no separator: 555 123 456 is more often a telephone's number.
        while let Some(after) = rest.strip_prefix([thousands, '\u{a0}', '\u{202f}', '\'', '’']) {
            let group;
            (group, rest) = split_digits(after);
            if group.len() != 3
                || !(1..=3).contains(&first_group.len())
                || first_group.starts_with('0')
            {
                return None;
            }
            whole_digits += 3;
        }
        let whole = &unsigned[..unsigned.len() - rest.len()];
        let (fraction, rest) = match rest.strip_prefix(decimal).map(split_digits) {
            Some((fraction, rest)) => (Some(fraction), rest),
            None => (None, rest),
        };
        if whole_digits + fraction.map_or(0, str::len) == 0 {
            return None;
        }
        let exponent = match rest {
            "" => None,
            _ => Some(rest.strip_prefix(['e', 'E'])?.parse().ok()?),
        };
        Some(Self { text, is_negative: negated.is_some(), whole, whole_digits, fraction, exponent })
    }

    pub fn is_integer(&self) -> bool {
        self.fraction.is_none() && self.exponent.is_none()
    }

    /// Whether it reads the same with either decimal mark.
    pub fn has_no_marks(&self) -> bool {
        self.fraction.is_none() && self.whole.len() == self.whole_digits
    }

    /// Whether the spelling says more than the value: 007, +4930123, or the address 192.168.100.200.
    pub fn is_code(&self) -> bool {
        (self.whole_digits > 1 && self.whole.starts_with('0'))
            || (self.is_integer()
                && (self.text.starts_with('+')
                    || (self.whole_digits > 9 && self.whole.contains('.'))))
    }

    /// The digits that a decimal needs before and after its point.
    pub fn extent(&self) -> (usize, usize) {
        let exponent = isize::from(self.exponent.unwrap_or(0));
        let fraction_digits = self.fraction.map_or(0, str::len);
        (
            self.whole_digits.saturating_add_signed(exponent),
            fraction_digits.saturating_add_signed(-exponent),
        )
    }

    fn digits(&self) -> impl DoubleEndedIterator<Item = u8> + Clone {
        self.whole.bytes().filter(u8::is_ascii_digit).chain(self.fraction.unwrap_or("").bytes())
    }

    /// The number times ten to the `scale`, if that is whole and fits.
    pub fn scaled<N: ArrowNativeTypeOp>(&self, scale: i8) -> Option<N> {
        let ten = N::usize_as(10);
        // The number of digits before the point, once it is moved.
        let mut left = self.whole_digits as isize
            + isize::from(self.exponent.unwrap_or(0))
            + isize::from(scale);
        let mut value = N::ZERO;
        for digit in self.digits() {
            if left > 0 {
                let (tens, digit) =
                    (value.mul_checked(ten).ok()?, N::usize_as((digit - b'0').into()));
                value = if self.is_negative {
                    tens.sub_checked(digit)
                } else {
                    tens.add_checked(digit)
                }
                .ok()?;
            } else if digit != b'0' {
                return None;
            }
            left -= 1;
        }
        (0..left).try_fold(value, |value, _| value.mul_checked(ten).ok())
    }

    /// The nearest float, unless the number is too large or too small to have one.
    pub fn float<F: FromStr + Into<f64> + Copy>(&self) -> Option<F> {
        let as_written = (self.whole.len() == self.whole_digits).then(|| self.text.parse().ok());
        let float: F = as_written.flatten().or_else(|| {
            let exponent = self.whole_digits as isize + isize::from(self.exponent.unwrap_or(0));
            let mut buffer = [0; 128];
            let plain = print(&mut buffer, |out| {
                out.write_all(if self.is_negative { b"-0." } else { b"0." })?;
                self.digits().try_for_each(|digit| out.write_all(&[digit]))?;
                write!(out, "e{exponent}")
            });
            plain?.parse().ok()
        })?;
        let is_lost = !float.into().is_finite()
            || (float.into() == 0.0 && self.significant().next().is_some());
        (!is_lost).then_some(float)
    }

    /// The digits, last first, without the zeros at either end.
    fn significant(&self) -> impl Iterator<Item = u8> {
        let count = self.digits().skip_while(|&digit| digit == b'0').count();
        self.digits().rev().take(count).skip_while(|&digit| digit == b'0')
    }

    /// Whether a double would print as this number again.
    pub fn survives_as_double(&self) -> bool {
        if self.exponent.is_none()
            && self.whole_digits + self.fraction.map_or(0, str::len) <= DOUBLE_DIGITS
        {
            return true;
        }
        // A long integer would print the same, but not be the same.
        let Some(double) = self.float::<f64>().filter(|_| !self.is_integer()) else { return false };
        print(&mut [0; 32], |out| write!(out, "{double:e}"))
            .and_then(|printed| Number::parse(printed, DecimalMark::Point))
            .is_some_and(|printed| printed.significant().eq(self.significant()))
    }
}

/// Formats without allocating, which would be once for each cell.
fn print(buffer: &mut [u8], write: impl FnOnce(&mut &mut [u8]) -> io::Result<()>) -> Option<&str> {
    let mut free = &mut *buffer;
    write(&mut free).ok()?;
    let unused = free.len();
    str::from_utf8(&buffer[..buffer.len() - unused]).ok()
}

/// NaN or an infinity.
pub fn non_finite(text: &str) -> Option<f32> {
    let is_word =
        text.len() <= "-infinity".len() && text.ends_with(|last: char| last.is_ascii_alphabetic());
    is_word.then(|| text.parse().ok()).flatten()
}

pub fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// A short number as programs write it, such as -12.50: its digits, and how many follow the point.
#[inline]
pub fn plain(text: &str) -> Option<(i64, u32)> {
    const MAX_BYTES: usize = 18;
    let unsigned = text.strip_prefix('-').unwrap_or(text).as_bytes();
    if !unsigned.last()?.is_ascii_digit() || unsigned.len() > MAX_BYTES {
        return None;
    }
    let (mut digits, mut decimals) = (0, 0);
    for (at, &byte) in unsigned.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = digits * 10 + i64::from(byte - b'0'),
            b'.' if decimals == 0 => decimals = (unsigned.len() - at - 1) as u32,
            _ => return None,
        }
    }
    Some((if unsigned.len() < text.len() { -digits } else { digits }, decimals))
}
