//! Other code runners' APIs, for their own clients.
//!
//! Their requests wait for as long as their clients do, and what they ask for is clamped to the
//! server's limits, since those clients can neither try again nor ask for less.

mod dify;
mod fusion;
mod librechat;
mod piston;

use std::sync::Arc;

use axum::response::Response;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::App;
use crate::engine::{FailureKind, Folder, Request, RunResult, Script};
use crate::sandbox::Limits;
use crate::server::api;
use crate::tools::files::transfer::Files;
use crate::{Error, Result};

const SHORTEST_TIMEOUT_SECONDS: f64 = 0.001;

pub(super) fn routes() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::new()
        .routes(routes!(fusion::run_code))
        .routes(routes!(fusion::ping))
        .routes(routes!(dify::run))
        .routes(routes!(piston::execute))
        .routes(routes!(piston::runtimes))
        .routes(routes!(librechat::programmatic))
}

/// Whose API a path belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    Own,
    Fusion,
    Dify,
    Piston,
    LibreChat,
}

impl Dialect {
    pub fn of(path: &str) -> Self {
        match path {
            "/run_code" | "/v1/ping" => Dialect::Fusion,
            "/v1/sandbox/run" => Dialect::Dify,
            "/exec/programmatic" => Dialect::LibreChat,
            _ if path.starts_with("/api/v2/") => Dialect::Piston,
            _ => Dialect::Own,
        }
    }

    /// Gives an error the form that this API's clients read.
    pub fn reword(self, response: Response) -> Response {
        let Some(error) = response.extensions().get::<Error>() else { return response };
        let reworded = match self {
            Dialect::Own | Dialect::LibreChat => return response,
            Dialect::Fusion => fusion::refuse(response.status(), error),
            Dialect::Dify => dify::refuse(response.status(), error),
            Dialect::Piston => piston::refuse(response.status(), error),
        };
        let (mut parts, _) = response.into_parts();
        parts.status = reworded.status();
        parts.headers.remove(axum::http::header::CONTENT_LENGTH);
        Response::from_parts(parts, reworded.into_body())
    }
}

/// What such a request asks for.
#[derive(Default)]
struct Wish {
    code: String,
    stdin: Option<String>,
    timeout_seconds: Option<f64>,
    /// None, unless it is above 0.
    memory_mb: i64,
    files: Files,
    fetch: Vec<String>,
}

impl Wish {
    fn into_request(self, app: &App) -> Result<Request> {
        let Wish { code, stdin, timeout_seconds, memory_mb, files, fetch } = self;
        let (ceiling, script) =
            (app.engine.limits(), Script { wants_value: false, refuses_await: true, ..api::script(code, stdin) });
        let memory_mb = u64::try_from(memory_mb).ok().filter(|asked| *asked > 0);
        Ok(Request {
            timeout_seconds: timeout_seconds
                .map(|asked| asked.max(SHORTEST_TIMEOUT_SECONDS).min(ceiling.timeout_seconds)),
            memory_mb: memory_mb.map(|asked| asked.clamp(Limits::LEAST_MEMORY_MB, ceiling.memory_mb)),
            // Requests that run at once use the same names.
            folder: if files.is_empty() && fetch.is_empty() { Folder::Usual } else { Folder::New },
            files,
            fetch,
            ..Request::new(script, app.grants.allowlist(None, None, None)?)
        })
    }
}

/// What toolcell has to say of a run's end that the script's own stderr does not.
fn note(result: &RunResult) -> Option<&str> {
    let is_the_scripts = matches!(result.error_kind?, FailureKind::Exception | FailureKind::Exit);
    result.error.as_deref()?.lines().next().filter(|_| !is_the_scripts)
}

/// Whether the server failed the run, as opposed to the script.
fn is_our_fault(result: &RunResult) -> bool {
    matches!(result.error_kind, Some(FailureKind::Internal | FailureKind::Interrupted))
}
