//! The command line.

mod doctor;
mod options;
mod run;
mod stdin;

use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use self::options::SandboxOptions;
use crate::Result;
use crate::engine::{Engine, Mode};
use crate::error::Context;

/// toolcell itself failed, as opposed to the script.
const COULD_NOT_RUN: u8 = 125;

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
    Run(run::Arguments),
    /// Run scripts for a client that speaks JSON-RPC
    Serve {
        /// Serve one client on standard input and output, one message on each line
        #[arg(long, required = true)]
        stdio: bool,
        #[command(flatten)]
        sandbox: SandboxOptions,
    },
    /// Show what this machine can enforce, by trying it, and how to mend what it cannot
    Doctor(doctor::Arguments),
}

pub fn main() -> ExitCode {
    let command = match Arguments::try_parse() {
        Ok(arguments) => arguments.command,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { COULD_NOT_RUN.into() } else { ExitCode::SUCCESS };
        }
    };
    if let Some(level) = std::env::var("TOOLCELL_LOG").ok().and_then(|level| level.parse::<tracing::Level>().ok()) {
        tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).init();
    }
    // One thread: a run is a handful of system calls, and waking a second would cost more than they do.
    let outcome =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("start").and_then(|runtime| {
            let outcome = runtime.block_on(async {
                match command {
                    Command::Run(arguments) => run::run(arguments).await,
                    Command::Serve { sandbox, .. } => serve(sandbox).await,
                    Command::Doctor(arguments) => doctor::doctor(arguments).await,
                }
            });
            // A read of standard input may never return.
            runtime.shutdown_background();
            outcome
        });
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("toolcell: {error}");
        COULD_NOT_RUN
    }))
}

async fn serve(sandbox: SandboxOptions) -> Result<u8> {
    // Each cell holds about ten descriptors here.
    let mut open_files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    open_files.current = open_files.maximum;
    let _ = rustix::process::setrlimit(rustix::process::Resource::Nofile, open_files);

    let engine = Arc::new(Engine::start(sandbox.into_config(Mode::Warm)?).await?);
    crate::server::stdio::serve(engine.clone(), told_to_stop()?).await;
    engine.shut_down().await;
    Ok(0)
}

/// Completes at SIGINT or SIGTERM.
fn told_to_stop() -> Result<impl Future<Output = ()>> {
    let [interrupt, terminate] =
        [SignalKind::interrupt(), SignalKind::terminate()].map(|kind| signal(kind).context("listen for signals"));
    let (mut interrupt, mut terminate) = (interrupt?, terminate?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
