//! Chooses the instruction set at run time. Each kernel has one source, compiled for every level.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fearless_simd::Level;

/// An instruction set that this CPU can run.
#[derive(Clone, Copy, Debug)]
pub struct SimdLevel {
    pub name: &'static str,
    pub(crate) level: Level,
    /// Time to process 64 bytes, relative to AVX-512.
    pub(crate) cost: usize,
}

static AVAILABLE: LazyLock<Vec<SimdLevel>> = LazyLock::new(|| {
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let levels = [
        ("avx512", best.as_avx512().map(Level::Avx512), 1),
        ("avx2", best.as_avx2().map(Level::Avx2), 2),
        ("sse4.2", best.as_sse4_2().map(Level::Sse4_2), 5),
        ("baseline", Some(Level::baseline()), 6),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let levels = [("baseline", Some(best), 4)];
    let known =
        |(name, level, cost): (_, Option<Level>, _)| Some(SimdLevel { name, level: level?, cost });
    levels.into_iter().filter_map(known).collect()
});

static CURRENT: AtomicUsize = AtomicUsize::new(0);

impl SimdLevel {
    /// The levels of this CPU, best first.
    pub fn available() -> &'static [Self] {
        &AVAILABLE
    }

    pub fn current() -> Self {
        AVAILABLE[CURRENT.load(Relaxed)]
    }

    /// Makes every kernel of this process use the level.
    pub fn activate(self) {
        let index = AVAILABLE.iter().position(|level| level.name == self.name);
        CURRENT.store(index.unwrap_or_default(), Relaxed);
    }
}

/// Compiles the body once for each level and runs the current one. What it calls must be
/// `#[inline(always)]`, or it is compiled for the baseline only.
macro_rules! vectorized {
    ($simd:pat => $body:expr) => {
        fearless_simd::dispatch!($crate::SimdLevel::current().level, $simd => $body)
    };
}
pub(crate) use vectorized;

/// Asks the CPU to load `slice[index]` into its second cache, which can wait for more loads at once
/// than the first. The index may be out of bounds.
#[inline(always)]
#[allow(unsafe_code)]
pub(crate) fn prefetch<T>(slice: &[T], index: usize) {
    let _address = slice.as_ptr().wrapping_add(index);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults, whatever its address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_address.cast());
    }
}

/// Prefetches the same 64 rows of the next block. The CPU's own prefetcher stops at each page, and
/// rests while further passes go over this block.
#[inline(always)]
pub(crate) fn prefetch_next_block<T>(rows: &[T; 64]) {
    for line in 0..size_of::<T>() {
        prefetch(rows, crate::BLOCK_ROWS + line * 64 / size_of::<T>());
    }
}
