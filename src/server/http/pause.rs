//! The caller's tools over plain HTTP: a run pauses with its calls, and goes on when their results are posted.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use utoipa::ToSchema;

use super::App;
use super::execute::Answer;
use super::guard::Client;
use crate::broker::{Approval, BoxFuture, Concern, Outcome, Provider, Tool};
use crate::engine::{Request, Stopwatch};
use crate::server::api::parse;
use crate::server::job::{Job, Progress};
use crate::util::{random_hex, shorten};
use crate::{Error, ErrorKind, Event, Result};

/// Calls that a script makes at once come this close together, and go out in one pause.
const GATHERING: Duration = Duration::from_millis(2);
/// How long after its time limit a paused run's result can still be had.
const KEPT: Duration = Duration::from_secs(60);
/// How long a server that is stopping waits for such a result to be fetched.
const LAST_CALL: Duration = Duration::from_secs(1);

/// A run that waits for the results of these calls.
#[derive(Serialize, ToSchema)]
pub struct Pause {
    #[schema(example = "tool_call_required")]
    status: &'static str,
    continuation_token: String,
    tool_calls: Vec<Call>,
    /// Calls to approve, with the result `true`, "once" or "session", and not to make.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    approvals: Vec<Call>,
    trace_id: String,
}

#[derive(Serialize, ToSchema)]
struct Call {
    id: String,
    name: String,
    #[schema(value_type = Object)]
    input: Box<RawValue>,
    /// Why it needs approval.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    reasons: Vec<Concern>,
}

/// A result for each call of a pause.
#[derive(Deserialize, ToSchema)]
pub struct Continuation {
    continuation_token: String,
    tool_results: Vec<ToolResult>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ToolResult {
    call_id: String,
    #[schema(value_type = Value, required = false)]
    result: Option<Box<RawValue>>,
    is_error: Option<bool>,
    error_message: Option<String>,
}

#[derive(ToSchema)]
#[serde(untagged)]
pub enum StartOr<T: ToSchema> {
    Start(T),
    Continue(Continuation),
}

impl<T: DeserializeOwned + ToSchema> StartOr<T> {
    pub fn parse(body: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Probe {
            continuation_token: Option<serde::de::IgnoredAny>,
        }
        parse(body).map(StartOr::Start).or_else(|error| match parse(body) {
            Ok(Probe { continuation_token: Some(_) }) => parse(body).map(StartOr::Continue),
            _ => Err(error),
        })
    }
}

struct Question {
    name: String,
    input: Box<RawValue>,
    /// If there are any, it asks for approval.
    reasons: Vec<Concern>,
    answer: oneshot::Sender<Outcome>,
}

struct Asker {
    questions: mpsc::UnboundedSender<Question>,
    approves: bool,
}

impl Asker {
    async fn ask(&self, tool: &Tool, arguments: &RawValue, reasons: &[Concern]) -> Outcome {
        let (answer, answered) = oneshot::channel();
        let _ = self.questions.send(Question {
            name: tool.spec.name.clone(),
            input: arguments.to_owned(),
            reasons: reasons.into(),
            answer,
        });
        answered.await.map_err(|_| "the caller can no longer answer")?
    }
}

impl Provider for Asker {
    fn call<'a>(&'a self, tool: &'a Tool, arguments: &'a RawValue) -> BoxFuture<'a, Outcome> {
        Box::pin(self.ask(tool, arguments, &[]))
    }

    fn approve<'a>(
        &'a self,
        tool: &'a Tool,
        arguments: &'a RawValue,
        reasons: &'a [Concern],
    ) -> BoxFuture<'a, Approval> {
        Box::pin(async move {
            if self.approves { Approval::of(self.ask(tool, arguments, reasons).await) } else { Approval::No }
        })
    }
}

/// A run that may pause. Dropping it cancels the run.
pub struct Running {
    job: Job<Answer>,
    pub has_events: bool,
    questions: mpsc::UnboundedReceiver<Question>,
    gathered: Vec<Question>,
    last_asked: Instant,
    last_id: u64,
    timeout: Duration,
    pub trace_id: String,
    /// It runs during pauses, if they do not count against the time limit.
    spared: Option<Arc<Stopwatch>>,
}

#[expect(clippy::large_enum_variant, reason = "it is matched at once, and never stored")]
pub enum Step {
    Event(Event, Running),
    Done(Result<Answer>),
}

