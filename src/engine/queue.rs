//! Decides whose run starts next.
//!
//! Users take turns, and so do each user's connections. Only a few runs are starting at any moment,
//! which keeps the processors busy without crowding them. One that goes on for longer makes way, so
//! scripts that wait or loop hold nobody up until `max_runs` are in progress.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::{Error, ErrorKind, Result};

/// Who asks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Party {
    pub user: Arc<str>,
    pub connection: u64,
}

/// When a request is refused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    WhenFull,
    /// Only when the server is stopping.
    WhenClosed,
    /// It is part of something that holds a ticket.
    Never,
}

pub struct Queue {
    state: Mutex<State>,
    cores: usize,
    max_runs: usize,
    /// For each user.
    max_waiting: usize,
    emptied: Notify,
}

struct State {
    users: Rota<Arc<str>, Rota<u64, VecDeque<oneshot::Sender<Turn>>>>,
    /// How many entries `users` has, with those that have given up.
    entries: usize,
    tickets: HashMap<Arc<str>, usize>,
    starting: usize,
    running: usize,
    is_closed: bool,
    /// The seconds that a busy run could have lost to the others, from the start up to `counted_until`.
    contention: f64,
    counted_until: Instant,
}

/// Lines that are served in turn.
type Rota<K, V> = VecDeque<(K, V)>;

fn line<K: PartialEq, V: Default>(rota: &mut Rota<K, V>, key: K) -> &mut V {
    let place = rota.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
        rota.push_back((key, V::default()));
        rota.len() - 1
    });
    &mut rota[place].1
}

fn serve<K, E, T>(rota: &mut Rota<K, VecDeque<E>>, take: impl FnOnce(&mut VecDeque<E>) -> Option<T>) -> Option<T> {
    let (key, mut line) = rota.pop_front()?;
    let taken = take(&mut line);
    rota.extend((!line.is_empty()).then_some((key, line)));
    taken
}

impl Queue {
    pub fn new(cores: usize, max_runs: usize, max_waiting: usize) -> Arc<Self> {
        let state = State {
            users: Rota::new(),
            entries: 0,
            tickets: HashMap::new(),
            starting: 0,
            running: 0,
            is_closed: false,
            contention: 0.0,
            counted_until: Instant::now(),
        };
        Arc::new(Queue { state: Mutex::new(state), cores, max_runs, max_waiting, emptied: Notify::new() })
    }

    pub fn join(self: &Arc<Self>, party: Party, refusal: Refusal) -> Result<Ticket> {
        let mut state = self.state.lock();
        let waiting = state.tickets.get(&party.user).copied().unwrap_or(0);
        // A ticket whose run is about to start is not waiting.
        let free = self.max_runs.saturating_sub(state.running).min(2 * self.cores);
        if state.is_closed && refusal != Refusal::Never {
            return Err(Error::unavailable("the server is stopping"));
        } else if waiting >= self.max_waiting + free && refusal == Refusal::WhenFull {
            let problem = format!("{waiting} requests are waiting already; try again, or raise --max-queue");
            return Err(Error::new(ErrorKind::Busy, problem));
        }
        state.tickets.insert(party.user.clone(), waiting + 1);
        Ok(Ticket { queue: self.clone(), party })
    }

    /// How many requests wait, and how many run.
    pub fn load(&self) -> (usize, usize) {
        let state = self.state.lock();
        (state.tickets.values().sum(), state.running)
    }

    pub(super) fn has_one_run(&self) -> bool {
        self.state.lock().running == 1
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    /// Refuses new requests, and waits for the others to end.
    pub async fn drain(&self) {
        self.state.lock().is_closed = true;
        while self.load() != (0, 0) {
            self.emptied.notified().await;
        }
    }

    /// Changes the state, and starts the runs that then have room.
    fn change(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        state.count_contention(self.cores);
        change(&mut state);
        let mut chosen = Vec::new();
        while state.starting < 2 * self.cores
            && state.running < self.max_runs
            && let Some(next) = serve(&mut state.users, |connections| serve(connections, VecDeque::pop_front))
        {
            state.entries -= 1;
            if !next.is_closed() {
                (state.starting, state.running) = (state.starting + 1, state.running + 1);
                chosen.push((next, Turn { queue: self.clone(), is_starting: true }));
            }
        }
        if state.is_closed {
            self.emptied.notify_one();
        }
        // A turn that nobody takes comes back here.
        drop(state);
        chosen.into_iter().for_each(|(waiter, turn)| drop(waiter.send(turn)));
    }
}

impl State {
    /// How many times longer than alone a busy run takes now, if all are busy. The server counts as one more.
    fn slowdown(&self, cores: usize) -> f64 {
        if self.running < 2 { 1.0 } else { ((self.running + 1) as f64 / cores as f64).max(1.0) }
    }

