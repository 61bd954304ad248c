//! What a caller can be told while a run goes on.

use serde::Serialize;
use utoipa::ToSchema;

use crate::rpc::codec::Reason;

/// A reader that falls behind holds the script up.
pub type Events = tokio::sync::mpsc::Sender<Event>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    Output {
        stream: Stream,
        text: String,
    },
    /// `call` counts the run's calls from 1.
    ToolCall {
        call: u64,
        name: String,
    },
    /// `outcome` and `reason` are as in the audit log.
    ToolResult {
        call: u64,
        name: Option<String>,
        outcome: &'static str,
        reason: Option<Reason>,
        seconds: f64,
    },
    /// A background process has ended.
    ProcessExited(Notice),
    /// It has written lines that match its watch patterns.
    WatchMatched(Notice),
    /// It has written too many.
    WatchDisabled(Notice),
}

/// News of a background process.
#[derive(Clone, Debug, Default, Serialize, ToSchema)]
pub struct Notice {
    /// It counts the session's notices from 1.
    pub number: u64,
    /// The process's, as `terminal` gave it.
    pub session_id: String,
    /// The start of it.
    pub command: String,
    /// The end of its output, or the lines that matched.
    pub output: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

impl Event {
    pub fn notice(&self) -> Option<&Notice> {
        match self {
            Event::ProcessExited(notice) | Event::WatchMatched(notice) | Event::WatchDisabled(notice) => Some(notice),
            _ => None,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Event::Output { .. } => "output",
            Event::ToolCall { .. } => "tool_call",
            Event::ToolResult { .. } => "tool_result",
            Event::ProcessExited(_) => "process_exited",
            Event::WatchMatched(_) => "watch_matched",
            Event::WatchDisabled(_) => "watch_disabled",
        }
    }
}
