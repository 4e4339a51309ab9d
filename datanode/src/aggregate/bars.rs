//! What a row must reach, in some order, to be among the first few of its group.

use datafusion::physical_expr::PhysicalSortExpr;
use wingmate_kernels::{Domain, Int, Leaders, Mask, Slots};

use super::codes::{Coded, has_sorted_codes};
use crate::scan::Numbers;

/// For segments whose keys share one layout.
pub struct Bars {
    order: PhysicalSortExpr,
    slots: Slots,
    wanted: usize,
    /// They last for as long as the order's codes mean the same.
    held: Option<(Domain, Leaders)>,
}

impl Bars {
    pub fn new(order: PhysicalSortExpr, slots: Slots, wanted: usize) -> Self {
        Self { order, slots, wanted, held: None }
    }

    pub fn bytes(&self) -> usize {
        self.held.as_ref().map_or(0, |(_, leaders)| leaders.bytes())
    }

    /// The rows that reach their group's bar. Ties do, since later sort keys decide among them.
    pub fn reaching(&mut self, numbers: &mut Numbers, key: Int) -> Option<Mask> {
        let (previous, options) =
            (self.held.as_ref().map(|(domain, _)| domain), self.order.options);
        let Coded { domain, codes, valid, .. } =
            Coded::for_comparing(numbers, &self.order.expr, previous)
                .filter(|coded| has_sorted_codes(&coded.domain))?;
        let last = domain.last.into();
        let mut rank = if options.descending { codes } else { codes.affine(-1, last)? };
        if let Some(valid) = valid {
            // NULL may tie with a value, which only lets more rows through.
            let null = Int::constant(if options.nulls_first { last } else { 0 })?;
            rank = numbers.program.select(&valid, rank, null)?;
        }
        self.held.take_if(|(held, _)| *held != domain);
        let (_, leaders) =
            self.held.get_or_insert_with(|| (domain, Leaders::new(self.slots, self.wanted)));
        Some(leaders.among(&mut numbers.program, key, rank, numbers.rows))
    }
}
