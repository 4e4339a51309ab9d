//! The state of a variance.
//!
//! A group keeps four words: its count, a centre, and the sums of the deviations from that centre
//! and of their squares. The centre moves to the mean whenever the count doubles, which is as stable
//! as Welford's method without its division for every row.

pub struct Moments {
    pub count: u64,
    pub mean: f64,
    /// The sum of the squared deviations from the mean.
    pub squares: f64,
}

impl Moments {
    pub(crate) const WORDS: usize = 4;

    #[inline(always)]
    pub(crate) fn add_to(&self, words: &mut [u64]) {
        let words = &mut words[..Self::WORDS];
        let (held, count) = (words[0], words[0] + self.count);
        let [mut centre, mut sum, mut squares] = [words[1], words[2], words[3]].map(f64::from_bits);
        if held == 0 {
            centre = self.mean;
        }
        let deviations = (self.mean - centre) * self.count as f64;
        sum += deviations;
        squares += self.squares + deviations * (self.mean - centre);
        if count.leading_zeros() < held.leading_zeros() {
            let moved = (centre + sum / count as f64) - centre;
            squares += moved * (count as f64 * moved - 2.0 * sum);
            sum -= count as f64 * moved;
            centre += moved;
        }
        words.copy_from_slice(&[count, centre.to_bits(), sum.to_bits(), squares.to_bits()]);
    }

    #[inline(always)]
    pub(crate) fn add_one(words: &mut [u64], value: f64) {
        let [count, centre, sum, squares, ..] = words else { return };
        if (*count + 1).is_power_of_two() {
            return Self { count: 1, mean: value, squares: 0.0 }.add_to(words);
        }
        let deviation = value - f64::from_bits(*centre);
        *count += 1;
        *sum = (f64::from_bits(*sum) + deviation).to_bits();
        *squares = (f64::from_bits(*squares) + deviation * deviation).to_bits();
    }

    pub(crate) fn read(words: &[u64]) -> Self {
        let [centre, sum, squares] = [words[1], words[2], words[3]].map(f64::from_bits);
        let shift = sum / words[0].max(1) as f64;
        let squares = squares - sum * shift;
        Self {
            count: words[0],
            mean: centre + shift,
            squares: if squares < 0.0 { 0.0 } else { squares },
        }
    }
}
