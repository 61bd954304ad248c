//! A broker with a watchful provider, and the messages that a script might send it.

use std::sync::{Arc, LazyLock, Mutex};

use serde_json::value::RawValue;
use serde_json::{Value, json};
use toolcell::broker::{Allowlist, BoxFuture, Broker, Outcome, Provider, Tool};
use toolcell::rpc::Handler;
use toolcell::rpc::lines::Frame;
use toolcell::sandbox::{Limits, Profile};
use toolcell::stub::ToolSpec;
use toolcell::tools::Toolbox;

/// Four tools are granted. The profile bars `admin`, and the request leaves out `secret`.
static ALLOWLIST: LazyLock<Arc<Allowlist>> = LazyLock::new(|| {
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer", "minimum": 0}}, "required": ["n"]});
    let names = ["echo", "fail", "admin", "secret"].map(String::from);
    let spec = |name: &String| ToolSpec {
        name: name.clone(),
        description: String::new(),
        input_schema: schema.clone(),
        ..ToolSpec::default()
    };
    let granted: Vec<_> = names.iter().map(|name| Tool::of_caller(spec(name)).unwrap()).collect();
    let profile = Profile::parse("tools.allow = ['echo', 'fail', 'secret']", "/".as_ref()).unwrap();
    Arc::new(
        Toolbox::new(&[], &profile, Default::default()).unwrap().allowlist(&granted, Some(&names[..3]), None).unwrap(),
    )
});

/// Fails on any call that should not have reached it.
#[derive(Default)]
pub struct Witness(Mutex<Vec<String>>);

impl Witness {
    pub fn calls(&self) -> Vec<String> {
        let mut calls = self.0.lock().unwrap().clone();
        calls.sort();
        calls
    }
}

impl Provider for Witness {
    fn call<'a>(&'a self, tool: &'a Tool, arguments: &'a RawValue) -> BoxFuture<'a, Outcome> {
        let name = tool.spec.name.as_str();
        assert!(["echo", "fail"].contains(&name), "{name} is not allowed");
        let parsed: Value = serde_json::from_str(arguments.get()).unwrap();
        assert!(parsed["n"].as_f64().is_some_and(|n| n >= 0.0 && n.fract() == 0.0), "{arguments} breaks the schema");
        self.0.lock().unwrap().push(format!("{name} {arguments}"));
        Box::pin(async move { if name == "echo" { Ok(arguments.to_owned()) } else { Err("it\nfailed".into()) } })
    }
}

pub fn new_broker(tool_calls: u64) -> (Arc<Broker>, Arc<Witness>) {
    let (witness, limits) = (Arc::new(Witness::default()), Limits { tool_calls, ..Limits::default() });
    (Arc::new(Broker::new(ALLOWLIST.clone(), witness.clone(), limits, Arc::default(), String::new())), witness)
}

/// The input's lines. One that starts with a digit becomes a call with the rest as its arguments,
/// since chance alone would rarely get past the envelope.
pub fn messages(data: &[u8]) -> Vec<Vec<u8>> {
    let message = |(id, line): (usize, &[u8])| match line {
        [digit @ b'0'..=b'9', arguments @ ..] => {
            let tool = ["echo", "fail", "admin", "secret", "\\u0065cho"][usize::from(digit % 5)];
            [format!(r#"{{"id":{id},"tool":"{tool}","arguments":{{"n":"#).as_bytes(), arguments, b"}}"].concat()
        }
        _ => line.to_vec(),
    };
    data.split(|&byte| byte == b'\n').take(32).enumerate().map(message).collect()
}

pub fn broker(data: &[u8]) {
    const BUDGET: u64 = 3;
    let (broker, witness) = new_broker(BUDGET);
    let mut let_through = 0;
    for message in messages(data) {
        let reply = crate::within_memory((1 << 20) + 200 * message.len(), || {
            crate::block_on(broker.answer(Frame::Line(message.into())))
        });
        assert_eq!(reply.iter().position(|&byte| byte == b'\n'), Some(reply.len() - 1), "a reply is one line");
        let reply: std::collections::HashMap<&str, &RawValue> = serde_json::from_slice(&reply).unwrap();
        let_through += u64::from(reply.get("error").is_none_or(|error| error.get().starts_with(r#"{"denied":false"#)));
    }
    assert!(let_through <= BUDGET);
    assert_eq!([witness.calls().len() as u64, broker.calls_made()], [let_through; 2]);
}
