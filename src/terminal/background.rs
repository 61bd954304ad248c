//! A background process, from its start to its one notice of completion.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use serde_json::json;
use serde_json::value::to_raw_value;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::archive::{Checkpoint, End, Record};
use super::log::Log;
use super::process::MAX_PROCESSES;
use super::running::Running;
use super::shell::{Invocation, Snapshot};
use super::watch::{Matches, Watch};
use super::{Arguments, Asker, Manner, Terminal, note_of};
use crate::broker::Outcome;
use crate::environment::{Exit, Input, Writer};
use crate::sandbox::Limits;
use crate::util::{random_hex, seconds_since_1970, shorten};
use crate::{Event, Notice, Result};

const NOTICE_CHARACTERS: usize = 2000;
const COMMAND_CHARACTERS: usize = 4000;
/// All of a session's processes together have at most this many notices of matches in one window.
const NOTICES_IN_A_WINDOW: u32 = 15;
const FLOODED: &str = "its watch patterns matched too often and are switched off; its exit will be told of";

pub struct Background {
    pub state: Mutex<State>,
    pub kind: Input,
    /// `None` once it is closed.
    pub input: tokio::sync::Mutex<Option<Writer>>,
    pub is_killed: CancellationToken,
    pub has_ended: CancellationToken,
}

pub struct State {
    pub record: Record,
    pub log: Log,
    /// Whether the last input left a line unfinished.
    pub is_in_line: bool,
    pub checkpoint: Option<Checkpoint>,
    /// As `Exit::leftovers`.
    pub leftovers: Option<CancellationToken>,
}

/// What its starter wants of it.
struct Wishes {
    timeout: Option<Duration>,
    notify_on_complete: bool,
    watch: Option<Watch>,
}

/// Spaces a session's notices of matches.
#[derive(Default)]
pub struct Pace(Option<(Instant, u32)>);

impl Pace {
    /// Counts one, or says when there is room for it.
    fn admit(&mut self, now: Instant, window: Duration) -> std::result::Result<(), Instant> {
        let (end, count) = self.0.filter(|(end, _)| now < *end).unwrap_or((now + window, 0));
        self.0 = Some((end, count + 1));
        if count < NOTICES_IN_A_WINDOW { Ok(()) } else { Err(end) }
    }
}

impl Terminal {
    pub(super) async fn start_in_background(
        self: &Arc<Self>,
        invocation: &Invocation<'_>,
        arguments: &Arguments,
        asker: &Asker,
        notes: Vec<String>,
    ) -> Outcome {
        let Arguments { timeout, notify_on_complete, watch_patterns, .. } = arguments;
        if asker.manner == Manner::Alone {
            return Err("a background process needs a session to live in".into());
        }
        let watch =
            (!watch_patterns.is_empty()).then(|| Watch::new(watch_patterns, self.watch_window(), Instant::now()));
        let timeout = timeout.map(Limits::timeout).transpose().map_err(|error| error.message)?;
        let wishes = Wishes { timeout, notify_on_complete: *notify_on_complete, watch: watch.transpose()? };
        let place = self.places.clone().try_acquire_owned();
        let place = place.map_err(|_| format!("{MAX_PROCESSES} background processes are running; kill one first"))?;
        if invocation.workdir.is_some() {
            // Otherwise a mistake in it would pass for a process that has started.
            let probe = Invocation { command: ":", input: Input::Empty, ..*invocation };
            self.run(&probe, self.foreground_timeout(None)?, asker, Vec::new()).await?;
        }
        let snapshot = self.snapshot.lock().clone();
        let mut running = self.start(invocation.after(snapshot.as_deref())).await?;
        let folder = snapshot.as_deref().and_then(Snapshot::folder).map(String::from_utf8_lossy);
        let mut cwd = folder.map_or_else(|| self.workspace.clone(), |folder| PathBuf::from(&*folder));
        cwd.extend(invocation.workdir);
        let process = Background::new(
            self,
            &mut running,
            invocation.input,
            invocation.command,
            cwd.to_string_lossy().into_owned(),
        );
        let (id, pid) = (process.state.lock().record.session_id.clone(), running.process.pid());
        self.track(process.clone());
        let following = process.follow(self.clone(), running, wishes);
        self.commands.spawn(async move { (following.await, drop(place)) });
        let mut reply = json!({"output": "Background process started", "session_id": id, "pid": pid, "exit_code": 0, "error": null});
        note_of(notes).into_iter().for_each(|note| reply["note"] = note.into());
        to_raw_value(&reply).map_err(|error| error.to_string())
    }
}

impl Background {
    fn new(terminal: &Terminal, running: &mut Running, kind: Input, command: &str, cwd: String) -> Arc<Self> {
        let record = Record {
            session_id: format!("proc_{}", random_hex::<8>()),
            command: shorten(command, COMMAND_CHARACTERS),
            pid: running.process.pid(),
            cwd,
            started_at: seconds_since_1970(),
            end: None,
        };
        let checkpoint = terminal.archive.as_ref().and_then(|archive| {
            let warn = |error| tracing::warn!(target: "toolcell::terminal", %error, "a process has no checkpoint");
            archive.begin(&record).map_err(warn).ok()
        });
        Arc::new(Background {
            state: Mutex::new(State { record, log: Log::default(), is_in_line: false, checkpoint, leftovers: None }),
            kind,
            input: running.process.take_input().into(),
            is_killed: CancellationToken::new(),
            has_ended: CancellationToken::new(),
        })
    }

