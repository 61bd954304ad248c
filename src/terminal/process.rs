//! The `process` tool, over a session's table of background processes.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::archive::{End, Record};
use super::background::{Background, State};
use super::log::{Log, Page};
use super::{Asker, Manner, Result, Terminal};
use crate::environment::Input;
use crate::util::{seconds_since_1970, shorten};

pub(super) const MAX_PROCESSES: usize = 64;
const FINISHED_KEPT_SECONDS: f64 = 1800.0;
const PREVIEW_CHARACTERS: usize = 1000;
const OUTPUT_CHARACTERS: usize = 50_000;
const PAGE_LINES: usize = 200;
const WRITE_PATIENCE: Duration = Duration::from_secs(10);
const END_OF_FILE: u8 = 4;
const MAX_TYPED_BYTES: usize = 4095;

#[derive(Deserialize)]
pub struct Arguments {
    action: Action,
    session_id: Option<String>,
    data: Option<String>,
    timeout: Option<f64>,
    offset: Option<usize>,
    limit: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    List,
    Poll,
    Log,
    Wait,
    Kill,
    Write,
    Submit,
    Close,
}

impl Terminal {
    pub(super) fn track(&self, process: Arc<Background>) {
        let mut table = self.processes.lock();
        let now = seconds_since_1970();
        let finished_for = |process: &Arc<Background>| {
            let record = &process.state.lock().record;
            record.end.as_ref().map(|end| now - record.started_at - end.uptime_seconds)
        };
        table.retain(|process| finished_for(process).is_none_or(|seconds| seconds < FINISHED_KEPT_SECONDS));
        if table.len() >= MAX_PROCESSES
            && let Some(oldest) = table.iter().position(|process| finished_for(process).is_some())
        {
            table.remove(oldest);
        }
        table.push(process);
    }

    pub async fn process(&self, arguments: Arguments, asker: &Asker) -> Result<Value> {
        let Arguments { action, session_id, data, timeout, .. } = &arguments;
        if *action == Action::List {
            return Ok(json!({"processes": self.list(asker)}));
        }
        let id = session_id.as_deref().ok_or("this action needs a session_id")?;
        let found = self.processes.lock().iter().find(|process| process.state.lock().record.session_id == id).cloned();
        let Some(process) = found else {
            let left = self.archive.as_ref().map(|archive| archive.find(id)).transpose()?.flatten();
            let (record, log) = left.ok_or_else(|| format!("this session has no process {:?}", shorten(id, 100)))?;
            return describe(&arguments, &record, &log, None);
        };
        let mut status = None;
        match action {
            _ if process.has_ended.is_cancelled() => {}
            Action::Wait => {
                let patience =
                    self.foreground_timeout(timeout.map(|seconds| seconds.min(self.options().max_timeout_seconds)))?;
                status = tokio::select! {
                    biased;
                    () = process.has_ended.cancelled() => None,
                    () = asker.interrupt.cancelled() => Some("interrupted"),
                    () = sleep(patience) => Some("timeout"),
                };
            }
            Action::Kill => {
                process.is_killed.cancel();
                process.has_ended.cancelled().await;
                status = process
                    .state
                    .lock()
                    .record
                    .end
                    .as_ref()
                    .filter(|end| end.completion_reason == "killed")
                    .map(|_| "killed");
            }
            Action::Write | Action::Submit => {
                let enter = if process.kind == Input::Terminal { "\r" } else { "\n" };
                let data =
                    [data.as_deref().unwrap_or_default(), if *action == Action::Submit { enter } else { "" }].concat();
                return process
                    .write(data.as_bytes())
                    .await
                    .map(|()| json!({"status": "ok", "bytes_written": data.len()}));
            }
            Action::Close => {
                return process.close_input().await.map(|()| json!({"status": "ok", "message": "its input is closed"}));
            }
            Action::List | Action::Poll | Action::Log => {}
        }
        let State { record, log, leftovers, .. } = &*process.state.lock();
        leftovers.iter().filter(|_| *action == Action::Kill).for_each(CancellationToken::cancel);
        describe(&arguments, record, log, status)
    }

