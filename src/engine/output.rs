//! Takes a script's output to the result, and to wherever else it is wanted.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::fs::Mode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::sync::CancellationToken;

use crate::capture::Capture;
use crate::environment::Writer;
use crate::rpc::wakeups;
use crate::runtime::Enclosure;
use crate::util::StagedFile;
use crate::{Event, Events, Stream};

const CHUNK_BYTES: usize = 64 << 10;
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
    pub cell: &'a Enclosure,
    pub name: String,
    /// How much more the file may take.
    pub room: usize,
    pub file: Option<StagedFile>,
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
    pub async fn pump(&mut self, pipe: &OwnedFd, ended: &CancellationToken) -> io::Result<()> {
        let mut chunk = Vec::new();
        if self.events.is_some() || ended.run_until_cancelled(tokio::time::sleep(UNWATCHED)).await.is_some() {
            let mut watched = wakeups::reader(pipe.try_clone()?)?;
            chunk.reserve(CHUNK_BYTES);
            while ended
                .run_until_cancelled(watched.read_buf(&mut chunk))
                .await
                .is_some_and(|read| read.is_ok_and(|bytes| bytes > 0))
            {
                self.write(&chunk, ended).await?;
                chunk.clear();
            }
        }
        let left = rustix::io::ioctl_fionread(pipe)? as usize;
        chunk.reserve(left);
        if left > 0 && rustix::io::read(pipe, spare_capacity(&mut chunk)).is_ok() {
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

    pub fn finish(mut self) -> Kept {
        let (file, note) = self.overflow.and_then(Overflow::finish).unzip();
        let (text, omitted) = self.capture.text_noting(note.as_deref().unwrap_or_default());
        Kept { text: text.into_owned(), omitted, file }
    }
}

impl Overflow<'_> {
    fn write(&mut self, bytes: &[u8]) {
        let bytes = &bytes[..bytes.len().min(self.room)];
        let written = match &mut self.file {
            Some(staged) => staged.file.write_all(bytes),
            None if self.room == 0 => return,
            // Under another name for now, since the script may be reading the last one.
            None => (self.cell.private.try_clone())
                .and_then(|folder| StagedFile::new(folder, Mode::RUSR | Mode::WUSR, bytes))
                .map(|staged| self.file = Some(staged)),
        };
        self.room = if written.is_ok() { self.room - bytes.len() } else { 0 };
    }

    /// The file's path, and what to say of it in the output.
    fn finish(self) -> Option<(String, String)> {
        let bytes = self.file.as_ref()?.file.metadata().ok()?.len();
        self.file?.commit(self.name.as_ref()).ok()?;
        let path = self.cell.private_path.join(self.name).to_string_lossy().into_owned();
        let part = if self.room == 0 { format!("the first {bytes} bytes are") } else { "all of it is".into() };
        let note = format!("; {part} in {path}");
        Some((path, note))
    }
}
