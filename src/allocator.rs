//! The process's allocator, and when it gives memory back.

use std::ffi::c_long;
use std::time::Duration;
use std::{fs, thread};

use mimalloc::sys::{
    mi_option_arena_purge_immediate_size as PURGED_AT_ONCE, mi_option_purge_delay as PURGE_DELAY,
    mi_option_remap_threshold as REMAPPED,
};

/// Scans allocate and free large buffers all the time, which the system's allocator returns to the
/// kernel and must then fault in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The program itself takes about half of this.
const MIN_BUDGET: u64 = 160 << 20;
/// About the fastest that a process can touch new memory.
const BYTES_PER_MILLISECOND: u64 = 8 << 20;
const KEPT_MILLISECONDS: c_long = 2500;
const MAX_KEPT_KIBIBYTES: c_long = 1 << 20;

/// Freed memory is kept for some seconds, as using it again is fast. From when the process outgrows
/// its `budget` until it is well below, it is given back at once. Only Linux says how much is resident.
pub fn keep_below(budget: u64) {
    let budget = budget.max(MIN_BUDGET);
    // Above 32 MiB, it would map anew what grows, and give back at once what is freed.
    mimalloc::option_set(REMAPPED, 0);
    mimalloc::option_set(PURGED_AT_ONCE, MAX_KEPT_KIBIBYTES);
    thread::spawn(move || {
        while let Some(resident) = resident() {
            if resident > budget {
                mimalloc::collect(true);
                mimalloc::option_set(PURGE_DELAY, 0);
            } else if resident < budget / 4 * 3 {
                mimalloc::option_set(PURGE_DELAY, KEPT_MILLISECONDS);
            }
            let room = budget.saturating_sub(resident);
            thread::sleep(Duration::from_millis((room / BYTES_PER_MILLISECOND).clamp(5, 1000)));
        }
    });
}

fn resident() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_once("VmRSS:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}
