//! Another machine, through the system's `ssh`, so that the user's configuration and host keys apply.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tokio::process::Command;
use toolcell_keeper::View;

use super::address::Login;
use super::{Backend, Shell, Wall, output_of, private_folder};
use crate::Result;
use crate::util::BoxFuture;

const OPTIONS: [&str; 11] = [
    // Nobody is there to answer a prompt.
    "BatchMode=yes",
    "ConnectTimeout=10",
    "ControlMaster=auto",
    "ControlPersist=5",
    // The shared connection gives up a little before its channels do, so that none is opened on a dead one.
    "ServerAliveInterval=2",
    "ServerAliveCountMax=2",
    // The far side gets no way back.
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "RemoteCommand=none",
    "RequestTTY=no",
];

pub struct Ssh {
    name: String,
    program: PathBuf,
    login: Login,
    options: Vec<OsString>,
    /// It holds the shared connection's socket.
    folder: TempDir,
}

impl Ssh {
    pub fn new(name: String, program: PathBuf, login: Login, options: Vec<OsString>) -> Result<Self> {
        Ok(Ssh { name, program, login, options, folder: private_folder()? })
    }

    fn socket(&self) -> PathBuf {
        self.folder.path().join("ssh")
    }

    /// The user's options come first, since ssh keeps the first value that it is given.
    fn command(&self, last_options: &[&str]) -> Command {
        let Login { user, host, port } = &self.login;
        let mut command = Command::new(&self.program);
        command.args(&self.options).args(OPTIONS.map(|option| format!("-o{option}")));
        command.arg(format!("-oControlPath=\"{}\"", self.socket().to_string_lossy().replace('%', "%%")));
        command.args(user.iter().flat_map(|user| ["-l", user])).args(port.map(|port| format!("-p{port}")));
        command.args(last_options).arg("--").arg(host);
        command
    }
}

impl Backend for Ssh {
    fn name(&self) -> &str {
        &self.name
    }

    fn wall(&self) -> Wall {
        Wall::None
    }

    fn shell(&self, _: &View, _: Option<&Path>) -> Result<Shell> {
        let mut command = self.command(&[]);
        command.arg("exec sh");
        Ok(command.into())
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            // Without the socket, the connection is one that the user has named, and not ours to end.
            if self.socket().exists() {
                let _ = output_of(self.command(&["-O", "exit"])).await;
            }
            let _ = std::fs::remove_dir_all(&self.folder);
        })
    }
}
