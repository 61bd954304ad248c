//! Says how a run ended, and if a limit ended it, which one and how to raise it.

use toolcell_keeper::Limit;
use toolcell_keeper::wire::Ending;

use super::report::{Cause, Report};
use super::{FailureKind, Status};
use crate::runtime::quarantine_notice;
use crate::sandbox::{Limits, Mechanism, Policy, Tier, os};
use crate::util::{INTERRUPTED_EXIT_CODE, TIMEOUT_EXIT_CODE};

/// How Python words a look-up or a connection that had no network to use.
const UNREACHABLE: [&str; 3] = [
    "[Errno -2] Name or service not known",
    "[Errno -3] Temporary failure in name resolution",
    "[Errno 101] Network is unreachable",
];

/// Why the server stopped a script.
#[derive(Clone, Copy)]
pub enum Stop {
    Timeout,
    Cancelled,
}

pub struct Verdict {
    pub status: Status,
    pub failure: Option<(FailureKind, String)>,
    pub exit_code: i32,
}

impl Verdict {
    pub fn lost(loss: &str) -> Self {
        let failure = (FailureKind::Internal, format!("{loss}; the script may have run, in part or whole"));
        Verdict { status: Status::Error, failure: Some(failure), exit_code: -os::SIGKILL }
    }
}

pub fn verdict(
    stop: Option<Stop>,
    ending: Option<&Ending>,
    report: Option<&Report>,
    policy: &Policy,
    limits: &Limits,
) -> Verdict {
    let said = report.map_or("", |report| report.error.trim_end());
    let with_detail = |headline: String| if said.is_empty() { headline } else { format!("{headline}\n{said}") };
    let (status, exit_code, mut failure) = match (stop, ending) {
        (Some(Stop::Timeout), _) => {
            let seconds = limits.timeout_seconds;
            let setting = if seconds < policy.profile.limits.timeout_seconds {
                "the request's timeout, up to --timeout"
            } else {
                "--timeout"
            };
            let headline = format!("run stopped at its {seconds} s time limit; raise it with {setting}");
            (Status::Timeout, TIMEOUT_EXIT_CODE, Some((FailureKind::Timeout, with_detail(headline))))
        }
        (Some(Stop::Cancelled), _) => (
            Status::Interrupted,
            INTERRUPTED_EXIT_CODE,
            Some((FailureKind::Interrupted, with_detail("run was cancelled".into()))),
        ),
        (None, None) => {
            (Status::Error, -os::SIGKILL, Some((FailureKind::Internal, "the cell was killed from outside".into())))
        }
        // The runner had finished, and was only waiting to be ended.
        (None, Some(ending))
            if ending.killed_for.is_none()
                && (ending.exit_code == 0 || report.is_some_and(|report| report.usage.is_some())) =>
        {
            (Status::Success, 0, None)
        }
        (None, Some(ending)) => {
            let cause = report.map_or(Cause::None, |report| report.cause);
            let failure = match (limit_hit(ending, cause, policy, limits), ending.exit_code) {
                (Some((kind, limit)), _) => (kind, with_detail(format!("run stopped at its {limit}"))),
                (None, ..0) => (
                    FailureKind::Signal,
                    with_detail(format!("script was killed by {}", signal_name(-ending.exit_code))),
                ),
                (None, _) if policy.tier != Tier::None && UNREACHABLE.iter().any(|sign| said.contains(sign)) => {
                    (FailureKind::Exception, with_detail(policy.explain_network().into()))
                }
                (None, _) if cause != Cause::None => (FailureKind::Exception, said.into()),
                (None, code) => (FailureKind::Exit, with_detail(format!("script exited with code {code}"))),
            };
            (Status::Error, if ending.exit_code == 0 { 1 } else { ending.exit_code }, Some(failure))
        }
    };
    let Some(notice) = ending.and_then(quarantine_notice) else { return Verdict { status, failure, exit_code } };
    match &mut failure {
        Some((_, text)) => *text = format!("{notice}\n{text}"),
        None => return Verdict { status: Status::Error, failure: Some((FailureKind::Limit, notice)), exit_code: 1 },
    }
    Verdict { status, failure, exit_code }
}

fn limit_hit(ending: &Ending, cause: Cause, policy: &Policy, limits: &Limits) -> Option<(FailureKind, String)> {
    let as_cause = |limit: &Limit| match limit {
        Limit::Memory => Cause::Memory,
        Limit::Tasks => Cause::Tasks,
        Limit::Scratch => Cause::Scratch,
    };
    let named = match cause {
        Cause::None | Cause::Exception => None,
        // Without a tmpfs, it is a real disk that is full.
        Cause::Scratch if !matches!(policy.scratch, Mechanism::Tmpfs | Mechanism::Runtime) => None,
        cause => Some(cause),
    };
    let by_signal = (ending.exit_code == -os::SIGXFSZ).then_some(Cause::FileSize);
    let cause =
        ending.killed_for.as_ref().map(as_cause).or(named).or(by_signal).or(ending.reached.first().map(as_cause))?;
    let Limits { memory_mb, file_mb, open_files, tool_calls, message_mb, .. } = *limits;
    let in_profile =
        |limit: String, key| Some((FailureKind::Limit, format!("{limit}; raise it with {key} in the profile")));
    match cause {
        Cause::Memory => Some((FailureKind::Memory, policy.explain(Limit::Memory, memory_mb))),
        Cause::Tasks => Some((FailureKind::Limit, policy.explain(Limit::Tasks, memory_mb))),
        Cause::FileSize => in_profile(format!("{file_mb} MiB file size limit"), "file_mb"),
        Cause::Scratch => Some((FailureKind::Limit, policy.explain(Limit::Scratch, memory_mb))),
        Cause::OpenFiles => in_profile(format!("limit of {open_files} open files"), "open_files"),
        Cause::ToolCalls => in_profile(format!("limit of {tool_calls} tool calls"), "tool_calls"),
        Cause::MessageSize => in_profile(format!("{message_mb} MiB message size limit"), "message_mb"),
        Cause::None | Cause::Exception => None,
    }
}

pub fn signal_name(number: i32) -> String {
    signal_hook::low_level::signal_name(number).map_or_else(|| format!("signal {number}"), Into::into)
}
