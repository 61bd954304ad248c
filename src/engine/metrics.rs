//! What the engine counts, and its line in the log for each run.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::{Engine, RunResult, Variables};
use crate::Result;

pub(super) struct Metrics {
    runs: Family<[(&'static str, &'static str); 1], Counter>,
    run_seconds: Histogram,
    queue_seconds: Histogram,
    tool_calls: Counter,
    tool_failures: Counter,
    restores: Counter,
}

impl Metrics {
    pub fn new() -> Self {
        let seconds = || Histogram::new(exponential_buckets(0.00025, 4.0, 11));
        Metrics {
            runs: Family::default(),
            run_seconds: seconds(),
            queue_seconds: seconds(),
            tool_calls: Counter::default(),
            tool_failures: Counter::default(),
            restores: Counter::default(),
        }
    }

    pub fn waited(&self, time: Duration) {
        self.queue_seconds.observe(time.as_secs_f64());
    }

    pub fn called(&self, calls: u64, failures: u64) {
        self.tool_calls.inc_by(calls);
        self.tool_failures.inc_by(failures);
    }

    pub fn ran(&self, trace_id: &str, outcome: &Result<RunResult>) {
        let status = outcome.as_ref().map_or("refused", |result| result.status.name());
        self.runs.get_or_create(&[("status", status)]).inc();
        // An error's text may quote the request, and so stays out of the log.
        let result = match outcome {
            Ok(result) => result,
            Err(error) => return tracing::warn!(target: "toolcell::run", trace_id, status, kind = ?error.kind),
        };
        let (seconds, tool_calls) = (result.duration_seconds, result.tool_calls_made);
        self.run_seconds.observe(seconds);
        self.called(tool_calls, result.tool_calls_failed);
        self.restores.inc_by((result.variables == Some(Variables::Restored)).into());
        tracing::info!(target: "toolcell::run", trace_id, status, exit_code = result.exit_code, seconds, tool_calls);
    }
}

impl Engine {
    /// The figures as they are now.
    pub fn metrics(&self) -> Registry {
        let (mut registry, metrics) = (Registry::with_prefix("toolcell"), &self.metrics);
        registry.register("runs", "Runs that have ended", metrics.runs.clone());
        registry.register("run_duration_seconds", "How long scripts ran", metrics.run_seconds.clone());
        registry.register("queue_wait_seconds", "How long runs waited for their turn", metrics.queue_seconds.clone());
        registry.register("tool_calls", "Calls that reached a tool", metrics.tool_calls.clone());
        registry.register("tool_call_failures", "Those of them that failed", metrics.tool_failures.clone());
        registry.register("session_restores", "Returns to a checkpoint", metrics.restores.clone());
        let (waiting, running) = self.queue.load();
        for (name, help, value) in [
            ("queue_depth", "Requests that wait for their turn", waiting),
            ("runs_in_progress", "Runs that have started", running),
            ("sessions", "Open sessions", self.sessions.len()),
        ] {
            let gauge = Gauge::<i64>::default();
            gauge.set(value as i64);
            registry.register(name, help, gauge);
        }
        registry
    }
}
