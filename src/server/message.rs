//! JSON-RPC 2.0 messages. It does no I/O.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::json;
use serde_json::value::RawValue;

use crate::broker::{Concern, Outcome};
use crate::rpc::codec::{self, to_line};
use crate::rpc::lines::Frame;
use crate::{Error, ErrorKind, Event};

/// Room for the envelope around a payload of the largest size.
pub const ENVELOPE_BYTES: usize = 4096;

pub const PARSE_ERROR: i32 = -32700;
pub const INVALID_REQUEST: i32 = -32600;
pub const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
const INTERNAL_ERROR: i32 = -32603;
const REFUSED: i32 = -32000;

#[derive(Debug)]
pub enum Incoming<'a> {
    /// Without an id it is a notification.
    Request {
        id: Option<&'a RawValue>,
        method: Cow<'a, str>,
        params: Option<&'a RawValue>,
    },
    /// The answer to a `tool.call` or a `tool.approve`.
    Response {
        id: u64,
        outcome: Outcome,
    },
    /// The line to send back.
    Invalid(Vec<u8>),
    Nothing,
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow, default, deserialize_with = "present")]
    id: Option<&'a RawValue>,
    #[serde(borrow)]
    method: Option<Cow<'a, str>>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
    #[serde(borrow, default, deserialize_with = "present")]
    result: Option<&'a RawValue>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
}

/// Tells `null` from a missing field.
fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

pub fn parse(frame: &Frame) -> Incoming<'_> {
    let line = frame.bytes().strip_prefix("\u{feff}".as_bytes()).unwrap_or(frame.bytes());
    let parsed = match frame {
        Frame::TooLong(_) => {
            Err((INVALID_REQUEST, "it is larger than the limit on a message (message_mb in the profile)".into()))
        }
        Frame::Line(_) if line.trim_ascii().is_empty() => return Incoming::Nothing,
        Frame::Line(_) if line.trim_ascii_start().starts_with(b"[") => {
            Err((INVALID_REQUEST, "send one message on each line, not a batch".into()))
        }
        Frame::Line(_) => serde_json::from_slice(line)
            .map_err(|error| (if error.is_data() { INVALID_REQUEST } else { PARSE_ERROR }, error.to_string())),
    };
    match parsed {
        Ok(Message { id, method: Some(method), params, .. }) => Incoming::Request { id, method, params },
        Ok(Message { id, result, error, .. }) => {
            let outcome =
                error.map(|error| Err(message_of(error))).or_else(|| result.map(|result| Ok(result.to_owned())));
            match (id.and_then(|id| id.get().parse().ok()), outcome) {
                (Some(id), Some(outcome)) => Incoming::Response { id, outcome },
                (None, Some(_)) => Incoming::Nothing,
                (_, None) => Incoming::Invalid(failure(
                    &id,
                    INVALID_REQUEST,
                    &Error::invalid("a message needs a method, a result or an error"),
                )),
            }
        }
        // Whoever waits for this message should hear why it is lost.
        Err((code, problem)) => {
            let head = &line[..line.len().min(crate::rpc::lines::HEAD_BYTES)];
            let place = |key: &str| memchr::memmem::find(head, key.as_bytes()).unwrap_or(usize::MAX);
            let is_response =
                place("\"result\"").min(place("\"error\"")) < place("\"method\"").min(place("\"params\""));
            // An id that follows the payload may be one inside it.
            let payload = ["\"result\"", "\"error\"", "\"params\""].map(place).into_iter().min();
            match codec::id_in(line).filter(|_| Some(place("\"id\"")) < payload) {
                Some(id) if is_response => {
                    Incoming::Response { id, outcome: Err(format!("the tool's result was refused: {problem}")) }
                }
                id => Incoming::Invalid(failure(
                    &id,
                    code,
                    &Error::invalid(format_args!("the message was refused: {problem}")),
                )),
            }
        }
    }
}

fn message_of(error: &RawValue) -> String {
    #[derive(Deserialize)]
    struct Standard {
        message: String,
    }
    let standard = serde_json::from_str(error.get()).map(|Standard { message }| message);
    standard.or_else(|_| serde_json::from_str(error.get())).unwrap_or_else(|_| error.get().into())
}

pub fn response(id: &RawValue, outcome: crate::Result<impl Serialize>) -> Vec<u8> {
    outcome.map_or_else(|error| failure(&id, code_of(&error), &error), |result| success(id, &result))
}

fn success(id: &RawValue, result: &impl Serialize) -> Vec<u8> {
    #[derive(Serialize)]
    struct Response<'a, T> {
        jsonrpc: &'static str,
        id: &'a RawValue,
        result: T,
    }
    to_line(&Response { jsonrpc: "2.0", id, result }, 512)
}

pub fn failure(id: &impl Serialize, code: i32, error: &Error) -> Vec<u8> {
    #[derive(Serialize)]
    struct Response<T> {
        jsonrpc: &'static str,
        id: T,
        error: serde_json::Value,
    }
    to_line(
        &Response {
            jsonrpc: "2.0",
            id,
            error: json!({"code": code, "message": error.message, "data": {"kind": error.kind}}),
        },
        0,
    )
}

fn code_of(error: &Error) -> i32 {
    match error.kind {
        ErrorKind::Invalid => INVALID_PARAMS,
        ErrorKind::Internal => INTERNAL_ERROR,
        _ => REFUSED,
    }
}

#[derive(Serialize)]
pub struct ToolCall<'a> {
    pub name: &'a str,
    /// The id of the request that has caused it.
    pub request: &'a RawValue,
    pub trace_id: &'a str,
    pub arguments: &'a RawValue,
    /// Why it needs approval.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub reasons: &'a [Concern],
}

pub fn request(id: u64, method: &'static str, params: ToolCall) -> Vec<u8> {
    #[derive(Serialize)]
    struct Request<'a> {
        jsonrpc: &'static str,
        id: u64,
        method: &'static str,
        params: ToolCall<'a>,
    }
    let bytes = params.arguments.get().len();
    to_line(&Request { jsonrpc: "2.0", id, method, params }, bytes)
}

pub fn event(request: &RawValue, event: &Event) -> Vec<u8> {
    #[derive(Serialize)]
    struct Notification<'a> {
        jsonrpc: &'static str,
        method: &'static str,
        params: Params<'a>,
    }
    #[derive(Serialize)]
    struct Params<'a> {
        request: &'a RawValue,
        #[serde(flatten)]
        event: &'a Event,
    }
    to_line(&Notification { jsonrpc: "2.0", method: "run.event", params: Params { request, event } }, 0)
}
