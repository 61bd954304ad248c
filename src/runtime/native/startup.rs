//! What starting a template and starting a cell have in common.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use tokio::io::AsyncReadExt;

use crate::error::Context;
use crate::rpc::wakeups;
use crate::{Error, Result};

const START_PATIENCE: Duration = Duration::from_secs(300);

/// A pipe: the server's end, and the end for a cell to write to.
pub(super) fn output_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (ours, theirs) = io::pipe()?;
    rustix::io::ioctl_fionbio(&ours, true)?;
    Ok((ours.into(), theirs.into()))
}

/// Waits for an interpreter to be ready. If it is not, what it wrote to `output` is the error.
pub(super) async fn last_words(output: &OwnedFd, is_ready: impl Future<Output = bool>) -> Result<()> {
    const KEPT_BYTES: usize = 4096;
    let mut output = output.try_clone().and_then(wakeups::reader).context("watch the interpreter")?;
    let mut said = Vec::new();
    let mut hear = async || {
        while output.read_buf(&mut said).await.is_ok_and(|read| read > 0) {
            said.drain(..said.len().saturating_sub(KEPT_BYTES));
        }
    };
    let keep_hearing = async {
        hear().await;
        std::future::pending().await
    };
    let is_ready = tokio::time::timeout(START_PATIENCE, is_ready);
    match tokio::select! { is_ready = is_ready => is_ready, never = keep_hearing => never } {
        Ok(true) => return Ok(()),
        Ok(false) => {}
        Err(_) => {
            return Err(Error::invalid(format_args!(
                "the interpreter was still starting or preloading after {START_PATIENCE:?}"
            )));
        }
    }
    // It may close its socket a moment before its last words are all written.
    let _ = tokio::time::timeout(Duration::from_secs(1), hear()).await;
    Err(Error::invalid(format_args!("the interpreter did not start: {}", String::from_utf8_lossy(&said).trim())))
}
