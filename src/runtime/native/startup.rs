//! What starting a template and starting a cell have in common.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::time::Duration;

use tokio::io::AsyncReadExt;

use crate::error::Context;
use crate::runtime::interpreter::Interpreter;
use crate::sandbox::os::wakeups;
use crate::{Error, Result};

pub const BOOT: &str = include_str!("../../../runtime-stubs/_toolcell_boot.py");
const START_PATIENCE: Duration = Duration::from_secs(300);

/// The arguments that start `module` from the interpreter's bundle.
pub(super) fn boot_arguments(interpreter: &Interpreter, module: &str, preload: &[String]) -> Vec<OsString> {
    [module.into(), interpreter.bundle.len().to_string().into()]
        .into_iter()
        .chain(preload.iter().map(Into::into))
        .collect()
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
