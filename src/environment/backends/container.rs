//! Docker and Podman.

use std::ffi::OsString;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::process::Command;
use toolcell_keeper::{Access, View};

use super::{Backend, Shell, Wall, mounts, output_of, unreachable};
use crate::error::Context;
use crate::sandbox::{Limits, os};
use crate::util::{BoxFuture, random_hex};
use crate::{Error, Result};

const LABEL: &str = "toolcell.owner";
const NOBODY: u32 = 65534;
const OPTIONS: [&str; 12] = [
    "run",
    "--rm",
    "--interactive",
    "--network=none",
    "--cap-drop=ALL",
    "--security-opt=no-new-privileges",
    "--read-only",
    // Its streams carry scripts and what tools return.
    "--log-driver=none",
    // No process but ours may hold them.
    "--init=false",
    "--no-healthcheck",
    "--workdir=/",
    "--entrypoint=sh",
];
/// The engine would pass the host's on, with any password in them.
const PROXY_VARIABLES: [&str; 5] = ["all_proxy", "ftp_proxy", "http_proxy", "https_proxy", "no_proxy"];

pub struct Containers {
    name: String,
    engine: PathBuf,
    image: String,
    options: Vec<OsString>,
    limits: Limits,
    is_rootless: AtomicBool,
}

impl Containers {
    pub fn new(name: String, engine: PathBuf, image: String, options: Vec<OsString>, limits: Limits) -> Self {
        Containers { name, engine, image, options, limits, is_rootless: false.into() }
    }

    fn command<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Command {
        let mut command = Command::new(&self.engine);
        command.args(arguments);
        command
    }

    /// Removes the containers that a crash has left.
    async fn sweep(&self) -> std::result::Result<(), String> {
        let filter = format!("--filter=label={LABEL}");
        let listed = output_of(self.command(["ps", "--all", &filter, "--format={{.Names}} {{.State}}"])).await?;
        let containers = listed.lines().filter_map(|line| line.split_once(' '));
        let is_left =
            |(name, state): &(&str, &str)| state.to_lowercase().starts_with("exited") || has_lost_its_owner(name);
        let left: Vec<_> = containers.filter(is_left).map(|(name, _)| name).collect();
        if !left.is_empty() {
            // Another toolcell may be removing them too.
            let _ = output_of(self.command(["rm", "--force", "--volumes"].into_iter().chain(left))).await;
        }
        Ok(())
    }

    /// The options that choose a user who is not root, and can use the workspace.
    fn user(&self, shared: &View, workspace: Option<&Path>) -> Result<Vec<String>> {
        let named = |(user, group)| format!("--user={user}:{group}");
        let own = os::own_user();
        if self
            .options
            .iter()
            .any(|option| ["--user", "-u"].contains(&option.to_string_lossy().split('=').next().unwrap_or_default()))
        {
            return Ok(Vec::new());
        } else if self.is_rootless.load(Relaxed) {
            // The user's own id is 0 in there, unless the engine can keep it.
            return Ok(if self.name.starts_with("podman") {
                vec!["--userns=keep-id".into(), named(own)]
            } else {
                vec![named((0, 0))]
            });
        } else if own.0 != 0 {
            return Ok(vec![named(own)]);
        }
        let Some(path) = workspace else { return Ok(vec![named((NOBODY, NOBODY))]) };
        let found = path.metadata().blame(format_args!("workspace {}", path.display()))?;
        let needed = if shared.access(path) == Some(Access::Write) { 0o7 } else { 0o5 };
        let (owner, group, mode) = os::ownership(&found);
        match owner {
            0 if mode & needed == needed => Ok(vec![named((NOBODY, NOBODY))]),
            0 => Err(Error::invalid(format_args!(
                "workspace {} belongs to root, and a container runs as another user, who cannot write or read there; \
                 give it to one, as with `chown -R {NOBODY}`, or pass --env-option=--user=0",
                path.display()
            ))),
            owner => Ok(vec![named((owner, Some(group).filter(|group| *group != 0).unwrap_or(NOBODY)))]),
        }
    }
}

impl Backend for Containers {
    fn name(&self) -> &str {
        &self.name
    }

    fn wall(&self) -> Wall {
        Wall::Container
    }

    fn bounds_scratch(&self) -> bool {
        true
    }

    fn prepare(&self) -> BoxFuture<'_, Result<()>> {
        let is_rootless = async {
            let asked = self.command(["info", "--format={{json .}}"]);
            let is_so = |facts: String| facts.contains("name=rootless") || facts.contains("\"rootless\":true");
            os::own_user().0 != 0 && output_of(asked).await.is_ok_and(is_so)
        };
        Box::pin(async {
            let (swept, is_rootless) = tokio::join!(self.sweep(), is_rootless);
            self.is_rootless.store(is_rootless, Relaxed);
            swept.map_err(|why| unreachable(format_args!("could not reach {}: {why}", self.name)))
        })
    }

    fn shell(&self, shared: &View, workspace: Option<&Path>) -> Result<Shell> {
        let Limits { memory_mb, processes, scratch_mb, .. } = self.limits;
        let pid = std::process::id() as i32;
        let owner = format!("{}-{pid}-{}", machine(), birth(pid).unwrap_or_default());
        let (name, mut folder) = (format!("toolcell-{owner}-{}", random_hex::<4>()), None);
        let mut command = self.command(OPTIONS);
        command.args([
            format!("--name={name}"),
            format!("--label={LABEL}={owner}"),
            format!("--memory={memory_mb}m"),
            format!("--memory-swap={memory_mb}m"),
            format!("--pids-limit={processes}"),
            format!("--shm-size={scratch_mb}m"),
            format!("--tmpfs=/tmp:rw,exec,nosuid,nodev,mode=1777,size={scratch_mb}m"),
        ]);
        command.args(
            PROXY_VARIABLES
                .iter()
                .flat_map(|name| [format!("--env={name}="), format!("--env={}=", name.to_uppercase())]),
        );
        command.args(self.user(shared, workspace)?).args(mounts::options(shared, &mut folder)?);
        command.args(&self.options).arg(&self.image);
        Ok(Shell { command, removal: Some(self.command(["rm", "--force", "--volumes", &name])), folder })
    }
}

/// The same for all who mean the same process by an id.
fn machine() -> String {
    let place = (std::fs::read("/proc/sys/kernel/random/boot_id").ok(), std::fs::read_link("/proc/self/ns/pid").ok());
    format!("{:x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(place))
}

/// When a process started, which tells it from a later one with its id. Empty once it has ended.
fn birth(pid: i32) -> Option<String> {
    let facts = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = facts.rsplit_once(") ")?.1.split(' ').collect();
    Some(if fields[0] == "Z" { String::new() } else { (*fields.get(19)?).into() })
}

fn has_lost_its_owner(container: &str) -> bool {
    let ["toolcell", place, pid, born, _] = container.split('-').collect::<Vec<_>>()[..] else { return false };
    let Some(pid) = pid.parse().ok().filter(|pid| *pid > 0 && place == machine()) else {
        return false;
    };
    os::has_ended(pid) || birth(pid).is_some_and(|now| now != born)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dead_owner_on_this_machine_gives_its_containers_up() {
        let pid = std::process::id() as i32;
        let name = |place: &str, born: &str| format!("toolcell-{place}-{pid}-{born}-00");
        assert!(!has_lost_its_owner(&name(&machine(), &birth(pid).unwrap())));
        assert!(has_lost_its_owner(&name(&machine(), "1")));
        assert!(!has_lost_its_owner(&name("elsewhere", "1")));
        assert!(!has_lost_its_owner("database"));
    }
}
