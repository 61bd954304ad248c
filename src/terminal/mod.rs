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
use serde_json::json;
use serde_json::value::to_raw_value;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::archive::Archive;
use self::background::{Background, Pace, Wishes};
pub use self::journal::Journal;
use self::process::MAX_PROCESSES;
use self::rules::{Action, Review};
use self::running::Running;
use self::shell::{Account, Invocation, Snapshot};
use self::spare::Spare;
use self::watch::Watch;
use crate::broker::{Concern, Outcome};
use crate::environment::{Command, Environment, Exit, Input, MAX_ADDED_NOTES_BYTES};
use crate::sandbox::{Limits, Policy, TerminalOptions};
use crate::util::shorten;
use crate::worker::Workers;

pub const TOOLS: [&str; 2] = ["terminal", "process"];

static REVIEWERS: Workers = Workers::new("shell");

type Result<T> = std::result::Result<T, String>;

#[derive(Deserialize)]
pub struct Arguments {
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
    pub archive: Option<Archive>,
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
        let notes = Vec::from_iter(
            piped.map(|_| format!("it got a pipe in place of a terminal, since it reads its input to the end{advice}")),
        );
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

    async fn run(
        self: &Arc<Self>,
        invocation: &Invocation<'_>,
        timeout: Duration,
        asker: &Asker,
        mut notes: Vec<String>,
    ) -> Outcome {
        let before = self.snapshot.lock().clone();
        let running = match self.start_in_spare(invocation, before.as_ref()).await {
            Some(running) => running,
            None => self.start(invocation.after(before.as_deref())).await?,
        };
        let mut finished = self.wait(running, timeout, asker).await.map_err(|error| error.message)?;
        // One command is often all that a run has.
        let is_repeated = before.is_some();
        notes.extend(self.remember(before, invocation, &finished.exit)?);
        if is_repeated {
            self.prepare_spare();
        }
        notes.append(&mut finished.exit.remarks);
        let (is_large, limit) = (finished.is_large(), self.policy.profile.limits.message_bytes());
        let reply = move || finished.into_reply(note_of(notes), limit);
        if is_large { tokio::task::spawn_blocking(reply).await.map_err(|error| error.to_string())? } else { reply() }
    }

    /// Takes over the state that a command has left. Returns what its caller should know of that.
    fn remember(&self, before: Option<Arc<Snapshot>>, invocation: &Invocation, exit: &Exit) -> Result<Option<String>> {
        const TOO_LARGE: &str =
            "the shell's variables and functions would pass 4 MiB, so this command's changes are not kept";
        let Some(account) = exit.notes.as_deref().map(Account::parse) else { return Ok(Some(TOO_LARGE.into())) };
        if let (Some(from), Some(workdir)) = (&account.missed_workdir_from, invocation.workdir) {
            let [workdir, from] = [workdir, from].map(|path| shorten(path, 1000));
            return Err(format!("workdir {workdir:?} is not a folder that can be entered from {from}"));
        }
        let (mut snapshots, mut shared) = (account.snapshots.into_iter(), self.snapshot.lock());
        let Some(before) = before.or_else(|| snapshots.next().map(Arc::new)) else { return Ok(None) };
        let mut state = Snapshot::clone(shared.as_ref().unwrap_or(&before));
        if let Some(after) = snapshots.next_back().filter(|_| !exit.was_stopped) {
            state.follow(&before, after, invocation.workdir.is_some());
        }
        if state.bytes() > MAX_ADDED_NOTES_BYTES {
            return Ok(Some(TOO_LARGE.into()));
        }
        if shared.as_deref() != Some(&state) {
            *shared = Some(Arc::new(state));
        }
        Ok(account.has_moved.then(|| "the current folder was gone, so it started from the nearest one above".into()))
    }

    async fn start_in_background(
        self: &Arc<Self>,
        invocation: &Invocation<'_>,
        arguments: &Arguments,
        asker: &Asker,
        notes: Vec<String>,
    ) -> Outcome {
        let Arguments { timeout, notify_on_complete, watch_patterns, .. } = arguments;
        if asker.manner == Manner::Alone {
            return Err("a background process needs a session to live in".into());
        }
        let watch = (!watch_patterns.is_empty())
            .then(|| Watch::new(watch_patterns, self.watch_window(), tokio::time::Instant::now()));
        let timeout = timeout.map(Limits::timeout).transpose().map_err(|error| error.message)?;
        let wishes = Wishes { timeout, notify_on_complete: *notify_on_complete, watch: watch.transpose()? };
        let place = self.places.clone().try_acquire_owned();
        let place = place.map_err(|_| format!("{MAX_PROCESSES} background processes are running; kill one first"))?;
        if invocation.workdir.is_some() {
            // Otherwise a mistake in it would pass for a process that has started.
            let probe = Invocation { command: ":", input: Input::Empty, ..*invocation };
            self.run(&probe, self.foreground_timeout(None)?, asker, Vec::new()).await?;
        }
        let snapshot = self.snapshot.lock().clone();
        let mut running = self.start(invocation.after(snapshot.as_deref())).await?;
        let folder = snapshot.as_deref().and_then(Snapshot::folder).map(String::from_utf8_lossy);
        let mut cwd = folder.map_or_else(|| self.workspace.clone(), |folder| PathBuf::from(&*folder));
        cwd.extend(invocation.workdir);
        let process = Background::new(
            self,
            &mut running,
            invocation.input,
            invocation.command,
            cwd.to_string_lossy().into_owned(),
        );
        let (id, pid) = (process.state.lock().record.session_id.clone(), running.process.pid());
        self.track(process.clone());
        let following = process.follow(self.clone(), running, wishes);
        self.commands.spawn(async move { (following.await, drop(place)) });
        let mut reply = json!({"output": "Background process started", "session_id": id, "pid": pid, "exit_code": 0, "error": null});
        note_of(notes).into_iter().for_each(|note| reply["note"] = note.into());
        to_raw_value(&reply).map_err(|error| error.to_string())
    }

    /// No longer than a script may take either.
    fn foreground_timeout(&self, asked: Option<f64>) -> Result<Duration> {
        let TerminalOptions { timeout_seconds: usual, max_timeout_seconds: most, .. } = *self.options();
        if let Some(asked) = asked.filter(|asked| *asked > most) {
            return Err(format!(
                "a timeout of {asked} s is above the {most} s for the foreground; use background=True, or raise \
                 terminal.max_timeout_seconds in the profile"
            ));
        }
        Limits::timeout(asked.unwrap_or(usual).min(self.policy.profile.limits.timeout_seconds))
            .map_err(|error| error.message)
    }

    fn options(&self) -> &TerminalOptions {
        &self.policy.profile.terminal
    }

    fn watch_window(&self) -> Duration {
        Duration::from_secs_f64(self.options().watch_seconds)
    }
}

fn note_of(notes: Vec<String>) -> Option<String> {
    (!notes.is_empty()).then(|| shorten(&notes.join("\n"), 4000))
}
