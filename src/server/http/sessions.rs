//! `/v1/sessions`.

use std::sync::Arc;

use axum::Extension;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::HeaderMap;
use axum::http::request::Parts;
use axum::response::Response;
use serde::Deserialize;
use serde_json::json;
use utoipa::{IntoParams, ToSchema};

use super::body::{self, Problem, Whole, ok};
use super::execute::Answer;
use super::guard::Client;
use super::pause::StartOr;
use super::{App, State};
use crate::engine::{Owner, Refusal, Session};
use crate::error::Context;
use crate::server::api::{Closed, DirectCall, Execute, Heard, Listen, Open, Opened, Reach, parse};
use crate::server::job::Progress;
use crate::{Error, Result};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct Named {
    /// The session's.
    id: String,
}

impl FromRequestParts<Arc<App>> for Named {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        Path::from_request_parts(parts, app)
            .await
            .map(|Path(named)| named)
            .map_err(|error: PathRejection| Error::invalid(error))
    }
}

impl Named {
    fn find(&self, app: &App, client: &Client) -> Result<Arc<Session>> {
        app.engine.sessions.find(&Owner::User(client.party.user.clone()), &self.id)
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Narrow {
    /// The tools to keep.
    allow: Vec<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Since {
    /// Only the events with a higher `number`.
    after: Option<u64>,
    /// The seconds to wait for the first.
    #[param(minimum = 0)]
    wait: Option<f64>,
}

/// Work on a session is finished even if its client hangs up. A session that nobody hears of is closed.
async fn see_through(work: impl Future<Output = Result<Arc<Session>>> + Send + 'static) -> Result<Response> {
    let (sender, made) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        if let Err(Ok(unwanted)) = sender.send(work.await) {
            unwanted.close().await;
        }
    });
    Ok(ok(&Opened { id: made.await.context("make the session")??.id.clone() }))
}

/// Open a session, whose variables last from one run to the next.
#[utoipa::path(post, path = "/v1/sessions", request_body = Option<Open>, responses((status = OK, description = "It is open", body = Opened)))]
pub(super) async fn open(app: State, Extension(client): Extension<Client>, Whole(body): Whole) -> Result<Response> {
    let owner = Owner::User(client.party.user.clone());
    let options = parse::<Open>(&body)?.into_options(&app.grants, owner, Reach::Network)?;
    let ticket = app.ticket(&client, Refusal::WhenFull)?;
    see_through(async move { app.engine.open_session(ticket, options).await }).await
}

/// Run a script in a session, once its earlier ones have ended. Otherwise as `/v1/execute`.
#[utoipa::path(post, path = "/v1/sessions/{id}/execute", operation_id = "execute_in_session", params(Named), request_body = StartOr<Execute>, responses(
    (status = OK, description = "However the script ended", content((Answer = "application/json"), ("text/event-stream"))),
))]
pub(super) async fn execute(
    app: State,
    named: Named,
    Extension(client): Extension<Client>,
    headers: HeaderMap,
    Whole(body): Whole,
) -> Result<Response> {
    super::execute::run(app.0, client, Some(&named.id), &headers, body).await
}

/// Call one tool in a session, with no script. It does not wait for the session's runs. Otherwise as `/v1/call`.
#[utoipa::path(post, path = "/v1/sessions/{id}/call", operation_id = "call_in_session", params(Named), request_body = StartOr<DirectCall>, responses(
    (status = OK, description = "Its result, or a pause", body = Answer),
))]
pub(super) async fn call(
    app: State,
    named: Named,
    Extension(client): Extension<Client>,
    Whole(body): Whole,
) -> Result<Response> {
    super::execute::call_in(app.0, client, Some(&named.id), body).await
}

/// Get the events of a session's background processes.
///
/// With `Accept: text/event-stream` they are sent as they come, until the session ends.
#[utoipa::path(get, path = "/v1/sessions/{id}/events", params(Named, Since), responses(
    (status = OK, description = "In order", content((Heard = "application/json"), ("text/event-stream"))),
))]
pub(super) async fn events(
    app: State,
    named: Named,
    Extension(client): Extension<Client>,
    headers: HeaderMap,
    since: std::result::Result<Query<Since>, QueryRejection>,
) -> Result<Response> {
    let (Since { after, wait }, stream) = (since.map_err(Error::invalid)?.0, body::wants_events(&headers));
    let resumed = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
    let session = named.find(&app, &client)?;
    let job = Listen { after: resumed.or(after), wait, stream }.start(session, app.closing.child_token())?;
    if !stream {
        return Ok(ok(&job.result().await?));
    }
    Ok(body::events(futures_util::stream::unfold(Some(job), async |job| {
        let mut job = job?;
        match job.next().await {
            Progress::Event(event) => {
                let id = format!("id: {}\n", event.notice()?.number);
                Some(([id.into_bytes(), body::event(event.name(), &event)].concat(), Some(job)))
            }
            Progress::Done(outcome) => Some((body::event("error", &Problem { error: outcome.err()? }), None)),
        }
    })))
}

/// Make a second session with the same variables, files, limits and grant.
#[utoipa::path(post, path = "/v1/sessions/{id}/fork", params(Named), responses((status = OK, description = "The fork", body = Opened)))]
pub(super) async fn fork(app: State, named: Named, Extension(client): Extension<Client>, _: Whole) -> Result<Response> {
    let (session, ticket) = (named.find(&app, &client)?, app.ticket(&client, Refusal::WhenFull)?);
    see_through(async move { session.fork(ticket).await }).await
}

/// Clear a session's variables. Its files stay.
#[utoipa::path(post, path = "/v1/sessions/{id}/reset", params(Named), responses((status = OK, description = "Done", body = Object)))]
pub(super) async fn reset(
    app: State,
    named: Named,
    Extension(client): Extension<Client>,
    _: Whole,
) -> Result<Response> {
    let (session, ticket) = (named.find(&app, &client)?, app.ticket(&client, Refusal::WhenFull)?);
    tokio::spawn(async move { session.reset(ticket).await }).await.context("reset the session")??;
    Ok(ok(&json!({})))
}

/// Take tools away from a session and its forks, from their very next call.
#[utoipa::path(post, path = "/v1/sessions/{id}/narrow", params(Named), request_body = Narrow, responses((status = OK, description = "Done", body = Object)))]
pub(super) async fn narrow(
    app: State,
    named: Named,
    Extension(client): Extension<Client>,
    Whole(body): Whole,
) -> Result<Response> {
    named.find(&app, &client)?.narrow(&parse::<Narrow>(&body)?.allow)?;
    Ok(ok(&json!({})))
}

/// Close a session, and cancel its runs.
#[utoipa::path(delete, path = "/v1/sessions/{id}", params(Named), responses((status = OK, description = "It is closed", body = Closed)))]
pub(super) async fn close(app: State, named: Named, Extension(client): Extension<Client>) -> Result<Response> {
    let session = named.find(&app, &client)?;
    Ok(ok(&Closed {
        discarded: tokio::spawn(async move { session.close().await }).await.context("close the session")?,
    }))
}
