//! Sees one script through, from its start in a cell to its result.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use toolcell_keeper::wire::{Ending, Order};
use toolcell_keeper::{Access, View};

use super::capture::{Capture, Stream, pump};
use super::report::{Report, read_report};
use super::verdict::{Stop, Verdict, verdict};
use super::{Engine, Request, RunResult, Truncated, leftovers};
use crate::Result;
use crate::broker::Broker;
use crate::error::Context;
use crate::runtime::{Cell, Keeper, Lease};
use crate::tools::Router;

/// A run that ends sooner never wakes its keeper's watchdog.
const UNWATCHED: Duration = Duration::from_millis(3);
/// How long an interrupted script has to unwind.
const GRACE: Duration = Duration::from_millis(250);
/// How long the kernel gets to end a killed cell before the result goes out regardless.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Outcome {
    report: Option<Report>,
    stop: Option<Stop>,
    /// `None` if the keeper was lost.
    ending: Option<Ending>,
}

pub(super) async fn run(
    engine: &Engine,
    mut cell: Lease,
    mut request: Request,
    timeout: Duration,
    is_throw_away: bool,
) -> Result<RunResult> {
    let limits = engine.limits();
    let router = Arc::new(Router { workspace: cell.workspace.clone(), caller: request.caller.take() });
    let broker = Arc::new(Broker::new(
        request.allowlist.clone(),
        router,
        *limits,
        engine.audit.clone(),
        request.trace_id.clone(),
    ));
    cell.begin(&request.script, &request.allowlist.stub, broker.clone())
        .await
        .context("hand the script to its cell")?;
    let started = Instant::now();

    let kept_bytes = (limits.output_kb << 10) as usize;
    let (mut output, mut errors) = (Capture::new(kept_bytes), Capture::new(kept_bytes));
    let Cell { keeper, reports, stdout, stderr, view, workspace, .. } = &mut *cell;
    let (ended, cancel) = (CancellationToken::new(), &request.cancel);
    let copy = async |pipe, stream: Option<&mut Stream>, capture: &mut Capture| {
        // Nobody reads the output any more, as with `| head`.
        if pump(pipe, if let Some(stream) = stream { stream } else { capture }, &ended).await.is_err() {
            cancel.cancel();
        }
    };
    let supervise = async {
        let outcome =
            supervise(keeper, read_report(reports, kept_bytes), view, &broker, cancel, started + timeout).await;
        broker.close();
        workspace.close();
        ended.cancel();
        (outcome, started.elapsed())
    };
    let (to_stdout, to_stderr) =
        request.streams.as_mut().map(|streams| (&mut streams.stdout, &mut streams.stderr)).unzip();
    let ((outcome, duration), (), ()) =
        tokio::join!(biased; supervise, copy(&*stdout, to_stdout, &mut output), copy(&*stderr, to_stderr, &mut errors));

    let verdict = verdict(outcome.stop, outcome.ending.as_ref(), outcome.report.as_ref(), &engine.policy, timeout);
    let mut result = blank_result(engine, verdict, request.trace_id);
    let mut truncated = Truncated::default();
    (result.output, truncated.output) = output.finish();
    (result.stderr, truncated.stderr) = errors.finish();
    if let Some(report) = outcome.report {
        (result.value, truncated.value) = (report.value, report.value_omitted);
    }
    result.truncated = Some(truncated).filter(|truncated| *truncated != Truncated::default());
    (result.tool_calls_made, result.tool_calls_failed) = (broker.calls_made(), broker.calls_failed());
    result.duration_seconds = duration.as_micros() as f64 / 1e6;
    if let Some(ending) = outcome.ending {
        (result.cpu_seconds, result.peak_memory_mb) =
            ((ending.cpu_seconds * 1e6).round() / 1e6, ending.peak_memory_kb.div_ceil(1024));
    }
    (result.artifacts, result.discarded) = leftovers::artifacts(&cell.private, (limits.artifacts_mb << 20) as usize);
    if is_throw_away {
        result.discarded.extend(leftovers::discarded(&cell.workspace.root));
    }
    Ok(result)
}

pub(super) fn cancelled_before_start(engine: &Engine, request: Request) -> RunResult {
    blank_result(engine, verdict(Some(Stop::Cancelled), None, None, &engine.policy, Duration::ZERO), request.trace_id)
}

fn blank_result(engine: &Engine, verdict: Verdict, trace_id: String) -> RunResult {
    let Verdict { status, failure, exit_code } = verdict;
    let (error_kind, error) = failure.unzip();
    RunResult {
        status,
        output: String::new(),
        stderr: String::new(),
        value: None,
        error,
        error_kind,
        exit_code,
        tool_calls_made: 0,
        tool_calls_failed: 0,
        duration_seconds: 0.0,
        cpu_seconds: 0.0,
        peak_memory_mb: 0,
        truncated: None,
        artifacts: Vec::new(),
        discarded: Vec::new(),
        isolation: engine.policy.tier.name(),
        transport: engine.transport,
        trace_id,
    }
}

/// Waits for the script's end. A script that succeeds and leaves nothing behind is taken at the
/// runner's word, which spares waiting for its process to exit. Otherwise the keeper decides.
async fn supervise(
    keeper: &Keeper,
    report: impl Future<Output = Option<Report>>,
    view: &View,
    broker: &Broker,
    cancel: &CancellationToken,
    deadline: Instant,
) -> Outcome {
    let (mut outcome, mut report, mut has_reported) = (Outcome::default(), pin!(report), false);
    // What to do when the timer next fires.
    let mut next = Some(Order::Watch);
    let mut timer = pin!(sleep_until(deadline.min(Instant::now() + UNWATCHED)));
    loop {
        let stop = tokio::select! {
            biased;
            report = &mut report, if !has_reported => {
                has_reported = true;
                let usage = report.as_ref().and_then(|report| report.usage);
                outcome.report = report;
                let Some((cpu_seconds, peak_memory_kb)) = usage else { continue };
                let mut ending = Ending { cpu_seconds, peak_memory_kb, ..Ending::default() };
                // The report may be forged. A cell that can reach the host's files must not outlast it.
                if view.entries.iter().any(|(_, access)| *access == Access::Write) {
                    ending = tokio::time::timeout(KILL_PATIENCE, keeper.stop()).await.ok().flatten().unwrap_or(ending);
                }
                return Outcome { ending: Some(ending), ..outcome };
            }
            ending = keeper.ending() => {
                // Every writer is gone, so a report that is still unread is whole and ends.
                if !has_reported && ending.is_some() {
                    outcome.report = tokio::time::timeout(GRACE, report).await.ok().flatten();
                }
                return Outcome { ending, ..outcome };
            }
            () = cancel.cancelled(), if outcome.stop.is_none() => Stop::Cancelled,
            () = &mut timer => match next {
                Some(Order::Interrupt) => Stop::Timeout,
                Some(order) => {
                    let _ = keeper.order(order);
                    let is_kill = matches!(order, Order::Kill);
                    next = (!is_kill).then_some(Order::Interrupt);
                    timer.as_mut().reset(if is_kill { Instant::now() + KILL_PATIENCE } else { deadline });
                    continue;
                }
                None => return outcome,
            },
        };
        outcome.stop = Some(stop);
        broker.close();
        let _ = keeper.order(Order::Watch).and_then(|()| keeper.order(Order::Interrupt));
        next = Some(Order::Kill);
        timer.as_mut().reset(Instant::now() + GRACE);
    }
}
