//! LIKE on a large dictionary: one search through all its text finds the few entries that may match.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, BooleanBufferBuilder, StringArray, UInt32Array,
};
use arrow::compute::take;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::LikeExpr;
use memchr::memmem::Finder;
use wingmate_flight_proto::plan::shape;
use wingmate_kernels::{Column, Values};

use super::{Segment, evaluate};

/// Decoding and testing a row takes about as long as searching this many bytes.
const BYTES_PER_ROW: usize = 256;

/// As [`Segment::tabulate`], for a test of so many `rows`.
pub fn tabulate<'a>(
    expr: &PhysicalExprRef,
    segment: &'a Segment,
    rows: usize,
) -> Option<(&'a Arc<Column>, ArrayRef)> {
    let like = expr.downcast_ref::<LikeExpr>()?;
    let (index, pattern) = (shape::column(like.expr())?, shape::literal(like.pattern())?);
    let column = segment.column(index);
    let Values::Dictionary(entries) = &column.domain().values else { return None };
    let texts =
        entries.as_string_opt().filter(|texts| texts.value_data().len() < BYTES_PER_ROW * rows)?;
    let piece = pattern.try_as_str()??.split(['%', '_', '\\']).max_by_key(|piece| piece.len())?;
    let candidates = UInt32Array::from(containing(texts, piece, like.case_insensitive())?);
    let results = evaluate(expr, index, take(entries, &candidates, None).ok()?).ok()?;

    let mut table = BooleanBufferBuilder::new(texts.len());
    table.append_n(texts.len(), like.negated());
    for (&entry, result) in candidates.values().iter().zip(results.as_boolean().values()) {
        table.set_bit(entry as usize, result);
    }
    Some((column, Arc::new(BooleanArray::new(table.finish(), texts.nulls().cloned()))))
}

/// The texts that contain `piece`, and a few others. `None` once it shows that many do.
fn containing(texts: &StringArray, piece: &str, any_case: bool) -> Option<Vec<u32>> {
    const FREE_TEXTS: usize = 64;
    let offsets = texts.value_offsets();
    let searched = |bytes| match any_case {
        // Beyond ASCII, letters of other lengths can match.
        true => <[u8]>::is_ascii(bytes).then(|| Cow::from(bytes.to_ascii_lowercase())),
        false => Some(Cow::from(bytes)),
    };
    let (bytes, piece) = (
        searched(&texts.value_data()[..offsets[texts.len()] as usize])?,
        searched(piece.as_bytes())?,
    );
    let finder = Finder::new(&piece);
    let (mut found, mut next) = (Vec::new(), 0);
    while let Some(at) = finder.find(&bytes[offsets[next] as usize..]) {
        let at = offsets[next] + at as i32;
        next += offsets[next..].iter().position(|&start| start > at)?;
        found.push(next as u32 - 1);
        if found.len() > FREE_TEXTS + next / 4 {
            return None;
        }
    }
    Some(found)
}
