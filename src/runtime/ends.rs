//! The server's ends of one interpreter's control socket and standard streams.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;

use super::startup::output_pipe;
use crate::rpc::wakeups;
use crate::util::memory_file;

const MAX_LINE_BYTES: u64 = 32;

pub struct Ends {
    pub orders: wakeups::Writer,
    pub reports: BufReader<pipe::Receiver>,
    /// Not yet watched, so that a short run's output wakes nobody.
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    pub(super) stdin: File,
    pub(super) has_stdin: bool,
}

impl Ends {
    /// Also returns the interpreter's ends: the control socket, then the standard three.
    pub(super) fn new() -> io::Result<(Ends, [OwnedFd; 4])> {
        let (control, their_control) = std::os::unix::net::UnixStream::pair()?;
        let (reports, orders) = wakeups::split(control.into())?;
        let ((stdout, their_stdout), (stderr, their_stderr)) = (output_pipe()?, output_pipe()?);
        let stdin = memory_file("stdin", b"")?;
        let theirs = [their_control.into(), stdin.try_clone()?.into(), their_stdout, their_stderr];
        let reports = BufReader::with_capacity(1024, reports);
        Ok((Ends { orders, reports, stdout, stderr, stdin, has_stdin: false }, theirs))
    }

    pub(super) fn set_stdin(&mut self, content: &[u8]) -> io::Result<()> {
        if std::mem::replace(&mut self.has_stdin, !content.is_empty()) {
            self.stdin.set_len(0)?;
            self.stdin.rewind()?;
        }
        self.stdin.write_all_at(content, 0)
    }
}

/// One of the runner's short answers, without its line end.
pub(super) async fn read_line(reports: &mut BufReader<pipe::Receiver>) -> io::Result<String> {
    let mut line = String::new();
    reports.take(MAX_LINE_BYTES).read_line(&mut line).await?;
    if line.pop() == Some('\n') { Ok(line) } else { Err(io::Error::other("its interpreter has ended")) }
}
