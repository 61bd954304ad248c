//! The table of sessions: who owns each, how many there may be, and when they expire.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Session;
use crate::{Error, ErrorKind, Result};

/// How many ended sessions are remembered, to say what became of them.
const MAX_ENDED: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owner {
    User(Arc<str>),
    /// A JSON-RPC connection, to which the session's tool calls go.
    Connection(u64),
}

pub struct Sessions {
    table: Mutex<Table>,
    places: Arc<Semaphore>,
    max_sessions: usize,
    pub(super) idle: Duration,
}

#[derive(Default)]
struct Table {
    open: HashMap<String, Arc<Session>>,
    ended: VecDeque<(String, Owner, Error)>,
}

impl Sessions {
    pub(super) fn new(max_sessions: usize, idle: Duration) -> Self {
        Sessions { table: Mutex::default(), places: Arc::new(Semaphore::new(max_sessions)), max_sessions, idle }
    }

    pub(super) fn len(&self) -> usize {
        self.table.lock().open.len()
    }

    /// Another's session is not told from one that never was.
    pub fn find(&self, owner: &Owner, id: &str) -> Result<Arc<Session>> {
        let table = self.table.lock();
        if let Some(session) = table.open.get(id).filter(|session| session.owner == *owner) {
            return Ok(session.clone());
        }
        let ended = table.ended.iter().rfind(|(known, owned_by, _)| known == id && owned_by == owner);
        Err(ended.map_or_else(
            || {
                Error::new(
                    ErrorKind::NotFound,
                    "there is no such session; it may have expired, or the server restarted",
                )
            },
            |(.., why)| why.clone(),
        ))
    }

    /// Closes those of one owner, or all.
    pub async fn close_all(&self, owner: Option<&Owner>) {
        let is_meant = |session: &&Arc<Session>| owner.is_none_or(|owner| session.owner == *owner);
        let meant: Vec<_> = self.table.lock().open.values().filter(is_meant).cloned().collect();
        futures_util::future::join_all(meant.iter().map(|session| session.close())).await;
    }

    pub(super) fn reserve(&self) -> Result<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_owned().map_err(|_| {
            let problem =
                format!("{} sessions are open already; close one, or raise --max-sessions", self.max_sessions);
            Error::new(ErrorKind::Busy, problem)
        })
    }

    pub(super) fn add(&self, session: Arc<Session>) {
        self.table.lock().open.insert(session.id.clone(), session);
    }

    pub(super) fn remove(&self, session: &Session, why: Error) {
        let mut table = self.table.lock();
        if table.open.remove(&session.id).is_some() {
            if table.ended.len() == MAX_ENDED {
                table.ended.pop_front();
            }
            table.ended.push_back((session.id.clone(), session.owner.clone(), why));
        }
    }
}
