//! The options that shape a sandbox, which `run` and `serve` share.

use std::path::PathBuf;

use crate::engine::{Capacity, Config, Isolation, Mode, RuntimeKind};
use crate::environment::backends::{Address, Destination};
use crate::error::Context;
use crate::rpc::Transport;
use crate::runtime::Settings;
use crate::sandbox::{Limits, Profile, os};
use crate::terminal::Archive;
use crate::{Error, Result};

const USUAL_IDLE_SECONDS: f64 = 300.0;

#[derive(Default, clap::Args)]
pub struct SandboxOptions {
    /// Tools to grant: read_file, write_file, patch, search_files, terminal, process, web_search, web_extract, and
    /// MCP servers or their tools
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    tools: Vec<String>,
    /// Grant the tools of the servers in this `mcpServers` JSON, or with --tools, those that it names
    #[arg(long, value_name = "FILE")]
    mcp_config: Option<PathBuf>,
    /// The script's current folder, which it may change [default: a new one, discarded afterwards]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// `default`, `strict`, `hermes` or a TOML file
    #[arg(long, value_name = "NAME|FILE")]
    profile: Option<PathBuf>,
    /// The interpreter [default: the active virtual environment's, else python3]
    #[arg(long, value_name = "PATH")]
    pub python: Option<PathBuf>,
    /// Modules to import before a script starts
    #[arg(long, value_name = "MODULES", value_delimiter = ',')]
    preload: Vec<String>,
    /// Stop a script after this long [default: 300]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
    /// Memory for a script and its children together [default: 2048]
    #[arg(long, value_name = "N")]
    memory_mb: Option<u64>,
    /// Tool calls that a script may have in flight at once [default: 64]
    #[arg(long, value_name = "N")]
    max_concurrency: Option<u64>,
    /// Tool calls that a script may make [default: 10000]
    #[arg(long, value_name = "N")]
    max_tool_calls: Option<u64>,
    /// Let scripts read this folder or file too
    #[arg(long, value_name = "DIR")]
    read: Vec<PathBuf>,
    /// Let scripts read and write this folder or file too
    #[arg(long, value_name = "DIR")]
    write: Vec<PathBuf>,
    /// Keep this folder or file unreadable, even inside an opened folder
    #[arg(long, value_name = "DIR")]
    hide: Vec<PathBuf>,
    /// Set a variable for scripts, or without a value pass yours on
    #[arg(long, value_name = "NAME[=VALUE]")]
    setenv: Vec<String>,
    /// Let scripts and commands reach this host through toolcell's proxy. Only an address opens a private one
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// How tool calls leave the cell
    #[arg(long, value_enum, default_value_t)]
    transport: Transport,
    /// What runs scripts [default: native, or on Windows wasm]
    #[arg(long, value_enum)]
    pub runtime: Option<RuntimeKind>,
    /// How scripts are confined
    #[arg(long, value_enum, default_value_t)]
    pub isolation: Isolation,
    /// Where scripts, commands and the file tools run: local, ssh://[USER@]HOST[:PORT], docker://IMAGE, podman://IMAGE,
    /// apptainer://IMAGE, singularity://IMAGE, modal://IMAGE, daytona://IMAGE or exec://PROGRAM [default: local]
    #[arg(long, value_name = "ENV")]
    env: Option<String>,
    /// One more argument for the environment's program, as in --env-option=--gpus=all
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    env_option: Vec<String>,
    /// Release a container, a connection or a cloud's sandbox that has not been used for this long [default: 300]
    #[arg(long, value_name = "SECONDS")]
    env_idle: Option<f64>,
    /// The SDK's own interpreter.
    #[arg(long, hide = true)]
    host_python: Option<PathBuf>,
    /// Append a line of JSON to this file for each tool call, and for each decision on a host
    #[arg(long, value_name = "FILE")]
    audit_log: Option<PathBuf>,
    /// Where toolcell keeps its caches, and the logs of background processes [default: $XDG_STATE_HOME/toolcell]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl SandboxOptions {
    pub fn into_config(self, mode: Mode) -> Result<Config> {
        let address = self.env.as_deref().map(Address::parse).transpose().blame("--env")?.flatten();
        let is_elsewhere = address.as_ref().is_some_and(|address| !address.shares_files());
        let mut profile =
            self.profile.as_deref().map(|name| Profile::load(name, is_elsewhere)).transpose()?.unwrap_or_default();
        let limits = &mut profile.limits;
        limits.timeout_seconds = self.timeout.unwrap_or(limits.timeout_seconds);
        limits.memory_mb = self.memory_mb.unwrap_or(limits.memory_mb);
        limits.max_concurrency = self.max_concurrency.unwrap_or(limits.max_concurrency);
        limits.tool_calls = self.max_tool_calls.unwrap_or(limits.tool_calls);
        profile.files.hide.extend(self.hide);
        profile.files.read.extend(self.read);
        profile.files.write.extend(self.write);
        profile.process.env.extend(self.setenv);
        for host in names(self.allow_host) {
            profile.network.allow.0.push(host.parse().blame("--allow-host")?);
        }
        let usual_state = default_state_dir().filter(|_| !is_elsewhere);
        profile.files.hide.extend(usual_state.as_ref().map(|state| state.join(Archive::FOLDER)));
        // The usual one too, since a later command without the option would trust it.
        profile.files.protect.extend(usual_state);
        let state_dir = self.state_dir.or_else(default_state_dir);
        if address.is_none() && !self.env_option.is_empty() {
            return Err(Error::invalid("--env-option needs an --env that is not local"));
        } else if address.as_ref().is_some_and(Address::shares_files) {
            // A container has another interpreter, but the host goes on running these.
            let prefix = self.host_python.as_deref().and_then(|python| python.parent()?.parent());
            let prefixes = std::env::var_os("VIRTUAL_ENV").map(PathBuf::from).into_iter().chain(prefix.map(Into::into));
            profile.files.protect.extend(prefixes.flat_map(crate::runtime::parts_of_prefix));
        }
        let idle = Limits::timeout(self.env_idle.unwrap_or(USUAL_IDLE_SECONDS)).blame("--env-idle")?;
        let (options, host_python) = (self.env_option.into_iter().map(Into::into).collect(), self.host_python);
        let destination = address.map(|address| Destination { address, options, idle, host_python });
        let runtime =
            Settings { python: self.python, preload: names(self.preload), transport: self.transport, state_dir, mode };
        Ok(Config {
            profile,
            isolation: self.isolation,
            kind: self.runtime,
            tools: names(self.tools),
            mcp_config: self.mcp_config,
            workspace: self.workspace,
            audit_log: self.audit_log,
            destination,
            runtime,
            capacity: Capacity::ONE_RUN,
        })
    }
}

/// A list as people type it: `a, b,` is `a` and `b`.
fn names(list: Vec<String>) -> Vec<String> {
    list.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect()
}

pub fn default_state_dir() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(os::state_home)?.join("toolcell"))
}
