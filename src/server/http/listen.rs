//! Accepts connections, and drains.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::App;
use super::guard::{self, Access};
use super::pace::{InFlight, Pace, Paced};
use crate::engine::Engine;
use crate::error::Context;
use crate::server::connection::next_number;
use crate::{Error, Result};

const BACKLOG: u32 = 8192;
const ACCEPT_RETRY: Duration = Duration::from_millis(20);
const MAX_HEADER_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 1024;
/// How long the last responses get to leave.
const CLOSING_PATIENCE: Duration = Duration::from_secs(5);

pub fn tls(certificates: &Path, key: &Path) -> Result<TlsAcceptor> {
    let subject = format!("--tls-cert {}", certificates.display());
    let chain: Vec<_> = CertificateDer::pem_file_iter(certificates).and_then(Iterator::collect).blame(&subject)?;
    if chain.is_empty() {
        return Err(Error::invalid(format_args!("{subject}: it holds no certificate in PEM form")));
    }
    let key = PrivateKeyDer::from_pem_file(key).blame(format_args!("--tls-key {}", key.display()))?;
    let builder = ServerConfig::builder_with_provider(Arc::new(crate::util::tls_provider()));
    let builder = builder.with_safe_default_protocol_versions().context("set TLS up")?;
    let mut config = builder.with_no_client_auth().with_single_cert(chain, key).blame(&subject)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

pub struct Server {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    patience: Duration,
}

impl Server {
    /// Clients that connect from now on are answered once `serve` is called.
    pub fn bind(address: SocketAddr, tls: Option<TlsAcceptor>, patience: Duration) -> Result<Server> {
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            // Accepted sockets inherit these.
            socket.set_reuseaddr(true)?;
            socket.set_nodelay(true)?;
            socket.set_keepalive(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        Ok(Server { listener: listen().blame(format_args!("cannot listen on {address}"))?, tls, patience })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        self.listener.local_addr().context("find the server's address")
    }

    /// Serves until `drain`. Then it refuses new work, and finishes the rest, or at `abort` cancels that.
    pub async fn serve(
        self,
        engine: Arc<Engine>,
        access: Access,
        drain: impl Future<Output = ()>,
        abort: impl Future<Output = ()>,
    ) {
        let (app, router) = App::new(engine, access, self.patience);
        let finish = async {
            drain.await;
            // It still listens, for the results that paused runs wait for.
            tokio::select! { () = app.engine.queue.drain() => {}, () = abort => {} }
            app.abort.cancel();
            app.engine.queue.drain().await;
            app.paused.collected().await;
        };
        tokio::select! { () = finish => {}, never = self.accept(&app, router) => match never {} }
        drop(self);
        app.closing.cancel();
        app.connections.close();
        let _ = timeout(CLOSING_PATIENCE, app.connections.wait()).await;
    }

    async fn accept(&self, app: &Arc<App>, router: Router) -> Infallible {
        // The other descriptors are for cells.
        let places = Arc::new(Semaphore::new(crate::sandbox::os::raise_open_files() / 2));
        loop {
            let place = places.clone().acquire_owned().await.expect("it is never closed");
            let Ok((stream, _)) = self.listener.accept().await else {
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            let pace = Pace::new();
            let stream = Paced::new(stream, pace.clone(), place);
            let (shared, router, tls) = (app.clone(), router.clone(), self.tls.clone());
            app.connections.spawn(async move {
                match tls {
                    None => converse(stream, pace, shared, router).await,
                    Some(tls) => {
                        if let Ok(Ok(stream)) = timeout(shared.patience, Box::pin(tls.accept(stream))).await {
                            converse(Box::new(stream), pace, shared, router).await;
                        }
                    }
                }
            });
        }
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    pace: Pace,
    app: Arc<App>,
    router: Router,
) {
    let number = next_number();
    let answer = |request: hyper::Request<hyper::body::Incoming>| {
        let (app, router, in_flight) = (app.clone(), router.clone(), InFlight::new(pace.clone()));
        async move {
            let (response, exchange) = guard::handle(&app, router, number, request.map(axum::body::Body::new)).await;
            Ok::<_, Infallible>(response.map(|body| in_flight.answered(body, exchange)))
        }
    };
    let mut builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(MAX_HEADER_BYTES);
    builder.http2().max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEADER_BYTES as u32);
    let mut connection =
        pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), hyper::service::service_fn(answer)));
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = app.closing.cancelled() => {}
        () = pace.dawdles(app.patience) => {}
    }
    connection.as_mut().graceful_shutdown();
    // An HTTP/2 client may still be reading a large response.
    tokio::select! { _ = connection => {}, () = pace.dawdles(app.patience / 4) => {} }
}
