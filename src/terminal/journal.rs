//! A session's news of its background processes. Each reader keeps its own place, and so hears each notice once.

use std::collections::VecDeque;

use tokio::sync::watch;

use crate::{Event, Notice};

const KEPT: usize = 1024;

#[derive(Default)]
pub struct Journal(watch::Sender<Entries>);

#[derive(Default)]
struct Entries {
    events: VecDeque<Event>,
    last_number: u64,
    is_closed: bool,
}

impl Journal {
    pub(super) fn add(&self, kind: fn(Notice) -> Event, notice: Notice) {
        self.0.send_modify(|entries| {
            entries.last_number += 1;
            if entries.events.len() == KEPT {
                entries.events.pop_front();
            }
            entries.events.push_back(kind(Notice { number: entries.last_number, ..notice }));
        });
    }

    pub(super) fn close(&self) {
        self.0.send_modify(|entries| entries.is_closed = true);
    }

    pub fn last_number(&self) -> u64 {
        self.0.borrow().last_number
    }

    /// The notices with numbers above `place`, which moves past them.
    pub fn read(&self, place: &mut u64) -> Vec<Event> {
        let Entries { events, last_number, .. } = &*self.0.borrow();
        let unread = last_number.saturating_sub(*place).min(events.len() as u64) as usize;
        *place = *last_number.max(place);
        events.range(events.len() - unread..).cloned().collect()
    }

    /// As `read`, once there are any. None means that no more can come.
    pub async fn next(&self, place: &mut u64) -> Vec<Event> {
        let _ = self.0.subscribe().wait_for(|entries| entries.last_number > *place || entries.is_closed).await;
        self.read(place)
    }
}
