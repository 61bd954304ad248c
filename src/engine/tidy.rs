//! Gives the memory that a burst of runs took back to the system, which the allocator would keep.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Fewer runs than this take too little to be worth it.
const BURST: u64 = 64;
const QUIET: Duration = Duration::from_millis(500);

/// The runs since memory was last given back.
#[derive(Default)]
pub(super) struct Tidier(Arc<AtomicU64>);

impl Tidier {
    pub fn count_run(&self) {
        if self.0.fetch_add(1, Relaxed) != BURST {
            return;
        }
        let runs = self.0.clone();
        tokio::spawn(async move {
            let mut seen = BURST;
            while let Err(now) = runs.compare_exchange(seen, 0, Relaxed, Relaxed) {
                seen = now;
                tokio::time::sleep(QUIET).await;
            }
            crate::sandbox::os::release_free_memory();
        });
    }
}
