//! `toolcell hermes`, whose work the Python package does, in the environment that it shares with Hermes.

use std::path::PathBuf;

use crate::error::Context;
use crate::sandbox::os;
use crate::{Error, Result};

#[derive(clap::Args)]
pub struct Arguments {
    /// Hermes's interpreter [default: the one that toolcell is installed beside]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    #[arg(value_parser = ["enable", "disable", "status"])]
    action: String,
}

pub fn hermes(Arguments { python, action }: Arguments) -> Result<u8> {
    let beside = std::env::current_exe()
        .context("find toolcell's own path")?
        .with_file_name(os::PYTHON)
        .with_extension(std::env::consts::EXE_EXTENSION);
    let python = python.unwrap_or_else(|| if beside.exists() { beside } else { os::PYTHON.into() });
    // With -c and not -m, a folder named `toolcell` in the current one is not taken for the package.
    let start = "import sys; del sys.path[0]; import runpy; runpy.run_module('toolcell.hermes', run_name='__main__')";
    let failure =
        |error| format!("could not start {}: {error}; name Hermes's interpreter with --python", python.display());
    os::become_program(std::process::Command::new(&python).args(["-c", start]).arg(action))
        .map_err(failure)
        .map_err(Error::invalid)
}
