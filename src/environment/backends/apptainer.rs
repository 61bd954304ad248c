//! Apptainer and Singularity.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use tokio::process::Command;
use toolcell_keeper::View;

use super::{Backend, Shell, Wall, mounts, private_folder};
use crate::Result;
use crate::error::Context;

const WIDENING: [&str; 7] = ["ENV_", "_BIND", "_FUSE", "_HOME", "_MOUNT", "_OVERLAY", "_WRITABLE"];

pub struct Apptainer {
    pub name: String,
    pub program: PathBuf,
    pub image: String,
    pub options: Vec<OsString>,
}

impl Backend for Apptainer {
    fn name(&self) -> &str {
        &self.name
    }

    fn wall(&self) -> Wall {
        Wall::Container
    }

    fn shell(&self, shared: &View, _: Option<&Path>) -> Result<Shell> {
        // Without a folder of its own, its /tmp would hold only 64 MiB.
        let folder = private_folder()?;
        let scratch = folder.path().join("scratch");
        std::fs::create_dir(&scratch).context("make a temporary folder")?;
        let (mut command, mut folder) = (Command::new(&self.program), Some(folder));
        // A site often sets these for everyone, to open more folders or to pass variables on.
        for (name, _) in std::env::vars_os() {
            let rest =
                name.to_str().and_then(|name| name.strip_prefix("APPTAINER").or(name.strip_prefix("SINGULARITY")));
            if rest.is_some_and(|rest| WIDENING.iter().any(|start| rest.starts_with(start))) {
                command.env_remove(name);
            }
        }
        command.args(["--quiet", "exec", "--containall", "--no-home", "--no-init", "--no-privs", "--pwd=/"]);
        command
            .args(["--net", "--network=none", "--no-mount=hostfs"])
            .args((crate::sandbox::os::own_user().0 == 0).then_some("--userns"));
        command.arg("--workdir").arg(scratch).args(mounts::options(shared, &mut folder)?);
        command.args(&self.options).arg(&self.image).arg("sh");
        Ok(Shell { command, removal: None, folder })
    }
}
