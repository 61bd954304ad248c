//! An MCP server that is a program on this machine.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use tokio::process::{ChildStdin, ChildStdout};
use tokio_util::task::AbortOnDropHandle;

/// Set for the servers that toolcell starts.
pub const NESTED: &str = "TOOLCELL_IS_MCP_CLIENT";
const SCRIPTS: [&str; 8] = ["cjs", "jar", "js", "mjs", "py", "rb", "sh", "ts"];

#[derive(Clone, Debug, PartialEq)]
pub struct Command {
    pub program: String,
    pub arguments: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub folder: Option<PathBuf>,
}

impl Command {
    pub fn is_toolcell(&self) -> bool {
        let words: Vec<_> = [&self.program].into_iter().chain(&self.arguments).collect();
        words.windows(2).any(|pair| Path::new(pair[0]).ends_with("toolcell") && pair[1] == "mcp")
    }

    /// Interpreters and package runners load code from their current folder. So if scripts can write to
    /// toolcell's, a server that names none starts in `/`, with its relative paths made absolute.
    pub fn avoid(&mut self, writable: &[PathBuf]) {
        let Ok(here) = std::env::current_dir() else { return };
        if self.folder.is_none() && writable.iter().any(|tree| here.starts_with(tree)) {
            self.folder = Some("/".into());
            let is_path = |word: &&mut String| {
                (word.starts_with('.') || word.contains('/') || is_script(word)) && here.join(&**word).exists()
            };
            for word in self.arguments.iter_mut().chain([&mut self.program]).filter(is_path) {
                *word = here.join(&*word).to_string_lossy().into_owned();
            }
        }
    }

    /// What it plainly loads code from: its current folder, its program and its script with their folders,
    /// and its virtual environment. They need not exist yet.
    pub fn code_paths(&self) -> Vec<PathBuf> {
        let folder = self.folder.clone().unwrap_or_else(|| ".".into());
        let named = self
            .arguments
            .iter()
            .filter(|word| is_script(word))
            .chain(Some(&self.program).filter(|name| name.contains('/')));
        let files = named.map(|word| folder.join(word)).chain(which::which(&self.program));
        let mut paths: Vec<_> = files.flat_map(|file| [file.canonicalize().ok(), Some(file)]).flatten().collect();
        let above: Vec<_> = paths
            .iter()
            .flat_map(|file| {
                [file.parent(), file.ancestors().nth(2).filter(|prefix| prefix.join("pyvenv.cfg").exists())]
            })
            .flatten()
            .map(Path::to_owned)
            .collect();
        paths.extend(above.into_iter().chain([folder]));
        paths.into_iter().filter_map(|path| std::path::absolute(path).ok()).collect()
    }

    pub fn start(&self) -> Result<(Process, ChildStdout, ChildStdin), String> {
        let mut command = tokio::process::Command::new(&self.program);
        command.args(&self.arguments).env_remove("TOOLCELL_TOKEN").env(NESTED, "1").envs(&self.env);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        match &self.folder {
            Some(folder) if !folder.is_dir() => return Err(format!("its cwd, {}, is not a folder", folder.display())),
            Some(folder) => _ = command.current_dir(folder),
            None => {}
        }
        // The rest may be arguments, with a key among them.
        let name = self.program.split_whitespace().next().unwrap_or_default();
        let (mut child, group) = crate::sandbox::os::spawn_apart(&mut command)
            .map_err(|error| format!("could not start {name}: {error}"))?;
        let (output, input) = child.stdout.take().zip(child.stdin.take()).expect("they are piped");
        let ending = tokio::spawn(async move {
            let _group = group;
            child.wait().await.ok()
        });
        Ok((Process(AbortOnDropHandle::new(ending)), output, input))
    }
}

fn is_script(word: &str) -> bool {
    Path::new(word).extension().is_some_and(|kind| SCRIPTS.iter().any(|known| kind == *known))
}

/// Dropping it kills the server, with its process group.
pub struct Process(AbortOnDropHandle<Option<ExitStatus>>);

impl Process {
    /// How it ended, if it does so within `patience`. Otherwise it is killed.
    pub async fn end(self, patience: Duration) -> Option<ExitStatus> {
        tokio::time::timeout(patience, self.0).await.ok()?.ok()?
    }
}
