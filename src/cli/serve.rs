//! `toolcell serve`.

use std::io::Write;
use std::net::ToSocketAddrs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;

use super::options::SandboxOptions;
use super::{start_engine, told_to_stop};
use crate::engine::{Capacity, Config, Mode};
use crate::error::Context;
use crate::sandbox::Limits;
use crate::sandbox::os::{parent_gone, raise_open_files};
use crate::server::http::guard::{ADMIN, Access};
use crate::server::http::{Server, tls};
use crate::util::random_hex;
use crate::{Error, Result};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Arguments {
    /// Serve one client JSON-RPC on standard input and output, one message on each line, and do not listen
    #[arg(long, conflicts_with_all = ["host", "port", "ready_file", "tls_cert", "server_name", "allow_origin"])]
    pub stdio: bool,
    /// A TOML file of these options, and of further users' tokens
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any that is free
    #[arg(long, value_name = "N", default_value_t = 8123)]
    port: u16,
    /// Write the port, the token and the process id here, once the server answers
    #[arg(long, value_name = "FILE")]
    ready_file: Option<PathBuf>,
    /// Serve HTTPS, with this chain of certificates in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key, in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// A name that clients reach the server by, besides localhost and its addresses
    #[arg(long, value_name = "NAME")]
    server_name: Vec<String>,
    /// Let pages of this origin call the server
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Scripts in progress at once
    #[arg(long, value_name = "N", default_value_t = Capacity::USUAL.runs as u16, value_parser = clap::value_parser!(u16).range(1..))]
    max_runs: u16,
    /// Requests that one user may have waiting
    #[arg(long, value_name = "N", default_value_t = Capacity::USUAL.queue as u32)]
    max_queue: u32,
    /// Sessions open at once, forks included
    #[arg(long, value_name = "N", default_value_t = Capacity::USUAL.sessions as u32)]
    max_sessions: u32,
    /// Close a session that has not been used for this long
    #[arg(long, value_name = "SECONDS", default_value = "3600", value_parser = seconds)]
    session_idle: Duration,
    /// Drop a client that is idle, or sends or reads nothing, for this long
    #[arg(long, value_name = "SECONDS", default_value = "20", value_parser = seconds)]
    client_timeout: Duration,
    /// After SIGTERM, cancel the runs that are left after this long
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    drain_timeout: Duration,
    /// Cancel the runs and exit when the process that started the server does
    #[arg(long)]
    exit_with_parent: bool,
    #[command(flatten)]
    sandbox: SandboxOptions,
    /// Names and tokens, from the configuration file.
    #[arg(skip)]
    pub users: Vec<(String, String)>,
}

fn seconds(text: &str) -> Result<Duration> {
    Limits::timeout(text.parse().blame("it is not a number")?)
}

pub async fn serve(mut arguments: Arguments) -> Result<u8> {
    // Each cell holds about a dozen descriptors here.
    raise_open_files();
    let orphaned = CancellationToken::new();
    if arguments.exit_with_parent {
        let (gone, orphaned) = (parent_gone().context("watch the parent process")?, orphaned.clone());
        tokio::spawn(gone.map(move |()| orphaned.cancel()));
    }

    let mut config = std::mem::take(&mut arguments.sandbox).into_config(Mode::Warm)?;
    config.capacity = Capacity {
        runs: arguments.max_runs.into(),
        queue: arguments.max_queue as usize,
        sessions: arguments.max_sessions as usize,
        session_idle: arguments.session_idle,
    };
    let Arguments { config: file, ready_file, tls_key, tls_cert, .. } = &arguments;
    config.profile.files.hide.extend([file, ready_file, tls_key].into_iter().flatten().cloned());
    config.profile.files.protect.extend(tls_cert.clone());
    if !arguments.stdio {
        return listen(arguments, config, orphaned).await.map(|()| 0);
    }
    let (engine, stop) = (Arc::new(start_engine(config).await?), told_to_stop()?);
    crate::server::stdio::serve(engine.clone(), orphaned.run_until_cancelled(stop).map(drop)).await;
    engine.shut_down().await;
    Ok(0)
}

