//! Waits for a script's end, and brings it about when its time is up.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use toolcell_keeper::wire::{self, Ending, Order};

use super::queue::Turn;
use super::report::Report;
use super::verdict::Stop;
use crate::broker::Broker;
use crate::runtime::{KEEPER_PATIENCE, Keeper};

/// A run that ends sooner never wakes its keeper's watchdog.
const UNWATCHED: Duration = Duration::from_millis(3);
/// After this long a run no longer counts as starting.
const STARTING: Duration = Duration::from_millis(10);
/// How long an interrupted script has to unwind, on a machine that is not busy.
const GRACE: Duration = Duration::from_millis(250);
const LONGEST_GRACE: Duration = Duration::from_secs(5);
/// Less time than this is not worth giving back.
const LEAST_CREDIT_SECONDS: f64 = 0.005;

#[derive(Default)]
pub struct Outcome {
    pub report: Option<Report>,
    pub stop: Option<Stop>,
    /// `None` if the report ended the run, or if the keeper was lost.
    pub ending: Option<Ending>,
    /// Why the keeper was lost, if that is known.
    pub loss: Option<String>,
    /// Whether the keeper was told to watch it.
    pub was_watched: bool,
}

pub struct Watch<'a> {
    pub keeper: &'a dyn Keeper,
    pub broker: &'a Broker,
    pub cancel: &'a CancellationToken,
    pub turn: &'a mut Turn,
    /// It may grow while the run goes on.
    pub timeout: &'a (dyn Fn() -> Duration + Sync),
    /// Whether a report is the end of the run. If not, the keeper's account is awaited.
    pub is_final: fn(&Report) -> bool,
    /// Called once the run has proved to be no short one.
    pub on_long_run: &'a (dyn Fn() + Sync),
}

/// What to do when the timer next fires.
enum Step {
    Watch,
    MakeWay,
    Deadline,
    /// The keeper has not said how long the script waited.
    TimeOut,
    /// Half of the grace is over.
    Insist,
    Kill,
    GiveUp,
}

impl Watch<'_> {
    pub async fn supervise(self, report: impl Future<Output = Option<Report>>) -> Outcome {
        let Watch { keeper, broker, cancel, turn, timeout, is_final, on_long_run } = self;
        let (mut outcome, mut report, mut has_reported) = (Outcome::default(), pin!(report), false);
        let (started, contention_before) = (Instant::now(), turn.contention());
        let mut deadline = started + timeout();
        // The seconds that other runs have kept this one from a processor, which are not held against it.
        let mut credit = 0.0;
        let (mut next, mut timer) = (Step::Watch, pin!(sleep_until(deadline.min(started + UNWATCHED))));
        loop {
            let stop = tokio::select! {
                biased;
                report = &mut report, if !has_reported => {
                    has_reported = true;
                    outcome.report = report;
                    if outcome.report.as_ref().is_some_and(is_final) {
                        return outcome;
                    }
                    continue;
                }
                heard = keeper.report() => match heard {
                    Some(wire::Report::Waited(waited)) if matches!(next, Step::TimeOut) => {
                        let due = waited.min(turn.contention() - contention_before);
                        if due > credit + LEAST_CREDIT_SECONDS {
                            (next, credit) = (Step::Deadline, due);
                            timer.as_mut().reset(deadline + Duration::from_secs_f64(credit));
                            continue;
                        }
                        Stop::Timeout
                    }
                    Some(wire::Report::Ended(ending)) => {
                        // Every writer is gone, so a report that is still unread is whole and ends.
                        if !has_reported {
                            outcome.report = tokio::time::timeout(GRACE, report).await.ok().flatten();
                        }
                        return Outcome { ending: Some(ending), ..outcome };
                    }
                    Some(_) => continue,
                    None => return Outcome { loss: keeper.loss(), ..outcome },
                },
                () = cancel.cancelled(), if outcome.stop.is_none() => Stop::Cancelled,
                () = &mut timer => {
                    let later = |order, step| (keeper.order(order).is_ok(), step, Instant::now() + KEEPER_PATIENCE);
                    let (goes_on, step, due) = match next {
                        Step::Watch => {
                            outcome.was_watched = true;
                            let _ = keeper.order(Order::Watch);
                            on_long_run();
                            (true, Step::MakeWay, deadline.min(started + STARTING))
                        }
                        Step::MakeWay => {
                            turn.make_way();
                            (true, Step::Deadline, deadline)
                        }
                        Step::Deadline if (started + timeout()).duration_since(deadline).as_secs_f64() > LEAST_CREDIT_SECONDS => {
                            deadline = started + timeout();
                            (true, Step::Deadline, deadline + Duration::from_secs_f64(credit))
                        }
                        Step::Deadline if turn.contention() - contention_before > credit + LEAST_CREDIT_SECONDS => {
                            later(Order::Measure, Step::TimeOut)
                        }
                        Step::Deadline | Step::TimeOut => (false, Step::Kill, deadline),
                        Step::Insist => (keeper.order(Order::Interrupt).is_ok(), Step::Kill, Instant::now() + half_grace(turn) + keeper.lag()),
                        Step::Kill => later(Order::Kill, Step::GiveUp),
                        Step::GiveUp => return outcome,
                    };
                    if goes_on || outcome.stop.is_some() {
                        next = step;
                        timer.as_mut().reset(due);
                        continue;
                    }
                    Stop::Timeout
                }
            };
            (outcome.stop, outcome.was_watched, next) = (Some(stop), true, Step::Insist);
            broker.close();
            turn.make_way();
            let _ = keeper.order(Order::Watch).and_then(|()| keeper.order(Order::Interrupt));
            timer.as_mut().reset(Instant::now() + half_grace(turn));
        }
    }
}

fn half_grace(turn: &Turn) -> Duration {
    GRACE.mul_f64(turn.slowdown()).min(LONGEST_GRACE) / 2
}
