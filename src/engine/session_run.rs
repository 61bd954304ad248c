//! One run in a session, and the way back to its checkpoint.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::timeout;
use toolcell_keeper::wire::Ending;

use super::queue::{Ticket, Turn};
use super::report::{Account, Cause};
use super::run::{Manner, Run, cancelled_before_start};
use super::supervise::Outcome;
use super::{FailureKind, Request, RunResult, Session, Status, Variables};
use crate::error::Context;
use crate::runtime::{KEEPER_PATIENCE, Keeper, Member};
use crate::sandbox::{Limits, Mechanism};
use crate::tools::files::transfer;
use crate::{Error, Result};

const RESTORED: &str = "The session goes on from the variables that it had before this run. Its threads, child processes, \
                        pipes and sockets are gone, and the files that the run wrote are still there.";
const LOST: &str = "The session had no checkpoint to go back to, and has ended.";
const REVIVED: &str =
    "toolcell: the session's interpreter died after its last run, and was restored from its checkpoint\n";

impl Session {
    /// Runs a script once the session's earlier ones have ended. The future must be run to its end.
    pub async fn execute(self: &Arc<Self>, ticket: Ticket, request: Request) -> Result<RunResult> {
        let (cancel, trace_id) = (request.cancel.clone(), request.trace_id.clone());
        let outcome = self.cancel_at_its_end(cancel, self.queue_and_run(ticket, request)).await;
        self.rest();
        self.engine.metrics.ran(&trace_id, &outcome);
        outcome
    }

    async fn queue_and_run(&self, ticket: Ticket, request: Request) -> Result<RunResult> {
        let limits = request.limits(self.engine.limits())?;
        if request.memory_mb.is_some() {
            return Err(Error::invalid("memory_mb cannot be set for one run of a session"));
        }
        let usual = self.allowlist()?;
        if !Arc::ptr_eq(&usual, &request.allowlist) && request.allowlist.names().any(|name| usual.get(name).is_none()) {
            self.family.has_other_tools.store(true, Relaxed);
        }
        let cancelled =
            |trace_id| RunResult { variables: Some(Variables::Kept), ..cancelled_before_start(&self.engine, trace_id) };
        let Some(mut member) = request.cancel.run_until_cancelled(self.member()).await.transpose()? else {
            return Ok(cancelled(request.trace_id));
        };
        let was_revived = self.revive(&mut member).await?;
        let Some(turn) = request.cancel.run_until_cancelled(self.engine.turn(ticket)).await else {
            return Ok(cancelled(request.trace_id));
        };
        let outcome = self.run(&mut member, (request, limits, turn)).await;
        // While the lock is held, or a long run could be followed at once by its session's expiry.
        self.touch();
        outcome.map(|mut result| {
            result.stderr.insert_str(0, if was_revived { REVIVED } else { "" });
            result
        })
    }

    async fn run(&self, member: &mut Member, mut asked: (Request, Limits, Turn)) -> Result<RunResult> {
        let (family, cell) = (&*self.family, &*self.family.cell);
        asked.0.allowlist = asked.0.allowlist.filtered(|name| family.decisions.narrowing.admits(name))?;
        member.resume(cell, self.workspace()).await.map_err(|error| self.lose(&error.message))?;
        let mut run = Run::new(&self.engine, asked, self.setting());
        transfer::put(&run.workspace, std::mem::take(&mut run.request.files), family.is_throw_away).await?;
        if family.checkpoints && member.has_changed {
            member.take_checkpoint();
        }
        let script = (&run.request.script, family.last_number.fetch_add(1, Relaxed) + 1);
        let order = (member.prepare(script, &self.out, &run.request.allowlist.stub, run.broker.clone()))
            .context("hand the script to its session")?;

        let Member { runner, has_company, peak_memory_kb, .. } = member;
        let channels = runner.channels();
        let keeper = channels.keeper;
        let manner = Manner {
            order: &order,
            is_final: |report| report.account.is_some(),
            on_long_run: &|| keeper.offer_to_oom_killer(true),
            overflow: Some((&*cell.premises().private, &self.out)),
        };
        let (mut is_alive, can_restore) = (false, family.checkpoints);
        let conclude = async |mut outcome: Outcome| {
            let account =
                outcome.report.as_ref().and_then(|report| report.account).filter(|_| outcome.ending.is_none());
            if let Some(account) = account {
                *has_company = account.has_company != 0;
                // The watchdog would notice only after the next checkpoint had been taken.
                let has_grown = std::mem::replace(peak_memory_kb, account.peak_memory_kb) < account.peak_memory_kb;
                let needs_keeper =
                    has_grown && self.engine.policy.memory == Mechanism::Watchdog || cell.has_forbidden_paths();
                (outcome.ending, is_alive) = settle(keeper, &outcome, account, needs_keeper, can_restore).await;
            }
            outcome
        };
        let attended = run.attend(channels, manner, conclude).await;
        let was_stopped = attended.outcome.stop.is_some();
        if attended.outcome.was_watched {
            keeper.offer_to_oom_killer(false);
        }
        let mut result = run.result(attended, cell, &self.out).await;
        result.variables = Some(match is_alive {
            true if was_stopped => {
                member.change_seat(cell);
                Variables::Kept
            }
            true => Variables::Kept,
            false => self.restore(member, &mut result).await,
        });
        Ok(result)
    }

    async fn restore(&self, member: &mut Member, result: &mut RunResult) -> Variables {
        let may_wake = self.family.checkpoints && !self.ended.is_cancelled();
        let woken = if may_wake { member.wake_checkpoint(&*self.family.cell, false).await.ok() } else { None };
        // As after `os._exit(0)`, which would otherwise pass for a run whose variables last.
        if result.status == Status::Success {
            (result.status, result.error_kind) = (Status::Error, Some(FailureKind::Exit));
            result.error = Some("script ended its interpreter".into());
        }
        let error = result.error.get_or_insert_default();
        *error += "\n";
        *error += if woken.is_some() { RESTORED } else { LOST };
        match woken {
            Some(woken) => {
                *member = woken;
                Variables::Restored
            }
            None => {
                let loss = member.runner.keeper().loss();
                self.lose(
                    loss.as_deref().unwrap_or("a run ended its interpreter, and there was no checkpoint to go back to"),
                );
                Variables::Lost
            }
        }
    }
}

/// The ending of a run that the runner has reported, and whether its interpreter is to go on.
async fn settle(
    keeper: &dyn Keeper,
    outcome: &Outcome,
    account: Account,
    needs_keeper: bool,
    can_restore: bool,
) -> (Option<Ending>, bool) {
    let Account { exit_code, cpu_seconds, peak_memory_kb, has_company, left_threads } = account;
    let reported = |ending| Ending { exit_code: exit_code.into(), cpu_seconds, peak_memory_kb, ..ending };
    let cause = outcome.report.as_ref().map_or(Cause::None, |report| report.cause);
    let was_stopped = outcome.stop.is_some() || cause == Cause::Tasks;
    // It would keep the memory that it ran out of, or threads that cannot be stopped one by one.
    if can_restore && (cause == Cause::Memory || was_stopped && left_threads != 0) {
        return (timeout(KEEPER_PATIENCE, keeper.stop()).await.ok().flatten().map(reported), false);
    } else if !(needs_keeper || outcome.was_watched || has_company != 0 || exit_code != 0) {
        return (Some(reported(Ending::default())), true);
    }
    match timeout(KEEPER_PATIENCE, keeper.settle(was_stopped)).await.ok().flatten() {
        Some((ending, true)) => (Some(reported(ending)), true),
        ended => (ended.map(|(ending, _)| ending), false),
    }
}
