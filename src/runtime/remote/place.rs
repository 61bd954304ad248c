//! A place's life: it is started, serves one cell after another, and is given up.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::future::OptionFuture;
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::ChildStdin;
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::boot::Way;
use super::cell::{Greeting, Waiting};
use super::frames::{self, BEAT, Frame, Kind};
use super::guards::Guards;
use super::line::Line;
use super::pool::Berth;
use crate::Result;
use crate::environment::backends::{Wall, unreachable};
use crate::rpc::socket::{MAX_BATCH, write_lines};
use crate::sandbox::Snapshot;

/// An image may have to be fetched.
const START_PATIENCE: Duration = Duration::from_secs(900);
const BEAT_PAUSE: Duration = Duration::from_secs(1);
/// Counted, and not timed, so that a pause of this machine's is not held against the place.
const MOST_MISSED_BEATS: u32 = 7;
const READ_BYTES: usize = 256 << 10;

#[derive(Debug, Deserialize)]
pub enum Note {
    Ready(Greeting),
    /// The private folders that are not empty.
    Used(Vec<String>),
    /// It serves no more cells.
    Retired,
    Failed(String),
}

enum End {
    Retired,
    /// Its program will say why.
    Closed,
    Broken(String),
}

struct Place<'a> {
    berth: &'a Berth,
    snapshot: Snapshot,
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    /// Of its latest cell.
    line: Option<Arc<Line>>,
}

pub async fn live(berth: Berth) {
    let (mut way, snapshot) = match open(&berth) {
        Ok(opened) => opened,
        Err(error) => return berth.leave(Some(error)),
    };
    let (site, name) = (&berth.pool.site, berth.pool.site.backend.name());
    let boot = timeout(START_PATIENCE, site.boot(&mut way, &snapshot.view, berth.workspace.as_deref()));
    let too_slow = |_| Err(unreachable(format_args!("{name} was still starting after {START_PATIENCE:?}")));
    let booted = berth.retired.run_until_cancelled(boot).await.map(|booted| booted.unwrap_or_else(too_slow));
    let (Some(Ok(())), Some(input)) = (&booted, way.input.take()) else {
        berth.leave(booted.and_then(Result::err));
        return way.close(false).await;
    };
    let (outgoing, unsent) = mpsc::unbounded_channel();
    let writing = AbortOnDropHandle::new(tokio::spawn(write(input, unsent)));
    let mut place = Place { berth: &berth, snapshot, outgoing, line: None };
    let why = match place.serve(&mut way).await {
        End::Retired => None,
        End::Closed => Some(way.last_words().await),
        End::Broken(why) => Some(why),
    };
    drop(writing);
    place.line.iter().for_each(|line| line.lose(why.as_deref().unwrap_or("toolcell has given the place up")));
    let guards = berth.take_guards();
    let failure = why.as_ref().filter(|_| place.line.is_none());
    berth.leave(failure.map(|why| unreachable(format_args!("could not start a cell in {name}: {why}"))));
    way.close(why.is_none()).await;
    guards.iter().for_each(|guards| guards.inspect());
}

fn open(berth: &Berth) -> Result<(Way, Snapshot)> {
    let (site, workspace) = (&berth.pool.site, berth.workspace.as_deref());
    let snapshot =
        if site.backend.wall() == Wall::Container { site.policy.shared(workspace)? } else { Snapshot::default() };
    let way = Way::open(site.backend.shell(&snapshot.view, workspace)?);
    Ok((way.map_err(|error| unreachable(format_args!("could not start {}: {error}", site.backend.name())))?, snapshot))
}

async fn write(mut input: ChildStdin, mut unsent: mpsc::UnboundedReceiver<Vec<u8>>) {
    let mut batch = Vec::new();
    while unsent.recv_many(&mut batch, MAX_BATCH).await > 0
        && write_lines(&mut input, batch.iter().map(Vec::as_slice)).await.is_ok()
    {
        batch.clear();
    }
    let _ = input.shutdown().await;
}

impl Place<'_> {
    async fn serve(&mut self, way: &mut Way) -> End {
        let (mut arrived, mut beats, mut missed) = (BytesMut::new(), tokio::time::interval(BEAT_PAUSE), 0);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if arrived.capacity() - arrived.len() < READ_BYTES / 4 {
                arrived.reserve(READ_BYTES);
            }
            let lost = self.line.as_ref().map(|line| line.lost.clone());
            tokio::select! {
                biased;
                () = self.berth.retired.cancelled() => return End::Retired,
                Some(()) = OptionFuture::from(lost.as_ref().map(|lost| lost.cancelled())) => return End::Broken(String::new()),
                _ = beats.tick() => {
                    missed += 1;
                    if missed > MOST_MISSED_BEATS {
                        return End::Broken(format!("it was silent for {MOST_MISSED_BEATS} s"));
                    }
                    let _ = self.outgoing.send(vec![BEAT]);
                    self.berth.retire_if_idle();
                }
                read = way.output.read_buf(&mut arrived) => {
                    if !read.is_ok_and(|bytes| bytes > 0) {
                        return End::Closed;
                    }
                    missed = 0;
                    while let Some(frame) = frames::decode(&mut arrived).transpose() {
                        if let Err(end) = self.receive(frame).await {
                            return end;
                        }
                    }
                }
            }
        }
    }

    async fn receive(&mut self, frame: std::result::Result<Frame, &str>) -> std::result::Result<(), End> {
        let broken = |why: &str| End::Broken(why.into());
        let frame = frame.map_err(broken)?;
        if frame.kind != Kind::Note {
            return self.line.as_ref().map_or(Ok(()), |line| line.receive(frame)).map_err(broken);
        }
        match serde_json::from_slice(&frame.payload).map_err(|error| broken(&error.to_string()))? {
            Note::Used(folders) => self.line.iter().zip([folders]).for_each(|(line, folders)| line.note_used(folders)),
            Note::Retired => return Err(End::Retired),
            Note::Failed(why) => return Err(End::Broken(why)),
            Note::Ready(_) if self.line.is_some() && !self.berth.is_coming() => {
                return Err(broken("it began a second cell"));
            }
            Note::Ready(greeting) => {
                // Nothing of the last cell is running any more.
                self.berth.take_guards().iter().for_each(|guards| guards.inspect());
                let (site, will_wait) = (self.berth.pool.site.clone(), !self.berth.is_awaited());
                if self.line.is_some() {
                    self.snapshot =
                        site.refreshed(&self.snapshot, self.berth.workspace.as_deref()).ok_or(End::Retired)?;
                }
                let line = self.line.insert(Line::new(site.backend.name().into(), self.outgoing.clone())).clone();
                self.berth
                    .offer(Waiting::new(site, line, greeting, Guards::new(self.snapshot.clone()), will_wait).await);
            }
        }
        Ok(())
    }
}
