//! Runs a model's Python script in a cell that the kernel confines, and checks each tool call that
//! leaves it. `docs/architecture.md` is the tour; [`engine::Engine`] is the way in.
//!
//! Each module imports only from those listed after it.

pub mod cli;

pub mod server;

pub mod engine;

pub mod runtime;

pub mod tools;

pub mod broker;

pub mod stub;

pub mod rpc;

pub mod sandbox;

mod error;
mod event;
mod util;

pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Events, Stream};
