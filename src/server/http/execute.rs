//! `POST /v1/execute`, and a session's runs.

use std::sync::Arc;

use axum::Extension;
use axum::http::HeaderMap;
use axum::response::Response;
use utoipa::ToSchema;

use super::body::{self, Problem, Whole};
use super::guard::Client;
use super::pause::{Pause, Running, StartOr, Step};
use super::{App, State};
use crate::engine::{Owner, Refusal, RunResult};
use crate::server::api::{Execute, Reach};
use crate::server::job::Job;
use crate::{Error, Result};

#[derive(serde::Serialize, ToSchema)]
#[serde(untagged)]
#[expect(clippy::large_enum_variant, reason = "it is sent at once, and never stored")]
pub enum ResultOrPause {
    Result(RunResult),
    Pause(Pause),
}

/// Run a script in a new cell, or continue one that has paused.
///
/// With `stream`, or `Accept: text/event-stream`, the answer is events. The last is `result`, `pause` or `error`.
#[utoipa::path(post, path = "/v1/execute", request_body = StartOr<Execute>, responses(
    (status = OK, description = "However the script ended", content((ResultOrPause = "application/json"), ("text/event-stream"))),
))]
pub(super) async fn execute(
    app: State,
    Extension(client): Extension<Client>,
    headers: HeaderMap,
    Whole(body): Whole,
) -> Result<Response> {
    run(app.0, client, None, &headers, body).await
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
        StartOr::Start(Execute { session: Some(_), .. }) => {
            return Err(Error::invalid("session: over HTTP, post to /v1/sessions/{id}/execute"));
        }
        StartOr::Start(mut params) => {
            let owner = Owner::User(client.party.user.clone());
            let session = session.map(|id| app.engine.sessions.find(&owner, id)).transpose()?;
            let (approves, has_events) =
                (params.approvals == Some(true), params.stream == Some(true) || body::wants_events(headers));
            params.trace_id.get_or_insert_with(|| client.trace_id());
            let request = app.adopt(params.into_request(&app.grants, session.as_deref(), Reach::Network)?);
            let ticket = app.ticket(&client, Refusal::WhenFull)?;
            let start = |request| Ok(Job::start(app.engine.clone(), session, ticket, request, has_events));
            Running::start(&app, request, (approves, has_events), start)?
        }
    };
    drop(body);
    client.exchange.trace_id.lock().clone_from(&running.trace_id);
    if !running.has_events {
        return Ok(body::ok(&running.end(&app, &client).await?));
    }
    Ok(body::events(futures_util::stream::unfold(Some((running, app, client)), async |state| {
        let (running, app, client) = state?;
        Some(match running.step(&app, &client).await {
            Step::Event(event, running) => (body::event(event.name(), &event), Some((running, app, client))),
            Step::Pause(pause) => (body::event("pause", &pause), None),
            Step::Done(Ok(result)) => (body::event("result", &result), None),
            Step::Done(Err(error)) => (body::event("error", &Problem { error }), None),
        })
    })))
}

impl Running {
    /// Passes over its events.
    pub(super) async fn end(mut self, app: &Arc<App>, client: &Client) -> Result<ResultOrPause> {
        loop {
            match self.step(app, client).await {
                Step::Event(_, running) => self = running,
                Step::Pause(pause) => return Ok(ResultOrPause::Pause(pause)),
                Step::Done(outcome) => return outcome.map(ResultOrPause::Result),
            }
        }
    }
}
