//! A run's result, the same through every door. `docs/reference.md` describes each field.

use serde::Serialize;
use serde_json::value::RawValue;

use crate::rpc::Transport;

#[derive(Debug, Serialize)]
pub struct RunResult {
    pub status: Status,
    pub output: String,
    pub stderr: String,
    pub value: Option<Box<RawValue>>,
    pub error: Option<String>,
    pub error_kind: Option<FailureKind>,
    pub exit_code: i32,
    pub tool_calls_made: u64,
    pub tool_calls_failed: u64,
    pub duration_seconds: f64,
    pub cpu_seconds: f64,
    pub peak_memory_mb: u64,
    pub truncated: Option<Truncated>,
    pub artifacts: Vec<Artifact>,
    pub discarded: Vec<String>,
    pub isolation: &'static str,
    pub transport: Transport,
    pub trace_id: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Success,
    Error,
    Timeout,
    Interrupted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    Exception,
    Exit,
    Signal,
    Timeout,
    Memory,
    Limit,
    Interrupted,
    Internal,
}

/// How many bytes were left out of the middle of each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Truncated {
    pub output: u64,
    pub stderr: u64,
    pub value: u64,
}

#[derive(Debug, Serialize)]
pub struct Artifact {
    pub name: String,
    pub mime: &'static str,
    pub base64: String,
}
