//! One MCP server: its connection, which is made again when it is lost, and its tools.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderName, HeaderValue};
use parking_lot::Mutex;
use rmcp::model::{
    CallToolRequestParams, CallToolResult, ClientConfig, ContentBlock, Implementation, ProtocolVersion,
    SubscriptionFilter, Tool,
};
use rmcp::service::{
    ClientInitializeError, ClientLifecycleMode, ClientServiceExt, NotificationContext, RunningService,
};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{ClientHandler, RoleClient, ServiceError};
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::config::Address;
use super::process::Process;
use super::wire;
use crate::broker::Outcome;

/// A first `npx` or `uvx` downloads its package.
const START_PATIENCE: Duration = Duration::from_secs(120);
const LIST_PATIENCE: Duration = Duration::from_secs(60);
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
const MAX_PAGES: usize = 10_000;
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

type Service = RunningService<RoleClient, Listener>;
type Result<T> = std::result::Result<T, String>;

pub struct Upstream {
    pub name: String,
    address: Address,
    message_bytes: usize,
    connection: tokio::sync::Mutex<Option<Arc<Connection>>>,
    /// Its tools, or why it has not yet listed any.
    pub tools: Mutex<Result<Arc<Vec<Tool>>>>,
    /// Its tools may have changed.
    is_stale: Arc<Notify>,
}

struct Connection {
    service: Service,
    process: Option<Process>,
}

struct Listener(Arc<Notify>);

impl ClientHandler for Listener {
    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.0.notify_one();
    }

    fn get_info(&self) -> ClientConfig {
        ClientConfig::new(Default::default(), Implementation::new("toolcell", env!("CARGO_PKG_VERSION")))
    }
}

impl Upstream {
    pub fn new(name: String, address: Address, message_bytes: usize) -> Arc<Self> {
        let tools = Mutex::new(Err("it is still starting".into()));
        Arc::new(Upstream { name, address, message_bytes, connection: None.into(), tools, is_stale: Arc::default() })
    }

    /// Keeps its list of tools current, and counts each change in `version`.
    pub async fn follow(self: Arc<Self>, version: watch::Sender<u64>, tried: impl FnOnce()) {
        let (mut pause, mut tried) = (FIRST_RETRY, Some(tried));
        loop {
            let listed = self.list().await;
            let has_failed = listed.is_err();
            version.send_if_modified(|version| {
                let mut tools = self.tools.lock();
                // One that has died keeps its tools, whose next call starts it again.
                let has_changed = *tools != listed && (listed.is_ok() || tools.is_err());
                if has_changed {
                    (*tools, *version) = (listed, *version + 1);
                }
                has_changed
            });
            tried.take().into_iter().for_each(|tried| tried());
            if has_failed {
                let _ = timeout(pause, self.is_stale.notified()).await;
                pause = (pause * 2).min(LONGEST_RETRY);
            } else {
                self.is_stale.notified().await;
                // However often it says so.
                sleep(Duration::from_millis(1)).await;
            }
        }
    }

    async fn list(&self) -> Result<Arc<Vec<Tool>>> {
        let connection = self.connected(false).await?;
        if connection.service.peer_info().is_some_and(|info| info.capabilities.tools.is_none()) {
            return Ok(Arc::default());
        }
        let listed = timeout(LIST_PATIENCE, connection.service.list_all_tools_with_max_pages(MAX_PAGES))
            .await
            .map_err(|_| "it did not list its tools")?;
        listed.map(|listed| Arc::new(listed.items)).map_err(|error| describe(&error))
    }

    pub async fn call(&self, name: &str, arguments: &RawValue) -> Outcome {
        let failed = |problem| format!("the MCP server {:?} failed: {problem}", self.name);
        if wire::has_long_integer(arguments.get().as_bytes()) {
            return Err("an integer of more than 64 bits cannot be sent to an MCP server; send it as text".into());
        }
        let arguments = serde_json::from_str(arguments.get()).map_err(|error| error.to_string())?;
        let connection = self.connected(true).await.map_err(failed)?;
        match connection.service.call_tool(CallToolRequestParams::new(name.to_owned()).with_arguments(arguments)).await
        {
            Ok(result) => as_data(result),
            Err(ServiceError::McpError(error)) => Err(error.message.into()),
            Err(error @ (ServiceError::TransportClosed | ServiceError::TransportSend(_))) => {
                self.connection.lock().await.take_if(|current| Arc::ptr_eq(current, &connection));
                Err(failed(describe(&error) + ". The call may have been carried out. The next one connects again"))
            }
            Err(error) => Err(failed(describe(&error))),
        }
    }

    pub async fn close(&self) {
        if let Some(Connection { mut service, process }) = self.connection.lock().await.take().and_then(Arc::into_inner)
        {
            // The end of its input asks it to exit.
            let _ = service.close_with_timeout(EXIT_PATIENCE).await;
            async { process?.end(EXIT_PATIENCE).await }.await;
        }
    }

