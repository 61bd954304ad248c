//! A cell's HTTP proxy. It tunnels `CONNECT` and forwards plain requests, to where the gate lets it.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use url::Host;

use super::relay::{self, BUFFER_BYTES, connect, forward};
use super::{Gate, Obstacle};

const MAX_NAME_BYTES: usize = 255;
const CONNECT_PATIENCE: Duration = Duration::from_secs(30);
const REMEMBERED_REFUSALS: usize = 4;
const HOP_HEADERS: [&str; 6] = ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"];

type Reply = Response<Either<Incoming, Full<Bytes>>>;
/// The two ends of a `CONNECT`, which are joined once its answer has gone out.
type Tunnel = Mutex<Option<(OnUpgrade, TcpStream)>>;

#[derive(Default)]
pub struct Proxy {
    /// The latest run's.
    gate: Mutex<Option<Gate>>,
    refusals: Mutex<VecDeque<(Instant, String)>>,
}

impl Proxy {
    pub const MAX_CONNECTIONS: usize = 256;

    pub fn attach(&self, gate: Gate) {
        *self.gate.lock() = Some(gate);
    }

    /// The last few, for the clients that do not show why they were refused.
    pub fn refusals_since(&self, then: Instant) -> Vec<String> {
        self.refusals.lock().iter().filter(|(when, _)| *when >= then).map(|(_, why)| why.clone()).collect()
    }

    pub async fn converse(self: Arc<Self>, client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        let tunnel = Tunnel::default();
        let answer = |request| async {
            Ok::<_, Infallible>(self.answer(request, &tunnel).await.unwrap_or_else(|obstacle| self.explain(obstacle)))
        };
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder.max_buf_size(BUFFER_BYTES).preserve_header_case(true).auto_date_header(false);
        let _ =
            builder.serve_connection(TokioIo::new(client), hyper::service::service_fn(answer)).with_upgrades().await;
        if let Some((upgrade, server)) = tunnel.into_inner()
            && let Ok(client) = upgrade.await
        {
            relay::tunnel(client, server).await;
        }
    }

    async fn answer(&self, mut request: Request<Incoming>, tunnel: &Tunnel) -> Result<Reply, Obstacle> {
        let (host, port) = target_of(request.method(), request.uri())?;
        let gate = self.gate.lock().clone().ok_or_else(|| Obstacle::Refused("no script has started".into()))?;
        let failed = |cause: &dyn std::fmt::Display| {
            Obstacle::Failed(format!("toolcell could not reach {host}:{port}: {cause}"))
        };
        let reach = async { connect(gate.open(None, &host, port).await?).await.map_err(|error| failed(&error)) };
        let server = timeout(CONNECT_PATIENCE, reach).await.map_err(|_| failed(&"it does not answer"))??;
        if request.method() == Method::CONNECT {
            *tunnel.lock() = Some((hyper::upgrade::on(request), server));
            return Ok(Response::new(Either::Right(Full::default())));
        }
        // The checked one, since many sites can share an address.
        let checked = if port == 80 { host.to_string() } else { format!("{host}:{port}") };
        request.headers_mut().insert(header::HOST, HeaderValue::try_from(checked).map_err(|error| failed(&error))?);
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        remove_hop_headers(request.headers_mut());
        let mut response = forward(request, server).await.map_err(|error| failed(&error))?;
        remove_hop_headers(response.headers_mut());
        Ok(response.map(Either::Left))
    }

    fn explain(&self, obstacle: Obstacle) -> Reply {
        let (status, why) = match obstacle {
            Obstacle::Failed(why) => (StatusCode::BAD_GATEWAY, why),
            Obstacle::Refused(why) => {
                let mut refusals = self.refusals.lock();
                refusals.retain(|(_, earlier)| *earlier != why);
                refusals.truncate(REMEMBERED_REFUSALS - 1);
                refusals.push_front((Instant::now(), why.clone()));
                (StatusCode::FORBIDDEN, why)
            }
        };
        let mut reply = Response::new(Either::Right(Full::from(format!("{why}\n"))));
        *reply.status_mut() = status;
        reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        // Of a refused tunnel, Python shows only the status line.
        let _ = ReasonPhrase::try_from(why).map(|phrase| reply.extensions_mut().insert(phrase));
        reply
    }
}

/// Where a request to a proxy asks to go.
pub fn target_of(method: &Method, uri: &Uri) -> Result<(Host, u16), Obstacle> {
    let usual_port = match (method, uri.scheme_str()) {
        (&Method::CONNECT, None) => Some(None),
        (method, Some("http")) if method != Method::CONNECT => Some(Some(80)),
        _ => None,
    };
    let target = || {
        let host = uri.host().filter(|host| host.len() <= MAX_NAME_BYTES)?;
        Some((Host::parse(host).ok()?, uri.port_u16().or(usual_port?).filter(|_| usual_port.is_some())?))
    };
    target()
        .ok_or_else(|| Obstacle::Refused("toolcell's proxy takes CONNECT HOST:PORT, or a whole http:// address".into()))
}

fn remove_hop_headers(headers: &mut HeaderMap) {
    HOP_HEADERS.into_iter().for_each(|name| drop(headers.remove(name)));
}
