//! `/mcp`.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use tokio_util::sync::CancellationToken;

use super::State;
use super::body::{self, Whole};
use super::guard::Client;
use crate::server::grants::Grants;
use crate::server::mcp::Handler;
use crate::tools::mcp::wire;
use crate::{Error, ErrorKind, Result};

/// Many hosts do not recover when the protocol's own session has ended.
const IDLE: Duration = Duration::from_secs(12 * 3600);

const MAX_SESSIONS: usize = 10_000;

pub struct Service {
    protocol: StreamableHttpService<Handler, LocalSessionManager>,
    sessions: Arc<LocalSessionManager>,
}

pub fn service(grants: Arc<Grants>, abort: CancellationToken, closing: CancellationToken) -> Service {
    // The guard has checked the Host and the Origin.
    let config = StreamableHttpServerConfig::default().disable_allowed_hosts().with_cancellation_token(closing);
    let config =
        config.with_max_request_body_bytes(body::limit(&grants.engine)).with_json_response(true).with_sse_retry(None);
    let identify = |context: &rmcp::service::RequestContext<_>| {
        let client = context.extensions.get::<Parts>()?.extensions.get::<Client>()?;
        Some((client.party.clone(), Some(client.trace_id())))
    };
    let (handler, mut sessions) = (Handler { grants, abort, identify }, LocalSessionManager::default());
    (sessions.session_config.keep_alive, sessions.session_config.sse_retry) = (Some(IDLE), None);
    let sessions = Arc::new(sessions);
    Service { protocol: StreamableHttpService::new(move || Ok(handler.clone()), sessions.clone(), config), sessions }
}

pub(super) async fn serve(app: State, request: Request) -> Result<Response> {
    let (parts, unread) = request.into_parts();
    let Whole(bytes) = Whole::from_request(Request::from_parts(parts.clone(), unread), &app).await?;
    let opens_one =
        || serde_json::from_slice::<serde_json::Value>(&bytes).is_ok_and(|sent| sent["method"] == "initialize");
    if app.mcp.sessions.sessions.read().await.len() >= MAX_SESSIONS && opens_one() {
        return Err(Error::new(ErrorKind::Busy, format_args!("{MAX_SESSIONS} MCP connections are open already")));
    }
    Ok(app
        .mcp
        .protocol
        .handle(Request::from_parts(parts, Body::from(wire::mend(&bytes).into_owned())))
        .await
        .into_response())
}
