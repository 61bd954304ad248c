//! One command's output and its end, as both the foreground and the background need them.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::environment::{Exit, Force, Process};
use crate::{Error, Result};

/// How long after SIGTERM a command is killed, and how long after that it is given up on.
const GRACE: Duration = Duration::from_millis(500);
const KILL_PATIENCE: Duration = Duration::from_secs(10);
const MASK: &[u8] = b"[password]";

pub struct Running {
    pub process: Box<dyn Process>,
    /// To keep out of its output.
    secret: Option<String>,
    unread: Vec<u8>,
    /// What was last done to stop it, and when that has had its time.
    stopping: Option<(Force, Instant)>,
}

impl Running {
    pub fn new(process: Box<dyn Process>, secret: Option<String>) -> Self {
        Running { process, secret, unread: Vec::new(), stopping: None }
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_some()
    }

    pub fn stop(&mut self) {
        self.apply(Force::Terminate, GRACE);
    }

    fn apply(&mut self, force: Force, patience: Duration) {
        self.process.stop(force);
        self.stopping = Some((force, Instant::now() + patience));
    }

    /// Replaces `output` with more. With the last comes its exit. Dropping the future loses nothing.
    pub async fn read(&mut self, output: &mut Vec<u8>) -> Option<Result<Exit>> {
        let exit = loop {
            let Some((force, due)) = self.stopping else { break self.process.read(&mut self.unread).await };
            match (
                tokio::select! { biased; () = sleep_until(due) => None, exit = self.process.read(&mut self.unread) => Some(exit) },
                force,
            ) {
                (Some(exit), _) => break exit,
                (None, Force::Terminate) => self.apply(Force::Kill, KILL_PATIENCE),
                (None, Force::Kill) => break Some(Err(Error::internal("the command could not be killed"))),
            }
        };
        output.clear();
        match &self.secret {
            None => std::mem::swap(output, &mut self.unread),
            Some(secret) => mask(secret.as_bytes(), &mut self.unread, output, exit.is_some()),
        }
        exit
    }
}

/// Moves bytes to `output`, but not yet those that may be the start of the secret.
fn mask(secret: &[u8], unread: &mut Vec<u8>, output: &mut Vec<u8>, is_last: bool) {
    let mut done = 0;
    for at in memchr::memmem::find_iter(unread, secret) {
        output.extend([&unread[done..at], MASK].concat());
        done = at + secret.len();
    }
    let held = (1..secret.len()).rfind(|&length| !is_last && unread[done..].ends_with(&secret[..length])).unwrap_or(0);
    output.extend(unread.drain(..unread.len() - held).skip(done));
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_secret_is_masked_however_the_output_is_cut() {
        for size in 1..20 {
            let (mut unread, mut output) = (Vec::new(), Vec::new());
            for chunk in b"aab aaabaab aa".chunks(size).chain([&b""[..]]) {
                unread.extend(chunk);
                super::mask(b"aab", &mut unread, &mut output, chunk.is_empty());
            }
            assert_eq!(output, b"[password] a[password][password] aa");
        }
    }
}
