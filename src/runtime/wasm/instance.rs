//! One guest, on a thread of its own, and the calls that it makes to the host. `guest/cell.wit` lists them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream};
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use toolcell_keeper::Limit;
use toolcell_keeper::wire::{Ending, Order};
use wasmtime::component::{Component, InstancePre, Linker, ResourceTable, WasmList};
use wasmtime::{ResourceLimiter, Store, StoreContextMut, UpdateDeadline};
use wasmtime_wasi::filesystem::WasiFilesystemCtxView;
use wasmtime_wasi::p2::bindings::filesystem::{preopens, types};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};

use super::fence::Fence;
use super::files::{Fenced, Files};
use super::interrupt::Anchor;
use super::streams::{Inlet, Outlet};
use crate::error::Context;
use crate::rpc::lines::{Frame, HEAD_BYTES};
use crate::rpc::{Link, Reply, Seat};
use crate::runtime::Output;
use crate::runtime::plain::{Follower, Start, Started};
use crate::sandbox::{Profile, os};
use crate::util::RESULT_HEAD_START;
use crate::{Error, Result};

const CHANNEL_BYTES: usize = 256 << 10;
/// About as long as a quick tool takes to answer. Waking a thread takes longer than that saves.
const SPIN: Duration = Duration::from_micros(150);

pub struct Guest {
    wasi: WasiCtx,
    table: ResourceTable,
    fence: Fence,
    signals: Arc<Signals>,
    link: Arc<Link>,
    seat: Arc<Seat>,
    /// The calls that were posted, and the replies that have been waited for and not yet taken.
    calls: JoinSet<(u32, Reply)>,
    replies: Vec<(u32, Reply)>,
    /// Its memory at the start, which it shares with every other guest, and now.
    memory: (usize, usize),
    has_run_out: bool,
}

/// What the server does to a guest from its own thread.
#[derive(Default)]
struct Signals {
    /// Set until the guest has heard of it. Only the first of a run's interrupts sets it.
    is_interrupted: AtomicBool,
    was_interrupted: AtomicBool,
    woken: Notify,
    killed: CancellationToken,
    memory_bytes: AtomicU64,
}

#[derive(Debug, thiserror::Error)]
#[error("it has exited with {0}")]
struct Exit(i32);

pub fn link(component: &Component) -> Result<InstancePre<Guest>> {
    let mut linker = Linker::<Guest>::new(component.engine());
    let mut link = || {
        wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
        linker.allow_shadowing(true);
        types::add_to_linker::<Guest, Files>(&mut linker, Guest::files)?;
        preopens::add_to_linker::<Guest, Files>(&mut linker, Guest::files)?;
        let mut root = linker.root();
        root.func_wrap_async("call", |mut store, (token, line): (WasmList<u8>, WasmList<u8>)| {
            let message = message_in(&store, &token, &line);
            Box::new(async move { Ok((store.data_mut().call(message).await,)) })
        })?;
        root.func_wrap("post", |mut store, (token, channel, line): (WasmList<u8>, u32, WasmList<u8>)| {
            let message = message_in(&store, &token, &line);
            Ok((store.data_mut().post(channel, message),))
        })?;
        root.func_wrap("take", |mut store, (): ()| Ok((store.data_mut().take(),)))?;
        root.func_wrap_async("wait", |mut store, (seconds, for_reply): (f64, bool)| {
            Box::new(
                async move { Ok((store.data_mut().wait(Duration::try_from_secs_f64(seconds)?, for_reply).await,)) },
            )
        })?;
        root.func_wrap("usage", |store, (): ()| Ok(((os::thread_time().as_secs_f64(), store.data().memory_kb()),)))?;
        root.func_wrap("exit", |_, (code,): (i32,)| wasmtime::Result::<()>::Err(Exit(code).into()))?;
        linker.instantiate_pre(component)
    };
    link().map_err(|error| format!("{error:#}")).context("link the WebAssembly guest")
}

/// A session's token changes after a run that was stopped. A single run has none, and keeps its first seat.
fn message_in(store: &StoreContextMut<Guest>, token: &WasmList<u8>, line: &WasmList<u8>) -> (Arc<Seat>, Frame) {
    let (Guest { link, seat, .. }, line) = (store.data(), line.as_le_slice(store));
    let message = match line.strip_suffix(b"\n").unwrap_or(line) {
        line if line.len() > link.message_bytes() => Frame::TooLong(Bytes::copy_from_slice(&line[..HEAD_BYTES])),
        line => Frame::Line(Bytes::copy_from_slice(line)),
    };
    (link.seat_with(token.as_le_slice(store)).unwrap_or_else(|| seat.clone()), message)
}

