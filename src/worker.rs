//! Has a process of its own parse what a script or a web page wrote.
//!
//! The parsers of shell and of HTML can be made to overflow their stack or to take for ever. Then only the worker dies.

use std::io::{self, BufRead, Write};
use std::process::Stdio;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout};

use crate::rpc::codec::to_line;
use crate::sandbox::os;

const MEMORY_BYTES: u64 = 2 << 30;
const MAX_IDLE: usize = 2;
/// A worker that has had a longer question is not kept, since it would keep the memory.
const LARGE_BYTES: usize = 256 << 10;

/// The workers for one job, which is named after `toolcell parse`.
pub struct Workers {
    job: &'static str,
    idle: Mutex<Vec<Worker>>,
}

struct Worker {
    process: Child,
    questions: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Workers {
    pub const fn new(job: &'static str) -> Self {
        Workers { job, idle: Mutex::new(Vec::new()) }
    }

    /// `None` if the question was too much for a worker.
    pub async fn ask<A: DeserializeOwned>(&self, question: &impl Serialize) -> io::Result<Option<A>> {
        let is_alive = |mut worker: Worker| matches!(worker.process.try_wait(), Ok(None)).then_some(worker);
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find_map(is_alive);
        let (mut worker, question, mut answer) =
            (idle.map_or_else(|| self.start(), Ok)?, to_line(question, 0), Vec::new());
        let _ = worker.questions.write_all(&question).await;
        worker.answers.read_until(b'\n', &mut answer).await?;
        let (answer, mut idle) = (serde_json::from_slice(&answer).ok(), self.idle.lock());
        if answer.is_some() && question.len() < LARGE_BYTES && idle.len() < MAX_IDLE {
            idle.push(worker);
        }
        Ok(answer)
    }

    fn start(&self) -> io::Result<Worker> {
        let mut command = tokio::process::Command::new(os::own_binary()?);
        os::keep_from_ctrl_c(&mut command).args(["parse", self.job]).env_clear().kill_on_drop(true);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (questions, answers) = process.stdin.take().zip(process.stdout.take()).expect("both are piped");
        Ok(Worker { process, questions, answers: BufReader::new(answers) })
    }
}

/// A worker's life. Each answer may take `seconds` of processor time, and up to one more.
pub fn serve<Q: DeserializeOwned, A: Serialize>(seconds: u64, answer: impl Fn(Q) -> A) -> io::Result<()> {
    os::die_with_parent()?;
    for question in io::stdin().lock().lines() {
        os::limit_self(seconds + 1, MEMORY_BYTES)?;
        io::stdout().write_all(&to_line(&answer(serde_json::from_str(&question?)?), 0))?;
    }
    Ok(())
}
