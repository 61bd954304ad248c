//! What every request passes before it reaches a route: Host, Origin, token, size. It also logs each.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::Router;
use axum::extract::{MatchedPath, Request};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Version, header};
use axum::response::{IntoResponse, Response};
use hyper::body::Body as _;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::OwnedSemaphorePermit;
use tower::ServiceExt;

use super::App;
use super::runners::Dialect;
use crate::engine::{Party, new_trace_id};
use crate::error::Context;
use crate::server::api::checked_trace_id;
use crate::util::shorten;
use crate::{Error, ErrorKind, Result};

/// The user whose token is the server's own.
pub const ADMIN: &str = "admin";
/// The status that is logged for a request whose client did not wait.
const HUNG_UP: u16 = 499;

/// Who may come in.
pub struct Access {
    /// Names and tokens.
    pub users: Vec<(Arc<str>, String)>,
    pub is_on_loopback: bool,
    /// The names that clients may reach it by, besides `localhost` and addresses. `*` is any.
    pub names: Vec<String>,
    /// The origins whose pages may call it, besides its own.
    pub origins: Vec<String>,
}

/// Whose request it is.
#[derive(Clone)]
pub(super) struct Client {
    pub party: Party,
    pub named_its_trace: bool,
    pub exchange: Arc<Exchange>,
}

/// What is learnt of a request while it is served.
pub(super) struct Exchange {
    /// Its body may name another than its headers do, or continue a run that has one.
    pub trace_id: Mutex<String>,
    /// Set once its body has been read, to what that takes of the server's room for large ones.
    pub room: OnceLock<Option<OwnedSemaphorePermit>>,
}

impl Client {
    pub fn trace_id(&self) -> String {
        self.exchange.trace_id.lock().clone()
    }
}

impl Access {
    /// A page whose name has been made to lead here still sends that name.
    pub fn check_host(&self, host: &str) -> Result<()> {
        let authority = host.parse::<Authority>().ok().filter(|_| !host.contains('@'));
        let name = authority.as_ref().map_or("", Authority::host);
        let is_known =
            |known: &str| known == "*" || known.eq_ignore_ascii_case(name) || known.eq_ignore_ascii_case(host);
        let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
        if address.is_ok_and(|address| address.to_canonical().is_loopback() || !self.is_on_loopback)
            || is_known("localhost")
            || self.names.iter().any(|known| is_known(known))
        {
            return Ok(());
        }
        let problem =
            format!("the server does not answer to the Host {:?}; name it with --server-name", shorten(host, 256));
        Err(Error::new(ErrorKind::Forbidden, problem))
    }

    pub fn check_origin(&self, origin: &str, host: &str) -> Result<()> {
        let is_own = ["http://", "https://"].iter().any(|scheme| origin.strip_prefix(scheme) == Some(host));
        if is_own || self.origins.iter().any(|known| known == "*" || known.eq_ignore_ascii_case(origin)) {
            return Ok(());
        }
        let problem =
            format!("pages of {:?} may not call the server; name them with --allow-origin", shorten(origin, 256));
        Err(Error::new(ErrorKind::Forbidden, problem))
    }

    fn user_of(&self, offered: &[u8]) -> Option<Arc<str>> {
        self.users.iter().find(|(_, token)| offered.ct_eq(token.as_bytes()).into()).map(|(name, _)| name.clone())
    }
}

/// The trace id that a W3C `traceparent` header holds, if it is valid.
pub fn trace_id_in(traceparent: &str) -> Option<&str> {
    let is_hex =
        |text: &str, digits| text.len() == digits && text.bytes().all(|byte| b"0123456789abcdef".contains(&byte));
    let is_id = |text: &str, digits| is_hex(text, digits) && text.bytes().any(|byte| byte != b'0');
    let [version, trace, parent, flags, ref more @ ..] = traceparent.split('-').collect::<Vec<_>>()[..] else {
        return None;
    };
    let is_version = is_hex(version, 2) && version != "ff" && (version != "00" || more.is_empty());
    (is_version && is_id(trace, 32) && is_id(parent, 16) && is_hex(flags, 2)).then_some(trace)
}

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

