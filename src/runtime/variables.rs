//! The environment variables that scripts and commands have, wherever they run.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use toolcell_keeper::{PROXY_ADDRESS, private};

use crate::sandbox::Policy;

pub type Variables = BTreeMap<OsString, OsString>;

/// For a repository that names nobody, since the user's own configuration is not in view.
pub const GIT_CONFIG: (&str, &str) = ("gitconfig", "[user]\n\tname = toolcell\n\temail = toolcell@localhost\n");

pub fn usual() -> Variables {
    collect([
        ("LANG", "C.UTF-8"),
        ("MPLBACKEND", "Agg"),
        // A thread and a buffer for each core would use up a cell's limits on a large machine.
        ("OMP_NUM_THREADS", "1"),
        ("OPENBLAS_NUM_THREADS", "1"),
        ("PYTHONDONTWRITEBYTECODE", "1"),
        ("PYTHONUTF8", "1"),
    ])
}

pub fn for_commands(private: &Path) -> Variables {
    // What Python has buffered would be lost at a timeout, and come too late for a watch pattern.
    let mut variables = collect([("GIT_PAGER", "cat"), ("PAGER", "cat"), ("PYTHONUNBUFFERED", "1"), ("TERM", "dumb")]);
    variables.insert("GIT_CONFIG_SYSTEM".into(), private.join(private::LIB).join(GIT_CONFIG.0).into());
    variables
}

pub fn for_proxy(policy: &Policy) -> Variables {
    let (proxy, direct) = (format!("http://{PROXY_ADDRESS}"), policy.profile.network.allow.own_loopback().join(","));
    let mut variables = collect([("NODE_USE_ENV_PROXY", "1")]);
    for (name, value) in [("http_proxy", &proxy), ("https_proxy", &proxy), ("no_proxy", &direct)] {
        variables.extend(collect([(name, &**value), (&name.to_uppercase(), value)]));
    }
    variables
}

/// These come last, and win.
pub fn of_profile(policy: &Policy) -> Variables {
    let variables = policy.profile.process.env.iter().filter_map(|entry| match entry.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((entry.into(), std::env::var_os(entry)?)),
    });
    variables.collect()
}

fn collect<const N: usize>(pairs: [(&str, &str); N]) -> Variables {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}