    fn list(&self, asker: &Asker) -> Vec<Value> {
        let entry = |record: &Record, log: &Log| {
            summary(
                record,
                json!({"output_preview": log.end(PREVIEW_CHARACTERS), "cwd": record.cwd, "started_at": record.started_at}),
            )
        };
        // They are other sessions', and so not for a script to browse.
        let left = self.archive.iter().filter(|_| asker.manner != Manner::Script).flat_map(|archive| archive.list());
        let mut entries: Vec<_> = left.map(|(record, log)| entry(&record, &log)).collect();
        entries.extend(
            self.processes
                .lock()
                .iter()
                .map(|process| process.state.lock())
                .map(|state| entry(&state.record, &state.log)),
        );
        entries
    }
}

/// The answer to an action that has done its part. `status` is in place of the process's own.
fn describe(arguments: &Arguments, record: &Record, log: &Log, status: Option<&str>) -> Result<Value> {
    let mut answer = match arguments.action {
        Action::List | Action::Poll => json!({"output_preview": log.end(PREVIEW_CHARACTERS)}),
        Action::Log => {
            let Page { text, offset, lines, total_lines, dropped_lines } =
                log.page(arguments.offset, arguments.limit.unwrap_or(PAGE_LINES));
            json!({"output": text, "total_lines": total_lines, "showing": format!("{lines} lines"), "offset": offset, "dropped_lines": dropped_lines})
        }
        Action::Wait | Action::Kill => {
            let output = log.end(OUTPUT_CHARACTERS);
            json!({"truncated": output.len() < log.parts().1.len(), "output": output})
        }
        Action::Write | Action::Submit | Action::Close => return Err("the process has ended".into()),
    };
    if let Some(status) = status.or((arguments.action == Action::Kill).then_some("already_exited")) {
        answer["status"] = status.into();
    }
    Ok(summary(record, answer))
}

fn summary(Record { session_id, command, pid, started_at, end, .. }: &Record, more: Value) -> Value {
    let known = json!({"session_id": session_id, "command": command, "pid": pid});
    let state = match end {
        None => json!({"status": "running", "uptime_seconds": seconds_since_1970() - started_at}),
        Some(End { exit_code, completion_reason, termination_source, uptime_seconds, note }) => json!({
            "status": "exited", "uptime_seconds": uptime_seconds, "exit_code": exit_code,
            "completion_reason": completion_reason, "termination_source": termination_source, "note": note,
        }),
    };
    [known, state, more]
        .into_iter()
        .filter_map(|part| if let Value::Object(fields) = part { Some(fields) } else { None })
        .flatten()
        .collect()
}

impl Background {
    async fn write(&self, data: &[u8]) -> Result<()> {
        let is_line_end = |byte: &u8| b"\r\n".contains(byte);
        if self.kind == Input::Terminal && data.split(is_line_end).any(|line| line.len() > MAX_TYPED_BYTES) {
            return Err(format!(
                "a terminal drops what is past {MAX_TYPED_BYTES} bytes in a line; use a file, or no pty"
            ));
        }
        let mut written = 0;
        let write = async {
            let mut input = self.input.lock().await;
            let input = input.as_mut().ok_or("its input is closed")?;
            while written < data.len() {
                let wrote = timeout(WRITE_PATIENCE, input.write(&data[written..])).await;
                written += wrote.map_err(|_| "it does not read its input")?.map_err(|_| "it has closed its input")?;
                self.state.lock().is_in_line = !is_line_end(&data[written - 1]);
            }
            Ok(())
        };
        let outcome = self.has_ended.run_until_cancelled(write).await.unwrap_or(Err("the process has ended"));
        outcome.map_err(|why| format!("{why}; {written} of {} bytes were written", data.len()))
    }

    async fn close_input(&self) -> Result<()> {
        // A terminal stays open. Its end of file counts only at the start of a line, and otherwise ends that.
        if self.kind == Input::Terminal {
            let times = 1 + usize::from(self.state.lock().is_in_line);
            return self.write(&vec![END_OF_FILE; times]).await.map(|()| self.state.lock().is_in_line = false);
        }
        self.input.lock().await.take();
        Ok(())
    }
}
