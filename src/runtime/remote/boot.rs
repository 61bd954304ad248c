//! From a shell on the far side to a Python there that keeps cells.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use toolcell_keeper::{PROXY_ADDRESS, View};

use super::{Confinement, Site};
use crate::environment::backends::{Shell, Wall, output_of, unreachable};
use crate::runtime::Mode;
use crate::runtime::marshal::Marshal;
use crate::runtime::orders::{CLIENT_MODULES, HEAVY_MODULES, LIGHT_MODULES, RUNNER_MODULES, modules};
use crate::runtime::variables::{self, GIT_CONFIG, Variables};
use crate::sandbox::{Mechanism, Tier, WorkspaceAccess, os};
use crate::{Error, Result};

const BOOT: &str = include_str!("../../../runtime-stubs/far/_toolcell_arrive.py");
const FAR_MODULES: [(&str, &str); 9] = modules!(
    "far/": "_toolcell_copy", "_toolcell_disk", "_toolcell_keeper", "_toolcell_mailbox", "_toolcell_place",
    "_toolcell_processes", "_toolcell_residue", "_toolcell_tree", "_toolcell_wire"
);
/// It starts a line that is meant for toolcell, among whatever a login prints.
pub const MARK: &str = "toolcell-says:";
const MISSING: &str = r#"command -v "$1" >/dev/null || { echo "it has no $1; install that, or name another with --python" >&2; exit 127; }"#;
const OF_A_LOGIN: [&str; 6] = ["HOME", "LOGNAME", "PATH", "TMPDIR", "TZ", "USER"];
const KEPT_ERROR_BYTES: usize = 2000;
const LAST_WORDS: Duration = Duration::from_millis(500);
/// For a place to give itself up, and again after it has been told to.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);

/// The command that leads to a place.
pub struct Way {
    pub input: Option<ChildStdin>,
    pub output: BufReader<ChildStdout>,
    child: Child,
    errors: Arc<Mutex<VecDeque<u8>>>,
    is_silent: CancellationToken,
    removal: Option<Command>,
    _folder: Option<TempDir>,
}

impl Way {
    pub fn open(Shell { mut command, removal, folder }: Shell) -> io::Result<Self> {
        // In a group of its own, so that Ctrl-C cancels a run and does not cut it off.
        os::keep_from_ctrl_c(&mut command)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        let mut child = command.spawn()?;
        let (output, mut stderr) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let (errors, is_silent) = (Arc::<Mutex<VecDeque<u8>>>::default(), CancellationToken::new());
        let (kept, at_end) = (errors.clone(), is_silent.clone().drop_guard());
        tokio::spawn(async move {
            let (mut chunk, _at_end) = ([0; 1024], at_end);
            while let Ok(length @ 1..) = stderr.read(&mut chunk).await {
                let mut kept = kept.lock();
                kept.extend(&chunk[..length]);
                let excess = kept.len().saturating_sub(KEPT_ERROR_BYTES);
                kept.drain(..excess);
            }
        });
        let (input, output) = (child.stdin.take(), BufReader::new(output));
        Ok(Way { input, output, child, errors, is_silent, removal, _folder: folder })
    }

    /// Sends something, and returns the rest of the next line that starts with the mark. Nothing more may be sent
    /// before that, since a shell reads ahead.
    pub async fn say(&mut self, bytes: &[u8]) -> Option<String> {
        self.input.as_mut()?.write_all(bytes).await.ok()?;
        loop {
            let mut line = Vec::new();
            (&mut self.output).take(4096).read_until(b'\n', &mut line).await.ok().filter(|read| *read > 0)?;
            if let Some((_, rest)) = String::from_utf8_lossy(&line).split_once(MARK) {
                return Some(rest.trim().into());
            }
        }
    }

    /// What it has said of its failure.
    pub async fn last_words(&mut self) -> String {
        let _ = timeout(LAST_WORDS, async { tokio::join!(self.is_silent.cancelled(), self.child.wait()) }).await;
        let said = String::from_utf8_lossy(self.errors.lock().make_contiguous()).trim().replace('\r', "");
        match self.child.try_wait() {
            _ if !said.is_empty() => said,
            Ok(Some(status)) => format!("its program ended with {status}"),
            _ => "its channel was closed".into(),
        }
    }

    /// The end of its input has a place give itself up. One that `is_sound` is given time for that.
    pub async fn close(mut self, is_sound: bool) {
        self.input = None;
        let Way { child, output, removal, .. } = &mut self;
        let mut exit = async |patience, child: &mut Child| {
            let discard = async {
                let _ = tokio::io::copy(output, &mut tokio::io::sink()).await;
                std::future::pending().await
            };
            let exit = async {
                tokio::select! { status = child.wait() => status.ok(), never = discard => never }
            };
            timeout(patience, exit).await.ok().flatten()
        };
        if exit(if is_sound { EXIT_PATIENCE } else { LAST_WORDS }, child).await.is_some_and(|status| status.success()) {
            return;
        }
        if let Some(removal) = removal.take() {
            let _ = output_of(removal).await;
        }
        os::ask_to_end(child);
        if exit(EXIT_PATIENCE, child).await.is_none() {
            let _ = child.kill().await;
        }
    }
}

/// One word for `sh`.
pub fn quote(text: impl AsRef<OsStr>) -> Vec<u8> {
    let parts: Vec<_> = text.as_ref().as_encoded_bytes().split(|byte| *byte == b'\'').collect();
    [&b"'"[..], &parts.join(&br"'\''"[..]), b"'"].concat()
}

