//! A guest's standard streams.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use wasmtime_wasi::cli::{IsTerminal, StdinStream, StdoutStream};
use wasmtime_wasi::p2::{InputStream, OutputStream, Pollable, StreamError, StreamResult};

use crate::runtime::Output;
use crate::util::BoxFuture;

const ROOM_BYTES: usize = 256 << 10;

/// Like a pipe, from the guest to the server.
#[derive(Clone, Default)]
pub struct Outlet(Arc<Buffer>);

#[derive(Default)]
struct Buffer {
    bytes: Mutex<Vec<u8>>,
    filled: Notify,
    emptied: Notify,
}

impl Output for Outlet {
    fn read<'a>(&'a mut self, into: &'a mut Vec<u8>) -> BoxFuture<'a, bool> {
        Box::pin(async {
            while self.0.bytes.lock().is_empty() {
                self.0.filled.notified().await;
            }
            self.drain(into)
        })
    }

    fn drain(&mut self, into: &mut Vec<u8>) -> bool {
        into.append(&mut self.0.bytes.lock());
        self.0.emptied.notify_waiters();
        true
    }
}

#[async_trait]
impl Pollable for Outlet {
    async fn ready(&mut self) {
        loop {
            let emptied = self.0.emptied.notified();
            if self.0.bytes.lock().len() < ROOM_BYTES {
                return;
            }
            emptied.await;
        }
    }
}

impl OutputStream for Outlet {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        let mut held = self.0.bytes.lock();
        if held.len() + bytes.len() > 2 * ROOM_BYTES {
            return Err(StreamError::trap("it wrote more than it was given room for"));
        }
        held.extend_from_slice(&bytes);
        self.0.filled.notify_one();
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(ROOM_BYTES.saturating_sub(self.0.bytes.lock().len()))
    }
}

impl IsTerminal for Outlet {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Outlet {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    /// Only a later WASI than the guest's asks for it.
    fn async_stream(&self) -> Box<dyn AsyncWrite + Send + Sync> {
        Box::new(tokio::io::sink())
    }
}

/// It reads no more than the guest asks for, and on another thread, so that a run can end while it waits.
pub struct Inlet {
    file: Arc<File>,
    wanted: usize,
    reading: Option<JoinHandle<Vec<u8>>>,
    arrived: Option<Bytes>,
}

impl Inlet {
    pub fn new(file: Arc<File>) -> Self {
        Inlet { file, wanted: 8192, reading: None, arrived: None }
    }
}

#[async_trait]
impl Pollable for Inlet {
    async fn ready(&mut self) {
        if self.arrived.is_none() {
            let (file, mut chunk) = (self.file.clone(), vec![0; self.wanted]);
            let read = move || {
                let length = (&*file).read(&mut chunk).unwrap_or(0);
                chunk.truncate(length);
                chunk
            };
            let chunk = self.reading.get_or_insert_with(|| tokio::task::spawn_blocking(read)).await;
            (self.arrived, self.reading) = (Some(chunk.unwrap_or_default().into()), None);
        }
    }
}

#[async_trait]
impl InputStream for Inlet {
    fn read(&mut self, size: usize) -> StreamResult<Bytes> {
        let Some(mut arrived) = self.arrived.take_if(|_| size > 0) else { return Ok(Bytes::new()) };
        let taken = arrived.split_to(size.min(arrived.len()));
        self.arrived = Some(arrived).filter(|rest| !rest.is_empty());
        if taken.is_empty() { Err(StreamError::Closed) } else { Ok(taken) }
    }

    async fn blocking_read(&mut self, size: usize) -> StreamResult<Bytes> {
        self.wanted = size.clamp(1, ROOM_BYTES);
        self.ready().await;
        self.read(size)
    }
}

impl IsTerminal for Inlet {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdinStream for Inlet {
    fn p2_stream(&self) -> Box<dyn InputStream> {
        Box::new(Inlet::new(self.file.clone()))
    }

    /// Only a later WASI than the guest's asks for it.
    fn async_stream(&self) -> Box<dyn AsyncRead + Send + Sync> {
        Box::new(tokio::io::empty())
    }
}
