//! Each background process's record and log on disk, for the server that follows one that has crashed.
//!
//! `ID.json` has a record on each line, of which the last whole one holds. Its server keeps it locked.
//! `ID.log` has the number of dropped lines on its first line, and then the output.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::log::Log;
use crate::rpc::codec::to_line;
use crate::sandbox::os;

const FORMAT: u32 = 1;
/// How long after its last change a crashed server's record is kept.
const KEPT: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub session_id: String,
    pub command: String,
    /// Only ever shown. No process is signalled by its number.
    pub pid: i32,
    pub cwd: String,
    /// In seconds since 1970.
    pub started_at: f64,
    pub end: Option<End>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct End {
    pub exit_code: Option<i32>,
    pub completion_reason: String,
    pub termination_source: Option<String>,
    pub uptime_seconds: f64,
    pub note: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Line {
    format: u32,
    user: String,
    workspace: Option<String>,
    #[serde(flatten)]
    record: Record,
}

/// One user's records in one workspace.
#[derive(Clone)]
pub struct Archive {
    pub folder: Arc<Path>,
    pub user: Arc<str>,
    /// `None` for a throw-away one.
    pub workspace: Option<String>,
}

/// One process's files. Dropping it removes them.
pub struct Checkpoint {
    archive: Archive,
    path: PathBuf,
    records: File,
    log: Option<File>,
}

impl Archive {
    /// Its name in the state folder.
    pub const FOLDER: &str = "processes";

    /// Makes the folder, and clears it of what is too old.
    pub fn prepare(folder: &Path) -> io::Result<()> {
        os::make_private_folder(folder)?;
        for path in records_in(folder) {
            let changed = [path.clone(), path.with_extension("log")]
                .map(|path| path.metadata().and_then(|file| file.modified()).ok());
            let age = changed.into_iter().flatten().max().and_then(|changed| changed.elapsed().ok());
            if age.is_some_and(|age| age > KEPT) && open_abandoned(&path).is_some() {
                remove(&path);
            }
        }
        Ok(())
    }

    pub fn begin(&self, record: &Record) -> io::Result<Checkpoint> {
        let path = self.folder.join(&record.session_id).with_extension("json");
        let records = create(&path)?;
        records.lock()?;
        let mut checkpoint = Checkpoint { archive: self.clone(), path, records, log: None };
        checkpoint.replace_log(&Log::default());
        checkpoint.note(record).map(|()| checkpoint)
    }

    /// A process of this user's whose server is gone.
    pub fn find(&self, id: &str) -> Result<Option<(Record, Log)>, String> {
        let is_id = id.len() < 64 && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let path = self.folder.join(format!("{id}.json"));
        let line = if is_id { read_line(&path)? } else { None };
        Ok(line.filter(|line| *line.user == *self.user).map(|line| recover(line.record, &path)))
    }

    /// Those of them that ran in this workspace.
    pub fn list(&self) -> impl Iterator<Item = (Record, Log)> {
        records_in(&self.folder).filter_map(|path| {
            let line = read_line(&path).ok()??;
            (*line.user == *self.user && line.workspace == self.workspace).then(|| recover(line.record, &path))
        })
    }
}

impl Checkpoint {
    pub fn note(&mut self, record: &Record) -> io::Result<()> {
        let Archive { user, workspace, .. } = &self.archive;
        let line =
            Line { format: FORMAT, user: user.to_string(), workspace: workspace.clone(), record: record.clone() };
        self.records.write_all(&to_line(&line, 0))
    }

    /// After a failure it writes nothing until `replace_log`, so that the file has no hole.
    pub fn append(&mut self, output: &[u8]) {
        self.log.take_if(|log| log.write_all(output).is_err());
    }

    pub fn replace_log(&mut self, log: &Log) {
        let ((dropped_lines, bytes), staged) = (log.parts(), self.path.with_extension("new"));
        let replace = |mut file: File| {
            writeln!(file, "{dropped_lines}")?;
            file.write_all(bytes)?;
            fs::rename(&staged, self.path.with_extension("log")).map(|()| file)
        };
        self.log = create(&staged).and_then(replace).ok();
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

fn create(path: &Path) -> io::Result<File> {
    os::private_file().write(true).create(true).truncate(true).open(path)
}

fn remove(path: &Path) {
    ["new", "log", "json"].into_iter().for_each(|kind| drop(fs::remove_file(path.with_extension(kind))));
}

fn records_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|kind| kind == "json"))
}

fn open_abandoned(path: &Path) -> Option<File> {
    File::open(path).ok().filter(|file| file.try_lock_shared().is_ok())
}

fn read_line(path: &Path) -> Result<Option<Line>, String> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }
    let mut bytes = Vec::new();
    let _ = open_abandoned(path).map(|mut file| io::Read::read_to_end(&mut file, &mut bytes));
    let whole = |line| Some((line, serde_json::from_slice::<Version>(line).ok()?.format));
    match bytes.rsplit(|byte| *byte == b'\n').find_map(whole) {
        Some((line, FORMAT)) => {
            serde_json::from_slice(line).map(Some).map_err(|error| format!("its record is damaged: {error}"))
        }
        Some((_, format)) => Err(format!("its record has format {format}, which only a newer toolcell reads")),
        None => Ok(None),
    }
}

/// A cell does not outlive its server, so a process that was running then has ended.
fn recover(mut record: Record, path: &Path) -> (Record, Log) {
    let path = path.with_extension("log");
    let last_heard = path.metadata().and_then(|file| file.modified()).ok();
    let last_heard = last_heard.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok()).unwrap_or_default();
    record.end.get_or_insert(End {
        exit_code: None,
        completion_reason: "lost".into(),
        termination_source: Some("server_crash".into()),
        uptime_seconds: (last_heard.as_secs_f64() - record.started_at).max(0.0),
        note: Some("it ended when its server did".into()),
    });
    let mut bytes = fs::read(path).unwrap_or_default();
    let head: Vec<_> = bytes.drain(..memchr::memchr(b'\n', &bytes).map_or(0, |end| end + 1)).collect();
    (record, Log::after(String::from_utf8_lossy(&head).trim().parse().unwrap_or(0), bytes))
}
