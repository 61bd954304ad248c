//! `toolcell run`.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::OptionFuture;

use super::options::SandboxOptions;
use crate::engine::{FailureKind, Mode, Request, RunResult, Script, Streams, source_of_text};
use crate::error::Context;
use crate::sandbox::{Snapshot, os};
use crate::tools::Census;
use crate::util::shell_exit_code;
use crate::{Error, Result};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("script").required(true))]
pub struct Arguments {
    /// The script, or `-` to read it from standard input
    #[arg(group = "script")]
    file: Option<PathBuf>,
    /// The script itself
    #[arg(short = 'c', group = "script", allow_hyphen_values = true)]
    code: Option<OsString>,
    /// Print only the result, as JSON
    #[arg(long)]
    json: bool,
    /// The script keeps another toolcell's cells. It is shown its processes, and is ended once a guard has lapsed.
    #[arg(long, hide = true)]
    for_keeper: bool,
    #[command(flatten)]
    sandbox: SandboxOptions,
    /// The script's arguments
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<OsString>,
}

pub async fn run(Arguments { file, code, json, for_keeper, sandbox, arguments }: Arguments) -> Result<u8> {
    let is_piped = file.as_deref() == Some(Path::new("-"));
    let stdin = if is_piped { None } else { os::stdin_for_script().context("pass standard input on")? };
    let mut config = sandbox.into_config(Mode::Once { stdin, merges_output: !json && os::outputs_are_one() })?;
    config.profile.process.is_keeper = for_keeper;
    // One byte more than is allowed, for the engine to refuse.
    let read = |from: &mut dyn Read| {
        let mut source = Vec::new();
        from.take(config.profile.limits.message_bytes() as u64 + 1).read_to_end(&mut source).map(|_| source.into())
    };
    let (source, path) = match (code, file) {
        (Some(code), _) => {
            (source_of_text(String::from_utf8(code.into_encoded_bytes()).blame("the script given with -c")?), None)
        }
        (_, Some(file)) if !is_piped => (
            std::fs::File::open(&file).and_then(|mut opened| read(&mut opened)).blame(file.display())?,
            os::real_path(&file).ok(),
        ),
        _ => (read(&mut std::io::stdin()).blame("standard input")?, None),
    };
    if source.starts_with(b"\xff\xfe") || source.starts_with(b"\xfe\xff") {
        return Err(Error::invalid("the script is UTF-16, which Python does not read; save it as UTF-8"));
    }

    let engine = super::start_engine(config).await?;
    let script = Script { source, path, arguments, wants_value: json, ..Script::default() };
    let streams =
        (!json).then(|| Streams { stdout: Box::new(tokio::io::stdout()), stderr: Box::new(tokio::io::stderr()) });
    let snapshot = if for_keeper { engine.snapshot()? } else { None };
    let caller = snapshot.as_ref().map(|snapshot| Arc::new(Census { forbidden: snapshot.view.absent.clone() }) as _);
    let own = Vec::from_iter(for_keeper.then(Census::tool).transpose()?);
    let request =
        Request { streams, caller, ..Request::new(script, Arc::new(engine.toolbox.allowlist(&own, None, None)?)) };
    let (stop, cancel) = (super::told_to_stop()?, request.cancel.clone());
    tokio::spawn(async move {
        let outdated = OptionFuture::from(snapshot.as_ref().map(Snapshot::outdated));
        tokio::select! { () = stop => {}, Some(()) = outdated => eprintln!("its sandbox was ended, since {}", Snapshot::OUTDATED) }
        cancel.cancel();
    });
    let outcome = engine.execute_alone(request).await;
    if let Ok(result) = &outcome {
        // A reader that has gone is no failure of the run.
        let _ =
            if json { std::io::stdout().write_all(&crate::rpc::codec::to_line(result, 0)) } else { explain(result) };
    }
    engine.shut_down().await;
    outcome.map(|result| shell_exit_code(result.exit_code) as u8)
}

/// Says what the script's own output does not.
fn explain(result: &RunResult) -> std::io::Result<()> {
    let mut stderr = std::io::stderr().lock();
    match (result.error_kind, result.error.as_deref()) {
        (Some(FailureKind::Exception | FailureKind::Exit | FailureKind::Interrupted), _) | (_, None) => {}
        (Some(FailureKind::Timeout), Some(error)) => writeln!(stderr, "toolcell: {error}")?,
        // The rest is the traceback, which the script has printed.
        (_, Some(error)) => writeln!(stderr, "toolcell: {}", error.lines().next().unwrap_or_default())?,
    }
    if !result.discarded.is_empty() {
        writeln!(stderr, "toolcell: discarded {:?}; name a --workspace to keep files", result.discarded)?;
    }
    if !result.artifacts.is_empty() {
        let names: Vec<_> = result.artifacts.iter().map(|artifact| &artifact.name).collect();
        writeln!(stderr, "toolcell: discarded the artifacts {names:?}; --json returns them")?;
    }
    Ok(())
}
