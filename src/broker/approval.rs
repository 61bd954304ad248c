//! Why a call needs approval, and how long an approval lasts.

use std::collections::HashSet;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Outcome;

/// A rule that a call has matched.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Concern {
    pub rule: String,
    pub reason: String,
}

impl Concern {
    /// For a tool whose every call needs approval.
    pub(super) fn for_tool(name: &str) -> Self {
        Concern { rule: format!("tool:{name}"), reason: "Every call of this tool needs it.".into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Approval {
    No,
    Once,
    /// Also for the session's later calls that match the same rules.
    Session,
}

impl Approval {
    /// What a caller's answer means. Any that is not known is no.
    pub fn of(answer: Outcome) -> Self {
        match answer.as_ref().map(|answer| answer.get()) {
            Ok("true" | "\"once\"") => Approval::Once,
            Ok("\"session\"") => Approval::Session,
            _ => Approval::No,
        }
    }
}

/// The rules that are approved for a session.
#[derive(Default)]
pub struct Approved(Mutex<HashSet<String>>);

impl Approved {
    pub(super) fn has(&self, concern: &Concern) -> bool {
        self.0.lock().contains(&concern.rule)
    }

    pub(super) fn add(&self, concerns: Vec<Concern>) {
        self.0.lock().extend(concerns.into_iter().map(|concern| concern.rule));
    }
}
