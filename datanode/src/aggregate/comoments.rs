//! The state of `corr`, `covar_*` and `regr_*`, from exact sums. It takes integers, and doubles that
//! are held as fractions.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array};

use super::states::{Counter, to_float};

/// The positions of the measures that sum the numerators and their products.
#[derive(Debug, PartialEq)]
pub struct Comoments {
    pub rows: Counter,
    /// Of `x` and `y`.
    pub sums: [usize; 2],
    /// Of `x * x`, `y * y` and `x * y`.
    pub products: [usize; 3],
    pub denominators: [f64; 2],
}

/// The two factors of each product.
pub const FACTORS: [(usize, usize); 3] = [(0, 0), (1, 1), (0, 1)];

impl Comoments {
    /// The count; each mean, as an origin and an offset; and the products of the deviations from them.
    pub fn read(&self, counts: &Int64Array, ints: impl Fn(usize) -> Vec<i128>) -> Vec<ArrayRef> {
        let (sums, products) = (self.sums.map(&ints), self.products.map(&ints));
        let mut columns = [(); 8].map(|()| Vec::with_capacity(counts.len()));
        for (group, &count) in counts.values().iter().enumerate() {
            let (sums, rows) = ([sums[0][group], sums[1][group]], i128::from(count.max(1)));
            // Deviations from the integer nearest to the mean are exact, and leave little to cancel.
            let origins = sums.map(|sum| (sum + rows / 2).div_euclid(rows));
            let rests = [0, 1].map(|axis| sums[axis] - origins[axis] * rows);
            let offsets = rests.map(|rest| to_float(rest) / to_float(rows));
            let means = [0, 1].map(|axis| {
                [to_float(origins[axis]), offsets[axis]].map(|part| part / self.denominators[axis])
            });
            let deviations = FACTORS.iter().zip(&products).map(|(&(a, b), products)| {
                let exact = products[group] - origins[a] * sums[b] - origins[b] * rests[a];
                (to_float(exact) - to_float(rests[a]) * offsets[b])
                    / (self.denominators[a] * self.denominators[b])
            });
            let state = [count as f64].into_iter().chain(means.into_iter().flatten());
            for (column, value) in columns.iter_mut().zip(state.chain(deviations)) {
                column.push(value);
            }
        }
        columns.map(|column| Arc::new(Float64Array::from(column)) as ArrayRef).into()
    }
}