/// A request's line in the log. It is written when dropped, so that one whose client hangs up has one too.
struct Entry<'a> {
    app: &'a App,
    client: Client,
    method: Method,
    started: Instant,
    route: Option<MatchedPath>,
    status: u16,
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        let (route, status) = (self.route.as_ref().map_or("none", MatchedPath::as_str), self.status);
        self.app.responses.get_or_create(&[("route", route.into()), ("code", status.to_string())]).inc();
        if route != "/health" {
            let (trace_id, user) = (self.client.trace_id(), &*self.client.party.user);
            let (method, seconds) = (shorten(self.method.as_str(), 16), self.started.elapsed().as_secs_f64());
            tracing::info!(target: "toolcell::http", trace_id, user, method, route, status, seconds);
        }
    }
}

/// Also returns what is to be held until the response has been sent.
pub(super) async fn handle(
    app: &App,
    router: Router,
    connection: u64,
    mut request: Request,
) -> (Response, Arc<Exchange>) {
    let (started, method, headers) = (Instant::now(), request.method().clone(), request.headers());
    let parent = text(headers, "traceparent").and_then(trace_id_in).map(str::to_owned);
    let named = headers.get("x-trace-id").map(|id| checked_trace_id(id.as_bytes())).transpose();
    let given = named.clone().ok().flatten().or_else(|| parent.clone());
    let named_its_trace = given.is_some();
    let exchange = Arc::new(Exchange { trace_id: given.unwrap_or_else(new_trace_id).into(), room: OnceLock::new() });
    let client =
        Client { party: Party { user: Arc::default(), connection }, named_its_trace, exchange: exchange.clone() };
    let mut entry = Entry { app, client, method, started, route: None, status: HUNG_UP };
    let has_body_in_the_way = request.version() < Version::HTTP_2 && !request.body().is_end_stream();
    let path_token = shorten_path(&mut request);
    let (dialect, mut origin) = (Dialect::of(request.uri().path()), None);

    let admit = async {
        let headers = request.headers();
        let host = request.uri().authority().map(Authority::as_str).or(text(headers, header::HOST));
        // No browser leaves it out.
        host.map(|host| app.access.check_host(host)).transpose()?;
        if let Some(page) = text(headers, header::ORIGIN) {
            app.access.check_origin(page, host.unwrap_or_default())?;
            origin = headers.get(header::ORIGIN).cloned();
            if entry.method == Method::OPTIONS {
                return Ok(preflight());
            }
        }
        if request.uri().path() != "/health" {
            entry.client.party.user = identify(&app.access, headers, dialect, path_token)?;
        }
        named.blame("X-Trace-ID")?;
        request.extensions_mut().insert(entry.client.clone());
        Result::Ok(router.oneshot(request).await.into_response())
    };
    let mut response = dialect.reword(admit.await.unwrap_or_else(Error::into_response));

    if has_body_in_the_way && exchange.room.get().is_none() {
        // The connection may end, and a client that was not told would send its next request into that.
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    add_headers(response.headers_mut(), &entry.client.trace_id(), parent, origin);
    (entry.route, entry.status) = (response.extensions_mut().remove(), response.status().as_u16());
    (response, exchange)
}

/// Takes a token and a final slash out of the path of another runner's route, and returns that token.
fn shorten_path(request: &mut Request) -> Option<String> {
    let path = request.uri().path();
    let (token, rest) = match path.strip_prefix("/t/").and_then(|rest| Some(rest.split_at(rest.find('/')?))) {
        Some((token, rest)) => (Some(token.to_owned()), rest),
        None => (None, path),
    };
    let rest = rest.strip_suffix('/').unwrap_or(rest);
    if rest == path || Dialect::of(rest) == Dialect::Own && rest != "/health" {
        return None;
    }
    let mut parts = request.uri().clone().into_parts();
    parts.path_and_query = Some(rest.parse().ok()?);
    *request.uri_mut() = parts.try_into().ok()?;
    token
}

fn identify(access: &Access, headers: &HeaderMap, dialect: Dialect, path_token: Option<String>) -> Result<Arc<str>> {
    let authorization = text(headers, header::AUTHORIZATION);
    let bearer = authorization
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let in_path = path_token.map(|token| percent_encoding::percent_decode_str(&token).decode_utf8_lossy().into_owned());
    let theirs =
        [in_path.as_deref(), authorization, text(headers, "x-api-key")].into_iter().filter(|_| dialect != Dialect::Own);
    let mut offered = theirs.chain([bearer.map(|(_, token)| token.trim_start())]).flatten();
    offered.find_map(|token| access.user_of(token.as_bytes())).ok_or_else(|| {
        Error::new(ErrorKind::Unauthorized, "the token is missing or wrong; send it as `Authorization: Bearer TOKEN`")
    })
}

fn preflight() -> Response {
    let headers = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"),
        (header::ACCESS_CONTROL_ALLOW_HEADERS, "authorization, *"),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    (StatusCode::NO_CONTENT, headers).into_response()
}

fn add_headers(headers: &mut HeaderMap, trace_id: &str, parent: Option<String>, origin: Option<HeaderValue>) {
    let traceparent = |trace: &str| format!("00-{trace}-{:016x}-01", fastrand::u64(1..));
    let made = Some(traceparent(parent.as_deref().unwrap_or(trace_id))).filter(|made| trace_id_in(made).is_some());
    let made = made.unwrap_or_else(|| traceparent(&new_trace_id()));
    for (name, value) in [("x-trace-id", trace_id), ("traceparent", &made)] {
        headers.insert(name, HeaderValue::from_str(value).expect("a trace id is printable"));
    }
    if let Some(origin) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
            HeaderValue::from_static("mcp-session-id, retry-after, x-trace-id"),
        );
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(is_on_loopback: bool) -> Access {
        Access { users: Vec::new(), is_on_loopback, names: vec!["Sandbox".into()], origins: vec!["app://desk".into()] }
    }

    #[test]
    fn answers_only_to_its_own_names() {
        for host in ["localhost", "LOCALHOST:80", "127.0.0.1:8123", "[::1]:8123", "sandbox:8194"] {
            assert!(access(true).check_host(host).is_ok(), "{host}");
        }
        for host in
            ["", "a.test", "localhost.a.test", "127.0.0.1.a.test", "a.test@localhost", "localhost a", "192.0.2.1"]
        {
            assert!(access(true).check_host(host).is_err(), "{host}");
            assert_eq!(access(false).check_host(host).is_ok(), host == "192.0.2.1", "{host}");
        }
    }

    #[test]
    fn serves_only_its_own_pages_and_the_named_ones() {
        let is_served = |origin| access(true).check_origin(origin, "localhost:8123").is_ok();
        assert!(["http://localhost:8123", "app://desk"].into_iter().all(is_served));
        assert!(
            !["null", "http://localhost:3000", "http://localhost:8123.a.test", "app://desk2"]
                .into_iter()
                .any(is_served)
        );
    }

    #[test]
    fn reads_a_traceparent() {
        let id = "1234567890abcdef1234567890abcdef";
        assert_eq!(trace_id_in(&format!("00-{id}-00000000000000ab-01")), Some(id));
        assert_eq!(trace_id_in(&format!("01-{id}-00000000000000ab-01-more")), Some(id));
        for rest in ["0000000000000000-01", "00000000000000AB-01", "00000000000000ab-01-more", "ab-01"] {
            assert_eq!(trace_id_in(&format!("00-{id}-{rest}")), None, "{rest}");
        }
    }
}
