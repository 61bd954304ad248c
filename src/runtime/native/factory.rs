//! What every cell of one interpreter is made from.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_util::task::TaskTracker;
use toolcell_keeper::{Listener, Plan, Program, Tier, View, private};

use super::startup::{BOOT, boot_arguments};
use super::template::Template;
use super::{Enclosure, Waiting};
use crate::Result;
use crate::rpc::Transport;
use crate::runtime::interpreter::{self, Interpreter};
use crate::runtime::orders::{CLIENT_MODULES, Setup};
use crate::runtime::pool::Maker;
use crate::runtime::variables::{self, GIT_CONFIG, Variables};
use crate::runtime::{Mode, Settings};
use crate::sandbox::{Policy, Snapshot};

/// All that goes into building a cell. It is replaced whole when the interpreter's packages change.
pub struct Factory {
    pub settings: Arc<Settings>,
    pub policy: Arc<Policy>,
    pub interpreter: Arc<Interpreter>,
    pub template: Option<Template>,
    /// Cells that are being built or are on their way out.
    pub tasks: TaskTracker,
}

impl Maker for Factory {
    type Cell = Waiting;

    fn is_warm(&self) -> bool {
        matches!(self.settings.mode, Mode::Warm)
    }

    fn tasks(&self) -> &TaskTracker {
        &self.tasks
    }

    fn snapshot(&self, workspace: Option<&Path>) -> Result<Snapshot> {
        self.policy.snapshot(&self.interpreter.folders, workspace)
    }

    fn view_of(waiting: &Waiting) -> &Arc<View> {
        &waiting.enclosure.view
    }

    async fn build(
        self: Arc<Self>,
        snapshot: Snapshot,
        workspace: Option<PathBuf>,
        will_wait: bool,
    ) -> Result<Waiting> {
        Waiting::build(self, snapshot, workspace, will_wait).await
    }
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
            Transport::File | Transport::Direct => None,
        };
        let mut plan = self.policy.plan(view, workspace, listener)?;
        let library = plan.private.join(private::LIB);
        plan.files.extend(CLIENT_MODULES.map(|(name, source)| (library.join(format!("{name}.py")), source.into())));
        plan.files.extend(plan.has_commands.then(|| (library.join(GIT_CONFIG.0), GIT_CONFIG.1.into())));
        if self.template.is_none() {
            let boot = library.join("_toolcell_boot.py");
            plan.files.push((boot.clone(), BOOT.into()));
            let mut argv = vec![self.interpreter.folders.executable.clone().into(), boot.into()];
            argv.extend(boot_arguments(&self.interpreter, "_toolcell_runner", &self.settings.preload));
            let mut environment = self.interpreter.environment(&self.policy);
            environment.extend(self.private_variables(&plan.private, view));
            environment.remove(OsStr::new("PYTHONPATH"));
            plan.program = Some(Program { argv, env: environment.into_iter().collect(), has_terminal: false });
            plan.base_filter = self.policy.allow_list();
        }
        Ok(plan)
    }

    pub fn private_variables(&self, private: &Path, view: &View) -> Variables {
        let has_own_tmp = self.policy.tier == Tier::Namespaces && view.access(Path::new("/tmp")).is_none();
        let mut variables = interpreter::folder_variables(
            private,
            if has_own_tmp { "/tmp".into() } else { private.join(private::TMP) },
        );
        if self.policy.has_proxy() {
            variables.extend(variables::for_proxy(&self.policy));
        }
        variables.extend(variables::of_profile(&self.policy));
        variables
    }

    pub fn setup_message(&self, cell: &Enclosure, token: &str, will_wait: bool) -> Vec<u8> {
        let expects_calls = self.settings.transport != Transport::File
            && self.template.as_ref().is_some_and(|template| !template.stubs.is_empty());
        let variables = self.private_variables(&cell.private.path, &cell.view);
        let (private, workspace) = (&*cell.private.path, cell.premises.workspace.path());
        Setup { private, workspace, variables, address: &cell.address, token, will_wait, expects_calls }.message()
    }
}