pub async fn start(ready: InstancePre<Guest>, start: Start, profile: &Profile, terms: String) -> Result<Started> {
    const WHAT: &str = "start the WebAssembly guest";
    let Start { room, seat, stdin, merges_output, .. } = start;
    let (stdout, mut stderr, signals) = (Outlet::default(), Outlet::default(), Arc::<Signals>::default());
    signals.memory_bytes.store(profile.limits.memory_mb << 20, Relaxed);
    let (link, fence) = (room.link.clone(), Fence::new(room, profile).context(WHAT)?);
    let mut wasi = WasiCtx::builder();
    wasi.allow_blocking_current_thread(true).allow_tcp(false).allow_udp(false).stdin(Inlet::new(stdin.into()));
    wasi.stdout(stdout.clone()).stderr(if merges_output { &stdout } else { &stderr }.clone());
    for (name, path, rights) in &fence.opened {
        wasi.preopened_dir(path, name, *rights).blame(path.display())?;
    }
    let (wasi, table, calls, replies) = (wasi.build(), ResourceTable::new(), JoinSet::new(), Vec::new());
    let guest = Guest {
        wasi,
        table,
        fence,
        signals: signals.clone(),
        link,
        seat,
        calls,
        replies,
        memory: (0, 0),
        has_run_out: false,
    };
    let (engine, killed) = (ready.engine().clone(), signals.killed.clone());
    let mut store = Store::new(&engine, guest);
    let (keeper, ended) = Follower::new(move |order| {
        signals.obey(order, &engine);
        Ok(())
    });
    let ((ours, theirs), (is_ready, has_started)) = (tokio::io::duplex(CHANNEL_BYTES), oneshot::channel());
    let runtime = tokio::runtime::Handle::current();
    let life = move || {
        let outcome = runtime.block_on(killed.run_until_cancelled(live(&ready, &mut store, terms, theirs, is_ready)));
        ended.tell(store.data().ending(outcome));
        // Unmapping its memory would hold up the result on its way out.
        std::thread::sleep(RESULT_HEAD_START);
    };
    std::thread::Builder::new().name("wasm-guest".into()).spawn(life).context(WHAT)?;
    if has_started.await.is_err() {
        let mut said = Vec::new();
        if merges_output {
            stdout.clone().drain(&mut said)
        } else {
            stderr.drain(&mut said)
        };
        return Err(Error::invalid(format_args!(
            "the interpreter did not start: {}",
            String::from_utf8_lossy(&said).trim()
        )));
    }
    let (reports, orders) = tokio::io::split(ours);
    let reports = BufReader::with_capacity(1024, Box::new(reports) as _);
    Ok(Started { keeper, orders: Box::new(orders), reports, stdout: Box::new(stdout), stderr: Box::new(stderr) })
}

/// Returns its exit code.
async fn live(
    ready: &InstancePre<Guest>,
    store: &mut Store<Guest>,
    terms: String,
    mut server: DuplexStream,
    is_ready: oneshot::Sender<()>,
) -> wasmtime::Result<i32> {
    let (anchor, exception) = (Anchor::default(), Arc::new(std::sync::OnceLock::new()));
    let (known_anchor, known_exception) = (anchor.clone(), exception.clone());
    store.limiter(|guest| guest);
    store.set_hostcall_fuel(usize::MAX);
    store.set_epoch_deadline(1);
    // The epoch moves on only when some guest is to be stopped.
    store.epoch_deadline_callback(move |mut store| {
        let guest = store.data_mut();
        if guest.signals.killed.is_cancelled() {
            return Ok(UpdateDeadline::Interrupt);
        } else if let Some(exception) =
            known_exception.get().filter(|_| guest.signals.is_interrupted.swap(false, Relaxed))
        {
            known_anchor.raise(*exception, guest);
        }
        Ok(UpdateDeadline::Continue(1))
    });
    let instance = ready.instantiate_async(&mut *store).await?;
    let set_up = instance.get_typed_func::<(Anchor, &str), (u32,)>(&mut *store, "set-up")?;
    let obey = instance.get_typed_func::<(&[u8],), ((Vec<u8>, Option<i32>),)>(&mut *store, "obey")?;
    let _ = exception.set(set_up.call_async(&mut *store, (anchor, &terms)).await?.0);
    let _ = is_ready.send(());
    loop {
        let mut order = vec![0; server.read_u32_le().await? as usize];
        server.read_exact(&mut order).await?;
        let ((answer, exit_code),) = obey.call_async(&mut *store, (&order,)).await?;
        server.write_all(&answer).await?;
        if let Some(code) = exit_code {
            return Ok(code);
        }
    }
}

