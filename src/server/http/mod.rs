//! The HTTP server.

mod batch;
mod body;
mod execute;
pub mod guard;
mod listen;
mod mcp;
mod pace;
mod pause;
pub mod runners;
mod sessions;
mod status;
mod websocket;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::MatchedPath;
use axum::response::Response;
use bytes::Bytes;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::guard::{Access, Client};
pub use self::listen::{Server, tls};
use self::pause::Paused;
use super::grants::Grants;
use super::job::{Job, Target};
use crate::engine::{Engine, Refusal, Request, Ticket};
use crate::{Error, ErrorKind, Result};

/// How many bodies of the largest size the server holds at once. Later large ones are not read until there is room.
const LARGEST_BODIES: usize = 16;

struct App {
    engine: Arc<Engine>,
    grants: Arc<Grants>,
    mcp: mcp::Service,
    access: Access,
    /// How long a client may keep the server waiting.
    patience: Duration,
    paused: Paused,
    /// In KiB.
    body_room: Arc<Semaphore>,
    responses: Family<[(&'static str, String); 2], Counter>,
    openapi: Bytes,
    /// Cancels every run.
    abort: CancellationToken,
    /// Ends every connection, once it has sent what it has.
    closing: CancellationToken,
    connections: TaskTracker,
}

type State = axum::extract::State<Arc<App>>;

impl App {
    fn new(engine: Arc<Engine>, access: Access, patience: Duration) -> (Arc<App>, Router) {
        let (router, document) = OpenApiRouter::with_openapi(status::document())
            .routes(routes!(status::health))
            .routes(routes!(status::metrics))
            .routes(routes!(status::openapi))
            .routes(routes!(execute::execute))
            .routes(routes!(execute::call))
            .routes(routes!(batch::batch))
            .routes(routes!(sessions::open))
            .routes(routes!(sessions::close))
            .routes(routes!(sessions::execute))
            .routes(routes!(sessions::call))
            .routes(routes!(sessions::events))
            .routes(routes!(sessions::fork))
            .routes(routes!(sessions::reset))
            .routes(routes!(sessions::narrow))
            .routes(routes!(websocket::upgrade))
            .route("/mcp", axum::routing::any(mcp::serve))
            .merge(runners::routes())
            .split_for_parts();
        let (grants, abort, closing) =
            (Arc::new(Grants::new(engine.clone())), CancellationToken::new(), CancellationToken::new());
        let app = Arc::new(App {
            mcp: mcp::service(grants.clone(), abort.clone(), closing.clone()),
            grants,
            access,
            patience,
            paused: Paused::default(),
            body_room: Arc::new(Semaphore::new(LARGEST_BODIES * (body::limit(&engine) >> 10))),
            responses: Family::default(),
            openapi: status::finish(document),
            abort,
            closing,
            connections: TaskTracker::new(),
            engine,
        });
        // For the log, which must not have the path itself.
        let note_route = async |route: MatchedPath, mut response: Response| {
            response.extensions_mut().insert(route);
            response
        };
        let router = router
            .route_layer(axum::middleware::map_response(note_route))
            .fallback(async || Error::new(ErrorKind::NotFound, "there is no such route; /openapi.json lists them"))
            .method_not_allowed_fallback(async || {
                (axum::http::StatusCode::METHOD_NOT_ALLOWED, Error::invalid("this route does not take this method"))
            })
            .with_state(app.clone());
        (app, router)
    }

    fn ticket(&self, client: &Client, refusal: Refusal) -> Result<Ticket> {
        self.engine.queue.join(client.party.clone(), refusal)
    }

    /// Ties a run to the server, which can then cancel it.
    fn adopt(&self, request: Request) -> Request {
        Request { cancel: self.abort.child_token(), ..request }
    }

    /// Starts a run in a new cell, under its client's trace id.
    fn start(&self, client: &Client, request: Request, refusal: Refusal, has_events: bool) -> Result<Job> {
        let request = Request { trace_id: client.trace_id(), ..self.adopt(request) };
        Ok(self.target(client, refusal)?.run(request, has_events))
    }

    /// Outside any session.
    fn target(&self, client: &Client, refusal: Refusal) -> Result<Target> {
        Ok(Target { engine: self.engine.clone(), session: None, ticket: self.ticket(client, refusal)? })
    }
}
