//! Piston's API.

use axum::Extension;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{Wish, is_our_fault, note};
use crate::capture::Capture;
use crate::engine::{Refusal, RunResult, Status, Truncated, signal_name};
use crate::error::Context;
use crate::server::api::{decode_base64, parse};
use crate::server::http::body::{self, Whole};
use crate::server::http::guard::Client;
use crate::server::http::{App, State};
use crate::server::job::Progress;
use crate::util::shorten;
use crate::{Error, ErrorKind, Event, Result};

const DEFAULT_TIMEOUT_MS: f64 = 3000.0;

/// The first three are required. They are checked by hand, since clients read Piston's own wording.
#[derive(Deserialize, ToSchema)]
#[schema(as = PistonRequest)]
struct Execute {
    #[serde(default)]
    #[schema(value_type = String, example = "python", required)]
    language: Value,
    #[serde(default)]
    #[schema(value_type = String, example = "*", required)]
    version: Value,
    #[serde(default)]
    #[schema(value_type = Vec<File>, required)]
    files: Value,
    stdin: Option<String>,
    args: Option<Vec<String>>,
    /// In milliseconds.
    run_timeout: Option<f64>,
    /// In bytes.
    run_memory_limit: Option<i64>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = PistonFile)]
struct File {
    content: String,
    name: Option<String>,
    /// `utf8`, `base64` or `hex`.
    encoding: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = PistonRuntime)]
struct Runtime {
    language: &'static str,
    version: String,
    aliases: Vec<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = PistonResponse)]
struct Reply {
    language: &'static str,
    version: String,
    run: Stage,
}

#[derive(Serialize, ToSchema)]
#[schema(as = PistonStage)]
struct Stage {
    stdout: String,
    stderr: String,
    output: String,
    code: Option<i32>,
    signal: Option<String>,
    message: Option<String>,
    status: Option<&'static str>,
    cpu_time: u64,
    wall_time: u64,
    memory: u64,
}

impl Runtime {
    fn of(app: &App) -> Self {
        let version = app.engine.facts().python_version;
        let minor = format!("python{}", version.splitn(3, '.').take(2).collect::<Vec<_>>().join("."));
        Runtime { language: "python", version, aliases: vec!["py".into(), "py3".into(), "python3".into(), minor] }
    }

    /// `range` is as npm writes one, where a bare version is exact.
    fn matches(&self, language: &str, range: &str) -> bool {
        let release =
            self.version.split(|letter: char| letter.is_alphabetic() || letter == '+').next().unwrap_or_default();
        let holds = |bound: &str| {
            let is_bare = bound.starts_with(|first: char| first.is_ascii_digit());
            let wanted = semver::VersionReq::parse(&format!("{}{bound}", if is_bare { "=" } else { "" }));
            wanted.ok().zip(release.parse().ok()).is_some_and(|(wanted, release)| wanted.matches(&release))
        };
        (language == self.language || self.aliases.iter().any(|alias| alias == language))
            && range.split("||").any(|bounds| holds(bounds.trim()) || bounds.split_whitespace().all(holds))
    }
}

/// Piston's list of languages.
#[utoipa::path(get, path = "/api/v2/runtimes", responses((status = OK, description = "Python alone", body = Vec<Runtime>)))]
pub(super) async fn runtimes(app: State) -> Response {
    body::ok(&[Runtime::of(&app)])
}

/// Piston's route, for Python.
#[utoipa::path(post, path = "/api/v2/execute", operation_id = "piston_execute", request_body = Execute, responses((status = OK, description = "However the code ended", body = Reply)))]
pub(super) async fn execute(
    app: State,
    Extension(client): Extension<Client>,
    headers: HeaderMap,
    Whole(body): Whole,
) -> Result<Response> {
    if !headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().to_ascii_lowercase().starts_with(b"application/json"))
    {
        return Ok(refuse(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            &Error::invalid("requests must be of type application/json"),
        ));
    }
    let Execute { language, version, files, stdin, args, run_timeout, run_memory_limit } = parse(&body)?;
    let (language, version) = (required_text(&language, "language")?, required_text(&version, "version")?);
    let (runtime, (main, mut wish)) = (Runtime::of(&app), read_files(files)?);
    if !runtime.matches(language, version) {
        return Err(Error::invalid(format_args!(
            "{}-{} runtime is unknown",
            shorten(language, 100),
            shorten(version, 100)
        )));
    }
    let stdin = stdin.unwrap_or_default();
    wish.stdin = Some(if stdin.ends_with('\n') { stdin } else { stdin + "\n" });
    wish.timeout_seconds = Some(run_timeout.filter(|asked| *asked > 0.0).unwrap_or(DEFAULT_TIMEOUT_MS) / 1000.0);
    wish.memory_mb = run_memory_limit.filter(|bytes| *bytes > 0).map_or(0, |bytes| (bytes >> 20).max(1));
    let mut request = wish.into_request(&app)?;
    request.script.path = main.map(Into::into);
    request.script.arguments = args.into_iter().flatten().map(Into::into).collect();

    let mut job = app.start(&client, request, Refusal::WhenClosed, true)?;
    let mut both = Capture::new((app.engine.limits().output_kb << 11) as usize);
    let result = loop {
        match job.next().await {
            Progress::Event(Event::Output { text, .. }) => both.push(text.as_bytes()),
            Progress::Event(_) => {}
            Progress::Done(outcome) => break outcome?,
        }
    };
    Ok(body::ok(&Reply { language: runtime.language, version: runtime.version, run: stage(result, both.finish().0) }))
}

