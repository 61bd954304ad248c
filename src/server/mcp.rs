//! toolcell as an MCP server, with the tool `execute_code`, and the terminal's if they are granted.

use std::sync::Arc;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, JsonObject, ListToolsResult,
    PaginatedRequestParams, ResourceContents, ServerCapabilities, ServerConfig, SubscriptionFilter, Tool,
};
use rmcp::service::{NotificationContext, RequestContext, SubscriptionContext};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::to_raw_value;
use tokio_util::sync::CancellationToken;

use super::api::{Execute, Open, Reach};
use super::grants::Grants;
use super::job::Target;
use super::message::ENVELOPE_BYTES;
use crate::engine::{Artifact, Call, Called, Engine, Owner, Party, Refusal, RunResult, Session, Status, Variables};
use crate::error::Context;
use crate::sandbox::os;
use crate::tools::mcp::wire;
use crate::{Error, ErrorKind, Result, terminal};

const EXECUTE_CODE: &str = "execute_code";
/// After one result.
const MAX_EVENTS: usize = 8;
const NEW_SESSION: &str = "new";
/// The kinds that models can look at.
const IMAGES: [&str; 4] = ["image/gif", "image/jpeg", "image/png", "image/webp"];

#[derive(Clone)]
pub struct Handler {
    pub grants: Arc<Grants>,
    /// Cancels every run.
    pub abort: CancellationToken,
    pub identify: Identify,
}

/// Who sent a request, and its trace id.
type Identify = fn(&RequestContext<RoleServer>) -> Option<(Party, Option<String>)>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Script {
    code: String,
}

