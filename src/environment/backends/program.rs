//! A place that a program of this machine leads to: one of the user's, or the bridge to a cloud.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use tokio::process::Command;
use toolcell_keeper::View;

use super::{Backend, Shell, Wall};
use crate::Result;
use crate::sandbox::Limits;

/// As `-m toolcell.remote`, but nothing is imported from the current folder.
const BRIDGE: &str = "import sys
del sys.path[0]
import importlib.util, runpy
if not importlib.util.find_spec('toolcell'):
    sys.exit(f\"{sys.executable} lacks the toolcell package; pip install 'toolcell[{sys.argv[1]}]'\")
runpy.run_module('toolcell.remote', run_name='__main__')";

pub struct Program {
    name: String,
    path: PathBuf,
    arguments: Vec<OsString>,
    wall: Wall,
}

impl Program {
    pub fn new(name: String, path: PathBuf, arguments: Vec<OsString>) -> Self {
        Program { name, path, arguments, wall: Wall::Unknown }
    }

    pub fn cloud(
        name: String,
        python: PathBuf,
        (vendor, image): (&str, &str),
        options: Vec<OsString>,
        limits: &Limits,
    ) -> Self {
        let own = ["-c", BRIDGE, vendor, &format!("--image={image}"), &format!("--memory-mb={}", limits.memory_mb)];
        let arguments = own.map(Into::into).into_iter().chain(options).chain(["--".into()]).collect();
        Program { name, path: python, arguments, wall: Wall::Cloud }
    }
}

impl Backend for Program {
    fn name(&self) -> &str {
        &self.name
    }

    fn wall(&self) -> Wall {
        self.wall
    }

    fn shell(&self, _: &View, _: Option<&Path>) -> Result<Shell> {
        let mut command = Command::new(&self.path);
        command.args(&self.arguments).arg("sh");
        Ok(command.into())
    }
}
