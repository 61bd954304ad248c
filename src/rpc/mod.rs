//! How tool calls leave a cell: one message format, and the transports that carry it. A runtime makes their ends.
//!
//! A transport holds no policy. It proves that a message is the cell's, bounds the memory that the
//! cell can make it hold, and hands the message to a [`Handler`].

pub mod codec;
mod flow;
pub mod lines;
pub mod relay;
pub mod socket;

pub use flow::{Admission, Link, Reply, Seat};

use crate::util::BoxFuture;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// A Unix socket in the cell's private folder
    #[default]
    Uds,
    /// TCP on the cell's private loopback
    Tcp,
    /// Files in the cell's private folder
    File,
    /// The WebAssembly guest calls the host
    #[value(skip)]
    Direct,
}

pub trait Handler: Send + Sync {
    /// The reply line to one message, whatever that holds.
    fn answer(&self, message: lines::Frame) -> BoxFuture<'_, Vec<u8>>;
}
