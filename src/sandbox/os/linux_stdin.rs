//! Passes toolcell's standard input on to a script.
//!
//! A script that held the terminal or a host's file itself could change its mode, or reopen it.
//! So it gets a copy or a relay, unless the input is a plain pipe.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::time::Duration;

use super::memory_file;

const PIPEFS_MAGIC: u64 = 0x5049_5045;
/// A larger file is relayed, so the script cannot seek in it.
const MAX_COPY_BYTES: u64 = 64 << 20;

/// What the script reads from. `None` if there is nothing to read.
pub fn stdin_for_script() -> io::Result<Option<File>> {
    let mut input = super::copy_of_stdin()?;
    let found = input.metadata()?;
    if found.file_type().is_char_device() && found.rdev() == rustix::fs::makedev(1, 3) {
        return Ok(None);
    } else if found.file_type().is_fifo() && rustix::fs::fstatfs(&input)?.f_type as u64 == PIPEFS_MAGIC {
        return Ok(Some(input));
    } else if found.is_file() && (1..=MAX_COPY_BYTES).contains(&found.len()) {
        // Without moving the offset, which a shell loop around toolcell may share.
        let start = input.stream_position()?;
        let mut content = vec![0; found.len().saturating_sub(start) as usize];
        if input.read_exact_at(&mut content, start).is_ok() {
            return Ok(Some(memory_file("stdin", &content)?));
        }
    }
    let (theirs, ours) = io::pipe()?;
    std::thread::spawn(move || relay(input, ours));
    Ok(Some(OwnedFd::from(theirs).into()))
}

fn relay(mut input: File, mut output: io::PipeWriter) -> io::Result<()> {
    let mut chunk = vec![0; 64 << 10];
    loop {
        // Reading a terminal from the background would stop toolcell, whether or not the script wants input.
        while input.is_terminal()
            && rustix::termios::tcgetpgrp(&input).is_ok_and(|group| group != rustix::process::getpgrp())
        {
            std::thread::sleep(Duration::from_millis(100));
        }
        match input.read(&mut chunk) {
            Ok(0) => return Ok(()),
            Ok(read) => output.write_all(&chunk[..read])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
