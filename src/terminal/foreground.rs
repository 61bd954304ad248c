//! Waits for a command, and words its result.

use std::pin::pin;
use std::time::Duration;

use serde::Serialize;
use serde_json::value::to_raw_value;
use tokio::time::sleep;

use super::running::Running;
use super::{Asker, Terminal};
use crate::broker::Outcome;
use crate::capture::Capture;
use crate::environment::Exit;

const TIMEOUT_EXIT_CODE: i32 = 124;
const INTERRUPTED_EXIT_CODE: i32 = 130;
/// A command that writes more waits until few enough others of its session have, which bounds the server's memory.
const SMALL_BYTES: usize = 4 << 20;
pub(super) const MAX_LARGE: usize = 8;
/// For the rest of the result.
const ENVELOPE_BYTES: usize = 32 << 10;

pub(super) struct Finished {
    pub exit: Exit,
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
    pub(super) async fn wait(&self, mut running: Running, timeout: Duration, asker: &Asker) -> crate::Result<Finished> {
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
    pub(super) fn is_large(&self) -> bool {
        self.output.len() > SMALL_BYTES / 16
    }

    /// `limit` is on the whole reply.
    pub(super) fn into_reply(self, note: Option<String>, limit: usize) -> Outcome {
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