impl Running {
    /// `start` starts the request, once that has a way to ask.
    pub(super) fn start(
        app: &App,
        mut request: Request,
        (approves, has_events): (bool, bool),
        start: impl FnOnce(Request) -> Result<Job<Answer>>,
    ) -> Result<Running> {
        let (sender, questions) = mpsc::unbounded_channel();
        request.caller = Some(Arc::new(Asker { questions: sender, approves }));
        let (ceiling, spared) = (app.engine.limits(), request.spared.clone());
        let limits = if spared.is_some() { *ceiling } else { request.limits(ceiling)? };
        let timeout = Duration::from_secs_f64(limits.timeout_seconds);
        let (trace_id, last_asked) = (request.trace_id.clone(), Instant::now());
        Ok(Running {
            job: start(request)?,
            has_events,
            questions,
            gathered: Vec::new(),
            last_asked,
            last_id: 0,
            timeout,
            trace_id,
            spared,
        })
    }

    pub(super) async fn step(mut self, app: &Arc<App>, client: &Client) -> Step {
        loop {
            tokio::select! {
                biased;
                progress = self.job.next() => return match progress {
                    Progress::Event(event) => Step::Event(event, self),
                    Progress::Done(outcome) => Step::Done(outcome),
                },
                Some(question) = self.questions.recv() => {
                    self.gathered.push(question);
                    self.last_asked = Instant::now();
                }
                () = sleep_until(self.last_asked + GATHERING), if !self.gathered.is_empty() => {
                    self.gathered.retain(|question| !question.answer.is_closed());
                    if !self.gathered.is_empty() {
                        return Step::Done(Ok(Answer::Pause(self.pause(app, client))));
                    }
                }
            }
        }
    }

    fn pause(mut self, app: &Arc<App>, client: &Client) -> Pause {
        let (mut tool_calls, mut approvals, mut answers) = (Vec::new(), Vec::new(), HashMap::new());
        for Question { name, input, reasons, answer } in self.gathered.drain(..) {
            self.last_id += 1;
            let id = format!("call_{}", self.last_id);
            answers.insert(id.clone(), answer);
            if reasons.is_empty() { &mut tool_calls } else { &mut approvals }.push(Call { id, name, input, reasons });
        }
        self.spared.iter().for_each(|spared| spared.set_running(true));
        let (token, trace_id) = (random_hex::<16>(), self.trace_id.clone());
        let (shared, key, kept) = (app.clone(), token.clone(), self.timeout + KEPT);
        let _expiry = AbortOnDropHandle::new(tokio::spawn(async move {
            sleep(kept).await;
            shared.paused.0.lock().remove(&key);
        }));
        let waiting = Waiting { running: self, user: client.party.user.clone(), answers, _expiry };
        app.paused.0.lock().insert(token.clone(), waiting);
        Pause { status: "tool_call_required", continuation_token: token, tool_calls, approvals, trace_id }
    }
}

struct Waiting {
    running: Running,
    user: Arc<str>,
    answers: HashMap<String, oneshot::Sender<Outcome>>,
    _expiry: AbortOnDropHandle<()>,
}

/// By their continuation tokens, each of which is good once.
#[derive(Default)]
pub struct Paused(Mutex<HashMap<String, Waiting>>);

impl Paused {
    /// After an error the run is still paused.
    pub(super) fn resume(&self, client: &Client, continuation: Continuation) -> Result<Running> {
        let Continuation { continuation_token: token, tool_results } = continuation;
        let mut paused = self.0.lock();
        let Some(Waiting { answers, .. }) = paused.get(&token).filter(|waiting| waiting.user == client.party.user)
        else {
            let problem = "no run waits for this continuation_token; it was used already, or has expired";
            return Err(Error::new(ErrorKind::NotFound, problem));
        };
        let mut results = HashMap::new();
        for result in tool_results {
            let id = shorten(&result.call_id, 100);
            if !answers.contains_key(&id) || results.insert(id.clone(), result).is_some() {
                return Err(Error::invalid(format_args!(
                    "tool_results: {id:?} is no call of this pause, or is there twice"
                )));
            }
        }
        if let Some(id) = answers.keys().find(|id| !results.contains_key(*id)) {
            return Err(Error::invalid(format_args!("tool_results: there is no result for {id:?}")));
        }
        let Waiting { running, answers, .. } = paused.remove(&token).expect("it was found above");
        for (answer, result) in answers.into_iter().filter_map(|(id, answer)| Some((answer, results.remove(&id)?))) {
            let _ = answer.send(match result.is_error {
                Some(true) => Err(result.error_message.unwrap_or_else(|| "the tool failed".into())),
                _ => Ok(result.result.unwrap_or_else(|| RawValue::NULL.to_owned())),
            });
        }
        running.spared.iter().for_each(|spared| spared.set_running(false));
        Ok(running)
    }

    pub(super) async fn collected(&self) {
        if !self.0.lock().is_empty() {
            sleep(LAST_CALL).await;
        }
    }
}
