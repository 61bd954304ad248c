//! `toolcell doctor`: runs a probe in each tier, and once unconfined to show that it can succeed.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value};

use super::options::SandboxOptions;
use crate::engine::{Engine, Isolation, Mode, Request, RuntimeKind, Script};
use crate::error::Context;
use crate::runtime::Platform;
use crate::sandbox::{Mechanism, os};
use crate::{Error, Result};

const PROBE: &str = include_str!("../../runtime-stubs/doctor.py");

#[derive(clap::Args)]
pub struct Arguments {
    /// The interpreter to try [default: the active virtual environment's, else python3]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Findings {
    python: String,
    system: String,
    kernel: String,
    landlock_abi: u8,
    /// The tier that `--isolation auto` takes.
    isolation: Option<&'static str>,
    tiers: Vec<TierFindings>,
    wasm: TierFindings,
}

#[derive(Serialize)]
struct TierFindings {
    name: &'static str,
    works: bool,
    /// What the probe could do unconfined, and could not in this tier.
    stopped: Vec<String>,
    limits: Option<HeldBy>,
    problem: Option<String>,
    fix: Option<String>,
}

#[derive(Serialize)]
struct HeldBy {
    memory: Mechanism,
    processes: Mechanism,
    scratch: Mechanism,
}

struct Trial {
    reached: Map<String, Value>,
    limits: HeldBy,
    python: String,
}

pub async fn doctor(arguments: Arguments) -> Result<u8> {
    let platform = Platform::detect()?;
    let (landlock_abi, mut tiers) = (platform.landlock_abi(), Vec::new());
    let control = try_tier(RuntimeKind::Native, Isolation::None, &arguments).await;
    // Off Linux the WebAssembly runtime may be all that there is, and it needs no Python.
    let control = if landlock_abi.is_some() { Some(control?) } else { control.ok() };
    for &(name, isolation) in platform.tiers() {
        let trial = try_tier(RuntimeKind::Native, isolation, &arguments).await;
        let fix = landlock_abi.filter(|_| trial.is_err()).and_then(|abi| fix(isolation, abi));
        tiers.push(TierFindings { fix, ..judge(name, trial, control.as_ref()) });
    }
    let wasm = judge("wasm", try_tier(RuntimeKind::Wasm, Isolation::Auto, &arguments).await, control.as_ref());
    let mut usual = tiers.iter().chain(landlock_abi.is_none().then_some(&wasm));
    let isolation = usual.find(|tier| tier.limits.is_some()).filter(|tier| tier.works).map(|tier| tier.name);
    let ([system, kernel, _], python) =
        (os::system(), control.map_or("was not found".into(), |control| control.python));
    let findings = Findings { python, system, kernel, landlock_abi: landlock_abi.unwrap_or(0), isolation, tiers, wasm };
    let text = if arguments.json { crate::rpc::codec::to_line(&findings, 0) } else { in_words(&findings).into() };
    let _ = std::io::stdout().write_all(&text);
    Ok(u8::from(isolation.is_none()))
}

/// Without a `control`, every attempt is taken to be possible.
fn judge(name: &'static str, trial: Result<Trial>, control: Option<&Trial>) -> TierFindings {
    let tier = TierFindings { name, works: false, stopped: Vec::new(), limits: None, problem: None, fix: None };
    match trial {
        Ok(Trial { reached, limits, .. }) => {
            let is_possible =
                |attempt: &&String| control.is_none_or(|control| control.reached.get(*attempt) == Some(&true.into()));
            let (stopped, open): (Vec<_>, Vec<_>) =
                reached.keys().filter(is_possible).cloned().partition(|attempt| reached[attempt] == false);
            let problem = (!open.is_empty()).then(|| format!("it did not stop {}", open.join(", or ")));
            TierFindings { works: open.is_empty(), stopped, limits: Some(limits), problem, ..tier }
        }
        Err(error) => {
            let last_line = error.message.lines().last().unwrap_or_default().trim();
            TierFindings { problem: Some(last_line.trim_start_matches(name).trim_start_matches(": ").into()), ..tier }
        }
    }
}

