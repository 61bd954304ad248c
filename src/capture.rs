//! Keeps what fits of a cell's output, in constant memory.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::AsyncWrite;

/// Keeps the head and the tail of what is written to it.
pub struct Capture {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    half: usize,
    omitted: u64,
}

impl Capture {
    pub fn new(limit: usize) -> Self {
        Capture { head: Vec::new(), tail: VecDeque::new(), half: limit / 2, omitted: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        // Until something must go it stays in one piece, which need not be copied.
        if self.tail.is_empty() && self.omitted == 0 && bytes.len() <= self.room() {
            return self.head.extend_from_slice(bytes);
        }
        self.tail.extend(self.head.drain(self.half.min(self.head.len())..));
        let (for_head, rest) = bytes.split_at(bytes.len().min(self.half - self.head.len()));
        self.head.extend_from_slice(for_head);
        let excess = (self.tail.len() + rest.len()).saturating_sub(self.half);
        let from_tail = excess.min(self.tail.len());
        self.tail.drain(..from_tail);
        self.tail.extend(&rest[excess - from_tail..]);
        self.omitted += excess as u64;
    }

    /// The text, with a marker where bytes are missing, and how many those are.
    pub fn finish(mut self) -> (String, u64) {
        let (text, omitted) = self.text_noting("");
        (text.into_owned(), omitted)
    }

    /// How much more it can take without leaving anything out.
    pub fn room(&self) -> usize {
        2 * self.half - self.len()
    }

    pub fn kept(&self) -> Vec<u8> {
        self.head.iter().chain(&self.tail).copied().collect()
    }

    pub fn len(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    /// Lowers its limit to less than it holds.
    pub fn shrink(&mut self, limit: usize) {
        let wider = std::mem::replace(self, Capture::new(limit));
        let (older, newer) = wider.tail.as_slices();
        [&wider.head, older, newer].into_iter().for_each(|part| self.push(part));
        self.omitted += wider.omitted;
    }

    /// As `finish`. `note` ends the marker.
    pub fn text_noting(&mut self, note: &str) -> (Cow<'_, str>, u64) {
        if self.tail.is_empty() && self.omitted == 0 {
            // The second alone is slower.
            return (str::from_utf8(&self.head).map_or_else(|_| String::from_utf8_lossy(&self.head), Cow::from), 0);
        }
        let (mut head, mut tail, mut omitted) = (&self.head[..], &*self.tail.make_contiguous(), self.omitted);
        let mut marker = String::new();
        if omitted > 0 {
            // Cut between characters, not through one.
            let is_continuation = |byte: &&u8| **byte & 0xc0 == 0x80;
            let broken_start = tail.iter().take(3).take_while(is_continuation).count();
            let broken_end = head.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
            tail = &tail[broken_start..];
            head = &head[..head.len() - broken_end];
            omitted += (broken_start + broken_end) as u64;
            marker = format!("\n[… {omitted} bytes left out{note} …]\n");
        }
        let text = String::from_utf8([head, marker.as_bytes(), tail].concat());
        (text.unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()).into(), omitted)
    }
}

impl AsyncWrite for Capture {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.push(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Capture;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn keeps_whole_characters_and_counts_the_rest(text in "[a漢é😀]{0,40}", half in 4..40usize, step in 1..50usize) {
            let mut capture = Capture::new(2 * half);
            text.as_bytes().chunks(step).for_each(|chunk| capture.push(chunk));
            let (kept, omitted) = capture.finish();
            if text.len() <= 2 * half {
                prop_assert_eq!((kept, omitted), (text, 0));
            } else {
                let (head, tail) = kept.split_once(&format!("\n[… {omitted} bytes left out …]\n")).unwrap();
                prop_assert!(text.starts_with(head) && text.ends_with(tail));
                prop_assert!(head.len() + 3 >= half && tail.len() + 3 >= half);
                prop_assert_eq!(head.len() + omitted as usize + tail.len(), text.len());
            }
        }
    }
}