/// `toolcell mcp`.
pub async fn mcp(sandbox: SandboxOptions) -> Result<u8> {
    raise_open_files();
    let engine =
        Arc::new(start_engine(Config { capacity: Capacity::USUAL, ..sandbox.into_config(Mode::Warm)? }).await?);
    crate::server::mcp::serve_stdio(engine.clone(), told_to_stop()?).await;
    engine.shut_down().await;
    Ok(0)
}

async fn listen(arguments: Arguments, config: Config, orphaned: CancellationToken) -> Result<()> {
    let Arguments { host, port, ready_file, tls_cert, tls_key, server_name, allow_origin, users, .. } = arguments;
    let found = (host.trim_matches(['[', ']']), port).to_socket_addrs().blame(format_args!("--host {host}"))?;
    let address = found.min_by_key(|address| address.is_ipv6()).ok_or("it has no address").blame("--host")?;
    let given = std::env::var_os("TOOLCELL_TOKEN").map(|token| token.to_string_lossy().trim().to_owned());
    let token = given.clone().unwrap_or_else(random_hex::<32>);
    let access = Access {
        users: checked_users([(ADMIN.into(), token.clone())].into_iter().chain(users))?,
        is_on_loopback: address.ip().is_loopback(),
        names: server_name.into_iter().chain([host]).collect(),
        origins: allow_origin.iter().map(|origin| origin.trim_end_matches('/').into()).collect(),
    };
    let tls = tls_cert.zip(tls_key).map(|(certificates, key)| tls(&certificates, &key)).transpose()?;
    let scheme = if tls.is_some() { "https" } else { "http" };
    let server = Server::bind(address, tls, arguments.client_timeout)?;
    // One that an earlier server left must not be taken for this one's.
    let _ = ready_file.as_ref().map(std::fs::remove_file);

    let (engine, address, stop) = (Arc::new(start_engine(config).await?), server.address()?, told_to_stop()?);
    let serve = async {
        ready_file.iter().try_for_each(|path| engine.check_hidden(path))?;
        let ready = ready_file.as_deref().map(|path| announce(path, address.port(), &token)).transpose()?;
        let url = format!("{scheme}://{address}");
        tracing::info!(target: "toolcell::server", url, isolation = engine.facts().isolation, "listening");
        if given.is_none() && ready.is_none() {
            writeln!(std::io::stdout(), "toolcell is at {url}, with the token {token}").context("show the token")?;
        }
        let drain = async {
            orphaned.run_until_cancelled(stop).await;
            tracing::info!(target: "toolcell::server", "draining");
            drop(ready);
        };
        let abort = async {
            let told_again = async { told_to_stop()?.map(Result::Ok).await };
            orphaned.run_until_cancelled(tokio::time::timeout(arguments.drain_timeout, told_again)).await;
        };
        server.serve(engine.clone(), access, drain, abort).await;
        Ok(())
    };
    let served = serve.await;
    engine.shut_down().await;
    served
}

fn checked_users(users: impl Iterator<Item = (String, String)>) -> Result<Vec<(Arc<str>, String)>> {
    let mut checked: Vec<(Arc<str>, String)> = Vec::new();
    for (name, token) in users {
        let subject =
            if checked.is_empty() { "TOOLCELL_TOKEN".into() } else { format!("the token of the user {name:?}") };
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::invalid(format_args!(
                "{subject} must be ASCII letters, digits or signs, and not empty"
            )));
        } else if let Some((other, _)) = checked.iter().find(|(other, known)| **other == name || *known == token) {
            return Err(Error::invalid(format_args!("the user {name:?} has the name or the token of {other:?}")));
        }
        checked.push((name.into(), token));
    }
    Ok(checked)
}

/// Writes the ready file whole, with mode 600. Dropping the result removes it.
fn announce(path: &Path, port: u16, token: &str) -> Result<tempfile::TempPath> {
    let write = || {
        let path = std::path::absolute(path)?;
        let mut staged = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        writeln!(staged, "{}", serde_json::json!({"port": port, "token": token, "pid": std::process::id()}))?;
        staged.persist(&path)?;
        tempfile::TempPath::try_from_path(path)
    };
    write().blame(format_args!("--ready-file {}", path.display()))
}
