//! The `search_files` tool, on ripgrep's matcher and searcher.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkMatch};
use ignore::overrides::{Override, OverrideBuilder};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::walk::Walk;
use super::workspace::{Place, Workspace};
use super::{Result, reply};
use crate::broker::Outcome;
use crate::environment::{Later, Opened};

/// Files are searched this many at a time, so that results past the page are only counted.
const BATCH: usize = 1024;
const FILES_PER_THREAD: usize = 32;
/// What a result costs besides its text.
const RESULT_BYTES: usize = 40;
const TOO_MUCH: &str =
    "the results are larger than a tool's result may be; narrow the search, or page it with limit and offset";

#[derive(Deserialize)]
pub struct Arguments {
    pattern: String,
    target: Option<String>,
    path: Option<String>,
    file_glob: Option<String>,
    limit: Option<usize>,
    #[serde(default)]
    offset: usize,
    output_mode: Option<String>,
    #[serde(default)]
    context: usize,
    #[serde(default)]
    all_files: bool,
}

#[derive(Default, Serialize)]
struct Results {
    matches: Vec<Line>,
    #[serde(skip_serializing_if = "Option::is_none")]
    files: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    counts: Option<serde_json::Map<String, serde_json::Value>>,
    total_count: usize,
    truncated: bool,
}

#[derive(Serialize)]
struct Line {
    path: String,
    line: u64,
    content: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    context: bool,
}

pub fn search_files(workspace: &Workspace, arguments: Arguments) -> Outcome {
    let start = workspace.locate(arguments.path.as_deref().unwrap_or("."))?;
    let is_folder = match workspace.disk.get(&start.relative)() {
        Err(error) if error.kind() != io::ErrorKind::IsADirectory => return Err(start.blame(error)),
        opened => opened.is_err(),
    };
    let by_name = arguments.target.as_deref() == Some("files");
    // A bare name or ending finds the files that end with it.
    let is_bare = !arguments.pattern.contains(['*', '?', '[', '{', '/']);
    let name_glob = by_name.then(|| format!("{}{}", if is_bare { "*" } else { "" }, arguments.pattern));
    let globs =
        name_glob.iter().chain(&arguments.file_glob).map(|glob| compile_glob(glob)).collect::<Result<Vec<_>>>()?;
    let is_chosen = |path: &PathBuf| {
        let inside = path.strip_prefix(&start.relative).ok().filter(|_| is_folder).unwrap_or(path);
        globs.iter().all(|glob| !glob.matched(inside, false).is_ignore() || glob.matched(path, false).is_whitelist())
    };
    let is_hidden = |part: &str| part.starts_with('.') && part != ".";
    let names_hidden = name_glob.iter().chain(&arguments.file_glob).any(|glob| glob.split('/').any(is_hidden));
    let mut files =
        Walk::new(workspace, &start.relative, is_folder, arguments.all_files || names_hidden).filter(is_chosen);

    let mode = if by_name { "files_only" } else { arguments.output_mode.as_deref().unwrap_or("content") };
    let search = Search {
        workspace,
        matcher: (!by_name).then(|| compile_pattern(&arguments.pattern)).transpose()?,
        context: if mode == "content" { arguments.context } else { 0 },
        stops_at_first: mode == "files_only",
        start: &start,
    };
    let page = arguments.offset..arguments.offset.saturating_add(arguments.limit.unwrap_or(usize::MAX));
    let mut results = Results {
        files: (mode == "files_only").then(Vec::new),
        counts: (mode == "count").then(Default::default),
        ..Results::default()
    };
    // `listed` counts what is paged: lines, or else files.
    let (mut listed, mut bytes) = (0, 0);
    while let batch @ [_, ..] = &files.by_ref().take(BATCH).collect::<Vec<_>>()[..] {
        let keep = if mode == "content" { page.end.saturating_sub(listed) } else { 0 };
        for (path, found) in batch.iter().zip(search.in_files(batch, keep)?).filter(|(_, found)| found.count > 0) {
            let shown = search.show(path);
            results.total_count += if search.stops_at_first { 1 } else { found.count };
            if mode == "content" {
                // What a busy batch could not keep is read again, now that its place in the page is known.
                let wanted = page.start.saturating_sub(listed)..page.end.saturating_sub(listed).min(found.count);
                let lines = match found.lines.len() >= wanted.end || wanted.is_empty() {
                    true => found.lines.into_iter().take(wanted.end).skip(wanted.start).collect(),
                    false => search.in_file_exactly(path, wanted)?,
                };
                bytes += lines.iter().map(|line| line.content.len() + shown.len() + RESULT_BYTES).sum::<usize>();
                if bytes <= workspace.message_bytes {
                    results.matches.extend(lines.into_iter().map(|line| Line { path: shown.clone(), ..line }));
                }
                listed += found.count;
            } else {
                if page.contains(&listed) {
                    bytes += shown.len();
                    results.counts.iter_mut().for_each(|counts| drop(counts.insert(shown.clone(), found.count.into())));
                    results.files.iter_mut().for_each(|files| files.push(shown.clone()));
                }
                listed += 1;
            }
            if bytes > workspace.message_bytes {
                return Err(TOO_MUCH.into());
            }
        }
    }
    workspace.check_open()?;
    results.truncated = listed > page.end;
    reply(&results)
}

