//! Runs a model's Python script in a cell that the kernel confines, and checks each tool call that
//! leaves it. `docs/architecture.md` is the tour; [`engine::Engine`] is the way in.
//!
//! Each module imports only from those listed after it.

pub mod cli;

pub mod server;

pub mod engine;

pub mod runtime;

pub mod tools;

pub mod terminal;

pub mod environment;

pub mod network;

pub mod broker;

pub mod stub;

pub mod rpc;

pub mod sandbox;

mod capture;
mod error;
mod event;
mod util;
mod worker;

pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Events, Notice, Stream};