/// As `quote`, but a leading `~` is the far side's home folder.
pub fn quote_path(path: &Path) -> Vec<u8> {
    path.strip_prefix("~").map_or_else(|_| quote(path), |rest| [&b"\"$HOME\"/"[..], &quote(rest)].concat())
}

impl Site {
    /// Leaves the channel to the frames of `frames.rs`.
    pub(super) async fn boot(&self, way: &mut Way, shared: &View, workspace: Option<&Path>) -> Result<()> {
        let name = self.backend.name();
        let start = self.start_python()?;
        if way.say(format!("echo {MARK}\n").as_bytes()).await.is_none() {
            return Err(unreachable(format_args!("could not reach {name}: {}", way.last_words().await)));
        }
        if let Some(tier) = self.own_tier() {
            self.enter_sandbox(way, tier, workspace).await?;
        }
        let sources = CLIENT_MODULES.iter().chain(&RUNNER_MODULES).chain(&FAR_MODULES);
        let sources = sources.map(|(name, source)| Marshal::Tuple(vec![Marshal::text(name), Marshal::text(source)]));
        let terms = self.terms(shared, workspace).to_string();
        let bundle = Marshal::message(vec![Marshal::Tuple(sources.collect()), Marshal::text(&terms)]);
        if way.say(&start).await.is_none() || way.say(&bundle).await.is_none() {
            return Err(unreachable(format_args!("could not start Python in {name}: {}", way.last_words().await)));
        }
        Ok(())
    }

    /// Variables go this way, so that no list of processes shows them.
    fn start_python(&self) -> Result<Vec<u8>> {
        let mut script = b"{\n".to_vec();
        for (name, value) in variables::usual() {
            script.extend(format!("export {0}=\"${{{0}:-{1}}}\"\n", name.display(), value.display()).into_bytes());
        }
        let for_proxy = self.has_proxy().then(|| variables::for_proxy(&self.policy));
        for (name, value) in for_proxy.into_iter().flatten().chain(variables::of_profile(&self.policy)) {
            let is_in_name = |(place, byte): (usize, &u8)| {
                byte.is_ascii_alphabetic() || *byte == b'_' || place > 0 && byte.is_ascii_digit()
            };
            if !name.as_encoded_bytes().iter().enumerate().all(is_in_name) {
                return Err(Error::invalid(format_args!(
                    "with --env, a variable's name must be one that a shell takes, not {name:?}"
                )));
            }
            script.extend([b"export ", name.as_encoded_bytes(), b"=", &quote(value), b"\n"].concat());
        }
        let python = match (self.own_tier(), &self.settings.python) {
            (Some(_), _) => b"\"$TOOLCELL_PYTHON\"".to_vec(),
            (None, python) => quote_path(python.as_deref().unwrap_or("python3".as_ref())),
        };
        script.extend(
            [&b"set -- "[..], &python, b"\n", MISSING.as_bytes(), b"\nexec \"$1\" -c ", &quote(BOOT), b"\n}\n"]
                .concat(),
        );
        Ok(script)
    }

    /// `Terms` in `runtime-stubs/far/_toolcell_place.py` explains them.
    fn terms(&self, shared: &View, workspace: Option<&Path>) -> serde_json::Value {
        let (profile, is_warm) = (&self.policy.profile, matches!(self.settings.mode, Mode::Warm));
        let reuse = match (self.backend.wall(), self.own_tier()) {
            _ if !is_warm => "never",
            (Wall::Cloud, _) => "never",
            (Wall::Container, _) => "container",
            (_, Some(tier)) => tier.name(),
            (_, None) => "always",
        };
        let workspace =
            workspace.map(|path| if self.own_tier().is_some() { ".".into() } else { path.to_string_lossy() });
        let shared = shared.entries.iter().map(|(path, _)| path).chain(&profile.files.write);
        let names = |variables: Variables| variables.into_keys().map(|name| name.to_string_lossy().into_owned());
        let named: Vec<_> = names(variables::of_profile(&self.policy)).collect();
        let kept: Vec<_> = names(variables::usual()).chain(named.clone()).chain(OF_A_LOGIN.map(Into::into)).collect();
        let library = CLIENT_MODULES.map(|(name, _)| name);
        json!({
            "workspace": workspace,
            "is_writable": profile.files.workspace == WorkspaceAccess::ReadWrite,
            "shared": shared.map(|path| path.to_string_lossy()).collect::<Vec<_>>(),
            "reuse": reuse,
            "is_container": self.backend.wall() == Wall::Container,
            "has_own_home": self.has_own_home(),
            "tier": self.own_tier().map(Tier::name),
            "named_variables": named,
            "kept_variables": (self.confinement == Confinement::Tier(Tier::None)).then_some(kept),
            "library": library,
            "git_config": GIT_CONFIG,
            "warm": if is_warm { [LIGHT_MODULES, HEAVY_MODULES].join(" ") } else { String::new() },
            "preload": self.settings.preload,
            "proxy_port": self.has_proxy().then_some(PROXY_ADDRESS.port()),
            "watches_scratch": self.policy.scratch == Mechanism::Watchdog,
            "limits": profile.limits,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_stays_one_word() {
        for word in ["", "a b", "it's", "$(id) `id` \\ \"\n*", "é"] {
            let script = [&b"printf %s "[..], &quote(word)].concat();
            let printed = std::process::Command::new("sh").arg("-c").arg(String::from_utf8(script).unwrap()).output();
            assert_eq!(printed.unwrap().stdout, word.as_bytes());
        }
    }
}