/// Serves one host on standard input and output, until that ends or `stop`.
pub async fn serve_stdio(engine: Arc<Engine>, stop: impl Future<Output = ()>) {
    let limit = engine.limits().message_bytes() + ENVELOPE_BYTES;
    let transport =
        AsyncRwTransport::new_server(wire::mended(os::input(), limit), os::output()).with_max_line_length(limit);
    let (grants, abort) = (Arc::new(Grants::new(engine.clone())), CancellationToken::new());
    let handler = Handler { grants, abort: abort.clone(), identify: |_| Some((Party::default(), None)) };
    let serve = async { handler.serve(transport).await.ok()?.waiting().await.ok() };
    tokio::select! { _ = serve => {}, () = stop => {}, () = os::reader_is_gone() => {} }
    abort.cancel();
    engine.queue.drain().await;
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().enable_tool_list_changed().build())
            .with_server_info(Implementation::new("toolcell", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> std::result::Result<ListToolsResult, ErrorData> {
        let allowlist =
            self.grants.allowlist(None, None, None).map_err(|error| ErrorData::internal_error(error.message, None))?;
        let script =
            (self.grants.engine.describe(&allowlist, &self.grants.limits, None), "variables and files between runs");
        let granted = allowlist.tools().iter().filter(|tool| self.is_direct(&tool.spec.name));
        let direct = granted.map(|tool| (tool.spec.clone(), "the shell's state, files and processes between calls"));
        let listed = [script].into_iter().chain(direct).map(|(mut spec, kept)| {
            let explained = format!("To keep {kept}: {NEW_SESSION:?}, and then the handle that the result gives.");
            spec.input_schema["properties"]["session"] = json!({"type": "string", "description": explained});
            Tool::new(spec.name, spec.description, spec.input_schema.as_object().cloned().unwrap_or_default())
        });
        Ok(ListToolsResult::with_all_items(listed.collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> std::result::Result<CallToolResponse, ErrorData> {
        if request.name != EXECUTE_CODE && !self.is_direct(&request.name) {
            return Err(ErrorData::invalid_params(
                "there is no such tool here; call it from execute_code's script",
                None,
            ));
        }
        let run = async {
            let (party, trace_id) =
                (self.identify)(&context).ok_or("it has no user").context("identify the request")?;
            self.answer(&request.name, request.arguments.unwrap_or_default(), party, trace_id).await
        };
        let outcome =
            context.ct.run_until_cancelled(run).await.unwrap_or_else(|| Err(Error::invalid("it was cancelled")));
        // As a result, which the model gets to read.
        Ok(outcome.unwrap_or_else(|error| CallToolResult::error(vec![ContentBlock::text(error.message)])).into())
    }

    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let servers = &self.grants.engine.toolbox.servers;
        let (mut changes, peer) = (servers.changes(), context.peer);
        if !servers.is_empty() {
            tokio::spawn(async move {
                while changes.changed().await.is_ok() && peer.notify_tool_list_changed().await.is_ok() {}
            });
        }
    }

    fn accepted_subscription_filter(&self, _: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        Some(SubscriptionFilter::builder().tools_list_changed().build())
    }

    async fn listen(&self, context: SubscriptionContext) -> std::result::Result<(), ErrorData> {
        let mut changes = self.grants.engine.toolbox.servers.changes();
        let tell = async {
            while changes.changed().await.is_ok() && context.sink().notify_tool_list_changed().await.is_ok() {}
        };
        tokio::select! { () = tell => {}, () = context.cancelled() => {} }
        Ok(())
    }
}

impl Handler {
    fn is_direct(&self, name: &str) -> bool {
        terminal::TOOLS.contains(&name) && self.grants.toolbox.grants(name)
    }

    async fn answer(
        &self,
        name: &str,
        mut arguments: JsonObject,
        party: Party,
        trace_id: Option<String>,
    ) -> Result<CallToolResult> {
        let handle: Option<String> =
            serde_json::from_value(arguments.shift_remove("session").into()).blame("session")?;
        let (engine, handle) = (self.grants.engine.clone(), handle.filter(|handle| !handle.is_empty()));
        let (code, call) = match name {
            EXECUTE_CODE => (serde_json::from_value::<Script>(arguments.into()).blame("arguments")?.code, None),
            _ => (
                String::new(),
                Some(Call { name: name.into(), arguments: to_raw_value(&arguments).blame("arguments")? }),
            ),
        };
        let session = match &handle {
            Some(handle) => Some(self.session(handle, &party).await?),
            None => None,
        };
        let mut unannounced = Unannounced(session.clone().filter(|_| handle.as_deref() == Some(NEW_SESSION)));
        let asked = Execute { code, trace_id, ..Execute::default() };
        let mut request = asked.into_request(&self.grants, session.as_deref(), Reach::Network)?;
        request.cancel = self.abort.child_token();
        let target = Target { ticket: engine.queue.join(party, Refusal::WhenFull)?, engine, session: session.clone() };
        let (mut answer, lives_on) = match call {
            Some(call) => {
                let called: Called = target.call(request, call).result().await?;
                (CallToolResult::success(vec![ContentBlock::text(called.for_model())]), true)
            }
            None => {
                let result: RunResult = target.run(request, false).result().await?;
                let lives_on = result.variables != Some(Variables::Lost);
                (as_content(result), lives_on)
            }
        };
        let handle = unannounced.0.take().filter(|_| lives_on).map(|opened| format!("[session]\n{}", opened.id));
        let events = session.map(|session| session.unheard_notices(MAX_EVENTS)).unwrap_or_default();
        let events = events.iter().map(|event| format!("[event]\n{}", json!(event)));
        answer.content.splice(1..1, handle.into_iter().chain(events).map(ContentBlock::text));
        Ok(answer)
    }

    /// The handle is the server's choice, or two conversations could choose the same.
    async fn session(&self, handle: &str, party: &Party) -> Result<Arc<Session>> {
        let (engine, owner) = (&self.grants.engine, Owner::User(party.user.clone()));
        if handle != NEW_SESSION {
            let advise = |error: Error| {
                Error::new(ErrorKind::Gone, format_args!("{error}. Pass session={NEW_SESSION:?} to start one"))
            };
            return engine.sessions.find(&owner, handle).map_err(advise);
        }
        let options = Open::default().into_options(&self.grants, owner, Reach::Network)?;
        engine.open_session(engine.queue.join(party.clone(), Refusal::WhenFull)?, options).await
    }
}

/// Closes a new session whose handle nobody will hear.
struct Unannounced(Option<Arc<Session>>);

impl Drop for Unannounced {
    fn drop(&mut self) {
        if let Some(session) = self.0.take() {
            tokio::spawn(async move { session.close().await });
        }
    }
}

fn as_content(result: RunResult) -> CallToolResult {
    let mut content = vec![ContentBlock::text(result.for_model())];
    content.extend(result.artifacts.into_iter().map(|Artifact { name, mime, base64 }| match IMAGES.contains(&mime) {
        true => ContentBlock::image(base64, mime),
        false => {
            let name = percent_encoding::utf8_percent_encode(&name, percent_encoding::NON_ALPHANUMERIC).to_string();
            let uri = format!("toolcell:///{}/{}", result.trace_id, name.replace("%2E", "."));
            ContentBlock::resource(ResourceContents::blob(base64, uri).with_mime_type(mime))
        }
    }));
    if result.status == Status::Success { CallToolResult::success(content) } else { CallToolResult::error(content) }
}
