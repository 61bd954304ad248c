//! The native runtime where there is no fork to rely on: on macOS under Seatbelt, and on Windows with no wall.
//! Each interpreter is a new process, and calls its tools over loopback TCP with its seat's token.

cfg_select! {
    unix => {
        mod unix;
        use self::unix as host;
    }
    _ => {
        mod windows;
        use self::windows as host;
    }
}

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio_util::task::AbortOnDropHandle;
use toolcell_keeper::private;
use toolcell_keeper::wire::{Ending, Order};

use self::host::{Control, Tree};
use super::commands::{Launched, Launcher};
use super::interpreter::{Interpreter, folder_variables};
use super::orders::{CLIENT_MODULES, RUNNER_MODULES, Setup, read_line};
use super::plain::{Follower, Plain, Room, Rooms, Start, Started, Starter};
use super::variables::{self, GIT_CONFIG, Variables};
use super::{Facts, Mode, Runtime, Settings};
use crate::environment::backends::output_of;
use crate::environment::{self, Input, MAX_ADDED_NOTES_BYTES};
use crate::error::Context;
use crate::rpc::Transport;
use crate::rpc::socket::{accept_all, serve_connection};
use crate::sandbox::{Enforcement, Limits, Policy, Profile, Snapshot, Tier, os, seatbelt};
use crate::util::{BoxFuture, read_whole};
use crate::{Error, Result};

const BOOT: &str = include_str!("../../../runtime-stubs/_toolcell_spawned.py");
const PROBE: &str = include_str!("../../../runtime-stubs/seatbelt_probe.py");
const START_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone)]
struct Spawned {
    interpreter: Arc<Interpreter>,
    policy: Arc<Policy>,
    settings: Arc<Settings>,
    /// The program that applies a Seatbelt profile, unless nothing confines scripts.
    seatbelt: Option<PathBuf>,
}

pub async fn start(
    profile: Profile,
    settings: Arc<Settings>,
    workspace: Option<&Path>,
    seatbelt: Option<PathBuf>,
) -> Result<Arc<dyn Runtime>> {
    let lacks = [
        (profile.terminal.is_granted && !host::HAS_BASH, "`terminal`"),
        (seatbelt.is_some() && !profile.network.allow.is_empty(), "--allow-host"),
        (profile.limits.enforcement == Enforcement::Kernel, "limits.enforcement = \"kernel\""),
        (settings.transport == Transport::File, "--transport file"),
    ];
    if let Some((_, what)) = lacks.into_iter().find(|(is_asked, _)| *is_asked) {
        return Err(Error::unavailable(format_args!("the native runtime has {what} only on Linux")));
    }
    let interpreter = Arc::new(Interpreter::find(settings.python.as_deref(), settings.state_dir.as_deref()).await?);
    let rooms = Rooms::new(matches!(settings.mode, Mode::Warm)).context("make a temporary folder")?;
    let (mut files, tier) = (profile.files.clone(), if seatbelt.is_some() { Tier::Namespaces } else { Tier::None });
    files.hide.push(rooms.folder.clone());
    let policy = Arc::new(Policy::elsewhere(tier, profile, &files, host::LIMITS_HELD_BY)?);
    let spawned = Spawned { interpreter, policy: policy.clone(), settings: settings.clone(), seatbelt };
    if spawned.seatbelt.is_some() {
        spawned
            .verify(&rooms)
            .await
            .map_err(|why| Error::unavailable(format_args!("Seatbelt does not hold here: {why}")))?;
    }
    Plain::start(Box::new(spawned), (policy, settings, rooms), workspace).await
}

impl Spawned {
    /// The program, confined, with no variable but a cell's. It may reach `port` on the loopback.
    fn command(&self, program: &Path, room: &Room, port: Option<u16>) -> Command {
        let mut command = Command::new(self.seatbelt.as_deref().unwrap_or(program));
        if self.seatbelt.is_some() {
            let programs = self.policy.profile.process.programs;
            let cell = seatbelt::Cell {
                view: &room.view(),
                private: &room.folder,
                port,
                programs,
                interpreter: &self.interpreter.folders,
            };
            command.args(cell.arguments()).arg(program);
        }
        command.env_clear().envs(self.variables(room)).current_dir(&room.workspace);
        command
    }

    fn variables(&self, room: &Room) -> Variables {
        let mut variables = self.interpreter.environment(&self.policy);
        variables.extend(folder_variables(&room.folder, room.folder.join(private::TMP)));
        host::adjust_variables(&mut variables, &self.interpreter);
        variables.extend(variables::of_profile(&self.policy));
        variables
    }