    fn count_contention(&mut self, cores: usize) -> f64 {
        let now = Instant::now();
        self.contention += (now - self.counted_until).as_secs_f64() * (1.0 - 1.0 / self.slowdown(cores));
        self.counted_until = now;
        self.contention
    }

    fn forget_those_who_left(&mut self) {
        for (_, connections) in &mut self.users {
            connections.iter_mut().for_each(|(_, line)| line.retain(|waiter| !waiter.is_closed()));
            connections.retain(|(_, line)| !line.is_empty());
        }
        self.users.retain(|(_, connections)| !connections.is_empty());
        self.entries = self.users.iter().flat_map(|(_, connections)| connections).map(|(_, line)| line.len()).sum();
    }
}

/// The right to wait for a turn.
pub struct Ticket {
    queue: Arc<Queue>,
    party: Party,
}

impl Ticket {
    pub fn user(&self) -> Arc<str> {
        self.party.user.clone()
    }

    pub async fn turn(self) -> Turn {
        let (waiter, turn) = oneshot::channel();
        self.queue.change(|state| {
            if state.entries > 2 * state.tickets.values().sum::<usize>() + 64 {
                state.forget_those_who_left();
            }
            state.entries += 1;
            line(line(&mut state.users, self.party.user.clone()), self.party.connection).push_back(waiter);
        });
        turn.await.expect("the queue outlives its tickets")
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.queue.change(|state| state.tickets.get_mut(&self.party.user).into_iter().for_each(|count| *count -= 1));
    }
}

/// A run's place among those in progress.
pub struct Turn {
    queue: Arc<Queue>,
    is_starting: bool,
}

impl Turn {
    /// Lets another run start beside this one.
    pub fn make_way(&mut self) {
        if std::mem::take(&mut self.is_starting) {
            self.queue.change(|state| state.starting -= 1);
        }
    }

    /// A clock of the seconds that other runs can have taken from this one.
    pub fn contention(&self) -> f64 {
        self.queue.state.lock().count_contention(self.queue.cores)
    }

    pub fn slowdown(&self) -> f64 {
        self.queue.state.lock().slowdown(self.queue.cores)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.queue.change(|state| {
            (state.starting, state.running) = (state.starting - usize::from(self.is_starting), state.running - 1);
        });
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn party(user: &str, connection: u64) -> Party {
        Party { user: user.into(), connection }
    }

    fn start(queue: &Arc<Queue>) -> Turn {
        queue.join(party("first", 0), Refusal::WhenFull).unwrap().turn().now_or_never().unwrap()
    }

    #[test]
    fn users_take_turns_and_so_do_their_connections() {
        let queue = Queue::new(1, 1, 100);
        let mut turn = start(&queue);
        let asked = [("a", 1), ("a", 1), ("a", 1), ("a", 2), ("b", 3), ("b", 3)];
        let wait =
            |(user, connection)| Box::pin(queue.join(party(user, connection), Refusal::WhenFull).unwrap().turn());
        let mut waiting: Vec<_> = asked.into_iter().map(wait).enumerate().collect();
        assert!(waiting.iter_mut().all(|(_, turn)| turn.now_or_never().is_none()));
        let mut order = Vec::new();
        while !waiting.is_empty() {
            drop(turn);
            let next = waiting.iter_mut().find_map(|(index, turn)| Some((*index, turn.now_or_never()?))).unwrap();
            waiting.retain(|(index, _)| *index != next.0);
            order.push(next.0);
            turn = next.1;
        }
        assert_eq!(order, [0, 4, 3, 5, 1, 2]);
    }

    #[test]
    fn one_user_cannot_fill_it_for_another() {
        let queue = Queue::new(1, 1, 2);
        let _turn = start(&queue);
        let join = |user, refusal| queue.join(party(user, 0), refusal);
        let held = [join("a", Refusal::WhenFull).unwrap(), join("a", Refusal::WhenFull).unwrap()];
        assert_eq!(join("a", Refusal::WhenFull).err().unwrap().kind, ErrorKind::Busy);
        assert!(join("a", Refusal::WhenClosed).is_ok() && join("b", Refusal::WhenFull).is_ok());
        drop(held);
        assert!(join("a", Refusal::WhenFull).is_ok());
    }

    #[test]
    fn those_who_leave_are_forgotten() {
        let queue = Queue::new(1, 1, 2);
        let turn = start(&queue);
        for connection in 0..1000 {
            assert!(queue.join(party("a", connection), Refusal::WhenFull).unwrap().turn().now_or_never().is_none());
        }
        assert!(queue.state.lock().entries < 100);
        drop(turn);
        assert_eq!(queue.load(), (0, 0));
    }
}
