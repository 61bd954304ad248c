//! Sees one script through, from its start in a cell to its result.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio_util::sync::CancellationToken;
use toolcell_keeper::private;
use toolcell_keeper::wire::Ending;

use super::output::{Kept, Overflow, Sink};
use super::queue::Turn;
use super::report::{Report, read_report};
use super::setting::Setting;
use super::supervise::{Outcome, Watch};
use super::verdict::{Stop, Verdict, verdict};
use super::{Engine, Request, RunResult, Truncated, leftovers, notices};
use crate::broker::Broker;
use crate::capture::Capture;
use crate::environment::Disk;
use crate::error::Context;
use crate::runtime::{Cell, Channels, KEEPER_PATIENCE, Lease, Output};
use crate::sandbox::Limits;
use crate::terminal::{self, Terminal};
use crate::tools::files::{Workspace, transfer};
use crate::{Result, Stream};

/// What a fresh run and a session's have in common.
pub(super) struct Run<'a> {
    pub engine: &'a Engine,
    pub request: Request,
    pub limits: Limits,
    pub broker: Arc<Broker>,
    pub workspace: Arc<Workspace>,
    terminal: Option<Arc<Terminal>>,
    turn: Turn,
    started: Instant,
}

/// How one is attended to.
pub(super) struct Manner<'a> {
    /// What to send the interpreter first.
    pub order: &'a [u8],
    pub is_final: fn(&Report) -> bool,
    pub on_long_run: &'a (dyn Fn() + Sync),
    /// The folder and the start of the names for output that is too long.
    pub overflow: Option<(&'a dyn Disk, &'a str)>,
}

pub(super) struct Attended {
    pub outcome: Outcome,
    duration: Duration,
    output: [Kept; 2],
}

impl<'a> Run<'a> {
    pub fn new(engine: &'a Engine, (mut request, limits, turn): (Request, Limits, Turn), setting: Setting) -> Self {
        let terminal = setting.terminal.clone();
        let (broker, workspace) = engine.broker(&mut request, limits, setting, terminal::Manner::Script);
        Run { engine, request, limits, broker: Arc::new(broker), workspace, terminal, turn, started: Instant::now() }
    }

    /// Waits for the script's end, has `conclude` get the keeper's account of it, and collects the output.
    pub async fn attend<F: Future<Output = Outcome>>(
        &mut self,
        Channels { keeper, orders, reports, stdout, stderr }: Channels<'_>,
        manner: Manner<'_>,
        conclude: impl FnOnce(Outcome) -> F,
    ) -> Attended {
        let Run { engine, request, limits, broker, workspace, terminal, turn, started } = self;
        let Manner { order, is_final, on_long_run, overflow } = manner;
        let kept_bytes = (limits.output_kb << 10) as usize;
        let room = ((limits.scratch_mb << 20) / 4).min((limits.memory_mb << 20) / 4) as usize;
        let sink = |stream, suffix, writer| Sink {
            stream,
            capture: Capture::new(kept_bytes),
            writer,
            events: request.events.clone(),
            unfinished: Vec::new(),
            overflow: overflow.map(|(folder, name)| Overflow::new(folder, format!("{name}.{suffix}"), room)),
        };
        let (to_stdout, to_stderr) = request.streams.take().map(|streams| (streams.stdout, streams.stderr)).unzip();
        let (mut output, mut errors) =
            (sink(Stream::Stdout, "stdout", to_stdout), sink(Stream::Stderr, "stderr", to_stderr));
        let (ended, cancel) = (CancellationToken::new(), &request.cancel);
        if !order.is_empty() {
            *started = Instant::now();
        }
        let copy = async |pipe: &mut dyn Output, sink: &mut Sink| {
            // Nobody reads the output any more, as with `| head`.
            if sink.pump(pipe, &ended).await.is_err() {
                cancel.cancel();
            }
        };
        let report = async {
            orders.write_all(order).await.ok()?;
            read_report(&mut &mut *reports, kept_bytes).await
        };
        let spared = || request.spared.as_ref().map_or(Duration::ZERO, |spared| spared.total());
        let timeout = || (limits.time() + spared()).min(engine.limits().time());
        let supervise = async {
            let watch = Watch { keeper, broker, cancel, turn: &mut *turn, timeout: &timeout, is_final, on_long_run };
            let outcome = watch.supervise(report).await;
            // What follows can take as long as a script makes it.
            turn.make_way();
            broker.abandon();
            workspace.close();
            let outcome = conclude(outcome).await;
            ended.cancel();
            (outcome, started.elapsed())
        };
        let news = terminal.as_ref().map(|terminal| (&terminal.journal, terminal.journal.last_number()));
        let tell = async {
            let (journal, place) = news?;
            notices::forward(journal, place, request.events.as_ref()?, &ended).await
        };
        engine.vigil.keep_for_a_script(&engine.queue);
        let ((outcome, duration), (), (), _) =
            tokio::join!(biased; supervise, copy(stdout, &mut output), copy(stderr, &mut errors), tell);
        engine.vigil.end();
        Attended { outcome, duration, output: [output.finish().await, errors.finish().await] }
    }

