//! Splits a byte stream into lines of bounded length. It does no I/O.

use bytes::{Bytes, BytesMut};

/// How much is kept of a line that is too long: enough to find its id.
pub const HEAD_BYTES: usize = 256;
const READ_BYTES: usize = 16 << 10;
/// A line past this is read in larger steps, and its memory is not kept for the next one.
pub const LARGE_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    Line(Bytes),
    /// The start of a line that was over the limit.
    TooLong(Bytes),
}

impl Frame {
    pub fn bytes(&self) -> &Bytes {
        let (Frame::Line(bytes) | Frame::TooLong(bytes)) = self;
        bytes
    }
}

pub struct Lines {
    buffer: BytesMut,
    /// How much of the buffer is known to hold no line end.
    searched: usize,
    limit: usize,
    /// The head of the overlong line that is being passed over.
    skipping: Option<Bytes>,
}

impl Lines {
    pub fn new(limit: usize) -> Self {
        Lines { buffer: BytesMut::new(), searched: 0, limit, skipping: None }
    }

    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// Where to put more input, once `next_frame` has nothing.
    pub fn space(&mut self) -> impl bytes::BufMut + '_ {
        let step = if self.buffer.len() > LARGE_BYTES { 1 << 20 } else { READ_BYTES };
        if self.buffer.capacity() - self.buffer.len() < step / 4 {
            self.buffer.reserve(step);
        }
        bytes::BufMut::limit(&mut self.buffer, step)
    }

    /// Ends the input, so that a last line needs no line end.
    pub fn finish(&mut self) {
        if !self.buffer.is_empty() || self.skipping.is_some() {
            self.buffer.extend_from_slice(b"\n");
        }
    }

    pub fn next_frame(&mut self) -> Option<Frame> {
        let head = |line: &[u8], limit: usize| Bytes::copy_from_slice(&line[..limit.min(HEAD_BYTES)]);
        let Some(offset) = memchr::memchr(b'\n', &self.buffer[self.searched..]) else {
            if self.skipping.is_some() {
                self.buffer.clear();
            } else if self.buffer.len() > self.limit {
                self.skipping = Some(head(&std::mem::take(&mut self.buffer), self.limit));
            }
            self.searched = self.buffer.len();
            return None;
        };
        let length = std::mem::take(&mut self.searched) + offset;
        let line = self.buffer.split_to(length + 1).freeze().slice(..length);
        if length > LARGE_BYTES {
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        Some(match self.skipping.take() {
            Some(head) => Frame::TooLong(head),
            None if length > self.limit => Frame::TooLong(head(&line, self.limit)),
            None => Frame::Line(line),
        })
    }
}