    /// It alone decides how the process has ended, so an exit and a kill cannot both.
    async fn follow(self: Arc<Self>, terminal: Arc<Terminal>, mut running: Running, mut wishes: Wishes) {
        let (started, mut output, mut cause) = (Instant::now(), Vec::new(), None);
        let mut paused_until = started;
        let exit = loop {
            let until = |due: Option<Instant>| OptionFuture::from(due.map(sleep_until));
            let due = wishes.watch.as_ref().and_then(Watch::due).map(|due| due.max(paused_until));
            let stop = tokio::select! {
                biased;
                () = self.is_killed.cancelled(), if cause.is_none() => Some(("killed", "process.kill")),
                () = terminal.closed.cancelled(), if cause.is_none() => Some(("killed", "session.close")),
                Some(()) = until(wishes.timeout.map(|timeout| started + timeout)), if cause.is_none() => Some(("timeout", "timeout")),
                Some(()) = until(due) => {
                    match terminal.pace.lock().admit(Instant::now(), terminal.watch_window()) {
                        Ok(()) => self.tell_of_matches(&terminal, &mut wishes),
                        Err(later) => paused_until = later,
                    }
                    None
                }
                exit = running.read(&mut output) => {
                    self.keep(&output);
                    wishes.watch.iter_mut().for_each(|watch| watch.read(&output, Instant::now()));
                    match exit {
                        Some(exit) => break exit,
                        None => None,
                    }
                }
            };
            if stop.is_some() {
                cause = stop;
                running.stop();
            }
            self.switch_off_a_flood(&terminal, &mut wishes);
        };
        self.switch_off_a_flood(&terminal, &mut wishes);
        self.tell_of_matches(&terminal, &mut wishes);
        self.state.lock().leftovers = exit.as_ref().ok().map(|exit| exit.leftovers.clone());
        let end = end_of(exit, cause, started.elapsed());
        let notice = self.finish(end);
        if wishes.notify_on_complete {
            terminal.journal.add(Event::ProcessExited, notice);
        }
        self.has_ended.cancel();
        self.input.lock().await.take();
    }

    fn keep(&self, output: &[u8]) {
        let State { log, checkpoint, .. } = &mut *self.state.lock();
        match (log.push(output), checkpoint) {
            (true, Some(checkpoint)) => checkpoint.replace_log(log),
            (false, Some(checkpoint)) => checkpoint.append(output),
            (_, None) => {}
        }
    }

    fn finish(&self, end: End) -> Notice {
        let notice = self.notice();
        let State { record, log, checkpoint, .. } = &mut *self.state.lock();
        let End { exit_code, completion_reason, note, .. } = record.end.insert(end).clone();
        let _ = checkpoint.as_mut().map(|checkpoint| checkpoint.note(record));
        Notice {
            output: log.end(NOTICE_CHARACTERS),
            exit_code,
            completion_reason: Some(completion_reason),
            note,
            ..notice
        }
    }

    fn notice(&self) -> Notice {
        let record = &self.state.lock().record;
        Notice { session_id: record.session_id.clone(), command: shorten(&record.command, 200), ..Notice::default() }
    }

    fn tell_of_matches(&self, terminal: &Terminal, wishes: &mut Wishes) {
        if let Some(Matches { lines, dropped }) = wishes.watch.as_mut().and_then(|watch| watch.take(Instant::now())) {
            let note = (dropped > 0).then(|| format!("{dropped} more lines matched"));
            terminal.journal.add(Event::WatchMatched, Notice { output: lines, note, ..self.notice() });
        }
    }

    fn switch_off_a_flood(&self, terminal: &Terminal, wishes: &mut Wishes) {
        if wishes.watch.as_ref().is_some_and(Watch::is_flooded) {
            self.tell_of_matches(terminal, wishes);
            (wishes.watch, wishes.notify_on_complete) = (None, true);
            terminal.journal.add(Event::WatchDisabled, Notice { note: Some(FLOODED.into()), ..self.notice() });
        }
    }
}

/// `cause` is why it was told to stop, as a reason and its source.
fn end_of(exit: Result<Exit>, cause: Option<(&str, &str)>, uptime: Duration) -> End {
    let (reason, source) = match &exit {
        Err(_) => ("lost", None),
        Ok(Exit { has_hit_limit: true, .. }) => ("limit", Some("limit")),
        Ok(Exit { was_stopped: true, .. }) => {
            cause.map_or(("killed", Some("session.close")), |(reason, source)| (reason, Some(source)))
        }
        Ok(_) => ("exited", None),
    };
    let (exit_code, remarks) =
        exit.map_or_else(|error| (None, vec![error.message]), |exit| (Some(exit.code), exit.remarks));
    End {
        exit_code,
        completion_reason: reason.into(),
        termination_source: source.map(Into::into),
        uptime_seconds: uptime.as_secs_f64(),
        note: note_of(remarks),
    }
}