    /// `out` is the folder of its artifacts.
    pub async fn result(
        &mut self,
        Attended { outcome, duration, output }: Attended,
        cell: &dyn Cell,
        out: &str,
    ) -> RunResult {
        let Outcome { report, stop, ending, loss, .. } = outcome;
        let verdict = match loss {
            Some(loss) => Verdict::lost(&loss),
            None => verdict(stop, ending.as_ref(), report.as_ref(), &self.engine.policy, &self.limits),
        };
        let mut result = RunResult::new(self.engine, verdict, self.request.trace_id.clone());
        let [output, stderr] = output;
        let (value, value_omitted) = report.map_or((None, 0), |report| (report.value, report.value_omitted));
        let truncated = Truncated {
            output: output.omitted,
            stderr: stderr.omitted,
            value: value_omitted,
            output_file: output.file,
            stderr_file: stderr.file,
        };
        (result.output, result.stderr, result.value) = (output.text, stderr.text, value);
        result.truncated = Some(truncated).filter(|truncated| *truncated != Truncated::default());
        (result.tool_calls_made, result.tool_calls_failed) = (self.broker.calls_made(), self.broker.calls_failed());
        result.duration_seconds = duration.as_micros() as f64 / 1e6;
        if let Some(ending) = ending {
            (result.cpu_seconds, result.peak_memory_mb) =
                ((ending.cpu_seconds * 1e6).round() / 1e6, ending.peak_memory_kb.div_ceil(1024));
        }
        (result.artifacts, result.discarded) =
            leftovers::artifacts(&cell.premises().private, out, self.artifact_bytes()).await;
        result
    }

    fn artifact_bytes(&self) -> usize {
        (self.limits.artifacts_mb << 20) as usize
    }

    /// Runs the script that `cell` was offered, which is the end of that cell.
    pub async fn once(mut self, mut lease: Box<dyn Lease>, is_throw_away: bool) -> Result<RunResult> {
        transfer::put(&self.workspace, std::mem::take(&mut self.request.files), is_throw_away).await?;
        if self.limits.memory_mb < self.engine.limits().memory_mb {
            lease.lower_memory(self.limits.memory_mb << 20).await?;
        }
        self.started = Instant::now();
        let Request { script, allowlist, .. } = &self.request;
        lease.begin(script, &allowlist.stub, self.broker.clone()).await.context("hand the script to its cell")?;

        let (cell, channels) = lease.channels();
        let keeper = channels.keeper;
        // A script that succeeds and leaves nothing behind is taken at the runner's word, which spares
        // waiting for its process to exit.
        let manner =
            Manner { order: &[], is_final: |report| report.usage.is_some(), on_long_run: &|| {}, overflow: None };
        let terminal = self.terminal.clone();
        let conclude = async |outcome: Outcome| {
            if let Some(terminal) = terminal {
                terminal.close().await;
            }
            let usage = outcome.report.as_ref().and_then(|report| report.usage).filter(|_| outcome.ending.is_none());
            let Some((cpu_seconds, peak_memory_kb)) = usage else { return outcome };
            let mut ending = Ending { cpu_seconds, peak_memory_kb, ..Ending::default() };
            // The report may be forged. A cell that can reach the host's files must not outlast it.
            if cell.can_write_to_host() {
                ending = tokio::time::timeout(KEEPER_PATIENCE, keeper.stop()).await.ok().flatten().unwrap_or(ending);
            }
            Outcome { ending: Some(ending), ..outcome }
        };
        let attended = self.attend(channels, manner, conclude).await;

        let mut result = self.result(attended, cell, private::OUT).await;
        let workspace = &cell.premises().workspace;
        result.fetched = transfer::get(workspace, std::mem::take(&mut self.request.fetch), self.artifact_bytes()).await;
        if is_throw_away {
            result.discarded.extend(leftovers::discarded(&workspace.disk).await);
        }
        Ok(result)
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.broker.abandon();
    }
}

pub(super) fn cancelled_before_start(engine: &Engine, trace_id: String) -> RunResult {
    RunResult::new(engine, verdict(Some(Stop::Cancelled), None, None, &engine.policy, engine.limits()), trace_id)
}
