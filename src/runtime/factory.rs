//! What every cell of one interpreter is made from.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use tokio_util::task::TaskTracker;
use toolcell_keeper::{Listener, PROXY_ADDRESS, Plan, Program, Tier, View, private};

use super::commands::GIT_CONFIG;
use super::interpreter::{self, BOOT, CLIENT_MODULES, Interpreter};
use super::marshal::Marshal;
use super::template::Template;
use super::{Enclosure, Mode, Settings};
use crate::Result;
use crate::rpc::Transport;
use crate::sandbox::Policy;

/// All that goes into building a cell. It is replaced whole when the interpreter's packages change.
pub(super) struct Factory {
    pub settings: Arc<Settings>,
    pub policy: Arc<Policy>,
    pub interpreter: Arc<Interpreter>,
    pub template: Option<Template>,
    /// Cells that are being built or are on their way out.
    pub tasks: TaskTracker,
}

impl Factory {
    pub async fn new(
        settings: Arc<Settings>,
        policy: Arc<Policy>,
        interpreter: Arc<Interpreter>,
        tasks: TaskTracker,
        is_full: bool,
    ) -> Result<Self> {
        // A cell that may start no program cannot start its own interpreter either.
        let template = match matches!(settings.mode, Mode::Warm) || !policy.profile.process.programs {
            true => Some(
                Template::start(&policy, &interpreter, &settings.preload, is_full || !settings.preload.is_empty())
                    .await?,
            ),
            false => None,
        };
        Ok(Factory { settings, policy, interpreter, template, tasks })
    }

    pub fn plan(&self, view: &View, workspace: Option<&Path>) -> Result<Plan> {
        let listener = match self.settings.transport {
            Transport::Uds => Some(Listener::Unix),
            Transport::Tcp => Some(Listener::Tcp),
            Transport::File => None,
        };
        let mut plan = self.policy.plan(view, workspace, listener)?;
        let library = plan.private.join(private::LIB);
        plan.files.extend(CLIENT_MODULES.map(|(name, source)| (library.join(format!("{name}.py")), source.into())));
        plan.files.extend(plan.has_commands.then(|| (library.join(GIT_CONFIG.0), GIT_CONFIG.1.into())));
        if self.template.is_none() {
            let boot = library.join("_toolcell_boot.py");
            plan.files.push((boot.clone(), BOOT.into()));
            let mut argv = vec![self.interpreter.folders.executable.clone().into(), boot.into()];
            argv.extend(self.interpreter.boot_arguments("_toolcell_runner", &self.settings.preload));
            let mut environment = self.interpreter.environment(&self.policy);
            environment.extend(self.private_variables(&plan.private, view));
            environment.remove(OsStr::new("PYTHONPATH"));
            plan.program = Some(Program { argv, env: environment.into_iter().collect(), has_terminal: false });
            plan.base_filter = self.policy.allow_list();
        }
        Ok(plan)
    }

    pub fn private_variables(&self, private: &Path, view: &View) -> interpreter::Environment {
        let has_own_tmp = self.policy.tier == Tier::Namespaces && view.access(Path::new("/tmp")).is_none();
        let mut variables = interpreter::folder_variables(
            private,
            if has_own_tmp { "/tmp".into() } else { private.join(private::TMP) },
        );
        if self.policy.has_proxy() {
            let (proxy, direct) =
                (format!("http://{PROXY_ADDRESS}"), self.policy.profile.network.allow.own_loopback().join(","));
            for (name, value) in [("http_proxy", &proxy), ("https_proxy", &proxy), ("no_proxy", &direct)] {
                variables.extend([name.into(), name.to_uppercase()].map(|name: String| (name.into(), value.into())));
            }
            variables.insert("NODE_USE_ENV_PROXY".into(), "1".into());
        }
        variables.extend(interpreter::profile_variables(&self.policy));
        variables
    }

    pub fn setup_message(&self, cell: &Enclosure, token: &str, will_wait: bool) -> Vec<u8> {
        let expects_calls = self.settings.transport != Transport::File
            && self.template.as_ref().is_some_and(Template::has_compiled_a_stub);
        let mut variables = self.private_variables(&cell.private_path, &cell.view);
        let named = variables.remove(OsStr::new("PYTHONPATH"));
        let named: Vec<_> = named.iter().flat_map(std::env::split_paths).collect();
        let for_children =
            std::env::join_paths([&cell.private_path.join(private::LIB)].into_iter().chain(&named)).unwrap_or_default();
        variables.extend([
            ("PYTHONPATH".into(), for_children),
            ("TOOLCELL_RPC".into(), cell.address.clone()),
            ("TOOLCELL_RPC_TOKEN".into(), token.into()),
        ]);
        Marshal::message(vec![
            Marshal::text(&cell.private_path),
            Marshal::Tuple([&cell.workspace.path].into_iter().chain(&named).map(Marshal::text).collect()),
            Marshal::Tuple(
                variables
                    .iter()
                    .map(|(name, value)| Marshal::Tuple(vec![Marshal::text(name), Marshal::text(value)]))
                    .collect(),
            ),
            Marshal::Bool(will_wait),
            Marshal::Bool(expects_calls),
        ])
    }
}
