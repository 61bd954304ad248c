//! `POST /v1/execute` and `/v1/call`, and the same in a session.

use std::sync::Arc;

use axum::Extension;
use axum::http::HeaderMap;
use axum::response::Response;
use utoipa::ToSchema;

use super::body::{self, Problem, Whole};
use super::guard::Client;
use super::pause::{Pause, Running, StartOr, Step};
use super::{App, State};
use crate::engine::{Called, Owner, Refusal, Request, RunResult};
use crate::server::api::{DirectCall, Execute, Reach};
use crate::server::job::{Job, Target};
use crate::{Error, Result};

#[derive(serde::Serialize, ToSchema)]
#[serde(untagged)]
#[expect(clippy::large_enum_variant, reason = "it is sent at once")]
pub enum Answer {
    Result(RunResult),
    Called(Called),
    Pause(Pause),
}

impl From<RunResult> for Answer {
    fn from(result: RunResult) -> Self {
        Answer::Result(result)
    }
}

impl From<Called> for Answer {
    fn from(called: Called) -> Self {
        Answer::Called(called)
    }
}

/// Run a script in a new cell, or continue one that has paused.
///
/// With `stream`, or `Accept: text/event-stream`, the answer is events. The last is `result`, `pause` or `error`.
#[utoipa::path(post, path = "/v1/execute", request_body = StartOr<Execute>, responses(
    (status = OK, description = "However the script ended", content((Answer = "application/json"), ("text/event-stream"))),
))]
pub(super) async fn execute(
    app: State,
    Extension(client): Extension<Client>,
    headers: HeaderMap,
    Whole(body): Whole,
) -> Result<Response> {
    run(app.0, client, None, &headers, body).await
}

/// Call one tool in a new cell, with no script, or continue a call that has paused for approval.
#[utoipa::path(post, path = "/v1/call", request_body = StartOr<DirectCall>, responses((status = OK, description = "Its result, or a pause", body = Answer)))]
pub(super) async fn call(app: State, Extension(client): Extension<Client>, Whole(body): Whole) -> Result<Response> {
    call_in(app.0, client, None, body).await
}

pub(super) async fn run(
    app: Arc<App>,
    client: Client,
    session: Option<&str>,
    headers: &HeaderMap,
    body: Vec<u8>,
) -> Result<Response> {
    let running = match StartOr::<Execute>::parse(&body)? {
        StartOr::Continue(continuation) => app.paused.resume(&client, continuation)?,
        StartOr::Start(params) => {
            let has_events = params.stream == Some(true) || body::wants_events(headers);
            submit(&app, &client, session, (params, has_events), |target, request| target.run(request, has_events))?
        }
    };
    drop(body);
    running.respond(app, client).await
}

pub(super) async fn call_in(app: Arc<App>, client: Client, session: Option<&str>, body: Vec<u8>) -> Result<Response> {
    let running = match StartOr::<DirectCall>::parse(&body)? {
        StartOr::Continue(continuation) => app.paused.resume(&client, continuation)?,
        StartOr::Start(direct) => {
            let (params, call) = direct.split();
            submit(&app, &client, session, (params, false), |target, request| target.call(request, call))?
        }
    };
    drop(body);
    running.respond(app, client).await
}

fn submit(
    app: &App,
    client: &Client,
    session: Option<&str>,
    (mut params, has_events): (Execute, bool),
    start: impl FnOnce(Target, Request) -> Job<Answer>,
) -> Result<Running> {
    if params.session.is_some() {
        return Err(Error::invalid("session: over HTTP, post to /v1/sessions/{id}/execute or /call"));
    }
    let owner = Owner::User(client.party.user.clone());
    let session = session.map(|id| app.engine.sessions.find(&owner, id)).transpose()?;
    let approves = params.approvals == Some(true);
    params.trace_id.get_or_insert_with(|| client.trace_id());
    let request = app.adopt(params.into_request(&app.grants, session.as_deref(), Reach::Network)?);
    let target = Target { session, ..app.target(client, Refusal::WhenFull)? };
    Running::start(app, request, (approves, has_events), |request| Ok(start(target, request)))
}

impl Running {
    async fn respond(self, app: Arc<App>, client: Client) -> Result<Response> {
        client.exchange.trace_id.lock().clone_from(&self.trace_id);
        if !self.has_events {
            return Ok(body::ok(&self.end(&app, &client).await?));
        }
        Ok(body::events(futures_util::stream::unfold(Some((self, app, client)), async |state| {
            let (running, app, client) = state?;
            Some(match running.step(&app, &client).await {
                Step::Event(event, running) => (body::event(event.name(), &event), Some((running, app, client))),
                Step::Done(Ok(Answer::Pause(pause))) => (body::event("pause", &pause), None),
                Step::Done(Ok(result)) => (body::event("result", &result), None),
                Step::Done(Err(error)) => (body::event("error", &Problem { error }), None),
            })
        })))
    }

    /// Passes over its events.
    pub(super) async fn end(mut self, app: &Arc<App>, client: &Client) -> Result<Answer> {
        loop {
            match self.step(app, client).await {
                Step::Event(_, running) => self = running,
                Step::Done(outcome) => return outcome,
            }
        }
    }
}
