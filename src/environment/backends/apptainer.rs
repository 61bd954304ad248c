//! Apptainer and Singularity.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use tokio::process::Command;
use toolcell_keeper::View;

use super::{Backend, Shell, Wall, mounts, private_folder};
use crate::Result;
use crate::error::Context;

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
        command.args(["--quiet", "exec", "--containall", "--no-home", "--no-init", "--no-privs", "--pwd=/"]);
        command.args(["--net", "--network=none"]).args(rustix::process::geteuid().is_root().then_some("--userns"));
        command.arg("--workdir").arg(scratch).args(mounts::options(shared, &mut folder)?);
        command.args(&self.options).arg(&self.image).arg("sh");
        Ok(Shell { command, removal: None, folder })
    }
}
