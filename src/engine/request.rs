//! What a door asks of the engine.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Script, Streams};
use crate::broker::{Allowlist, Provider};
use crate::sandbox::Limits;
use crate::tools::files::transfer::{self, Files};
use crate::{Error, Events, Result};

/// Where a script runs.
#[derive(Clone, Default)]
pub enum Folder {
    /// The engine's workspace, or if it has none, a new folder.
    #[default]
    Usual,
    New,
    /// Only a door whose callers may name host paths asks for it.
    At(PathBuf),
}

pub struct Request {
    pub script: Script,
    pub allowlist: Arc<Allowlist>,
    /// Who answers the caller's own tools.
    pub caller: Option<Arc<dyn Provider>>,
    /// At most the profile's.
    pub timeout_seconds: Option<f64>,
    /// The time on it does not count against that, as long as the profile's is not up.
    pub spared: Option<Arc<Stopwatch>>,
    /// At most the profile's. Not for a session, whose runs share their memory.
    pub memory_mb: Option<u64>,
    /// Whether the output is the script's answer to a program, and so is kept up to the size of a message.
    pub output_is_message: bool,
    pub folder: Folder,
    /// To write to the workspace first.
    pub files: Files,
    /// To read from it afterwards.
    pub fetch: Vec<String>,
    /// Where output goes as it comes, in place of the result.
    pub streams: Option<Streams>,
    pub events: Option<Events>,
    pub trace_id: String,
    pub cancel: CancellationToken,
}

#[derive(Default)]
pub struct Stopwatch(Mutex<(Duration, Option<Instant>)>);

impl Stopwatch {
    pub fn set_running(&self, is_running: bool) {
        let total = self.total();
        *self.0.lock() = (total, is_running.then(Instant::now));
    }

    pub fn total(&self) -> Duration {
        let (before, since) = *self.0.lock();
        before + since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

pub fn new_trace_id() -> String {
    format!("{:032x}", fastrand::u128(1..))
}

impl Request {
    pub fn new(script: Script, allowlist: Arc<Allowlist>) -> Self {
        Request {
            script,
            allowlist,
            caller: None,
            timeout_seconds: None,
            spared: None,
            memory_mb: None,
            output_is_message: false,
            folder: Folder::Usual,
            files: Vec::new(),
            fetch: Vec::new(),
            streams: None,
            events: None,
            trace_id: new_trace_id(),
            cancel: CancellationToken::new(),
        }
    }

    /// The limits for this run, if it asks for nothing above the `ceiling`.
    pub fn limits(&self, ceiling: &Limits) -> Result<Limits> {
        let limits = Limits {
            memory_mb: self.memory_mb.unwrap_or(ceiling.memory_mb),
            output_kb: ceiling.output_kb.max(if self.output_is_message { ceiling.message_mb << 10 } else { 0 }),
            ..ceiling.with_timeout(self.timeout_seconds)?
        };
        if limits.memory_mb > ceiling.memory_mb {
            let (asked, most) = (limits.memory_mb, ceiling.memory_mb);
            return above(format!("a memory limit of {asked} MiB"), format!("{most} MiB"), "--memory-mb");
        } else if self.script.source.len() as u64 > limits.message_mb.min(limits.file_mb).min(limits.scratch_mb) << 20 {
            return Err(Error::invalid(
                "the script is larger than the profile's message_mb, file_mb or scratch_mb allows",
            ));
        }
        transfer::check_names("files", self.files.iter().map(|(name, _)| name.as_str()))?;
        transfer::check_names("fetch_files", self.fetch.iter().map(String::as_str))?;
        limits.check().map(|()| limits)
    }
}

fn above(asked: String, most: String, option: &str) -> Result<Limits> {
    Err(Error::invalid(format_args!("{asked} is above this sandbox's {most}; raise that with {option}")))
}

impl Limits {
    /// These limits with a time limit that is no longer.
    pub fn with_timeout(&self, seconds: Option<f64>) -> Result<Limits> {
        let (asked, most) = (seconds.unwrap_or(self.timeout_seconds), self.timeout_seconds);
        if asked > most {
            let option = "--timeout, or `timeout` on the Sandbox";
            return above(format!("a timeout of {asked} s"), format!("{most} s"), option);
        }
        Limits::timeout(asked).map(|_| Limits { timeout_seconds: asked, ..*self })
    }

    pub(super) fn time(&self) -> Duration {
        Duration::from_secs_f64(self.timeout_seconds)
    }
}
