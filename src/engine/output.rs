//! Takes a script's output to the result, and to wherever else it is wanted.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::io::AsyncWriteExt;
use tokio_util::sync::CancellationToken;

use crate::capture::Capture;
use crate::environment::{Disk, Draft, Writer};
use crate::runtime::Output;
use crate::{Event, Events, Stream};

/// A run that ends sooner has its output read once, afterwards, and is spared waking the server.
const UNWATCHED: Duration = Duration::from_millis(1);
/// How long after a run's end a reader of events may still take to catch up.
const READER_PATIENCE: Duration = Duration::from_secs(30);

pub struct Streams {
    pub stdout: Writer,
    pub stderr: Writer,
}

/// Where a session keeps the whole of an output that is too long for the result.
pub struct Overflow<'a> {
    folder: &'a dyn Disk,
    name: String,
    /// How much more the file may take.
    room: usize,
    written: usize,
    file: Option<Box<dyn Draft>>,
}

pub struct Sink<'a> {
    pub stream: Stream,
    pub capture: Capture,
    /// In place of the capture.
    pub writer: Option<Writer>,
    pub events: Option<Events>,
    /// The start of a character whose rest has not come yet.
    pub unfinished: Vec<u8>,
    pub overflow: Option<Overflow<'a>>,
}

/// What is kept of one stream.
pub struct Kept {
    pub text: String,
    pub omitted: u64,
    pub file: Option<String>,
}

impl Sink<'_> {
    /// Copies a pipe until `ended`, and then what it still holds. It never waits for the pipe's end,
    /// which a process that was left behind could hold off. An error means that nobody reads the writer.
    pub async fn pump(&mut self, pipe: &mut dyn Output, ended: &CancellationToken) -> io::Result<()> {
        let mut chunk = Vec::new();
        if self.events.is_some() || ended.run_until_cancelled(tokio::time::sleep(UNWATCHED)).await.is_some() {
            while ended.run_until_cancelled(pipe.read(&mut chunk)).await == Some(true) {
                self.write(&chunk, ended).await?;
                chunk.clear();
            }
        }
        pipe.drain(&mut chunk);
        if !chunk.is_empty() {
            self.write(&chunk, ended).await?;
        }
        let rest = std::mem::take(&mut self.unfinished);
        self.tell(&rest, ended).await;
        Ok(())
    }

    async fn write(&mut self, bytes: &[u8], ended: &CancellationToken) -> io::Result<()> {
        if let Some(writer) = &mut self.writer {
            writer.write_all(bytes).await?;
            return writer.flush().await;
        }
        if let Some(overflow) = self.overflow.as_mut().filter(|_| bytes.len() > self.capture.room()) {
            if overflow.file.is_none() {
                overflow.write(&self.capture.kept());
            }
            overflow.write(bytes);
        }
        self.capture.push(bytes);
        if self.events.is_some() {
            let mut whole = [&std::mem::take(&mut self.unfinished), bytes].concat();
            let broken_end = whole.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
            self.unfinished = whole.split_off(whole.len() - broken_end);
            self.tell(&whole, ended).await;
        }
        Ok(())
    }

    async fn tell(&mut self, bytes: &[u8], ended: &CancellationToken) {
        let Some(events) = self.events.as_ref().filter(|_| !bytes.is_empty()) else { return };
        let event = Event::Output { stream: self.stream, text: String::from_utf8_lossy(bytes).into_owned() };
        let out_of_patience = async {
            ended.cancelled().await;
            tokio::time::sleep(READER_PATIENCE).await;
        };
        if tokio::select! { biased; sent = events.send(event) => sent.is_err(), () = out_of_patience => true } {
            self.events = None;
        }
    }

    pub async fn finish(mut self) -> Kept {
        let (file, note) = OptionFuture::from(self.overflow.map(Overflow::finish)).await.flatten().unzip();
        let (text, omitted) = self.capture.text_noting(note.as_deref().unwrap_or_default());
        Kept { text: text.into_owned(), omitted, file }
    }
}

impl<'a> Overflow<'a> {
    pub fn new(folder: &'a dyn Disk, name: String, room: usize) -> Self {
        Overflow { folder, name, room, written: 0, file: None }
    }

    fn write(&mut self, bytes: &[u8]) {
        let (bytes, name) = (&bytes[..bytes.len().min(self.room)], Path::new(&self.name));
        if self.file.is_none() && self.room > 0 {
            self.file = self.folder.put(name, name).ok();
        }
        match self.file.as_mut().map(|file| file.write_all(bytes)) {
            Some(Ok(())) => (self.room, self.written) = (self.room - bytes.len(), self.written + bytes.len()),
            _ => self.room = 0,
        }
    }

    /// The file's path, and what to say of it in the output.
    async fn finish(self) -> Option<(String, String)> {
        tokio::task::spawn_blocking(self.file?.commit()).await.ok()?.ok()?;
        let (path, bytes) = (format!("{}/{}", self.folder.root().display(), self.name), self.written);
        let part = if self.room == 0 { format!("the first {bytes} bytes are") } else { "all of it is".into() };
        let note = format!("; {part} in {path}");
        Some((path, note))
    }
}
