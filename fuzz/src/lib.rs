//! What each fuzz target checks. A target is one line that calls a function here.

pub mod calls;
pub mod parsers;
pub mod python;
pub mod remote;
pub mod terminal;
pub mod transports;

#[global_allocator]
static HEAP: peak_alloc::PeakAlloc = peak_alloc::PeakAlloc;

thread_local! {
    static RUNTIME: tokio::runtime::Runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    RUNTIME.with(|runtime| runtime.block_on(work))
}

/// Fails if `work` ever holds more than `limit` bytes of heap.
fn within_memory<T>(limit: usize, work: impl FnOnce() -> T) -> T {
    HEAP.reset_peak_usage();
    let before = HEAP.current_usage();
    let outcome = work();
    let used = HEAP.peak_usage().saturating_sub(before);
    assert!(used <= limit, "it took {used} bytes, and may take {limit}");
    outcome
}
