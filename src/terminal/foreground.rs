//! A command in the foreground, from its start to its result.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::value::to_raw_value;
use tokio::time::sleep;

use super::running::Running;
use super::shell::{Account, Invocation, Snapshot};
use super::{Asker, Result, Terminal, note_of};
use crate::broker::Outcome;
use crate::capture::Capture;
use crate::environment::{Exit, MAX_ADDED_NOTES_BYTES};
use crate::sandbox::{Limits, TerminalOptions};
use crate::util::{INTERRUPTED_EXIT_CODE, TIMEOUT_EXIT_CODE, shorten};

/// A command that writes more waits until few enough others of its session have, which bounds the server's memory.
const SMALL_BYTES: usize = 4 << 20;
pub(super) const MAX_LARGE: usize = 8;
/// For the rest of the result.
const ENVELOPE_BYTES: usize = 32 << 10;

struct Finished {
    exit: Exit,
    output: Capture,
    /// The exit code and the words for why it was stopped.
    stop: Option<(i32, String)>,
}

#[derive(Serialize)]
struct Reply<'a> {
    output: &'a str,
    exit_code: i32,
    error: (),
    #[serde(skip_serializing_if = "Option::is_none")]
    truncated: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<&'a str>,
}

impl Terminal {
    pub(super) async fn run(
        self: &Arc<Self>,
        invocation: &Invocation<'_>,
        timeout: Duration,
        asker: &Asker,
        mut notes: Vec<String>,
    ) -> Outcome {
        let before = self.snapshot.lock().clone();
        let running = match self.start_in_spare(invocation, before.as_ref()).await {
            Some(running) => running,
            None => self.start(invocation.after(before.as_deref())).await?,
        };
        let mut finished = self.wait(running, timeout, asker).await.map_err(|error| error.message)?;
        // One command is often all that a run has.
        let is_repeated = before.is_some();
        notes.extend(self.remember(before, invocation, &finished.exit)?);
        if is_repeated {
            self.prepare_spare();
        }
        notes.append(&mut finished.exit.remarks);
        let (is_large, limit) = (finished.is_large(), self.policy.profile.limits.message_bytes());
        let reply = move || finished.into_reply(note_of(notes), limit);
        if is_large { tokio::task::spawn_blocking(reply).await.map_err(|error| error.to_string())? } else { reply() }
    }

    /// Takes over the state that a command has left. Returns what its caller should know of that.
    fn remember(&self, before: Option<Arc<Snapshot>>, invocation: &Invocation, exit: &Exit) -> Result<Option<String>> {
        const TOO_LARGE: &str =
            "the shell's variables and functions would pass 4 MiB, so this command's changes are not kept";
        let Some(account) = exit.notes.as_deref().map(Account::parse) else { return Ok(Some(TOO_LARGE.into())) };
        if let (Some(from), Some(workdir)) = (&account.missed_workdir_from, invocation.workdir) {
            let [workdir, from] = [workdir, from].map(|path| shorten(path, 1000));
            return Err(format!("workdir {workdir:?} is not a folder that can be entered from {from}"));
        }
        let (mut snapshots, mut shared) = (account.snapshots.into_iter(), self.snapshot.lock());
        let Some(before) = before.or_else(|| snapshots.next().map(Arc::new)) else { return Ok(None) };
        let mut state = Snapshot::clone(shared.as_ref().unwrap_or(&before));
        if let Some(after) = snapshots.next_back().filter(|_| !exit.was_stopped) {
            state.follow(&before, after, invocation.workdir.is_some());
        }
        if state.bytes() > MAX_ADDED_NOTES_BYTES {
            return Ok(Some(TOO_LARGE.into()));
        }
        if shared.as_deref() != Some(&state) {
            *shared = Some(Arc::new(state));
        }
        Ok(account.has_moved.then(|| "the current folder was gone, so it started from the nearest one above".into()))
    }

    /// No longer than a script may take either.
    pub(super) fn foreground_timeout(&self, asked: Option<f64>) -> Result<Duration> {
        let TerminalOptions { timeout_seconds: usual, max_timeout_seconds: most, .. } = *self.options();
        if let Some(asked) = asked.filter(|asked| *asked > most) {
            return Err(format!(
                "a timeout of {asked} s is above the {most} s for the foreground; use background=True, or raise \
                 terminal.max_timeout_seconds in the profile"
            ));
        }
        Limits::timeout(asked.unwrap_or(usual).min(self.policy.profile.limits.timeout_seconds))
            .map_err(|error| error.message)
    }

    async fn wait(&self, mut running: Running, timeout: Duration, asker: &Asker) -> crate::Result<Finished> {
        let (mut output, mut chunk, mut stop) = (Capture::new(self.output_bytes()), Vec::new(), None);
        let (mut deadline, mut room) = (pin!(sleep(timeout)), None);
        loop {
            let needs_room = room.is_none() && output.len() > SMALL_BYTES && !running.is_stopping();
            let interrupted = async {
                tokio::select! { () = asker.interrupt.cancelled() => {}, () = self.closed.cancelled() => {} }
            };
            stop = Some(tokio::select! {
                biased;
                () = interrupted, if stop.is_none() => (INTERRUPTED_EXIT_CODE, "Command interrupted".into()),
                () = &mut deadline, if stop.is_none() => (TIMEOUT_EXIT_CODE, format!("Command timed out after {}s", timeout.as_secs_f64())),
                place = self.large_outputs.acquire(), if needs_room => {
                    room = Some(place);
                    continue;
                }
                exit = running.read(&mut chunk), if !needs_room => {
                    output.push(&chunk);
                    let Some(exit) = exit.transpose()? else { continue };
                    return Ok(Finished { stop: stop.filter(|_| exit.was_stopped), exit, output });
                }
            });
            running.stop();
        }
    }

    fn output_bytes(&self) -> usize {
        self.policy.profile.limits.message_bytes() - ENVELOPE_BYTES
    }
}

impl Finished {
    /// It takes a while if this is true.
    fn is_large(&self) -> bool {
        self.output.len() > SMALL_BYTES / 16
    }

    /// `limit` is on the whole reply.
    fn into_reply(self, note: Option<String>, limit: usize) -> Outcome {
        let (exit_code, why) = self.stop.map_or((self.exit.code, None), |(code, why)| (code, Some(why)));
        let mut capture = self.output;
        loop {
            let (mut output, omitted) = capture.text_noting("; write it to a file, or raise message_mb in the profile");
            why.iter().for_each(|why| *output.to_mut() += &format!("\n[{why}]"));
            let reply = Reply {
                output: &output,
                exit_code,
                error: (),
                truncated: (omitted > 0).then_some(omitted),
                note: note.as_deref(),
            };
            let reply = to_raw_value(&reply).map_err(|error| error.to_string())?;
            if reply.get().len() <= limit || capture.len() < ENVELOPE_BYTES {
                return Ok(reply);
            }
            // Escapes have made it longer.
            capture.shrink((capture.len() as f64 * 0.95 * limit as f64 / reply.get().len() as f64) as usize);
        }
    }
}
