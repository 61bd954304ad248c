//! A run's result, the same through every door. `docs/reference.md` describes each field.

use serde::Serialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::Engine;
use super::verdict::Verdict;
use crate::Result;
use crate::rpc::Transport;
use crate::tools::files::transfer::Files;

#[derive(Debug, Serialize, ToSchema)]
pub struct RunResult {
    pub status: Status,
    pub output: String,
    pub stderr: String,
    #[schema(value_type = Value)]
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
    /// Only in a session.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variables: Option<Variables>,
    /// The files that the request asked for.
    #[serde(skip)]
    pub fetched: Result<Files>,
}

impl RunResult {
    pub(super) fn new(engine: &Engine, Verdict { status, failure, exit_code }: Verdict, trace_id: String) -> Self {
        let (error_kind, error) = failure.unzip();
        RunResult {
            status,
            output: String::new(),
            stderr: String::new(),
            value: None,
            error,
            error_kind,
            exit_code,
            tool_calls_made: 0,
            tool_calls_failed: 0,
            duration_seconds: 0.0,
            cpu_seconds: 0.0,
            peak_memory_mb: 0,
            truncated: None,
            artifacts: Vec::new(),
            discarded: Vec::new(),
            isolation: engine.facts.isolation,
            transport: engine.facts.transport,
            trace_id,
            variables: None,
            fetched: Ok(Vec::new()),
        }
    }
}

/// What became of a session's variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Variables {
    /// They are as the script left them.
    Kept,
    /// They are as they were before the run.
    Restored,
    /// The session has ended.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Success,
    Error,
    Timeout,
    Interrupted,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Status::Success => "success",
            Status::Error => "error",
            Status::Timeout => "timeout",
            Status::Interrupted => "interrupted",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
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
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, ToSchema)]
pub struct Truncated {
    pub output: u64,
    pub stderr: u64,
    pub value: u64,
    /// In a session, where its next script can read the rest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr_file: Option<String>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Artifact {
    pub name: String,
    pub mime: &'static str,
    pub base64: String,
}
