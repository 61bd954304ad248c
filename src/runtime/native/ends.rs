//! The server's ends of one interpreter's control socket and standard streams.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use tokio::io::BufReader;
use tokio::net::unix::pipe;

use crate::runtime::pipe::{Pipe, output_pipe};
use crate::runtime::{Channels, Keeper};
use crate::sandbox::os::memory_file;
use crate::sandbox::os::wakeups;

pub struct Ends {
    pub orders: wakeups::Writer,
    pub reports: BufReader<pipe::Receiver>,
    pub stdout: Pipe,
    pub stderr: Pipe,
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
        let (stdout, stderr) = (Pipe::new(stdout), Pipe::new(stderr));
        Ok((Ends { orders, reports, stdout, stderr, stdin, has_stdin: false }, theirs))
    }

    pub(super) fn channels<'a>(&'a mut self, keeper: &'a dyn Keeper) -> Channels<'a> {
        let Ends { orders, reports, stdout, stderr, .. } = self;
        Channels { keeper, orders, reports, stdout, stderr }
    }

    pub(super) fn set_stdin(&mut self, content: &[u8]) -> io::Result<()> {
        if std::mem::replace(&mut self.has_stdin, !content.is_empty()) {
            self.stdin.set_len(0)?;
            self.stdin.rewind()?;
        }
        self.stdin.write_all_at(content, 0)
    }
}