async fn try_tier(kind: RuntimeKind, isolation: Isolation, arguments: &Arguments) -> Result<Trial> {
    const WHAT: &str = "set up the probe";
    let folder = tempfile::Builder::new().prefix("toolcell-").tempdir().context(WHAT)?;
    let (secret, socket) = (folder.path().join("secret"), folder.path().join("socket"));
    std::fs::write(&secret, "").context(WHAT)?;
    // One that cannot be made here fails unconfined too, and so is not reported as stopped.
    let _unix = os::listen_on_unix_socket(&socket);
    let tcp = std::net::TcpListener::bind("127.0.0.1:0");
    let port = tcp.as_ref().ok().and_then(|listener| listener.local_addr().ok()).map_or(0, |address| address.port());
    let secret = if kind == RuntimeKind::Wasm { os::guest_path(&secret).into() } else { secret };
    let probe_arguments =
        vec![secret.into(), socket.into(), port.to_string().into(), std::process::id().to_string().into()];

    let mut options = SandboxOptions::default();
    (options.python, options.isolation, options.runtime) = (arguments.python.clone(), isolation, Some(kind));
    let engine = Engine::start(options.into_config(Mode::Once { stdin: None, merges_output: false })?).await?;
    let script = Script { source: PROBE.into(), arguments: probe_arguments, wants_value: true, ..Script::default() };
    let result = engine.execute_alone(Request::new(script, Arc::new(engine.toolbox.allowlist(&[], None, None)?))).await;
    engine.shut_down().await;
    let result = result?;
    let value = result
        .value
        .ok_or_else(|| Error::internal(format_args!("the probe failed: {}", result.error.unwrap_or_default())))?;
    let (policy, facts) = (&engine.policy, engine.facts());
    Ok(Trial {
        reached: serde_json::from_str(value.get()).context("read the probe's findings")?,
        limits: HeldBy { memory: policy.memory, processes: policy.tasks, scratch: policy.scratch },
        python: format!("{} ({})", facts.python_version, facts.python.display()),
    })
}

fn fix(isolation: Isolation, landlock_abi: u8) -> Option<String> {
    let setting =
        |name: &str| std::fs::read_to_string(format!("/proc/sys/{name}")).unwrap_or_default().trim().to_owned();
    Some(if landlock_abi == 0 {
        "use Linux 5.14 or newer, with `landlock` in the kernel's `lsm=` list".into()
    } else if isolation != Isolation::Namespaces {
        return None;
    } else if setting("kernel/apparmor_restrict_unprivileged_userns") == "1" {
        format!(
            "AppArmor restricts user namespaces. Save this as /etc/apparmor.d/toolcell, then run \
             `sudo apparmor_parser -r /etc/apparmor.d/toolcell`:\n\n\
             abi <abi/4.0>,\ninclude <tunables/global>\nprofile toolcell \"{}\" flags=(unconfined) {{\n  userns,\n}}",
            std::env::current_exe().ok()?.display()
        )
    } else if setting("user/max_user_namespaces") == "0" {
        "run `sudo sysctl user.max_user_namespaces=10000`".into()
    } else if setting("kernel/unprivileged_userns_clone") == "0" {
        "run `sudo sysctl kernel.unprivileged_userns_clone=1`".into()
    } else {
        "in a container, allow user namespaces and a new /proc. For Docker: \
         `--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`"
            .into()
    })
}

fn in_words(findings: &Findings) -> String {
    let Findings { python, system, kernel, landlock_abi, isolation, tiers, wasm } = findings;
    let under_windows = if kernel.to_lowercase().contains("microsoft") { " (WSL2)" } else { "" };
    let landlock = if system == "Linux" { format!(", using Landlock ABI {landlock_abi}") } else { String::new() };
    let mut lines = vec![format!("Python {python}"), format!("{system} {kernel}{under_windows}{landlock}")];
    for tier in tiers.iter().chain([wasm]) {
        lines.push(format!("\n{}: {}", tier.name, if tier.works { "works" } else { "does not work" }));
        lines.extend(tier.stopped.iter().map(|attempt| format!("  stops {attempt}")));
        if let Some(HeldBy { memory, processes, scratch }) = &tier.limits {
            lines.push(
                format!("  limits memory by {memory:?}, processes by {processes:?}, scratch space by {scratch:?}")
                    .to_lowercase(),
            );
        }
        lines.extend(tier.problem.iter().map(|problem| format!("  because: {problem}")));
        lines.extend(tier.fix.iter().map(|fix| format!("  to mend it: {fix}")));
    }
    if system == "Linux"
        && tiers.iter().filter_map(|tier| tier.limits.as_ref()).any(|limits| limits.memory == Mechanism::Watchdog)
    {
        lines.push("\nFor the kernel to hold the memory limit, start toolcell alone in a cgroup of its own:".into());
        lines.push("  systemd-run --user --scope -p Delegate=yes toolcell ...".into());
    }
    lines.push(match isolation {
        Some(tier) => format!("\nScripts run in the {tier} tier.\n"),
        None if wasm.works => "\nNo tier works here, so toolcell runs scripts only with --runtime wasm.\n".into(),
        None => "\nNo tier works here, so toolcell refuses to run scripts.\n".into(),
    });
    lines.join("\n")
}
