//! Times each kernel on one core at each SIMD level, on more rows than the CPU's caches hold.
//!
//!     cargo bench --workspace --bench kernels [-- NAME]

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{ArrayRef, Float64Array, Int64Array};
use wingmate_kernels::{
    CodeSet, Column, GroupTable, Int, Mask, Measure, Program, SimdLevel, Slots,
};

const SEGMENT_ROWS: usize = 1 << 20;
const SEGMENTS: usize = 12;

type Segments = Vec<Arc<Column>>;
/// Runs on the segment with the given number, adding to the table if there is one.
type Kernel<'a> = Box<dyn Fn(usize, &mut Option<GroupTable>) + 'a>;

fn segments(array: impl Fn(&mut fastrand::Rng) -> ArrayRef) -> Segments {
    let mut random = fastrand::Rng::new();
    (0..SEGMENTS).map(|_| Arc::new(Column::encode(&array(&mut random)).unwrap())).collect()
}

fn integers(distinct: i64) -> Segments {
    segments(|random| {
        Arc::new(Int64Array::from_iter_values((0..SEGMENT_ROWS).map(|_| random.i64(0..distinct))))
    })
}

fn filter(column: &Segments) -> Kernel<'_> {
    Box::new(|segment, _| {
        let mut mask = Mask::all(SEGMENT_ROWS);
        let last = u128::from(column[segment].domain().last);
        column[segment].keep(&CodeSet::from_ranges([(last / 4, last / 2)]), &mut mask);
        black_box(mask);
    })
}

fn group<'a>(
    keys: &'a Segments,
    slots: Slots,
    measures: impl Fn(&mut Program, usize) -> Vec<Measure> + 'a,
) -> Kernel<'a> {
    Box::new(move |segment, table| {
        let mut program = Program::default();
        let (key, measures) = (program.codes(&keys[segment]), measures(&mut program, segment));
        let table = table.get_or_insert_with(|| GroupTable::new(slots, &measures));
        table.update(&mut program, key, &measures, &Mask::all(SEGMENT_ROWS));
    })
}

/// A chain of dependent additions runs at one a cycle, which needs no access to counters.
fn cycles_per_second() -> f64 {
    const STEPS: u64 = 200_000_000;
    let (start, mut chain, step) = (Instant::now(), 1u64, black_box(3));
    for _ in 0..STEPS {
        chain = (chain ^ step).rotate_left(1).wrapping_add(step);
    }
    black_box(chain);
    3.0 * STEPS as f64 / start.elapsed().as_secs_f64()
}

fn main() {
    let [four, seven, ten, days, large, huge] = [4, 7, 10, 2500, 100_000, 2_000_000].map(integers);
    let (prices, floats) = (
        integers(4_000_000),
        segments(|random| {
            Arc::new(Float64Array::from_iter_values((0..SEGMENT_ROWS).map(|_| random.f64())))
        }),
    );
    let sum =
        |program: &mut Program, segment: usize| vec![Measure::Sum(program.codes(&prices[segment]))];
    let products = |program: &mut Program, segment: usize| {
        let [price, discount, tax] =
            [&prices, &ten, &seven].map(|column| program.codes(&column[segment]));
        let net = program.multiply(price, discount.affine(-1, 100).unwrap()).unwrap();
        let gross = program.multiply(net, tax.affine(1, 100).unwrap()).unwrap();
        [price, discount, tax, net, gross].map(Measure::Sum).to_vec()
    };
    let spread = |program: &mut Program, segment: usize| {
        let codes = program.codes(&floats[segment]);
        let (value, flags) = (program.code_to_float(codes), Int::constant(1).unwrap());
        vec![
            Measure::FloatSum(value),
            Measure::Max(codes),
            Measure::Max(codes.affine(-1, 0).unwrap()),
            Measure::Moments { value, flags },
        ]
    };
    let kernels = [
        ("filter, 8-bit codes", filter(&ten)),
        ("filter, 16-bit codes", filter(&days)),
        ("filter, 32-bit codes", filter(&large)),
        ("count, 7 groups", group(&seven, Slots::Dense(7), |_, _| Vec::new())),
        ("five sums with products, 4 groups", group(&four, Slots::Dense(4), products)),
        ("float sum, min, max, variance, 10 groups", group(&ten, Slots::Dense(10), spread)),
        ("count and sum, 2,500 groups", group(&days, Slots::Dense(2500), sum)),
        ("count and sum, 100,000 groups", group(&large, Slots::Dense(100_000), sum)),
        ("count and sum, 2 million groups", group(&huge, Slots::Dense(2_000_000), sum)),
        ("count and sum, 2,500 hashed groups", group(&days, Slots::Hashed, sum)),
        ("count and sum, 2 million hashed groups", group(&huge, Slots::Hashed, sum)),
    ];
    let wanted =
        std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let frequency = cycles_per_second();
    let levels =
        String::from_iter(SimdLevel::available().iter().map(|level| format!("{:>10}", level.name)));
    println!("{:42}{levels}", format!("Cycles per row, at {:.1} GHz", frequency / 1e9));
    for (name, kernel) in kernels.iter().filter(|(name, _)| name.contains(&wanted)) {
        print!("{name:42}");
        for level in SimdLevel::available() {
            level.activate();
            let run = |_| {
                let (start, mut table) = (Instant::now(), None);
                (0..SEGMENTS).for_each(|segment| kernel(segment, &mut table));
                start.elapsed()
            };
            let best = (0..3).map(run).min().unwrap();
            print!("{:10.2}", best.as_secs_f64() * frequency / (SEGMENTS * SEGMENT_ROWS) as f64);
        }
        println!();
    }
}
