//! dify-sandbox's API.

use axum::Extension;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Wish, is_our_fault, note};
use crate::engine::{FailureKind, Refusal, Request};
use crate::server::api::parse;
use crate::server::http::State;
use crate::server::http::body::{self, Whole};
use crate::server::http::guard::Client;
use crate::{Error, ErrorKind, Result};

/// Its clients give up after 60 s, and should hear of a timeout before then.
const TIMEOUT_SECONDS: f64 = 50.0;

/// `preload` is ignored. So is `enable_network`, which Dify always sets: the profile decides.
#[derive(Deserialize, ToSchema)]
#[schema(as = DifyRequest)]
struct Run {
    #[schema(example = "python3")]
    language: String,
    code: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = DifyResponse)]
struct Reply {
    code: i32,
    message: String,
    data: Option<Data>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = DifyData)]
struct Data {
    stdout: String,
    stderr: String,
    /// Empty unless the code failed.
    error: String,
    exit_code: i32,
}

/// dify-sandbox's route, for Python.
#[utoipa::path(post, path = "/v1/sandbox/run", request_body = Run, responses((status = OK, description = "However the code ended", body = Reply)))]
pub(super) async fn run(app: State, Extension(client): Extension<Client>, Whole(body): Whole) -> Result<Response> {
    let Run { language, code } = parse(&body)?;
    if language != "python3" {
        return Err(Error::invalid("unsupported language"));
    } else if code.is_empty() {
        return Err(Error::invalid("code is required"));
    }
    let wish = Wish { code, timeout_seconds: Some(TIMEOUT_SECONDS), ..Wish::default() };
    let request = Request { output_is_message: true, ..wish.into_request(&app)? };
    let result = app.start(&client, request, Refusal::WhenClosed, false)?.result().await?;
    if is_our_fault(&result) {
        return Err(Error::internal(note(&result).unwrap_or_default()));
    }
    let is_cut = result.truncated.as_ref().is_some_and(|truncated| truncated.output > 0);
    let (exit_code, note) = match result.error_kind {
        Some(FailureKind::Timeout) => (-1, Some("timeout")),
        Some(FailureKind::Exception) => (255, None),
        None if is_cut => (-1, Some("the output is larger than message_mb in the profile allows")),
        _ => (result.exit_code.max(-1), note(&result)),
    };
    let note = note.map(|note| format!("error: {note}\n")).unwrap_or_default();
    let error = (exit_code != 0).then(|| format!("process exited with code {exit_code}\n{note}{}", result.stderr));
    let data = Data { stdout: result.output, stderr: result.stderr, error: error.unwrap_or_default(), exit_code };
    Ok(body::ok(&Reply { code: 0, message: "success".into(), data: Some(data) }))
}

pub(super) fn refuse(status: StatusCode, error: &Error) -> Response {
    let reply = Reply { code: -i32::from(status.as_u16()), message: error.message.clone(), data: None };
    match error.kind {
        ErrorKind::Unauthorized => status.into_response(),
        ErrorKind::Internal => body::ok(&reply),
        _ => body::json(status, &reply),
    }
}