impl Signals {
    fn obey(&self, order: Order, engine: &wasmtime::Engine) {
        match order {
            Order::Interrupt if !self.was_interrupted.swap(true, Relaxed) => self.is_interrupted.store(true, Relaxed),
            Order::Kill => self.killed.cancel(),
            Order::Settle { .. } => {
                return [&self.is_interrupted, &self.was_interrupted]
                    .iter()
                    .for_each(|flag| flag.store(false, Relaxed));
            }
            Order::LowerMemory(bytes) => return self.memory_bytes.store(bytes, Relaxed),
            _ => return,
        }
        self.woken.notify_one();
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        engine.increment_epoch();
    }

    /// `None` if the run is interrupted first.
    async fn unless_interrupted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let interrupted = async {
            while !self.is_interrupted.swap(false, Relaxed) {
                self.woken.notified().await;
            }
        };
        tokio::select! { biased; () = interrupted => None, outcome = work => Some(outcome) }
    }
}

impl Guest {
    fn files(&mut self) -> Fenced<'_> {
        Fenced {
            inner: WasiFilesystemCtxView { ctx: self.wasi.filesystem(), table: &mut self.table },
            fence: &mut self.fence,
        }
    }

    async fn call(&mut self, (seat, message): (Arc<Seat>, Frame)) -> Option<Vec<u8>> {
        let link = self.link.clone();
        // On the server's thread, as every call is. One that is interrupted still ends in its own time.
        let mut answer = tokio::spawn(async move {
            let admission = link.admit(message.bytes().len()).await;
            link.answer(&seat, message, admission).await.line
        });
        let patience = Instant::now() + SPIN;
        while !answer.is_finished() && Instant::now() < patience {
            std::thread::yield_now();
        }
        self.signals.unless_interrupted(&mut answer).await?.ok()
    }

    fn post(&mut self, channel: u32, (seat, message): (Arc<Seat>, Frame)) -> bool {
        let admission = tokio::task::unconstrained(self.link.admit(message.bytes().len())).now_or_never();
        let link = self.link.clone();
        admission
            .map(|admission| self.calls.spawn(async move { (channel, link.answer(&seat, message, admission).await) }))
            .is_some()
    }

    fn take(&mut self) -> Vec<(u32, Vec<u8>)> {
        let more = std::iter::from_fn(|| self.calls.try_join_next()).flatten();
        self.replies.drain(..).chain(more).map(|(channel, reply)| (channel, reply.line)).collect()
    }

    async fn wait(&mut self, time: Duration, for_reply: bool) -> bool {
        let Guest { signals, calls, replies, .. } = self;
        let wait = async {
            tokio::select! {
                biased;
                Some(reply) = calls.join_next(), if for_reply => replies.extend(reply),
                () = tokio::time::sleep(time), if !time.is_zero() => {}
                () = async {}, if time.is_zero() => {}
            }
        };
        signals.unless_interrupted(wait).await.is_some()
    }

    fn memory_kb(&self) -> u64 {
        (self.memory.1 - self.memory.0) as u64 >> 10
    }

    fn ending(&self, outcome: Option<wasmtime::Result<i32>>) -> Ending {
        let exit_code = match outcome {
            Some(Ok(code)) => code,
            Some(Err(error)) if !self.signals.killed.is_cancelled() => {
                match (error.downcast_ref(), error.downcast_ref()) {
                    (Some(Exit(code @ ..0)), _) => *code,
                    (Some(Exit(code)), _) => code & 0xff,
                    (_, Some(wasmtime::Trap::StackOverflow | wasmtime::Trap::MemoryOutOfBounds)) => -os::SIGSEGV,
                    _ => {
                        tracing::debug!(target: "toolcell::wasm", error = format!("{error:#}"), "a guest has trapped");
                        -os::SIGABRT
                    }
                }
            }
            _ => -os::SIGKILL,
        };
        let reached = Vec::from_iter((self.has_run_out && exit_code < 0).then_some(Limit::Memory));
        Ending {
            exit_code,
            cpu_seconds: os::thread_time().as_secs_f64(),
            peak_memory_kb: self.memory_kb(),
            reached,
            ..Ending::default()
        }
    }
}

impl WasiView for Guest {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}

impl ResourceLimiter for Guest {
    fn memory_growing(&mut self, now: usize, wanted: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        self.memory.0 += if now == 0 { wanted } else { 0 };
        let total = self.memory.1 + (wanted - now);
        let fits = (total - self.memory.0) as u64 <= self.signals.memory_bytes.load(Relaxed);
        (self.memory.1, self.has_run_out) = (if fits { total } else { self.memory.1 }, !fits);
        Ok(fits)
    }

    fn table_growing(&mut self, _: usize, wanted: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        Ok(wanted <= 1 << 20)
    }
}
