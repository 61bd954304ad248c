//! The bodies that HTTP and JSON-RPC share, and what they ask of the engine.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;

use super::grants::Grants;
use super::job::Job;
use crate::engine::{Call, Folder, Owner, Request, Script, Session, SessionOptions, source_of_text};
use crate::error::Context;
use crate::stub::ToolSpec;
use crate::tools::files::transfer::Files;
use crate::util::shorten;
use crate::{Error, Event, Result};

const MAX_TRACE_ID_BYTES: usize = 128;
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

/// A script to run.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Execute {
    #[schema(example = "print(1)")]
    pub code: String,
    pub stdin: Option<String>,
    /// In seconds, and at most the server's.
    pub timeout: Option<f64>,
    /// At most the server's. Not in a session.
    pub memory_mb: Option<u64>,
    /// Written to the workspace first, by their names there.
    pub files: Option<BTreeMap<String, FileContent>>,
    /// The caller's own tools.
    #[schema(value_type = Option<Vec<ToolSpec>>)]
    pub tools: Option<Box<RawValue>>,
    /// Narrows the grant to these tools.
    pub allow: Option<Vec<String>>,
    /// The kind of client, which decides the toolsets that it may have. A session has its own.
    pub source: Option<String>,
    /// Whether the caller can be asked to approve a call.
    pub approvals: Option<bool>,
    /// Whether to send events while the script runs.
    pub stream: Option<bool>,
    pub trace_id: Option<String>,
    #[schema(ignore)]
    pub session: Option<String>,
    #[schema(ignore)]
    pub workspace: Option<PathBuf>,
}

/// A tool to call, with no script.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DirectCall {
    #[schema(example = "terminal")]
    pub name: String,
    #[schema(value_type = Option<Object>)]
    pub arguments: Option<Box<RawValue>>,
    /// The kind of client, which decides the toolsets that it may have. A session has its own.
    pub source: Option<String>,
    /// Whether the caller can be asked to approve it.
    pub approvals: Option<bool>,
    pub trace_id: Option<String>,
    #[schema(ignore)]
    pub session: Option<String>,
    #[schema(ignore)]
    pub workspace: Option<PathBuf>,
}

/// Which of a session's events to get.
pub struct Listen {
    pub after: Option<u64>,
    /// In seconds.
    pub wait: Option<f64>,
    pub stream: bool,
}

#[derive(Serialize, ToSchema)]
pub struct Heard {
    pub events: Vec<Event>,
}

/// A session to open.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Open {
    pub files: Option<BTreeMap<String, FileContent>>,
    /// The caller's own tools, for the runs that bring none.
    #[schema(value_type = Option<Vec<ToolSpec>>)]
    pub tools: Option<Box<RawValue>>,
    /// Narrows the grant to these tools, for good.
    pub allow: Option<Vec<String>>,
    /// The kind of client, which decides the toolsets that it may have.
    pub source: Option<String>,
    /// With false, runs are a little quicker, and one that has to be killed ends the session.
    pub checkpoints: Option<bool>,
    /// The seconds without use after which it expires, and at most the server's.
    pub idle_timeout: Option<f64>,
    #[schema(ignore)]
    pub workspace: Option<PathBuf>,
}

/// Text, or bytes.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, deny_unknown_fields, expecting = "a file is text, or {\"base64\": text}")]
pub enum FileContent {
    Text(String),
    Bytes { base64: String },
}

#[derive(Serialize, ToSchema)]
pub struct Opened {
    pub id: String,
}

#[derive(Serialize, ToSchema)]
pub struct Closed {
    /// The files that scripts left in a throw-away workspace, once no fork is using it.
    pub discarded: Vec<String>,
}

/// Whether a door's callers are on this machine, with the rights of the server's user.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Local,
    Network,
}

impl Execute {
    pub fn into_request(self, grants: &Grants, session: Option<&Session>, reach: Reach) -> Result<Request> {
        let Execute { code, stdin, timeout, memory_mb, files, tools, allow, source, trace_id, workspace, .. } = self;
        let allowlist = match session {
            None => grants.allowlist(tools.as_deref(), allow, source)?,
            Some(_) if source.is_some() || workspace.is_some() => {
                return Err(Error::invalid("a session keeps the source and the workspace that it was opened with"));
            }
            Some(session) => grants.in_session(session, tools.as_deref(), allow)?,
        };
        let mut request = Request::new(script(code, stdin), allowlist);
        (request.timeout_seconds, request.memory_mb) = (timeout.or(Some(grants.limits.timeout_seconds)), memory_mb);
        (request.files, request.folder) = (decode_files(files)?, folder(workspace, reach)?);
        if let Some(trace_id) = trace_id {
            request.trace_id = checked_trace_id(trace_id.as_bytes())?;
        }
        request.limits(&grants.limits).map(|_| request)
    }
}

