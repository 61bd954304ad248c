//! SandboxFusion's API.

use std::collections::BTreeMap;

use axum::Extension;
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{Wish, is_our_fault, note};
use crate::engine::{Folder, Refusal, RunResult, Status};
use crate::server::api::{decode_base64, parse};
use crate::server::http::State;
use crate::server::http::body::{self, Whole};
use crate::server::http::guard::Client;
use crate::util::random_hex;
use crate::{Error, ErrorKind, Result};

const DEFAULT_TIMEOUT_SECONDS: f64 = 10.0;

#[derive(Deserialize, ToSchema)]
#[schema(as = FusionRequest)]
struct RunCode {
    code: String,
    #[schema(example = "python")]
    language: String,
    run_timeout: Option<f64>,
    #[serde(rename = "memory_limit_MB")]
    memory_limit_mb: Option<f64>,
    stdin: Option<String>,
    /// In base64.
    files: Option<BTreeMap<String, Option<String>>>,
    fetch_files: Option<Vec<String>>,
}

#[derive(Default, Serialize, ToSchema)]
#[schema(as = FusionResponse)]
struct Reply {
    status: &'static str,
    message: String,
    compile_result: Option<Stage>,
    run_result: Option<Stage>,
    executor_pod_name: Option<String>,
    files: BTreeMap<String, String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = FusionStage)]
struct Stage {
    status: &'static str,
    execution_time: f64,
    return_code: Option<i32>,
    stdout: String,
    stderr: String,
}

/// SandboxFusion's route, for Python.
#[utoipa::path(post, path = "/run_code", request_body = RunCode, responses((status = OK, description = "However the code ended", body = Reply)))]
pub(super) async fn run_code(app: State, Extension(client): Extension<Client>, Whole(body): Whole) -> Result<Response> {
    let RunCode { code, language, run_timeout, memory_limit_mb, stdin, files, fetch_files } = parse(&body)?;
    if language != "python" {
        return Err(Error::invalid("language: Input should be 'python'"));
    }
    let given = files.into_iter().flatten().filter_map(|(name, content)| Some((name, content?)));
    let wish = Wish {
        code,
        stdin,
        timeout_seconds: run_timeout.or(Some(DEFAULT_TIMEOUT_SECONDS)),
        memory_mb: memory_limit_mb.unwrap_or_default().ceil() as i64,
        files: given
            .map(|(name, text)| decode_base64(&name, &text).map(|bytes| (name, bytes)))
            .collect::<Result<_>>()?,
        fetch: fetch_files.unwrap_or_default(),
    };
    let mut request = wish.into_request(&app)?;
    if let Folder::New = request.folder {
        // It finds its files beside itself.
        let name = format!("script-{}.py", random_hex::<4>());
        request.files.push((name.clone(), request.script.source.clone()));
        request.script.path = Some(name.into());
    }
    let result = app.start(&client, request, Refusal::WhenClosed, false)?.result().await?;
    if is_our_fault(&result) {
        return Err(Error::internal(note(&result).unwrap_or_default()));
    }
    let is_timeout = result.status == Status::Timeout;
    let notes = note(&result)
        .filter(|_| !is_timeout)
        .into_iter()
        .chain(result.fetched.as_ref().err().map(|error| &*error.message));
    let noted: String = notes.map(|note| format!("toolcell: {note}\n")).collect();
    let RunResult { status, output, stderr, exit_code, duration_seconds, fetched, .. } = result;
    let stage = Stage {
        status: if is_timeout { "TimeLimitExceeded" } else { "Finished" },
        execution_time: duration_seconds,
        return_code: (!is_timeout).then_some(exit_code),
        stdout: output,
        stderr: stderr + &noted,
    };
    Ok(body::ok(&Reply {
        status: if status == Status::Success && fetched.is_ok() { "Success" } else { "Failed" },
        run_result: Some(stage),
        files: fetched
            .into_iter()
            .flatten()
            .map(|(name, bytes)| (name, data_encoding::BASE64.encode(&bytes)))
            .collect(),
        ..Reply::default()
    }))
}

/// SandboxFusion's check that the server is up.
#[utoipa::path(get, path = "/v1/ping", responses((status = OK, description = "It is", content_type = "application/json", body = String)))]
pub(super) async fn ping() -> Response {
    body::ok(&"pong")
}

pub(super) fn refuse(status: StatusCode, error: &Error) -> Response {
    let message = error.message.clone();
    match error.kind {
        ErrorKind::Internal => body::ok(&Reply { status: "SandboxError", message, ..Reply::default() }),
        _ if status == StatusCode::BAD_REQUEST => {
            let field = message.split_once(": ").map(|(field, _)| field).filter(|field| !field.contains(' '));
            let field = field.or_else(|| message.strip_prefix("missing field `")?.split('`').next());
            let place = Vec::from_iter(["body"].into_iter().chain(field));
            body::json(
                StatusCode::UNPROCESSABLE_ENTITY,
                &json!({"detail": [{"loc": place, "msg": message, "type": "value_error"}]}),
            )
        }
        _ => body::json(status, &json!({"detail": message})),
    }
}
