//! Bytecode for the stubs that are still in use, which spares each cell compiling its own.

use std::io;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::marshal::Marshal;
use super::orders::read_line;
use super::source::mentions_tools;
use super::{Channels, Script};
use crate::stub::Stub;

#[derive(Default)]
pub struct CompiledStubs(Mutex<Vec<(Weak<Stub>, Bytes)>>);

impl CompiledStubs {
    /// Whether no script has imported its tools yet.
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Nothing if the script has no use for it. The interpreter must not have run a user's code.
    pub async fn for_script(&self, script: &Script, stub: &Arc<Stub>, interpreter: Channels<'_>) -> io::Result<Bytes> {
        if !mentions_tools(&script.source) && !mentions_tools(script.prelude.as_bytes()) {
            return Ok(Bytes::new());
        } else if let Some((_, code)) = self.0.lock().iter().find(|(known, _)| known.as_ptr() == Arc::as_ptr(stub)) {
            return Ok(code.clone());
        }
        let Channels { orders, mut reports, .. } = interpreter;
        orders.write_all(&Marshal::message(vec![Marshal::text(&stub.source)])).await?;
        let length = read_line(&mut reports).await.ok().and_then(|line| line.parse().ok());
        let mut code = vec![0; length.ok_or_else(|| io::Error::other("it could not compile hermes_tools"))?];
        reports.read_exact(&mut code).await?;
        let (code, mut compiled) = (Bytes::from(code), self.0.lock());
        compiled.retain(|(known, _)| known.strong_count() > 0);
        compiled.push((Arc::downgrade(stub), code.clone()));
        Ok(code)
    }
}
