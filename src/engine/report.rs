//! Reads the runner's report of how a script ended.

use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use crate::capture::Capture;

const MAX_HEADER_BYTES: u64 = 512;
/// JSON readers recurse, so a deeper value could break the caller's.
const MAX_VALUE_DEPTH: usize = 100;

/// The first line of the runner's report, as a JSON list, before the error's bytes and the value's. The script can
/// forge all of it, and so misdescribe its own run.
#[derive(Debug, Deserialize)]
struct Header {
    cause: Cause,
    error_bytes: u64,
    value_bytes: u64,
    value_is_json: bool,
    /// CPU seconds and peak KiB. If given, the script has succeeded and left nothing running.
    usage: Option<(f64, u64)>,
    #[serde(default)]
    account: Option<Account>,
}

/// How a session's script ended, if its interpreter is ready for the next. Its flags are 0 or 1.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Account {
    pub exit_code: u8,
    pub cpu_seconds: f64,
    pub peak_memory_kb: u64,
    /// It has other threads or child processes, or has had children that may have left some.
    pub has_company: u8,
    /// A thread that the run started is still there.
    pub left_threads: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    None,
    Exception,
    Memory,
    Tasks,
    FileSize,
    Scratch,
    OpenFiles,
    ToolCalls,
    MessageSize,
}

/// What the runner said of the script's end.
pub struct Report {
    pub cause: Cause,
    pub error: String,
    pub value: Option<Box<RawValue>>,
    pub value_omitted: u64,
    pub usage: Option<(f64, u64)>,
    pub account: Option<Account>,
}

/// `None` if the runner sent no report, or a broken one.
pub async fn read_report(control: &mut (impl AsyncBufRead + Unpin), kept_bytes: usize) -> Option<Report> {
    let mut line = Vec::new();
    control.take(MAX_HEADER_BYTES).read_until(b'\n', &mut line).await.ok()?;
    let header: Header = serde_json::from_slice(&line).ok()?;
    let mut read = async |bytes| {
        let mut capture = Capture::new(kept_bytes);
        let copied = if bytes == 0 { 0 } else { tokio::io::copy(&mut control.take(bytes), &mut capture).await.ok()? };
        (copied == bytes).then(|| capture.finish())
    };
    let ((error, _), (text, value_omitted)) = (read(header.error_bytes).await?, read(header.value_bytes).await?);
    let as_json = || RawValue::from_string(text.clone()).ok().filter(|json| depth_of(json.get()) <= MAX_VALUE_DEPTH);
    let value = (header.value_is_json && value_omitted == 0).then(as_json).flatten();
    let value = value.or_else(|| serde_json::value::to_raw_value(&text).ok()).filter(|_| header.value_bytes > 0);
    Some(Report { cause: header.cause, error, value, value_omitted, usage: header.usage, account: header.account })
}

/// How deeply valid JSON nests.
fn depth_of(json: &str) -> usize {
    let (mut depth, mut deepest, mut in_string, mut bytes) = (0, 0, false, json.bytes());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => drop(bytes.next()),
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth -= 1,
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}
