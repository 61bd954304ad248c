//! `toolcell build-wasm`.

use std::path::PathBuf;

use super::options::default_state_dir;
use crate::Result;
use crate::error::Context;
use crate::sandbox::os;

#[derive(clap::Args)]
pub struct Arguments {
    /// The interpreter whose pip fetches the guest's pinned packages [default: python3]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// Where to keep it [default: $XDG_STATE_HOME/toolcell]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

pub fn build(Arguments { python, state_dir }: Arguments) -> Result<u8> {
    let state_dir =
        state_dir.or_else(default_state_dir).ok_or("there is no home folder").blame("name a --state-dir")?;
    crate::runtime::build_wasm(&python.unwrap_or(os::PYTHON.into()), &state_dir).map(|()| 0)
}
