//! Has a process of its own parse what a script or a web page wrote.
//!
//! The parsers of shell and of HTML can be made to overflow their stack or to take for ever. Then only the worker dies.

use std::io::{self, BufRead, Write};
use std::process::Stdio;

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, Signal};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout};

use crate::rpc::codec::to_line;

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
        // This very program, even after an upgrade has replaced its file.
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command.arg0("toolcell").args(["parse", self.job]).env_clear().process_group(0).kill_on_drop(true);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (questions, answers) = process.stdin.take().zip(process.stdout.take()).expect("both are piped");
        Ok(Worker { process, questions, answers: BufReader::new(answers) })
    }
}

/// A worker's life. Each answer may take `seconds` of processor time, and up to one more.
pub fn serve<Q: DeserializeOwned, A: Serialize>(seconds: u64, answer: impl Fn(Q) -> A) -> io::Result<()> {
    let limit = |resource, value: u64| {
        let maximum = rustix::process::getrlimit(resource).maximum;
        rustix::process::setrlimit(resource, Rlimit { current: Some(value.min(maximum.unwrap_or(value))), maximum })
    };
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    limit(Resource::Core, 0)?;
    limit(Resource::Data, MEMORY_BYTES)?;
    for question in io::stdin().lock().lines() {
        let used = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).tv_sec as u64;
        limit(Resource::Cpu, used + seconds + 1)?;
        io::stdout().write_all(&to_line(&answer(serde_json::from_str(&question?)?), 0))?;
    }
    Ok(())
}
