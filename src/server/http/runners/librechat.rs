//! LibreChat's API for programmatic tool calling.

use std::fmt::Write;
use std::sync::Arc;

use axum::Extension;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::Wish;
use crate::broker::is_schema;
use crate::engine::{Refusal, Request, RunResult};
use crate::error::Context;
use crate::server::http::body::{self, Whole};
use crate::server::http::execute::Answer;
use crate::server::http::guard::Client;
use crate::server::http::pause::{Pause, Running, StartOr};
use crate::server::http::{App, State};
use crate::stub::{ToolSpec, any_object, is_keyword, python_string};
use crate::{Error, Result};

#[derive(Deserialize, ToSchema)]
#[schema(as = LibreChatRequest)]
struct Start {
    code: String,
    #[serde(default)]
    tools: Vec<Tool>,
    /// In milliseconds.
    timeout: Option<f64>,
    /// They name files in LibreChat's own store, so there must be none.
    files: Option<Vec<Value>>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = LibreChatTool)]
struct Tool {
    name: String,
    description: Option<String>,
    /// A JSON Schema.
    parameters: Option<Value>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[schema(as = LibreChatResponse)]
enum Reply {
    Pause(Pause),
    End {
        /// `completed` or `error`.
        status: &'static str,
        stdout: String,
        stderr: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
}

/// LibreChat's route: run code that awaits the caller's tools, or continue it with their results.
#[utoipa::path(post, path = "/exec/programmatic", request_body = StartOr<Start>, responses((status = OK, description = "A pause, or the end", body = Reply)))]
pub(super) async fn programmatic(
    app: State,
    Extension(client): Extension<Client>,
    Whole(body): Whole,
) -> Result<Response> {
    let running = match StartOr::<Start>::parse(&body)? {
        StartOr::Continue(continuation) => app.paused.resume(&client, continuation)?,
        StartOr::Start(start) => {
            let request = Request { trace_id: client.trace_id(), ..start.into_request(&app)? };
            Running::start(&app, request, (false, false), |request| {
                Ok(app.target(&client, Refusal::WhenClosed)?.run(app.adopt(request), false))
            })?
        }
    };
    client.exchange.trace_id.lock().clone_from(&running.trace_id);
    Ok(body::ok(&match running.end(&app, &client).await? {
        Answer::Called(_) => return Err(Error::invalid("this continuation_token was a direct call's")),
        Answer::Pause(pause) => Reply::Pause(pause),
        Answer::Result(RunResult { output, stderr, error, .. }) => {
            // Its client shows the model both.
            let error = error.map(|error| {
                if stderr.contains(&error) { error.lines().last().unwrap_or_default().into() } else { error }
            });
            Reply::End { status: if error.is_some() { "error" } else { "completed" }, stdout: output, stderr, error }
        }
    }))
}

impl Start {
    fn into_request(self, app: &App) -> Result<Request> {
        let Start { code, tools, timeout, files } = self;
        if files.is_some_and(|files| !files.is_empty()) {
            return Err(Error::invalid("files: toolcell cannot reach the files that LibreChat has stored"));
        }
        let describe = |Tool { name, description, parameters }| ToolSpec {
            name,
            description: description.unwrap_or_default(),
            // LibreChat checks the arguments too, and one schema that is unsound must not stop every run.
            input_schema: parameters.filter(is_schema).unwrap_or_else(any_object),
            ..ToolSpec::default()
        };
        let specs = serde_json::value::to_raw_value(&Vec::from_iter(tools.into_iter().map(describe))).blame("tools")?;
        let allowlist = app.grants.allowlist(Some(&specs), None, None)?;
        // Its prompt tells the model to use both without importing them.
        let modules = ["asyncio", "json"].into_iter().filter(|module| code.contains(module));
        let mut prelude: String = modules.map(|module| format!("import {module}\n")).collect();
        for (name, function) in allowlist.names().zip(&allowlist.stub.functions) {
            let (name, function) = (python_string(&python_name(name)), python_string(function));
            let _ = writeln!(
                prelude,
                "__builtins__.globals()[{name}] = __builtins__.vars(__import__('hermes_tools'))[{function}].aio"
            );
        }
        let wish = Wish { code, timeout_seconds: timeout.map(|milliseconds| milliseconds / 1000.0), ..Wish::default() };
        let mut request = Request { allowlist, ..wish.into_request(app)? };
        (request.script.prelude, request.script.refuses_await) = (prelude, false);
        // Its limit is on the script's own time.
        request.spared = Some(Arc::default());
        Ok(request)
    }
}

/// The name under which LibreChat's model expects a tool.
fn python_name(name: &str) -> String {
    let joined = name.chars().map(|letter| if letter == '-' || letter.is_whitespace() { '_' } else { letter });
    let name: String = joined.filter(|letter| letter.is_ascii_alphanumeric() || *letter == '_').collect();
    let start = if name.starts_with(|first: char| first.is_ascii_digit()) { "_" } else { "" };
    format!("{start}{name}{}", if is_keyword(&name) { "_tool" } else { "" })
}
