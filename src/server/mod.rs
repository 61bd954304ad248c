//! The doors for other programs: JSON-RPC in both directions, and HTTP.

pub mod api;
mod connection;
mod grants;
pub mod http;
mod job;
pub mod message;
mod peer;
pub mod stdio;
mod vigil;
