//! A record of every call: allowed, refused, malformed or cut short. It holds no argument or result.
//! Each decision on a host is recorded here too.

use std::fs::File;
use std::io::Write;
use std::net::IpAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;

use crate::error::Context;
use crate::rpc::codec::{self, CallError, Reason};
use crate::util::seconds_since_1970;
use crate::{Event, Result};

/// Records go to the `tracing` target `toolcell::audit`, and to a file if there is one.
#[derive(Default)]
pub struct AuditLog {
    file: Option<File>,
    is_broken: AtomicBool,
}

impl AuditLog {
    pub fn appending_to(path: &Path) -> Result<Self> {
        let file = crate::sandbox::os::private_file().append(true).create(true).open(path);
        Ok(AuditLog { file: Some(file.blame(format_args!("audit log {}", path.display()))?), is_broken: false.into() })
    }

    /// Whether the last record was lost. No call is let through until one is written again.
    pub(super) fn is_broken(&self) -> bool {
        self.is_broken.load(Relaxed)
    }

    /// `tool` is `None` for the proxy. False if the record was lost.
    pub fn note_host(&self, trace_id: &str, tool: Option<&str>, host: &str, port: u16, opened: &[IpAddr]) -> bool {
        let outcome = if opened.is_empty() { "denied" } else { "ok" };
        tracing::info!(target: "toolcell::audit", trace_id, tool, host, port, outcome, addresses = ?opened);
        self.append(|time| json!({"time": time, "trace_id": trace_id, "tool": tool, "host": host, "port": port, "outcome": outcome, "addresses": opened}));
        !self.is_broken()
    }

    /// `record` takes the time.
    fn append<T: Serialize>(&self, record: impl FnOnce(f64) -> T) {
        if let Some(mut file) = self.file.as_ref() {
            let record = record(seconds_since_1970());
            self.is_broken.store(file.write_all(&codec::to_line(&record, 128)).is_err(), Relaxed);
        }
    }

    pub(super) fn begin<'a>(&'a self, trace_id: &'a str) -> Record<'a> {
        let (log, started) = (self, Instant::now());
        let (call_id, tool, reason) = (None, None, None);
        Record {
            log,
            started,
            call_id,
            time: 0.0,
            trace_id,
            tool,
            outcome: "cancelled",
            reason,
            argument_bytes: 0,
            result_bytes: 0,
            seconds: 0.0,
        }
    }
}

/// Written when it is dropped, so that a call which its run's end cuts short leaves one too.
#[derive(Serialize)]
pub(super) struct Record<'a> {
    #[serde(skip)]
    log: &'a AuditLog,
    #[serde(skip)]
    started: Instant,
    #[serde(skip)]
    call_id: Option<u64>,
    time: f64,
    trace_id: &'a str,
    tool: Option<String>,
    outcome: &'static str,
    reason: Option<Reason>,
    argument_bytes: usize,
    result_bytes: usize,
    seconds: f64,
}

impl Record<'_> {
    pub(super) fn identify(&mut self, call_id: u64, tool: String, argument_bytes: usize) {
        (self.call_id, self.tool, self.argument_bytes) = (Some(call_id), Some(tool), argument_bytes);
    }

    pub(super) fn call_id(&self) -> Option<u64> {
        self.call_id
    }

    pub(super) fn end(&mut self, outcome: std::result::Result<&RawValue, &CallError>) {
        match outcome {
            Ok(result) => (self.outcome, self.result_bytes) = ("ok", result.get().len()),
            Err(error) => {
                (self.outcome, self.reason) = (if error.denied { "denied" } else { "failed" }, Some(error.reason))
            }
        }
    }

    pub(super) fn as_event(&self, call: u64) -> Event {
        let (name, seconds) = (self.tool.clone(), self.started.elapsed().as_secs_f64());
        Event::ToolResult { call, name, outcome: self.outcome, reason: self.reason, seconds }
    }
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        self.seconds = self.started.elapsed().as_secs_f64();
        tracing::info!(target: "toolcell::audit", trace_id = self.trace_id, tool = self.tool, outcome = self.outcome, reason = self.reason.map(tracing::field::debug), seconds = self.seconds);
        self.log.append(move |time| {
            self.time = time;
            self
        });
    }
}
