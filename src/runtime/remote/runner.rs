//! An interpreter or a command in a far cell. `runtime-stubs/far/_toolcell_keeper.py` follows it.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::BufReader;
use tokio::time::timeout;
use toolcell_keeper::wire::{Ending, Order, Report};

use super::cell::FarCell;
use super::guards::Guards;
use super::line::{Held, Line};
use super::stream::{Reader, Writer};
use crate::environment::{Command, Input, MAX_ADDED_NOTES_BYTES};
use crate::error::Context;
use crate::runtime::commands::{Launched, Launcher};
use crate::runtime::marshal::Marshal;
use crate::runtime::member::{WAKE_PATIENCE, WAKING};
use crate::runtime::orders::for_session;
use crate::runtime::variables::Variables;
use crate::runtime::{Channels, Keeper, Runner};
use crate::util::BoxFuture;
use crate::{Error, Result};

pub struct FarKeeper {
    pub process: Held,
    reports: Reader,
    /// One that takes no round trip.
    own_report: Mutex<Option<Report>>,
    guards: Arc<Guards>,
}

impl FarKeeper {
    fn new(line: &Arc<Line>, guards: Arc<Guards>) -> Self {
        let process = line.hold();
        FarKeeper { reports: line.reader(process.id), process, own_report: Mutex::default(), guards }
    }

    fn tell(&self, order: &str) {
        self.process.line.tell(order, [self.process.id()]);
    }
}

impl Keeper for FarKeeper {
    /// Enough for a cloud that is polled.
    fn lag(&self) -> std::time::Duration {
        std::time::Duration::from_secs(1)
    }

    fn order(&self, order: Order) -> io::Result<()> {
        match order {
            Order::Interrupt => self.tell("interrupt"),
            Order::Kill => self.tell("kill"),
            Order::Settle { was_stopped: true } => self.tell("settle"),
            Order::Settle { .. } => *self.own_report.lock() = Some(Report::Settled(Ending::default())),
            // This machine's other runs take no time from it.
            Order::Measure => *self.own_report.lock() = Some(Report::Waited(0.0)),
            // It watches all the time.
            _ => {}
        }
        self.process.line.check()
    }

    fn report(&self) -> BoxFuture<'_, Option<Report>> {
        Box::pin(async {
            let own = self.own_report.lock().take();
            let mut report = match own {
                Some(report) => report,
                None => serde_json::from_slice(&self.reports.next_line().await).ok()?,
            };
            if let Report::Ended(ending) | Report::Settled(ending) = &mut report {
                ending.quarantined = self.guards.quarantined();
            }
            Some(report)
        })
    }

    fn has_news(&self) -> bool {
        self.reports.has_news()
    }

    fn resume(&self) -> BoxFuture<'_, Result<()>> {
        self.tell("resume");
        Box::pin(async { Ok(()) })
    }

    fn loss(&self) -> Option<String> {
        self.process.line.loss()
    }
}

pub struct FarRunner {
    pub keeper: FarKeeper,
    pub orders: Writer,
    pub cell: Arc<FarCell>,
    reports: BufReader<Reader>,
    stdout: Reader,
    stderr: Reader,
    had_stdin: bool,
    has_checkpoint: bool,
}

impl FarRunner {
    /// The stream that a one-off run's standard input may come by, after the interpreter's own id.
    pub const STDIN: u32 = 4;

    /// The far keeper has yet to be told of it.
    pub fn new(cell: Arc<FarCell>) -> Self {
        let (keeper, line) = (FarKeeper::new(&cell.line, cell.guards.clone()), &cell.line);
        let id = keeper.process.id;
        let ((reports, orders), stdout, stderr) = (line.stream(id + 1), line.reader(id + 2), line.reader(id + 3));
        let reports = BufReader::new(reports);
        FarRunner { keeper, orders, reports, stdout, stderr, cell, had_stdin: false, has_checkpoint: false }
    }
}

impl Runner for FarRunner {
    fn keeper(&self) -> &dyn Keeper {
        &self.keeper
    }

    fn channels(&mut self) -> Channels<'_> {
        let FarRunner { keeper, orders, reports, stdout, stderr, .. } = self;
        Channels { keeper, orders, reports, stdout, stderr }
    }

    fn set_stdin(&mut self, content: &[u8]) -> io::Result<()> {
        if std::mem::replace(&mut self.had_stdin, !content.is_empty()) || self.had_stdin {
            self.cell.line.tell("stdin", [self.keeper.process.id(), Marshal::Bytes(content)]);
        }
        self.cell.line.check()
    }

    fn take_checkpoint(&mut self) {
        let order = for_session("checkpoint", Vec::new());
        self.cell.line.tell("checkpoint", [self.keeper.process.id(), Marshal::Bytes(&order)]);
        self.has_checkpoint = true;
    }

    fn has_checkpoint(&self) -> bool {
        self.has_checkpoint
    }

    fn wake_checkpoint(&mut self, _: bool) -> BoxFuture<'_, Result<Box<dyn Runner>>> {
        Box::pin(async {
            self.has_checkpoint = false;
            let woken = FarRunner::new(self.cell.clone());
            let reply = self.cell.line.call("wake", [self.keeper.process.id(), woken.keeper.process.id()]);
            timeout(WAKE_PATIENCE, reply).await.context(WAKING)?.context(WAKING)?;
            Ok(Box::new(woken) as Box<dyn Runner>)
        })
    }

    /// It takes none of this machine's memory.
    fn hibernate(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

pub struct FarShells {
    pub line: Arc<Line>,
    pub guards: Arc<Guards>,
    /// Beside those that the place has.
    pub variables: Variables,
}

impl Launcher for FarShells {
    fn launch(
        &self,
        Command { arguments, has_variables, input, notes, .. }: Command,
    ) -> BoxFuture<'_, Result<Launched>> {
        Box::pin(async move {
            let (line, keeper) = (&self.line, FarKeeper::new(&self.line, self.guards.clone()));
            let ((output, writer), added) = (line.stream(keeper.process.id + 1), line.reader(keeper.process.id + 2));
            let fields = [
                keeper.process.id(),
                Marshal::Tuple(arguments.iter().map(Marshal::text).collect()),
                if has_variables { Marshal::pairs(&self.variables) } else { Marshal::Bool(false) },
                Marshal::Bool(input == Input::Terminal),
                Marshal::Bytes(&notes),
            ];
            let was_sent = line.check().is_ok();
            let pid = line.call("start", fields).await.map_err(|error| match line.loss() {
                Some(loss) if was_sent => Error::internal(format_args!("{loss}; the command may have run")),
                _ => Error::internal(format_args!("could not start the command: {error}")),
            })?;
            Ok(Launched {
                pid: pid[..].try_into().map(i32::from_le_bytes).context("start the command")?,
                keeper: Box::new(keeper),
                output: Box::new(output),
                input: (input != Input::Empty).then(|| Box::new(writer) as _),
                notes: Box::new(move || {
                    Some(added.take_all().to_vec()).filter(|added| added.len() <= MAX_ADDED_NOTES_BYTES)
                }),
            })
        })
    }
}
