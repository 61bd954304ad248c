//! A profile: the ceiling on a run's tools, files and resources.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use globset::{Glob, GlobSet, GlobSetBuilder};
use serde::{Deserialize, Serialize};

use super::{Hosts, paths};
use crate::error::Context;
use crate::{Error, Result};

const STRICT: &str = include_str!("../../sandbox-profiles/strict.toml");
const HERMES: &str = include_str!("../../sandbox-profiles/hermes.toml");
const MAX_PROFILE_BYTES: usize = 1 << 20;

/// `sandbox-profiles/default.toml` documents each key.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub tools: Tools,
    pub files: Files,
    pub process: Process,
    pub network: Network,
    pub terminal: TerminalOptions,
    pub limits: Limits,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tools {
    pub allow: Vec<String>,
    pub ask: Vec<String>,
    pub sources: BTreeMap<String, String>,
}

impl Default for Tools {
    fn default() -> Self {
        Tools { allow: vec!["*".into()], ask: Vec::new(), sources: [("desktop_ui".into(), "desktop".into())].into() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    pub workspace: WorkspaceAccess,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub hide: Vec<PathBuf>,
    pub protect: Vec<PathBuf>,
    /// What MCP servers load code from. Unlike a protected folder, one may hold a writable folder.
    #[serde(skip)]
    pub code_paths: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum WorkspaceAccess {
    #[default]
    ReadWrite,
    ReadOnly,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Process {
    pub programs: bool,
    pub env: Vec<String>,
    /// Whether the script keeps another toolcell's cells.
    #[serde(skip)]
    pub is_keeper: bool,
}

impl Default for Process {
    fn default() -> Self {
        Process { programs: true, env: Vec::new(), is_keeper: false }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub allow: Hosts,
    pub search: SearchProvider,
    pub search_url: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SearchProvider {
    #[default]
    Auto,
    Searxng,
    Brave,
    Tavily,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TerminalOptions {
    pub timeout_seconds: f64,
    pub max_timeout_seconds: f64,
    pub watch_seconds: f64,
    pub approved: Vec<String>,
    /// Cells prepare for commands only then.
    #[serde(skip)]
    pub is_granted: bool,
}

impl Default for TerminalOptions {
    fn default() -> Self {
        TerminalOptions {
            timeout_seconds: 180.0,
            max_timeout_seconds: 600.0,
            watch_seconds: 15.0,
            approved: Vec::new(),
            is_granted: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub enforcement: Enforcement,
    pub timeout_seconds: f64,
    pub memory_mb: u64,
    pub processes: u64,
    pub open_files: u64,
    pub file_mb: u64,
    pub scratch_mb: u64,
    pub output_kb: u64,
    pub artifacts_mb: u64,
    pub tool_calls: u64,
    pub max_concurrency: u64,
    pub message_mb: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Limits {
            enforcement: Enforcement::Any,
            timeout_seconds: 300.0,
            memory_mb: 2048,
            processes: 256,
            open_files: 4096,
            file_mb: 4096,
            scratch_mb: 1024,
            output_kb: 1024,
            artifacts_mb: 32,
            tool_calls: 10_000,
            max_concurrency: 64,
            message_mb: 64,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Enforcement {
    Any,
    Kernel,
}

impl Limits {
    pub const LEAST_MEMORY_MB: u64 = 16;
    pub const LONGEST_TIMEOUT_SECONDS: f64 = 365.0 * 24.0 * 3600.0;

    pub fn message_bytes(&self) -> usize {
        (self.message_mb << 20) as usize
    }

    pub fn timeout(seconds: f64) -> Result<Duration> {
        match seconds > 0.0 && seconds <= Limits::LONGEST_TIMEOUT_SECONDS {
            true => Ok(Duration::from_secs_f64(seconds)),
            false => Err(Error::invalid(format_args!(
                "the timeout must be above 0 seconds and at most a year, not {seconds}"
            ))),
        }
    }

    pub fn check(&self) -> Result<()> {
        Limits::timeout(self.timeout_seconds)?;
        let ranges = [
            ("memory_mb", self.memory_mb, Limits::LEAST_MEMORY_MB..=1 << 30),
            ("processes", self.processes, 1..=1 << 22),
            ("open_files", self.open_files, 64..=1 << 20),
            ("file_mb", self.file_mb, 1..=1 << 30),
            ("scratch_mb", self.scratch_mb, 1..=1 << 30),
            ("output_kb", self.output_kb, 1..=1 << 20),
            ("artifacts_mb", self.artifacts_mb, 0..=1 << 10),
            ("max_concurrency", self.max_concurrency, 1..=4096),
            ("message_mb", self.message_mb, 1..=1000),
        ];
        match ranges.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((key, value, range)) => Err(Error::invalid(format_args!(
                "{key} must be from {} to {}, not {value}",
                range.start(),
                range.end()
            ))),
            None => Ok(()),
        }
    }
}

impl Profile {
    /// A shipped profile by its name, or else the file at that path.
    /// Its paths are left as they are written if it `is_for_elsewhere`.
    pub fn load(name: &Path, is_for_elsewhere: bool) -> Result<Profile> {
        match name.to_str() {
            Some("default") => return Ok(Profile::default()),
            Some("strict") => return Profile::parse(STRICT, Path::new("/")),
            Some("hermes") => return Profile::parse(HERMES, Path::new("/")),
            _ => {}
        }
        let subject = format!("profile {}", name.display());
        let file = std::fs::File::open(name)
            .blame(format_args!("{subject} is neither `default`, `strict`, `hermes` nor a readable file"))?;
        let text = std::io::read_to_string(std::io::Read::take(file, MAX_PROFILE_BYTES as u64 + 1)).blame(&subject)?;
        if is_for_elsewhere {
            return Profile::as_written(&text).blame(&subject);
        }
        let path = std::path::absolute(name).blame(&subject)?;
        let mut profile = Profile::parse(&text, path.parent().unwrap_or(&path)).blame(&subject)?;
        // Or a script could widen its next run.
        profile.files.protect.push(path);
        Ok(profile)
    }

    fn as_written(text: &str) -> Result<Profile> {
        if text.len() > MAX_PROFILE_BYTES {
            return Err(Error::invalid("it is larger than 1 MiB"));
        }
        let profile: Profile = toml::from_str(text).map_err(|error| Error::invalid(error.to_string().trim_end()))?;
        profile.check().map(|()| profile)
    }

    /// Reads a profile whose relative paths start at `folder`.
    pub fn parse(text: &str, folder: &Path) -> Result<Profile> {
        let mut profile = Profile::as_written(text)?;
        let Files { read, write, hide, protect, .. } = &mut profile.files;
        for path in [read, write, hide, protect].into_iter().flatten() {
            let expanded = paths::expand(path).filter(|path| !path.as_os_str().is_empty());
            *path = folder.join(expanded.ok_or_else(|| {
                Error::invalid(format_args!("the path {path:?} is empty, or starts with a variable that is not set"))
            })?);
        }
        Ok(profile)
    }

    pub fn check(&self) -> Result<()> {
        self.tool_patterns()?;
        self.approval_patterns()?;
        if let Some(entry) =
            self.process.env.iter().find(|entry| entry.is_empty() || entry.starts_with('=') || entry.contains('\0'))
        {
            return Err(Error::invalid(format_args!("the variable {entry:?} is neither NAME nor NAME=value")));
        }
        let TerminalOptions { timeout_seconds, max_timeout_seconds, watch_seconds, .. } = self.terminal;
        Limits::timeout(timeout_seconds).blame("terminal.timeout_seconds")?;
        Limits::timeout(max_timeout_seconds).blame("terminal.max_timeout_seconds")?;
        Limits::timeout(watch_seconds).blame("terminal.watch_seconds")?;
        self.limits.check()
    }

    /// The tool names that the profile admits. `None` admits all.
    pub fn tool_patterns(&self) -> Result<Option<GlobSet>> {
        (self.tools.allow != ["*"]).then(|| patterns(&self.tools.allow, "tools.allow")).transpose()
    }

    /// The tool names that need approval.
    pub fn approval_patterns(&self) -> Result<GlobSet> {
        patterns(&self.tools.ask, "tools.ask")
    }
}

fn patterns(globs: &[String], key: &str) -> Result<GlobSet> {
    let mut patterns = GlobSetBuilder::new();
    for glob in globs {
        patterns.add(Glob::new(glob).blame(key)?);
    }
    patterns.build().blame(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Profile> {
        Profile::parse(text, Path::new("/profiles"))
    }

    #[test]
    fn the_shipped_default_states_every_default() {
        let text = include_str!("../../sandbox-profiles/default.toml");
        assert_eq!(parse(text).unwrap(), Profile::default());
        let stated: toml::Table = toml::from_str(text).unwrap();
        let key_count: usize = stated.values().map(|section| section.as_table().unwrap().len()).sum();
        assert_eq!(
            key_count,
            format!("{:#?}", Profile::default())
                .lines()
                .filter(|line| line.len() - line.trim_start().len() == 8
                    && line.contains(": ")
                    && !line.contains("code_paths")
                    && !line.contains(" is_"))
                .count()
        );
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let text = "[files]\nread = [\"données\"]\n\n[limits]\nmemory_mb = 64\n";
        let clean = parse(text).unwrap();
        assert_eq!(clean.files.read, [Path::new("/profiles/données")]);
        assert_eq!(parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap(), clean);
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, named) in [
            ("[limits]\n\nmemory = 1", "line 3"),
            ("[limits]\nmemory = 1", "memory_mb"),
            ("[limits]\nmemory_mb = 0", "memory_mb must be from 16"),
            ("[limits]\ntimeout_seconds = nan", "timeout"),
            ("[files]\nworkspace = \"ro\"", "read-only"),
            ("[files]\nwrite = [\"$TOOLCELL_UNSET/x\"]", "not set"),
            ("[files]\nwrite = [\"\"]", "empty"),
            ("[tools]\nallow = [\"[\"]", "tools.allow"),
            ("[network]\nallow = [\"https://example.com/a\"]", "HOST:PORT"),
            ("[terminal]\nwatch_seconds = 0", "terminal.watch_seconds"),
            ("[process]\nenv = [\"=1\"]", "NAME=value"),
        ] {
            let message = parse(text).unwrap_err().message;
            assert!(message.contains(named), "{text}: {message}");
        }
    }
}
