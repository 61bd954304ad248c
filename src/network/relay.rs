//! Carries bytes between a cell and a host that the gate has opened.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub const BUFFER_BYTES: usize = 64 << 10;
/// How long one of a host's addresses is tried alone, before the next joins in.
const HEAD_START: Duration = Duration::from_millis(250);
/// How long a server may be silent once its client has said all. The client may have gone.
const LAST_PATIENCE: Duration = Duration::from_secs(30);

pub async fn connect(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let attempt = async |(place, address)| {
        if place > 0 {
            sleep(HEAD_START * place).await;
        }
        TcpStream::connect::<SocketAddr>(address).await
    };
    let (stream, _) = futures_util::future::select_ok((0..).zip(addresses).map(|one| Box::pin(attempt(one)))).await?;
    stream.set_nodelay(true).map(|()| stream)
}

pub async fn tunnel(client: Upgraded, server: TcpStream) {
    let ((from_client, mut to_client), (mut from_server, mut to_server)) =
        (tokio::io::split(TokioIo::new(client)), server.into_split());
    let (has_said_all, mut from_client) =
        (CancellationToken::new(), BufReader::with_capacity(BUFFER_BYTES, from_client));
    let send = async {
        let _ = tokio::io::copy_buf(&mut from_client, &mut to_server).await;
        let _ = to_server.shutdown().await;
        has_said_all.cancel();
    };
    let receive = async {
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let is_silent = async {
                has_said_all.cancelled().await;
                sleep(LAST_PATIENCE).await
            };
            let read = tokio::select! { biased; read = from_server.read(&mut buffer) => read.unwrap_or(0), () = is_silent => 0 };
            if read == 0 || to_client.write_all(&buffer[..read]).await.is_err() {
                break to_client.shutdown().await;
            }
        }
    };
    let _ = tokio::join!(send, receive);
}

pub async fn forward(request: Request<Incoming>, server: TcpStream) -> hyper::Result<Response<Incoming>> {
    let (reader, writer) = server.into_split();
    let mut builder = hyper::client::conn::http1::Builder::new();
    builder.allow_obsolete_multiline_headers_in_responses(true).allow_spaces_after_header_name_in_responses(true);
    let server = TokioIo::new(tokio::io::join(reader, Forgiving(writer)));
    let (mut sender, connection) = builder.preserve_header_case(true).handshake(server).await?;
    // It ends with the response's body.
    tokio::spawn(connection);
    sender.send_request(request).await
}

/// A server may refuse an upload and close. Its answer must still be read.
struct Forgiving(OwnedWriteHalf);

impl AsyncWrite for Forgiving {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes).map(|written| written.or(Ok(bytes.len())))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
