//! The command line.

pub mod config;
mod doctor;
mod hermes;
mod options;
mod run;
mod serve;
mod wasm;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::engine::{Config, Engine};
use crate::error::Context;
use crate::terminal::rules::Review;
use crate::tools::web::page::Page;
use crate::{Error, Result, worker};

/// toolcell itself failed, as opposed to the script.
const COULD_NOT_RUN: u8 = 125;
/// The processor time for parsing one command, and one page.
const REVIEW_SECONDS: u64 = 2;
const PAGE_SECONDS: u64 = 20;

/// Runs Python scripts in cells that the kernel confines, with checked tool calls
#[derive(Parser)]
#[command(name = "toolcell", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one script
    ///
    /// Exits with the script's code, 124 after a timeout, or 125 if toolcell could not run it.
    Run(Box<run::Arguments>),
    /// Run scripts for clients, over HTTP and WebSocket or on standard input and output
    Serve(Box<serve::Arguments>),
    /// Serve the tool `execute_code` to an MCP host, on standard input and output
    Mcp(Box<options::SandboxOptions>),
    /// Show what this machine can enforce, by trying it, and how to mend what it cannot
    Doctor(doctor::Arguments),
    /// Have the Hermes agent's `execute_code` run in toolcell, undo that, or prove that it does
    Hermes(hermes::Arguments),
    /// Build the WebAssembly guest, which a wheel carries and a plain cargo build lacks. It needs Python and pip
    BuildWasm(wasm::Arguments),
    #[command(hide = true, subcommand)]
    Parse(Parsed),
}

/// What a worker parses.
#[derive(Subcommand)]
enum Parsed {
    Shell,
    Page,
}

pub fn main() -> ExitCode {
    let command = match parse() {
        Ok(Command::Parse(parsed)) => {
            let served = match parsed {
                Parsed::Shell => worker::serve(REVIEW_SECONDS, |command: String| Review::of(&command)),
                Parsed::Page => worker::serve(PAGE_SECONDS, Page::of),
            };
            return served.map_or(COULD_NOT_RUN.into(), |()| ExitCode::SUCCESS);
        }
        Ok(command) => command,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { COULD_NOT_RUN.into() } else { ExitCode::SUCCESS };
        }
    };
    let log = start_log(matches!(&command, Command::Serve(arguments) if !arguments.stdio));
    // One thread: a run is a handful of system calls, and waking a second would cost more than they do.
    let outcome =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("start").and_then(|runtime| {
            let outcome = runtime.block_on(async {
                match command {
                    Command::Run(arguments) => run::run(*arguments).await,
                    Command::Serve(arguments) => serve::serve(*arguments).await,
                    Command::Mcp(sandbox) => serve::mcp(*sandbox).await,
                    Command::Hermes(arguments) => hermes::hermes(arguments),
                    Command::BuildWasm(arguments) => wasm::build(arguments),
                    Command::Doctor(arguments) => doctor::doctor(arguments).await,
                    Command::Parse(_) => unreachable!("a worker has no runtime"),
                }
            });
            // A read of standard input may never return.
            runtime.shutdown_background();
            outcome
        });
    drop(log);
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("toolcell: {error}");
        COULD_NOT_RUN
    }))
}

fn parse() -> std::result::Result<Command, clap::Error> {
    let command = Arguments::try_parse()?.command;
    let Command::Serve(given) = &command else { return Ok(command) };
    let Some(file) = &given.config else { return Ok(command) };
    let config =
        config::load(file).map_err(|error| clap::Error::raw(clap::error::ErrorKind::Io, format!("{error}\n")))?;
    // The file's options come first, so that the command line overrides them.
    let all = std::env::args_os().take(2).chain(config.arguments).chain(std::env::args_os().skip(2));
    let mut command = Arguments::try_parse_from(all)?.command;
    if let Command::Serve(arguments) = &mut command {
        arguments.users = config.users;
    }
    Ok(command)
}

/// A listening server logs by default, as JSON unless to a terminal. It drops lines that nobody reads, and never waits.
fn start_log(is_listening: bool) -> Option<tracing_appender::non_blocking::WorkerGuard> {
    const UNWRITTEN_LINES: usize = 8192;
    let named = std::env::var("TOOLCELL_LOG").ok().and_then(|level| level.parse::<LevelFilter>().ok());
    // Only our own lines, since a library's may quote a request.
    let ours = Targets::new().with_target("toolcell", named.or(is_listening.then_some(LevelFilter::INFO))?);
    let (log, lines) = (tracing_subscriber::registry().with(ours), tracing_subscriber::fmt::layer());
    if !is_listening {
        log.with(lines.with_writer(std::io::stderr)).init();
        return None;
    }
    let lossy = tracing_appender::non_blocking::NonBlockingBuilder::default().buffered_lines_limit(UNWRITTEN_LINES);
    let (writer, guard) = lossy.finish(std::io::stderr());
    match std::io::stderr().is_terminal() {
        true => log.with(lines.with_writer(writer)).init(),
        false => log.with(lines.json().flatten_event(true).with_writer(writer)).init(),
    }
    Some(guard)
}

async fn start_engine(config: Config) -> Result<Engine> {
    // A signal must not end the process outright, which would leave the MCP servers or a back end's program running.
    let engine = match config.mcp_config.is_some() || config.destination.is_some() {
        false => Engine::start(config).await?,
        true => tokio::select! {
            () = told_to_stop()? => return Err(Error::unavailable("it was stopped as it started")),
            engine = Engine::start(config) => engine?,
        },
    };
    for (server, problem) in engine.toolbox.servers.failures() {
        eprintln!("toolcell: the MCP server {server:?} has no tools for now: {problem}");
    }
    Ok(engine)
}

fn told_to_stop() -> Result<impl Future<Output = ()>> {
    crate::sandbox::os::told_to_stop().context("listen for signals")
}
