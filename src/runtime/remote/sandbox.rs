//! Has a `toolcell` on the far side confine the shell, on a machine that confines nothing by itself.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::path::{Path, PathBuf};

use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::Site;
use super::boot::{MARK, Way, quote, quote_path};
use crate::error::Context;
use crate::sandbox::{Files, Limits, Tier, os};
use crate::tools::Census;
use crate::{Error, Result};

/// For the far keeper, whose own limits are the profile's. It ends one interpreter, where these end the place.
const SPARE_MEMORY_MB: u64 = 128;
const SPARE_SCRATCH_MB: u64 = 1024;
const SPARE_PROCESSES: u64 = 16;

impl Site {
    pub(super) async fn enter_sandbox(&self, way: &mut Way, tier: Tier, workspace: Option<&Path>) -> Result<()> {
        find_or_copy(way).await?;
        let profile = self.far_profile(tier)?;
        let mut script = format!("{{\np=\"$d/{}.toml\"\n[ -e \"$p\" ] || {{ printf %s ", digest(&profile)).into_bytes();
        script.extend(quote(profile));
        script.extend(b" >\"$p.$$\" && mv \"$p.$$\" \"$p\"; } || exit\n");
        script.extend(format!("exec \"$t\" run --for-keeper --profile \"$p\" --isolation {}", tier.name()).bytes());
        // Its cell has terminals only then. The profile lets nothing there call the tool.
        script.extend(self.policy.profile.terminal.is_granted.then_some(b" --tools terminal").into_iter().flatten());
        let single = [("workspace", workspace), ("python", self.settings.python.as_deref())];
        for (name, path) in single.into_iter().filter_map(|(name, path)| Some((name, path?))) {
            script.extend([format!(" --{name}=").as_bytes(), &quote_path(path)].concat());
        }
        let become_shell = format!(
            "import os, sys; os.environ['TOOLCELL_PYTHON'] = sys.executable; print('{MARK}'); os.execv('/bin/sh', ['sh'])"
        );
        script.extend([b" -c ", &quote(become_shell)[..], b"\n}\n"].concat());
        if way.say(&script).await.is_some() {
            return Ok(());
        }
        let said = way.last_words().await;
        match said.rsplit_once(&format!("\n  {}: ", tier.name())) {
            Some((_, reason)) => Err(Error::unavailable(reason)),
            None => Err(Error::invalid(format_args!(
                "in {}: {}",
                self.backend.name(),
                said.trim_start_matches("toolcell: ")
            ))),
        }
    }

    fn far_profile(&self, tier: Tier) -> Result<String> {
        let profile = &self.policy.profile;
        let limits = Limits {
            timeout_seconds: Limits::LONGEST_TIMEOUT_SECONDS,
            memory_mb: profile.limits.memory_mb + SPARE_MEMORY_MB,
            processes: profile.limits.processes + SPARE_PROCESSES,
            open_files: profile.limits.open_files.max(Limits::default().open_files),
            // A full tmpfs only fails a write.
            scratch_mb: profile.limits.scratch_mb + if tier == Tier::Landlock { SPARE_SCRATCH_MB } else { 0 },
            tool_calls: i64::MAX as u64,
            ..profile.limits
        };
        let Files { workspace, read, write, hide, protect, .. } = &profile.files;
        let [read, write, hide, protect] = [read, write, hide, protect].map(|paths| from_home(paths));
        let far = json!({
            "tools": {"allow": [Census::NAME]},
            "files": {"workspace": workspace, "read": read, "write": write, "hide": hide, "protect": protect},
            "network": {"allow": profile.network.allow.0.iter().map(|host| &host.text).collect::<Vec<_>>()},
            "limits": limits,
        });
        toml::to_string(&far).context("write the far side's profile")
    }
}

/// A relative path starts at the far side's home folder, and not at its copy of the profile.
fn from_home(paths: &[PathBuf]) -> Vec<String> {
    let whole =
        |path: std::borrow::Cow<str>| if path.starts_with(['/', '~', '$']) { path.into() } else { format!("~/{path}") };
    paths.iter().map(|path| whole(path.to_string_lossy())).collect()
}

/// Sets the shell's `t` to a binary of this version, and its `d` to a folder in the state folder, which no cell can write to.
async fn find_or_copy(way: &mut Way) -> Result<()> {
    let found = os::own_binary().and_then(std::fs::metadata).context("read the toolcell binary")?;
    let (version, size) = (env!("CARGO_PKG_VERSION"), found.len());
    let copy = format!("\"$d/toolcell-{}\"", digest((version, size, found.modified().ok())));
    let search = format!(
        r#"{{
d="${{XDG_STATE_HOME:-$HOME/.local/state}}/toolcell/far"
(umask 077; mkdir -p "$d") || exit
fits() {{ t=$1; [ "$("$t" --version)" = 'toolcell {version}' ] && "$t" run --for-keeper --help >/dev/null; }} </dev/null
if fits {copy} 2>/dev/null || fits toolcell 2>/dev/null; then echo {MARK}; else echo {MARK} "$(uname -sm)"; fi
}}
"#
    );
    let [system, _, processor] = os::system();
    let here = format!("{system} {processor}");
    let failure = match way.say(search.as_bytes()).await {
        Some(there) if there.is_empty() => return Ok(()),
        Some(there) if there != here => format!("it is {there}, and this binary is for {here}"),
        Some(_) if send_binary(way, &copy, size).await.is_some() => return Ok(()),
        _ => way.last_words().await,
    };
    Err(Error::unavailable(format_args!(
        "toolcell {version} is not on its PATH, and could not be copied there: {failure}"
    )))
}

async fn send_binary(way: &mut Way, copy: &str, size: u64) -> Option<()> {
    let receive = format!(
        r#"{{
find "$d" -type f -mtime +30 -exec rm -f {{}} + 2>/dev/null </dev/null
echo {MARK}
head -c {size} >"$d/.$$" && [ $(wc -c <"$d/.$$") = {size} ] && chmod 700 "$d/.$$" && fits "$d/.$$" && mv "$d/.$$" {copy} ||
  {{ rm -f "$d/.$$"; exit 1; }}
t={copy}
echo {MARK}
}}
"#
    );
    way.say(receive.as_bytes()).await?;
    let (binary, input) = (tokio::fs::File::open(os::own_binary().ok()?).await.ok()?, way.input.as_mut()?);
    tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(1 << 20, binary), input).await.ok()?;
    input.flush().await.ok()?;
    way.say(b"").await.map(drop)
}

fn digest(value: impl Hash) -> String {
    format!("{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(value))
}
