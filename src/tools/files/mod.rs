//! The built-in file tools. `tools.json` describes them.

pub mod edit;
mod patch;
mod search;
pub mod transfer;
pub mod v4a;
mod walk;
mod workspace;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;

use self::workspace::Staged;
pub use self::workspace::Workspace;
use super::router::{parse, reply};
use crate::broker::Outcome;
use crate::environment::Opened;
use crate::sandbox::os::CellAuthority;

/// The error is for the script's author, and names the file.
type Result<T> = std::result::Result<T, String>;

pub(super) async fn call(workspace: Arc<Workspace>, name: String, arguments: Box<RawValue>) -> Outcome {
    let work = move || {
        let _authority = CellAuthority::assume()?;
        match name.as_str() {
            "read_file" => read_file(&workspace, parse(&arguments)?),
            "write_file" => write_file(&workspace, parse(&arguments)?),
            "patch" => patch::patch(&workspace, parse(&arguments)?),
            "search_files" => search::search_files(&workspace, parse(&arguments)?),
            _ => Err(format!("{name} is not a file tool")),
        }
    };
    tokio::task::spawn_blocking(work).await.map_err(|error| error.to_string())?
}

#[derive(Deserialize)]
struct Read {
    path: String,
    offset: Option<usize>,
    limit: Option<usize>,
}

fn read_file(workspace: &Workspace, Read { path, offset, limit }: Read) -> Outcome {
    use std::io::BufRead;

    #[derive(Serialize)]
    struct Page<'a> {
        content: &'a str,
        total_lines: usize,
        file_size: u64,
        truncated: bool,
        is_binary: bool,
        is_image: bool,
    }
    let place = workspace.locate(&path)?;
    let Opened { content: file, size: file_size } = workspace.open(&place)?;
    let first = offset.unwrap_or(1).saturating_sub(1);
    let wanted = first..first.saturating_add(limit.unwrap_or(usize::MAX));
    // In one pass, so that a few lines of a huge file cost little memory.
    let (mut reader, mut content, mut line, mut is_in_line) =
        (std::io::BufReader::with_capacity(64 << 10, file), Vec::new(), 0, false);
    while let chunk @ [.., last] = reader.fill_buf().map_err(|error| place.blame(error))? {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', chunk).map(|at| at + 1).chain((*last != b'\n').then_some(chunk.len())) {
            if wanted.contains(&line) {
                content.extend_from_slice(&chunk[start..end]);
            }
            is_in_line = chunk[end - 1] != b'\n';
            line += usize::from(!is_in_line);
            start = end;
        }
        reader.consume(start);
        workspace.check_open()?;
        if content.len() > workspace.message_bytes {
            return Err(place.blame(
                "it is larger than a tool's result may be; read it in parts with offset and limit, or with open()",
            ));
        }
    }
    let total_lines = line + usize::from(is_in_line);
    let content = str::from_utf8(&content).map_err(|error| {
        let line = first + 1 + memchr::memchr_iter(b'\n', &content[..error.valid_up_to()]).count();
        place.blame(format_args!(
            "line {line} is not UTF-8 text; read the file with open(), naming its encoding or the mode \"rb\""
        ))
    })?;
    reply(&Page {
        content,
        total_lines,
        file_size,
        truncated: wanted.end < total_lines,
        is_binary: false,
        is_image: false,
    })
}

#[derive(Deserialize)]
struct Write {
    path: String,
    content: String,
}

fn write_file(workspace: &Workspace, Write { path, content }: Write) -> Outcome {
    let place = workspace.locate(&path)?;
    let _turn = workspace.disk.writing().lock();
    let dirs_created = Staged::commit_all(vec![workspace.stage(&place, content.as_bytes(), &place)?])?;
    let resolved = workspace.full_path(&place);
    reply(
        &json!({"bytes_written": content.len(), "dirs_created": dirs_created, "resolved_path": resolved, "files_modified": [resolved]}),
    )
}
