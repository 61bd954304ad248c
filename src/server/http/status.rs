//! What the server says of itself: its health, its figures and its API.

use axum::Extension;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};

use super::State;
use super::body::{Problem, ok};
use super::guard::{ADMIN, Client};
use super::runners::Dialect;
use crate::error::Context;
use crate::{Error, ErrorKind, Event, Result};

/// Whether the server takes requests.
#[utoipa::path(get, path = "/health", security(()), responses((status = OK, description = "It does", content_type = "application/json", body = String)))]
pub(super) async fn health(app: State) -> Result<Response> {
    if app.engine.queue.is_closed() { Err(Error::unavailable("the server is stopping")) } else { Ok(ok(&"ok")) }
}

/// Figures for Prometheus. Only for the server's own token.
#[utoipa::path(get, path = "/metrics", responses((status = OK, description = "The figures", content_type = "application/openmetrics-text", body = String)))]
pub(super) async fn metrics(app: State, Extension(client): Extension<Client>) -> Result<Response> {
    if &*client.party.user != ADMIN {
        return Err(Error::new(ErrorKind::Forbidden, "the metrics are only for the server's own token"));
    }
    let (mut registry, mut text) = (app.engine.metrics(), String::new());
    registry.register("http_responses", "Responses by route and status code", app.responses.clone());
    prometheus_client::encoding::text::encode(&mut text, &registry).context("write the metrics")?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response())
}

/// This document.
#[utoipa::path(get, path = "/openapi.json", responses((status = OK, description = "The document", body = Object)))]
pub(super) async fn openapi(app: State) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], app.openapi.clone()).into_response()
}

#[derive(OpenApi)]
#[openapi(components(schemas(Problem, Event)), security(("token" = [])))]
struct Document;

pub(super) fn document() -> utoipa::openapi::OpenApi {
    Document::openapi()
}

/// Adds what all routes have in common.
pub(super) fn finish(mut document: utoipa::openapi::OpenApi) -> Bytes {
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", token);
    for (path, item) in &mut document.paths.paths {
        let refusal = match Dialect::of(path) {
            Dialect::Own => ResponseBuilder::new()
                .description("The request was refused")
                .content("application/json", Content::new(Some(Ref::from_schema_name("Problem")))),
            _ => ResponseBuilder::new().description("The request was refused, in that runner's own form"),
        };
        let refusal = refusal.build();
        for operation in [&mut item.get, &mut item.post, &mut item.delete].into_iter().flatten() {
            operation.responses.responses.insert("default".into(), refusal.clone().into());
        }
    }
    crate::rpc::codec::to_line(&document, 0).into()
}
