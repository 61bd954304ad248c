//! A stream of bytes in each direction between the server and a far keeper. A sender waits for credit, so one that
//! is not read holds up no other.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::BytesMut;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::frames::Kind;
use super::line::Line;
use crate::runtime::Output;
use crate::util::BoxFuture;

const WINDOW_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 256 << 10;
/// Past the window, the far side sends only a process's last output, or a command's notes.
const MAX_UNREAD_BYTES: usize = 8 << 20;

pub(super) struct Flow {
    unread: BytesMut,
    /// Read, but not yet credited.
    owed: usize,
    has_ended: bool,
    reader: Option<Waker>,
    credit: usize,
    is_shut: bool,
    writer: Option<Waker>,
}

impl Flow {
    pub fn new(is_cut: bool) -> Self {
        let unread = BytesMut::new();
        Flow { unread, owed: 0, has_ended: is_cut, reader: None, credit: WINDOW_BYTES, is_shut: is_cut, writer: None }
    }

    pub fn receive(&mut self, kind: Kind, payload: &[u8]) -> Result<(), &'static str> {
        match (kind, payload.try_into()) {
            (Kind::Data, _) if self.unread.len() + payload.len() <= MAX_UNREAD_BYTES => {
                self.unread.extend_from_slice(payload)
            }
            (Kind::End, _) => self.has_ended = true,
            (Kind::Credit, Ok(bytes)) => {
                self.credit = WINDOW_BYTES.min(self.credit + u32::from_le_bytes(bytes) as usize)
            }
            (Kind::Shut, _) => self.is_shut = true,
            _ => return Err("it sent more than it had room for"),
        }
        let waiting = if matches!(kind, Kind::Data | Kind::End) { &mut self.reader } else { &mut self.writer };
        waiting.take().into_iter().for_each(Waker::wake);
        Ok(())
    }

    pub fn cut(&mut self) {
        let _ = (self.receive(Kind::End, &[]), self.receive(Kind::Shut, &[]));
    }
}

pub struct Reader {
    line: Arc<Line>,
    id: u32,
    flow: Arc<Mutex<Flow>>,
}

impl Reader {
    pub(super) fn new(line: Arc<Line>, id: u32, flow: Arc<Mutex<Flow>>) -> Self {
        Reader { line, id, flow }
    }

    /// Takes as many bytes as `choose` wants of those that have come. With none, it waits for more or for the end.
    fn poll_take(&self, context: &mut Context, choose: impl FnOnce(&[u8]) -> usize) -> Poll<BytesMut> {
        let mut flow = self.flow.lock();
        let length = choose(&flow.unread);
        if length == 0 && !flow.has_ended {
            flow.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        let taken = flow.unread.split_to(length);
        flow.owed += length;
        if flow.owed >= WINDOW_BYTES / 4 {
            let owed = std::mem::take(&mut flow.owed) as u32;
            drop(flow);
            self.line.send(Kind::Credit, self.id, &owed.to_le_bytes());
        }
        Poll::Ready(taken)
    }

    /// Empty at the end. Dropping the future loses nothing.
    pub async fn next_line(&self) -> BytesMut {
        let whole_line = |unread: &[u8]| memchr::memchr(b'\n', unread).map_or(0, |end| end + 1);
        std::future::poll_fn(|context| self.poll_take(context, whole_line)).await
    }

    /// What has come so far.
    pub fn take_all(&self) -> BytesMut {
        match self.poll_take(&mut Context::from_waker(Waker::noop()), <[u8]>::len) {
            Poll::Ready(bytes) => bytes,
            Poll::Pending => BytesMut::new(),
        }
    }

    pub fn has_news(&self) -> bool {
        let flow = self.flow.lock();
        flow.has_ended || !flow.unread.is_empty()
    }
}

impl AsyncRead for Reader {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        let taken = ready!(self.poll_take(context, |unread| unread.len().min(into.remaining())));
        into.put_slice(&taken);
        Poll::Ready(Ok(()))
    }
}

impl Output for Reader {
    fn read<'a>(&'a mut self, into: &'a mut Vec<u8>) -> BoxFuture<'a, bool> {
        Box::pin(async {
            let taken = std::future::poll_fn(|context| self.poll_take(context, <[u8]>::len)).await;
            into.extend_from_slice(&taken);
            !taken.is_empty()
        })
    }

    fn drain(&mut self, into: &mut Vec<u8>) -> bool {
        into.extend_from_slice(&self.take_all());
        !self.flow.lock().has_ended
    }
}

/// Dropping it ends what it has written.
pub struct Writer {
    line: Arc<Line>,
    id: u32,
    flow: Arc<Mutex<Flow>>,
}

impl Writer {
    pub(super) fn new(line: Arc<Line>, id: u32, flow: Arc<Mutex<Flow>>) -> Self {
        Writer { line, id, flow }
    }

    fn end(&self) {
        if !std::mem::replace(&mut self.flow.lock().is_shut, true) {
            self.line.send(Kind::End, self.id, &[]);
        }
    }
}

impl AsyncWrite for Writer {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut flow = self.flow.lock();
        if flow.is_shut {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        } else if flow.credit == 0 {
            flow.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        let length = bytes.len().min(flow.credit).min(CHUNK_BYTES);
        flow.credit -= length;
        drop(flow);
        self.line.send(Kind::Data, self.id, &bytes[..length]);
        Poll::Ready(Ok(length))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.end();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.end();
    }
}
