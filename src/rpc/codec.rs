//! The messages between a script and the broker, one line of JSON each. It does no I/O.
//!
//! ```text
//! → {"id": 7, "tool": "get_order", "arguments": {"order_id": "A-1"}}
//! ← {"id": 7, "result": {"total": 12}}
//! ← {"id": 7, "error": {"denied": true, "reason": "budget", "message": "…"}}
//! ```

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Call<'a> {
    pub id: u64,
    #[serde(borrow)]
    pub tool: Cow<'a, str>,
    #[serde(borrow)]
    pub arguments: &'a RawValue,
}

#[derive(Clone, Debug, Serialize)]
pub struct CallError {
    /// The call reached no provider.
    pub denied: bool,
    pub reason: Reason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Malformed,
    Size,
    NotAllowed,
    Budget,
    Arguments,
    NotApproved,
    /// No approval would let it through.
    Blocked,
    /// The run is over.
    Ended,
    Failed,
}

pub fn decode(line: &[u8]) -> serde_json::Result<Call<'_>> {
    serde_json::from_slice(line)
}

/// The numeric id near the start of a message that cannot be parsed, so that its sender hears why.
pub fn id_in(head: &[u8]) -> Option<u64> {
    const KEY: &[u8] = b"\"id\"";
    let head = &head[..head.len().min(super::lines::HEAD_BYTES)];
    let value =
        head[memchr::memmem::find(head, KEY)? + KEY.len()..].trim_ascii_start().strip_prefix(b":")?.trim_ascii_start();
    str::from_utf8(&value[..value.iter().position(|byte| !byte.is_ascii_digit())?]).ok()?.parse().ok()
}

pub fn encode(id: Option<u64>, outcome: Result<&RawValue, &CallError>) -> Vec<u8> {
    #[derive(Serialize)]
    struct Reply<'a> {
        id: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        result: Option<&'a RawValue>,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<&'a CallError>,
    }
    to_line(&Reply { id, result: outcome.ok(), error: outcome.err() }, outcome.map_or(0, |result| result.get().len()))
}

/// A message as one line. Raw JSON in it may have line ends, but only between its tokens.
pub fn to_line(message: &impl Serialize, expected_bytes: usize) -> Vec<u8> {
    let mut line = Vec::with_capacity(expected_bytes + 128);
    serde_json::to_writer(&mut line, message).expect("messages have only string keys");
    let mut searched = 0;
    while let Some(offset) = memchr::memchr2(b'\n', b'\r', &line[searched..]) {
        searched += offset;
        line[searched] = b' ';
    }
    line.push(b'\n');
    line
}
