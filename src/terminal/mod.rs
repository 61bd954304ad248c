//! The `terminal` and `process` tools, for one session and over any environment. `tools.json` describes them.

mod archive;
mod background;
mod foreground;
mod journal;
mod log;
mod process;
pub mod rules;
mod running;
pub mod shell;
mod spare;
mod syntax;
pub mod watch;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::archive::Archive;
use self::background::{Background, Pace};
pub use self::journal::Journal;
use self::process::MAX_PROCESSES;
use self::rules::{Action, Review};
use self::running::Running;
use self::shell::{Invocation, Snapshot};
use self::spare::Spare;
use crate::broker::{Concern, Outcome};
use crate::environment::{Command, Environment, Input};
use crate::sandbox::{Policy, TerminalOptions};
use crate::util::shorten;
use crate::worker::Workers;

pub const TOOLS: [&str; 2] = ["terminal", "process"];

const CRLF: &str = "the command has CRLF line ends, and bash takes each CR for a part of the line's last word";

static REVIEWERS: Workers = Workers::new("shell");

type Result<T> = std::result::Result<T, String>;

#[derive(Deserialize)]
pub struct Arguments {
    #[serde(deserialize_with = "without_bom")]
    command: String,
    timeout: Option<f64>,
    workdir: Option<String>,
    #[serde(default)]
    background: bool,
    #[serde(default)]
    pty: bool,
    #[serde(default)]
    notify_on_complete: bool,
    #[serde(default)]
    watch_patterns: Vec<String>,
}

/// Who makes a call.
pub struct Asker {
    /// Ends a command in the foreground, or a wait, with what there is so far.
    pub interrupt: CancellationToken,
    pub manner: Manner,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Script,
    Direct,
    /// Direct, and the terminal closes with this call.
    Alone,
}

pub struct Terminal {
    environment: Box<dyn Environment>,
    policy: Arc<Policy>,
    workspace: PathBuf,
    archive: Option<Archive>,
    pub journal: Journal,
    /// `None` until a login shell has made one.
    snapshot: Mutex<Option<Arc<Snapshot>>>,
    spare: Mutex<Option<Spare>>,
    processes: Mutex<Vec<Arc<Background>>>,
    places: Arc<Semaphore>,
    large_outputs: Semaphore,
    pace: Mutex<Pace>,
    /// So that a session keeps only one worker busy.
    reviewing: tokio::sync::Mutex<()>,
    commands: TaskTracker,
    closed: CancellationToken,
}

impl Terminal {
    pub fn new(
        environment: Box<dyn Environment>,
        policy: Arc<Policy>,
        workspace: &Path,
        archive: Option<Archive>,
    ) -> Arc<Self> {
        Arc::new(Terminal {
            environment,
            policy,
            workspace: workspace.into(),
            archive,
            journal: Journal::default(),
            snapshot: Mutex::default(),
            spare: Mutex::default(),
            processes: Mutex::default(),
            places: Arc::new(Semaphore::new(MAX_PROCESSES)),
            large_outputs: Semaphore::new(foreground::MAX_LARGE),
            pace: Mutex::default(),
            reviewing: Default::default(),
            commands: TaskTracker::new(),
            closed: CancellationToken::new(),
        })
    }

    /// One with a copy of this one's shell state, and no processes.
    pub fn fork(&self, environment: Box<dyn Environment>) -> Arc<Self> {
        let fork = Terminal::new(environment, self.policy.clone(), &self.workspace, self.archive.clone());
        fork.snapshot.lock().clone_from(&self.snapshot.lock());
        fork
    }

    /// Ends all that it has started, and waits for that.
    pub async fn close(&self) {
        self.closed.cancel();
        self.commands.close();
        self.commands.wait().await;
        self.spare.lock().take();
        self.environment.close().await;
        self.processes.lock().clear();
        self.journal.close();
    }

    /// What needs approval in a command, or why it is refused.
    pub async fn screen(&self, Arguments { command, .. }: Arguments) -> Result<Vec<Concern>> {
        let review = self.review(&command).await?;
        if let Some(Concern { rule, reason }) = review.with(Action::Refuse).next() {
            return Err(format!("terminal never runs this command\n{rule}: {reason}"));
        } else if review.has_sudo {
            self.environment.sudo()?;
        }
        Ok(review
            .with(Action::Ask)
            .filter(|concern| !self.options().approved.contains(&concern.rule))
            .cloned()
            .collect())
    }

    async fn review(&self, command: &str) -> Result<Review> {
        if let Some(review) = Review::if_plain(command) {
            return Ok(review);
        }
        let _turn = self.reviewing.lock().await;
        let review = REVIEWERS.ask(&command).await.map_err(|error| format!("could not check the command: {error}"))?;
        Ok(review.unwrap_or_else(Review::unreadable))
    }

    pub async fn terminal(self: &Arc<Self>, arguments: Arguments, asker: &Asker) -> Outcome {
        let _in_progress = self.commands.token();
        let Arguments { command, workdir, background, pty, .. } = &arguments;
        if self.closed.is_cancelled() {
            return Err("the session has ended".into());
        } else if [command].into_iter().chain(workdir).any(|text| text.contains('\0')) {
            return Err("a command or a workdir cannot hold a NUL character".into());
        }
        let known_password = self.environment.sudo().unwrap_or_default();
        let review = if *pty || known_password.is_some() { self.review(command).await? } else { Review::default() };
        let piped = review.with(Action::Pipe).next().filter(|_| *pty);
        let invocation = Invocation {
            command,
            workdir: workdir.as_deref().filter(|path| !path.is_empty()),
            password: known_password.as_deref().filter(|_| review.has_sudo),
            input: match (*pty && piped.is_none(), background) {
                (true, _) => Input::Terminal,
                (false, true) => Input::Pipe,
                (false, false) => Input::Empty,
            },
            saves_state: !background,
        };
        let advice = if *background { "; send that with process \"write\", then \"close\"" } else { "" };
        let mut notes = Vec::from_iter(
            piped.map(|_| format!("it got a pipe in place of a terminal, since it reads its input to the end{advice}")),
        );
        notes.extend(command.contains("\r\n").then(|| CRLF.into()));
        match background {
            true => self.start_in_background(&invocation, &arguments, asker, notes).await,
            false if arguments.notify_on_complete || !arguments.watch_patterns.is_empty() => {
                Err("notify_on_complete and watch_patterns need background=True".into())
            }
            false => self.run(&invocation, self.foreground_timeout(arguments.timeout)?, asker, notes).await,
        }
    }

    async fn start(&self, command: Command) -> Result<Running> {
        let process = self.environment.start(command).await.map_err(|error| error.message)?;
        Ok(Running::new(process, self.environment.sudo().unwrap_or_default()))
    }

    fn options(&self) -> &TerminalOptions {
        &self.policy.profile.terminal
    }

    fn watch_window(&self) -> Duration {
        Duration::from_secs_f64(self.options().watch_seconds)
    }
}

fn without_bom<'de, D: serde::Deserializer<'de>>(deserializer: D) -> std::result::Result<String, D::Error> {
    String::deserialize(deserializer).map(|text| text.strip_prefix('\u{feff}').map(Into::into).unwrap_or(text))
}

fn note_of(notes: Vec<String>) -> Option<String> {
    (!notes.is_empty()).then(|| shorten(&notes.join("\n"), 4000))
}