    async fn connected(&self, relists: bool) -> Result<Arc<Connection>> {
        let mut slot = self.connection.lock().await;
        if let Some(connection) = slot.as_ref().filter(|connection| !connection.service.is_transport_closed()) {
            return Ok(connection.clone());
        }
        let connection =
            timeout(START_PATIENCE, Box::pin(self.connect())).await.map_err(|_| "it does not answer")??;
        if relists {
            self.is_stale.notify_one();
        }
        Ok(slot.insert(Arc::new(connection)).clone())
    }

    /// Most servers know only the older handshake, and some only the newer.
    async fn connect(&self) -> Result<Connection> {
        let mut greeted = self.greet(ClientLifecycleMode::Initialize).await?;
        let is_newer = matches!(greeted, (Err(ClientInitializeError::JsonRpcError(_)), _));
        if is_newer {
            drop(greeted);
            greeted =
                self.greet(ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::LATEST] }).await?;
        }
        let (service, process) = match greeted {
            (Ok(service), process) => (service, process),
            (Err(error), process) => {
                let ended = async { process?.end(EXIT_PATIENCE).await }.await;
                return Err(
                    ended.map_or_else(|| describe(&error), |status| format!("it ended as it started ({status})"))
                );
            }
        };
        let filter = SubscriptionFilter::builder().tools_list_changed().build();
        if is_newer && let Ok(mut changes) = service.listen(filter).await {
            let is_stale = self.is_stale.clone();
            tokio::spawn(async move {
                while let Ok(Some(_)) = changes.next().await {
                    is_stale.notify_one();
                }
            });
        }
        Ok(Connection { service, process })
    }

    async fn greet(
        &self,
        lifecycle: ClientLifecycleMode,
    ) -> Result<(std::result::Result<Service, ClientInitializeError>, Option<Process>)> {
        // Twice, since a result may come both as text and as data.
        let (listener, limit) = (Listener(self.is_stale.clone()), 2 * self.message_bytes);
        Ok(match &self.address {
            Address::Command(command) => {
                let (process, output, input) = command.start()?;
                let transport =
                    AsyncRwTransport::new_client(wire::mended(output, limit), input).with_max_line_length(limit);
                (listener.serve_with_lifecycle(transport, lifecycle).await, Some(process))
            }
            Address::Url { url, headers } => {
                let header = |(name, value): (&String, &String)| {
                    let parsed = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
                    parsed.ok_or_else(|| format!("its header {name:?} is not valid"))
                };
                let config = StreamableHttpClientTransportConfig::with_uri(url.as_str())
                    .custom_headers(headers.iter().map(header).collect::<Result<_>>()?)
                    .max_sse_event_size(limit)
                    .max_json_response_size(limit);
                let _ = crate::util::tls_provider().install_default();
                (
                    listener.serve_with_lifecycle(StreamableHttpClientTransport::from_config(config), lifecycle).await,
                    None,
                )
            }
        })
    }
}

/// Scripts and models read it, so it loses any URL, which may hold a key.
fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    let words = causes
        .map(ToString::to_string)
        .reduce(|said, cause| if said.contains(&cause) { said } else { said + ": " + &cause });
    let words = words.unwrap_or_default();
    let words = words.split_whitespace().filter(|word| !word.contains("://") && !word.contains("::"));
    crate::util::shorten(&words.collect::<Vec<_>>().join(" "), 500)
}

/// Its structured content if it has any. Otherwise its one part or a list of them, with JSON text as data.
fn as_data(result: CallToolResult) -> Outcome {
    if result.is_error == Some(true) {
        let texts: Vec<_> = result.content.iter().filter_map(|part| Some(&*part.as_text()?.text)).collect();
        return Err(if texts.is_empty() { "the tool failed".into() } else { texts.join("\n") });
    }
    let part_as_data = |part: &ContentBlock| match part.as_text().map(|part| &part.text) {
        Some(text) if text.trim_start().starts_with(['{', '[']) => {
            RawValue::from_string(text.clone()).or_else(|_| to_raw_value(text))
        }
        Some(text) => to_raw_value(text),
        None => to_raw_value(part),
    };
    let data = match (&result.structured_content, &result.content[..]) {
        (Some(data), _) => to_raw_value(data),
        (None, []) => to_raw_value(&()),
        (None, [part]) => part_as_data(part),
        (None, parts) => parts
            .iter()
            .map(part_as_data)
            .collect::<serde_json::Result<Vec<_>>>()
            .and_then(|parts| to_raw_value(&parts)),
    };
    let unmarked = |data: Box<RawValue>| match wire::unmark(data.get().as_bytes()) {
        Cow::Owned(exact) => serde_json::from_slice(&exact),
        Cow::Borrowed(_) => Ok(data),
    };
    data.and_then(unmarked).map_err(|error| error.to_string())
}