fn compile_glob(glob: &str) -> Result<Override> {
    let glob = glob.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(glob);
    OverrideBuilder::new("").add(glob).and_then(|builder| builder.build()).map_err(|error| error.to_string())
}

fn compile_pattern(pattern: &str) -> Result<RegexMatcher> {
    let built = RegexMatcherBuilder::new().multi_line(true).crlf(true).build(pattern);
    built.map_err(|error| {
        format!("the pattern is not a regular expression for one line (re.escape makes it literal): {error}")
    })
}

struct Search<'a> {
    workspace: &'a Workspace,
    /// Without one, every file counts as one match.
    matcher: Option<RegexMatcher>,
    context: usize,
    stops_at_first: bool,
    start: &'a Place,
}

#[derive(Default)]
struct Found {
    count: usize,
    lines: Vec<Line>,
}

impl Search<'_> {
    /// Relative to the workspace, unless the search was given an absolute path.
    fn show(&self, path: &Path) -> String {
        match self.start.given.starts_with('/') {
            true => self.workspace.path().join(path).to_string_lossy().into_owned(),
            false => path.to_string_lossy().into_owned(),
        }
    }

    fn searcher(&self) -> Searcher {
        let mut builder = SearcherBuilder::new();
        builder.line_terminator(grep_matcher::LineTerminator::crlf()).binary_detection(BinaryDetection::quit(0));
        builder
            .before_context(self.context)
            .after_context(self.context)
            .heap_limit(Some(self.workspace.message_bytes))
            .build()
    }

    /// Counts the results in each file, and keeps the first `keep` of each while memory allows.
    fn in_files(&self, paths: &[PathBuf], keep: usize) -> Result<Vec<Found>> {
        let asked: Vec<_> = paths.iter().map(|path| self.ask_for(path)).collect();
        let (waiting, bytes) = (Mutex::new(asked.into_iter().enumerate()), AtomicUsize::new(0));
        let work = || {
            let (mut searcher, matcher) = (self.searcher(), self.matcher.clone());
            let search = |(index, file): (usize, _)| {
                (index, self.in_file(&mut searcher, matcher.as_ref().zip(file), &paths[index], 0..keep, &bytes))
            };
            std::iter::from_fn(|| waiting.lock().next()).map(search).collect::<Vec<_>>()
        };
        let wanted = if self.matcher.is_some() { paths.len() / FILES_PER_THREAD } else { 0 };
        let threads =
            if wanted > 1 { wanted.min(std::thread::available_parallelism().map_or(1, usize::from)) } else { 1 };
        let mut found = std::thread::scope(|scope| {
            let helpers: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
            work()
                .into_iter()
                .chain(helpers.into_iter().flat_map(|helper| helper.join().expect("searching does not panic")))
                .collect::<Vec<_>>()
        });
        found.sort_unstable_by_key(|(index, _)| *index);
        found.into_iter().map(|(_, found)| found).collect()
    }

    fn ask_for(&self, path: &Path) -> Option<Later<'_, Opened<'_>>> {
        self.matcher.is_some().then(|| self.workspace.disk.get(path))
    }

    fn in_file_exactly(&self, path: &Path, wanted: Range<usize>) -> Result<Vec<Line>> {
        let bytes = AtomicUsize::new(0);
        let search = self.matcher.as_ref().zip(self.ask_for(path));
        let found = self.in_file(&mut self.searcher(), search, path, wanted, &bytes)?;
        if bytes.into_inner() > self.workspace.message_bytes { Err(TOO_MUCH.into()) } else { Ok(found.lines) }
    }

    fn in_file(
        &self,
        searcher: &mut Searcher,
        search: Option<(&RegexMatcher, Later<Opened>)>,
        path: &Path,
        keep: Range<usize>,
        bytes: &AtomicUsize,
    ) -> Result<Found> {
        let Some((matcher, file)) = search else { return Ok(Found { count: 1, lines: Vec::new() }) };
        // It went away, or the user cannot read it.
        let Ok(file) = file() else { return Ok(Found::default()) };
        let mut collector = Collector { search: self, keep, bytes, found: Found::default() };
        searcher
            .search_reader(matcher, file.content, &mut collector)
            .map_err(|error| format!("{}: {error}", self.show(path)))?;
        Ok(collector.found)
    }
}

struct Collector<'a> {
    search: &'a Search<'a>,
    keep: Range<usize>,
    bytes: &'a AtomicUsize,
    found: Found,
}

impl Collector<'_> {
    fn add(&mut self, line: Option<u64>, text: &[u8], context: bool) -> io::Result<bool> {
        let workspace = self.search.workspace;
        if self.keep.contains(&self.found.count)
            && self.bytes.fetch_add(text.len() + RESULT_BYTES, Relaxed) <= workspace.message_bytes
        {
            let content = String::from_utf8_lossy(text).trim_end_matches(['\r', '\n']).to_owned();
            self.found.lines.push(Line { path: String::new(), line: line.unwrap_or(0), content, context });
        }
        self.found.count += 1;
        Ok(!self.search.stops_at_first && workspace.check_open().is_ok())
    }
}

impl Sink for Collector<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch) -> io::Result<bool> {
        self.add(found.line_number(), found.bytes(), false)
    }

    fn context(&mut self, _: &Searcher, found: &SinkContext) -> io::Result<bool> {
        self.add(found.line_number(), found.bytes(), true)
    }
}