    /// It cannot be tested where toolcell is built, so it is here: each attempt must succeed outside it, and fail inside.
    async fn verify(&self, rooms: &Rooms) -> std::result::Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let (outside, listener) =
            (os::temporary_folder("toolcell-", &std::env::temp_dir())?, TcpListener::bind("127.0.0.1:0").await?);
        let secret = outside.path().join("secret");
        std::fs::write(&secret, "")?;
        let link = crate::rpc::Link::new(1, 1);
        let room = rooms.make(None, self.snapshot(None)?.view, link, &self.policy.profile).await?;
        let arguments: [OsString; 5] =
            ["-I".into(), "-c".into(), PROBE.into(), secret.into(), listener.local_addr()?.port().to_string().into()];
        let probe = |spawned: &Spawned| {
            let mut command = spawned.command(&self.interpreter.folders.executable, &room, None);
            command.args(&arguments);
            output_of(command)
        };
        let (control, confined) = tokio::join!(probe(&Spawned { seatbelt: None, ..self.clone() }), probe(self));
        let confined = confined.map_err(|said| format!("the interpreter does not start inside it. {said}"))?;
        match (control?.contains("stopped"), confined.lines().find_map(|line| line.strip_prefix("could "))) {
            (true, _) => Err("its probes fail outside it too".into()),
            (_, Some(attempt)) => Err(format!("a script inside it could {attempt}").into()),
            (_, None) if confined.contains("stopped") => Ok(()),
            (_, None) => Err("its probes did not run".into()),
        }
    }
}

impl Starter for Spawned {
    fn facts(&self) -> Facts {
        Facts {
            isolation: if self.seatbelt.is_some() { "seatbelt" } else { "none" },
            transport: Transport::Tcp,
            python_version: self.interpreter.version.clone(),
            python: self.interpreter.folders.executable.clone(),
            has_checkpoints: false,
        }
    }

    fn snapshot(&self, workspace: Option<&Path>) -> Result<Snapshot> {
        self.policy.snapshot(&self.interpreter.folders, workspace)
    }

    fn start(&self, Start { room, seat, stdin, merges_output, .. }: Start) -> BoxFuture<'_, Result<Started>> {
        const WHAT: &str = "start the interpreter";
        Box::pin(async move {
            let (library, limits) = (room.folder.join(private::LIB), self.policy.profile.limits);
            let modules = CLIENT_MODULES.into_iter().chain(RUNNER_MODULES).chain([("_toolcell_spawned", BOOT)]);
            // Through the room's own folder, since an earlier interpreter may have put a link there.
            let folder = os::open_ambient(&room.folder)
                .and_then(|folder| os::open_folder(&folder, private::LIB.as_ref()))
                .context(WHAT)?;
            for (name, source) in modules
                .map(|(name, source)| (format!("{name}.py"), source))
                .chain([(GIT_CONFIG.0.into(), GIT_CONFIG.1)])
            {
                folder.write(name, source).context(WHAT)?;
            }
            let (listener, control) =
                (TcpListener::bind("127.0.0.1:0").await.context(WHAT)?, Control::new(&room).context(WHAT)?);
            let port = listener.local_addr().context(WHAT)?.port();
            let ((mut stdout, their_stdout), (mut stderr, their_stderr)) =
                (host::output().context(WHAT)?, host::output().context(WHAT)?);
            let mut command = self.command(host::program(&self.interpreter), &room, Some(port));
            command.arg(library.join("_toolcell_spawned.py")).arg(control.address());
            command
                .args([limits.file_mb << 20, limits.open_files].map(|limit| limit.to_string()))
                .args(&self.settings.preload);
            command
                .stdin(stdin)
                .stderr(if merges_output { their_stdout.try_clone().context(WHAT)? } else { their_stderr })
                .stdout(their_stdout);
            let serving = AbortOnDropHandle::new(tokio::spawn(serve_calls(listener, room.link.clone(), limits)));
            let (keeper, ..) = follow(command, &limits, false, (room.clone(), serving)).context(WHAT)?;

            let (address, variables) = (format!("tcp:{port}"), self.variables(&room));
            let (private, workspace, address, token) =
                (&*room.folder, &*room.workspace, address.as_ref(), seat.token());
            let setup = Setup { private, workspace, variables, address, token, will_wait: false, expects_calls: false }
                .message();
            let greet = async {
                let (reports, mut orders) = tokio::io::split(control.accept().await.ok()?);
                let mut reports = BufReader::new(Box::new(reports) as _);
                orders.write_all(&setup).await.and(read_line(&mut reports).await).ok().map(|_| (orders, reports))
            };
            let greet = async {
                tokio::select! { Some(ends) = greet => Some(ends), _ = (&keeper as &dyn super::Keeper).ending() => None }
            };
            let Ok(Some((orders, reports))) = tokio::time::timeout(START_PATIENCE, greet).await else {
                let mut said = Vec::new();
                if merges_output {
                    stdout.drain(&mut said)
                } else {
                    stderr.drain(&mut said)
                };
                return Err(Error::invalid(format_args!(
                    "the interpreter did not start: {}",
                    String::from_utf8_lossy(&said).trim()
                )));
            };
            Ok(Started { keeper, orders: Box::new(orders), reports, stdout, stderr })
        })
    }

    fn launcher(&self, room: Arc<Room>) -> Box<dyn Launcher> {
        Box::new(Shells { spawned: self.clone(), room: Arc::downgrade(&room) })
    }
}

