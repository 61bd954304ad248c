//! `POST /v1/batch`.

use std::collections::BTreeMap;

use axum::Extension;
use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::{FutureExt, StreamExt};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::State;
use super::body::{self, Whole};
use super::guard::Client;
use crate::engine::{Refusal, Request, RunResult, Script};
use crate::rpc::codec::to_line;
use crate::server::api::{Execute, FileContent, Reach, parse};
use crate::{Error, Result};

const MAX_RUNS: usize = 100_000;
/// How many of a batch's runs may be waiting, in progress or unread.
const WINDOW: usize = 64;

/// Either `requests`, or `code` and `inputs`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Batch {
    /// Each is as for `/v1/execute`, without the caller's tools or events.
    requests: Option<Vec<Execute>>,
    code: Option<String>,
    /// The standard input of each run of `code`.
    inputs: Option<Vec<String>>,
    timeout: Option<f64>,
    memory_mb: Option<u64>,
    files: Option<BTreeMap<String, FileContent>>,
    allow: Option<Vec<String>>,
}

/// One run's `result`, or its `error` if it could not start.
#[derive(Serialize, ToSchema)]
struct Line {
    /// Its place in the request, from 0.
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<RunResult>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
}

/// Run many scripts, or one with many inputs, each in a new cell.
///
/// Results come as they are ready: one on each line, or with `Accept: text/event-stream` as events.
#[utoipa::path(post, path = "/v1/batch", request_body = Batch, responses(
    (status = OK, description = "A line for each run", content((Line = "application/x-ndjson"), ("text/event-stream"))),
))]
pub(super) async fn batch(
    app: State,
    Extension(client): Extension<Client>,
    headers: HeaderMap,
    Whole(body): Whole,
) -> Result<Response> {
    let Batch { requests, code, inputs, timeout, memory_mb, files, allow } = parse(&body)?;
    if requests.as_ref().map_or(0, Vec::len).max(inputs.as_ref().map_or(0, Vec::len)) > MAX_RUNS {
        return Err(Error::invalid(format_args!("a batch may have at most {MAX_RUNS} runs")));
    }
    let has_shared_options = timeout.is_some() || memory_mb.is_some() || files.is_some() || allow.is_some();
    let shared = app.clone();
    let to_request = move |params: Execute| match params {
        Execute {
            tools: None,
            session: None,
            trace_id: None,
            stream: None | Some(false),
            approvals: None | Some(false),
            ..
        } => params.into_request(&shared.grants, None, Reach::Network),
        _ => Err(Error::invalid("a batch takes no tools, session, trace_id, stream or approvals for one run")),
    };
    let requests: Box<dyn Iterator<Item = Result<Request>> + Send> = match (requests, code, inputs) {
        (Some(requests), None, None) if !has_shared_options => Box::new(requests.into_iter().map(to_request)),
        (None, Some(code), Some(inputs)) => {
            let model = to_request(Execute { code, timeout, memory_mb, files, allow, ..Execute::default() })?;
            let Request { script, allowlist, files, .. } = model;
            Box::new(inputs.into_iter().map(move |stdin| {
                let plain = Request::new(Script { stdin: stdin.into(), ..script.clone() }, allowlist.clone());
                Ok(Request { timeout_seconds: timeout, memory_mb, files: files.clone(), ..plain })
            }))
        }
        _ => {
            return Err(Error::invalid(
                "a batch has either `requests`, each with its own timeout and so on, or `code` and `inputs`",
            ));
        }
    };
    // It lasts as long as the batch, so that a server that drains waits for all of it.
    let (admission, ended) = (app.ticket(&client, Refusal::WhenFull)?, app.abort.child_token());
    let until_sent = ended.clone().drop_guard();
    tokio::spawn(ended.cancelled_owned().map(|()| drop(admission)));
    let mut requests = requests.enumerate();
    let start_next = move || {
        let (index, request) = requests.next().filter(|_| !until_sent.token().is_cancelled())?;
        let job = request.and_then(|request| app.start(&client, request, Refusal::Never, false));
        Some(async move {
            match async { job?.result().await }.await {
                Ok(result) => Line { index, result: Some(result), error: None },
                Err(error) => Line { index, result: None, error: Some(error) },
            }
        })
    };
    let lines = futures_util::stream::iter(std::iter::from_fn(start_next)).buffer_unordered(WINDOW);
    Ok(match body::wants_events(&headers) {
        true => body::events(lines.map(|line| body::event("result", &line))),
        false => body::streamed("application/x-ndjson", lines.map(|line| to_line(&line, 512))),
    })
}
