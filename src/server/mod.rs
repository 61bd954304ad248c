//! The doors for other programs: JSON-RPC in both directions, HTTP and MCP.

pub mod api;
mod connection;
mod grants;
pub mod http;
mod job;
pub mod mcp;
pub mod message;
mod peer;
pub mod stdio;