async fn serve_calls(listener: TcpListener, link: Arc<crate::rpc::Link>, limits: Limits) {
    let next = || async {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        let (reader, writer) = stream.into_split();
        Ok(Some(serve_connection(reader, writer, link.clone())))
    };
    accept_all(limits.processes as usize + super::SPARE_CONNECTIONS, next).await;
}

/// Starts it, and holds `needs` until it has ended. Only what a command leaves behind outlasts it.
fn follow(
    mut command: Command,
    limits: &Limits,
    is_command: bool,
    needs: impl Send + 'static,
) -> std::io::Result<(Follower, i32, Option<tokio::process::ChildStdin>)> {
    let (mut child, tree) = Tree::spawn(&mut command, limits)?;
    let (tree, pid, input) = (Arc::new(tree), child.id().unwrap_or_default() as i32, child.stdin.take());
    let ordered = tree.clone();
    let (keeper, ended) = Follower::new(move |order| {
        match order {
            Order::Interrupt if is_command => ordered.terminate(),
            Order::Interrupt => ordered.interrupt(false),
            Order::Settle { was_stopped: true } => ordered.interrupt(true),
            Order::Kill => ordered.kill(),
            Order::LowerMemory(bytes) => ordered.lower_memory(bytes)?,
            _ => {}
        }
        Ok(())
    });
    tokio::spawn(async move {
        let killed_for = tokio::select! { _ = child.wait() => None, limit = tree.watch() => Some(limit) };
        let was_stopped = tree.was_stopped();
        if killed_for.is_some() || !is_command || was_stopped {
            tree.kill();
        }
        let (exit_code, (cpu, memory_bytes)) = (child.wait().await.map_or(-os::SIGKILL, os::exit_code), tree.usage());
        let (cpu_seconds, peak_memory_kb) = (cpu.as_secs_f64(), memory_bytes >> 10);
        ended.tell(Ending { exit_code, cpu_seconds, peak_memory_kb, killed_for, was_stopped, ..Ending::default() });
        drop(needs);
    });
    Ok((keeper, pid, input))
}

struct Shells {
    spawned: Spawned,
    room: std::sync::Weak<Room>,
}

impl Launcher for Shells {
    fn launch(&self, asked: environment::Command) -> BoxFuture<'_, Result<Launched>> {
        const WHAT: &str = "start the command";
        const WITH_NOTES: &str = r#"exec 63<>"$0"; rm -f -- "$0"; exec "$BASH" "$@""#;
        Box::pin(async move {
            if asked.input == Input::Terminal {
                return Err(Error::invalid("the native runtime has pty only on Linux"));
            }
            let (room, bash) = (self.room.upgrade().ok_or("its cell has ended").context(WHAT)?, Path::new("/bin/bash"));
            let (mut notes, path) =
                tempfile::NamedTempFile::new_in(&room.folder).and_then(|file| Ok(file.keep()?)).context(WHAT)?;
            std::io::Write::write_all(&mut notes, &asked.notes).context(WHAT)?;
            let ((output, theirs), mut command) =
                (host::output().context(WHAT)?, self.spawned.command(bash, &room, None));
            match asked.has_variables {
                true => command
                    .envs(variables::for_commands(&room.folder))
                    .envs(variables::of_profile(&self.spawned.policy)),
                false => command.env_clear(),
            };
            command.env("SHELL", bash).args(["--norc", "-c", WITH_NOTES]).arg(path).args(asked.arguments);
            command.stdin(Stdio::piped()).stdout(theirs.try_clone().context(WHAT)?).stderr(theirs);
            let (keeper, pid, input) =
                follow(command, &self.spawned.policy.profile.limits, true, room).context(WHAT)?;
            let input = input.filter(|_| asked.input == Input::Pipe).map(|input| Box::new(input) as _);
            // Its offset is where the first notes end.
            let notes = Box::new(move || read_whole(&notes, 0, MAX_ADDED_NOTES_BYTES).ok());
            Ok(Launched { pid, keeper: Box::new(keeper), output, input, notes })
        })
    }
}