impl DirectCall {
    /// All but the call itself is as for a script.
    pub fn split(self) -> (Execute, Call) {
        let DirectCall { name, arguments, source, approvals, trace_id, session, workspace } = self;
        let arguments = arguments.unwrap_or_else(|| RawValue::from_string("{}".into()).expect("it is JSON"));
        (Execute { source, approvals, trace_id, session, workspace, ..Execute::default() }, Call { name, arguments })
    }
}

impl Listen {
    /// A stream has no end but the session's, or `cancel`.
    pub fn start(self, session: Arc<Session>, cancel: CancellationToken) -> Result<Job<Heard>> {
        let patience = Duration::try_from_secs_f64(self.wait.unwrap_or(0.0)).blame("wait")?.min(LONGEST_WAIT);
        let after = self.after.unwrap_or(0);
        Ok(Job::start(cancel.clone(), self.stream, async move |events| match events {
            Some(events) => session.send_notices(after, events, &cancel).await.map(|()| Heard { events: Vec::new() }),
            None => session.notices(after, patience, &cancel).await.map(|events| Heard { events }),
        }))
    }
}

impl Open {
    pub fn into_options(self, grants: &Grants, owner: Owner, reach: Reach) -> Result<SessionOptions> {
        let Open { files, tools, allow, source, checkpoints, idle_timeout, workspace } = self;
        Ok(SessionOptions {
            owner,
            is_narrowed: allow.is_some(),
            allowlist: grants.allowlist(tools.as_deref(), allow, source.clone())?,
            toolbox: grants.toolbox.clone(),
            source,
            folder: folder(workspace, reach)?,
            files: decode_files(files)?,
            checkpoints: checkpoints.unwrap_or(true),
            idle_seconds: idle_timeout,
        })
    }
}

pub fn script(code: String, stdin: Option<String>) -> Script {
    Script {
        source: source_of_text(code),
        stdin: stdin.unwrap_or_default().into(),
        wants_value: true,
        ..Script::default()
    }
}

fn folder(workspace: Option<PathBuf>, reach: Reach) -> Result<Folder> {
    match workspace {
        Some(_) if reach == Reach::Network => Err(Error::invalid(
            "workspace: a caller over the network cannot name a folder of the server's; send `files`",
        )),
        named => Ok(named.map_or(Folder::Usual, Folder::At)),
    }
}

fn decode_files(files: Option<BTreeMap<String, FileContent>>) -> Result<Files> {
    let decode = |(name, content): (String, _)| match content {
        FileContent::Text(text) => Ok((name, Bytes::from(text))),
        FileContent::Bytes { base64 } => decode_base64(&name, &base64).map(|bytes| (name, bytes)),
    };
    files.into_iter().flatten().map(decode).collect()
}

/// The content of the file `name`. It may be wrapped in lines, as the `base64` command writes it.
pub fn decode_base64(name: &str, text: &str) -> Result<Bytes> {
    let decoded = data_encoding::BASE64_MIME_PERMISSIVE.decode(text.as_bytes());
    decoded.map(Bytes::from).blame(format_args!("files: {:?} is not base64", shorten(name, 200)))
}

/// It goes into logs and headers.
pub fn checked_trace_id(id: &[u8]) -> Result<String> {
    match (1..=MAX_TRACE_ID_BYTES).contains(&id.len()) && id.iter().all(u8::is_ascii_graphic) {
        true => Ok(String::from_utf8_lossy(id).into_owned()),
        false => Err(Error::invalid(format_args!(
            "a trace id must be 1 to {MAX_TRACE_ID_BYTES} ASCII letters, digits or signs"
        ))),
    }
}

/// A JSON object, with an error that names the field. No text at all, or null, is an empty object.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json).trim_ascii_start();
    let json = if json.is_empty() || json.trim_ascii_end() == b"null" { b"{}" } else { json };
    if !json.starts_with(b"{") {
        return Err(Error::invalid("the request must be a JSON object"));
    }
    // Tracking the field costs, so it is done only for what has failed without.
    serde_json::from_slice(json).map_err(|plain| {
        let tracked = serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(json));
        Error::invalid(shorten(&tracked.err().map_or(plain.to_string(), |error| error.to_string()), 1000))
    })
}
