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

#[derive(Debug, Serialize, ToSchema)]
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
}

impl Event {
    pub fn name(&self) -> &'static str {
        match self {
            Event::Output { .. } => "output",
            Event::ToolCall { .. } => "tool_call",
            Event::ToolResult { .. } => "tool_result",
        }
    }
}