fn required_text<'a>(value: &'a Value, name: &str) -> Result<&'a str> {
    value
        .as_str()
        .filter(|text| !text.is_empty())
        .ok_or_else(|| Error::invalid(format_args!("{name} is required as a string")))
}

/// The name of the file to run, and a wish with its code and all the files.
fn read_files(files: Value) -> Result<(Option<String>, Wish)> {
    let Value::Array(files) = files else { return Err(Error::invalid("files is required as an array")) };
    let (mut wish, mut main, is_alone) = (Wish::default(), None, files.len() == 1);
    for (index, file) in files.into_iter().enumerate() {
        if !file["content"].is_string() {
            return Err(Error::invalid(format_args!("files[{index}].content is required as a string")));
        }
        let File { content, name, encoding } = serde_json::from_value(file).blame(format_args!("files[{index}]"))?;
        let name = name.filter(|name| !name.is_empty());
        let (is_named, name) = (name.is_some(), name.unwrap_or_else(|| format!("file{index}.code")));
        let bytes = match encoding.as_deref() {
            Some("base64") => decode_base64(&name, &content)?,
            Some("hex") => data_encoding::HEXLOWER_PERMISSIVE
                .decode(content.as_bytes())
                .blame(format_args!("files[{index}]"))?
                .into(),
            _ if is_alone && !is_named => return Ok((None, Wish { code: content, ..wish })),
            _ => {
                if main.is_none() {
                    (main, wish.code) = (Some(name.clone()), content.clone());
                }
                Bytes::from(content)
            }
        };
        wish.files.push((name, bytes));
    }
    if main.is_some() {
        Ok((main, wish))
    } else {
        Err(Error::invalid("files must include at least one utf8 encoded file"))
    }
}

fn stage(result: RunResult, output: String) -> Stage {
    let (code, note) = (result.exit_code, note(&result).map(str::to_owned));
    let (status, code, signal, message) = match (&result.truncated, result.status) {
        _ if is_our_fault(&result) => (Some("XX"), None, None, note),
        (_, Status::Timeout) => {
            (Some("TO"), None, Some("SIGKILL".into()), Some("Time limit exceeded (wall clock)".into()))
        }
        _ if code < 0 => (Some("SG"), None, Some(signal_name(-code)), note),
        _ if code > 0 => {
            (Some("RE"), Some(code), None, note.or_else(|| Some(format!("Exited with error status {code}"))))
        }
        // The script has run to its end, and its output has lost its middle.
        (Some(Truncated { output: 1.., .. }), _) => (Some("OL"), Some(0), None, Some("stdout length exceeded".into())),
        (Some(Truncated { stderr: 1.., .. }), _) => (Some("EL"), Some(0), None, Some("stderr length exceeded".into())),
        _ => (None, Some(0), None, None),
    };
    let [cpu_time, wall_time] =
        [result.cpu_seconds, result.duration_seconds].map(|seconds| (seconds * 1e3).ceil() as u64);
    let (stdout, stderr, memory) = (result.output, result.stderr, result.peak_memory_mb.saturating_mul(1 << 20));
    Stage { stdout, stderr, output, code, signal, message, status, cpu_time, wall_time, memory }
}

pub(super) fn refuse(status: StatusCode, error: &Error) -> Response {
    body::json(
        status,
        &json!({"message": if error.kind == ErrorKind::NotFound { "Not Found" } else { &error.message }}),
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn reads_a_range_of_versions_as_npm_does() {
        let runtime = super::Runtime { language: "python", version: "3.12.1".into(), aliases: Vec::new() };
        for range in ["*", "3", "3.x", "3.12", "3.12.1", "^3.9", ">= 3.9", ">=3.9 <4", "2.x || 3.x"] {
            assert!(runtime.matches("python", range), "{range}");
        }
        for range in ["2", "3.10.0", "~3.9", ">=3.9 <3.12", "new"] {
            assert!(!runtime.matches("python", range), "{range}");
        }
    }
}
