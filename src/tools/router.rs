//! Sends each of a run's calls to the provider of its tool.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::files::{self, Workspace};
use super::web;
use crate::broker::{Approval, BoxFuture, Concern, Outcome, Provider, Source, Tool};
use crate::network::Gate;
use crate::terminal::{Asker, Terminal};

pub struct Router {
    pub workspace: Arc<Workspace>,
    /// There is one wherever its tools are granted.
    pub terminal: Option<Arc<Terminal>>,
    pub gate: Gate,
    pub caller: Option<Arc<dyn Provider>>,
    pub asker: Asker,
}

impl Router {
    async fn call_built_in(&self, name: &str, arguments: &RawValue) -> Outcome {
        match (name, &self.terminal) {
            ("terminal", Some(terminal)) => terminal.terminal(parse(arguments)?, &self.asker).await,
            ("process", Some(terminal)) => reply(&terminal.process(parse(arguments)?, &self.asker).await?),
            ("web_extract", _) => reply(&web::web_extract(&self.gate, parse(arguments)?).await?),
            ("web_search", _) => reply(&web::web_search(&self.gate.policy.profile, parse(arguments)?).await?),
            _ => files::call(self.workspace.clone(), name.into(), arguments.to_owned()).await,
        }
    }
}

impl Provider for Router {
    fn call<'a>(&'a self, tool: &'a Tool, arguments: &'a RawValue) -> BoxFuture<'a, Outcome> {
        match (&tool.source, &self.caller) {
            (Source::Service(provider), _) => provider.call(tool, arguments),
            (Source::BuiltIn, _) => Box::pin(self.call_built_in(&tool.spec.name, arguments)),
            (Source::Caller, Some(caller)) => caller.call(tool, arguments),
            (Source::Caller, None) => Box::pin(std::future::ready(Err("no caller is there to answer".into()))),
        }
    }

    fn screen<'a>(&'a self, tool: &'a Tool, arguments: &'a RawValue) -> BoxFuture<'a, Result<Vec<Concern>, String>> {
        Box::pin(async move {
            let Some(terminal) = self.terminal.as_ref().filter(|_| tool.spec.name == "terminal") else {
                return Ok(Vec::new());
            };
            terminal.screen(parse(arguments)?).await
        })
    }

    fn approve<'a>(
        &'a self,
        tool: &'a Tool,
        arguments: &'a RawValue,
        concerns: &'a [Concern],
    ) -> BoxFuture<'a, Approval> {
        Box::pin(async move {
            let Some(caller) = &self.caller else { return Approval::No };
            self.asker
                .interrupt
                .run_until_cancelled(caller.approve(tool, arguments, concerns))
                .await
                .unwrap_or(Approval::No)
        })
    }
}

pub(super) fn parse<T: DeserializeOwned>(arguments: &RawValue) -> Result<T, String> {
    serde_json::from_str(arguments.get()).map_err(|error| error.to_string())
}

pub(super) fn reply(result: &impl Serialize) -> Outcome {
    serde_json::value::to_raw_value(result).map_err(|error| error.to_string())
}
