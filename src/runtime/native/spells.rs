//! When a cell's commands have run, which tells the repositories that they have made from the host's.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

#[derive(Default)]
pub struct Spells(Mutex<State>);

#[derive(Default)]
struct State {
    running: usize,
    /// When the present spell began, if any is running.
    since: Option<SystemTime>,
    /// Those since the last `forget`.
    past: Vec<RangeInclusive<SystemTime>>,
    recognised: HashSet<SystemTime>,
}

/// It lasts until it is dropped.
pub struct Spell(Arc<Spells>);

impl Spells {
    pub fn begin(self: &Arc<Self>) -> Spell {
        let mut state = self.0.lock();
        state.running += 1;
        state.since.get_or_insert_with(now);
        Spell(self.clone())
    }

    pub fn include(&self, time: SystemTime) -> bool {
        let State { since, past, recognised, .. } = &mut *self.0.lock();
        if since.is_some_and(|since| since <= time) || past.iter().any(|spell| spell.contains(&time)) {
            recognised.insert(time);
        }
        recognised.contains(&time)
    }

    /// Once all that they have made has been seen.
    pub fn forget(&self) {
        self.0.lock().past.clear();
    }
}

impl Drop for Spell {
    fn drop(&mut self) {
        let state = &mut *self.0.0.lock();
        state.running -= 1;
        let ended = state.since.take_if(|_| state.running == 0);
        state.past.extend(ended.map(|since| since..=SystemTime::now()));
    }
}

/// No later than a file that is made next, whose time may come from a clock that lags.
fn now() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::try_from(clock_gettime(ClockId::RealtimeCoarse)).unwrap_or_default()
}
