//! Tells a far keeper what it cannot see of the cell that it runs in: the paths that it may not make, and its
//! processes, since the `landlock` tier closes `/proc`.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use regex::Regex;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::router::{parse, reply};
use crate::Result;
use crate::broker::{BoxFuture, Outcome, Provider, Tool};
use crate::stub::ToolSpec;

static SHOWN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("^/proc/([0-9]+)/(stat|statm|smaps_rollup|task|task/[0-9]+/children)$").expect("it is valid")
});

pub struct Census {
    pub forbidden: Vec<PathBuf>,
}

#[derive(Deserialize)]
struct Question {
    path: String,
}

impl Census {
    pub const NAME: &str = "census";

    pub fn tool() -> Result<Arc<Tool>> {
        let input_schema = serde_json::json!({"type": "object"});
        Tool::of_caller(ToolSpec { name: Self::NAME.into(), input_schema, ..ToolSpec::default() })
    }
}

impl Provider for Census {
    fn call<'a>(&'a self, _: &'a Tool, arguments: &'a RawValue) -> BoxFuture<'a, Outcome> {
        Box::pin(async {
            reply(&match &*parse::<Question>(arguments)?.path {
                "forbidden" => self.forbidden.iter().map(|path| format!("{}\0", path.display())).collect(),
                path => read(path).unwrap_or_default(),
            })
        })
    }
}

/// A file's text, or a folder's names. `None` for a process that is not beneath this one.
fn read(path: &str) -> Option<String> {
    let pid = SHOWN.captures(path)?[1].parse().ok()?;
    crate::sandbox::os::is_beneath(pid, std::process::id() as i32).then_some(())?;
    if !path.ends_with("/task") {
        return Some(String::from_utf8_lossy(&std::fs::read(path).ok()?).into_owned());
    }
    Some(std::fs::read_dir(path).ok()?.flatten().map(|task| format!("{} ", task.file_name().display())).collect())
}

#[cfg(test)]
mod tests {
    use super::read;

    #[test]
    fn it_shows_only_the_size_and_shape_of_its_own_descendants() {
        let mut child = std::process::Command::new("sleep").arg("10").spawn().unwrap();
        let pid = child.id();
        assert_eq!(read(&format!("/proc/{pid}/task")), Some(format!("{pid} ")));
        for path in ["/proc/1/stat".into(), format!("/proc/{pid}/environ"), format!("/proc/{pid}/../1/stat")] {
            assert_eq!(read(&path), None, "{path}");
        }
        child.kill().and_then(|()| child.wait()).unwrap();
    }
}
