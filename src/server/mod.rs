//! JSON-RPC 2.0 in both directions: a client sends scripts, and is sent their calls to its tools.

mod connection;
pub mod message;
pub mod stdio;
mod vigil;
