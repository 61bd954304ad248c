//! The parsers that need no I/O.

use serde_json::Value;
use toolcell::rpc::lines::Frame;
use toolcell::sandbox::{Limits, Profile};
use toolcell::server::api;
use toolcell::server::http::guard::{Access, trace_id_in};
use toolcell::server::message::{self, Incoming};
use toolcell::tools::files::{edit, transfer, v4a};
use toolcell::tools::mcp::wire;

/// An accepted profile is usable, and reads the same as Windows would save it.
pub fn profile(data: &[u8]) {
    let Ok(text) = str::from_utf8(data) else { return };
    let parse = |text: &str| {
        crate::within_memory((32 << 20) + 4000 * text.len(), || Profile::parse(text, "/profiles".as_ref()))
    };
    match parse(text) {
        Ok(profile) => {
            let (files, limits) = (&profile.files, &profile.limits);
            assert!(
                [&files.read, &files.write, &files.hide, &files.protect]
                    .into_iter()
                    .flatten()
                    .all(|path| path.is_absolute())
            );
            assert!(
                Limits::timeout(limits.timeout_seconds).is_ok()
                    && limits.memory_mb.checked_mul(1 << 20).is_some_and(|bytes| bytes > 0)
            );
            if !["\r", "\u{feff}", "'''", "\"\"\""].iter().any(|kept| text.contains(kept)) {
                assert_eq!(parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap(), profile);
            }
        }
        Err(error) => assert!(!error.message.is_empty()),
    }
}

/// A message is read as any JSON parser reads it, and a refusal is one valid line.
pub fn jsonrpc(data: &[u8]) {
    for frame in [Frame::Line(data.to_vec().into()), Frame::TooLong(data.to_vec().into())] {
        let reference = serde_json::from_slice::<Value>(data).ok().filter(|_| matches!(frame, Frame::Line(_)));
        match (message::parse(&frame), reference) {
            (Incoming::Request { method, .. }, Some(reference)) => assert_eq!(reference["method"], *method),
            (Incoming::Response { id, outcome: Ok(result) }, Some(reference)) => {
                assert_eq!(
                    (&reference["id"], &reference["result"]),
                    (&id.into(), &serde_json::from_str(result.get()).unwrap())
                );
            }
            (Incoming::Request { .. } | Incoming::Response { outcome: Ok(_), .. }, None) => {
                assert!(matches!(frame, Frame::Line(_)))
            }
            (Incoming::Invalid(line), _) => {
                assert_eq!(line.iter().position(|&byte| byte == b'\n'), Some(line.len() - 1));
                serde_json::from_slice::<&serde_json::value::RawValue>(&line).unwrap();
            }
            _ => {}
        }
    }
}

/// The input is a file, a patch and a replacement, with NULs between. An edit does the same to a
/// file whatever its line ends, and a replacement does what the standard library's does.
pub fn patch(data: &[u8]) {
    let Ok(text) = str::from_utf8(data) else { return };
    let [file, patch, new] = text.splitn(3, '\0').collect::<Vec<_>>()[..] else { return };
    let with_crlf = |bytes: &[u8]| str::from_utf8(bytes).unwrap().replace('\n', "\r\n").into_bytes();
    let is_plain = !text.contains('\r');
    for change in v4a::parse(patch).into_iter().flatten() {
        if let v4a::Change::Update { hunks, .. } = change {
            let edited = v4a::apply(file.as_bytes(), &hunks);
            if is_plain && file.contains('\n') {
                assert_eq!(v4a::apply(&with_crlf(file.as_bytes()), &hunks), edited.map(|edited| with_crlf(&edited)));
            }
        }
    }
    if let Ok(edited) = crate::within_memory(4 << 20, || edit::replace(file.as_bytes(), patch, new, true, 1 << 20)) {
        assert!(!is_plain || edited == file.replace(patch, new).as_bytes());
    }
}

/// Whatever a cell reports, little of it is kept, and its value is JSON that a client can read.
pub fn report(mut data: &[u8]) {
    const KEPT_BYTES: usize = 512;
    let read = || crate::block_on(toolcell::engine::report::read_report(&mut data, KEPT_BYTES));
    let Some(report) = crate::within_memory(1 << 20, read) else { return };
    assert!(report.error.len() <= 3 * KEPT_BYTES + 100);
    let unreadable = report.value.and_then(|value| serde_json::from_str::<Value>(value.get()).err());
    assert!(unreadable.is_none_or(|error| !error.to_string().contains("recursion")));
}

/// Both kinds of configuration file read the same as Windows would save them.
pub fn configuration(data: &[u8]) {
    let Ok(text) = str::from_utf8(data) else { return };
    let memory = (32 << 20) + 4000 * text.len();
    let options = |text: &str| {
        let config = crate::within_memory(memory, || toolcell::cli::config::parse(text, "/etc".as_ref())).ok()?;
        assert!(config.arguments.iter().all(|argument| argument.as_encoded_bytes().starts_with(b"--")));
        Some((config.arguments, config.users))
    };
    let servers =
        |text: &str| crate::within_memory(memory, || toolcell::tools::mcp::config::parse(text, |_| None)).ok();
    let (clean, saved) = ((options(text), servers(text)), format!("\u{feff}{}", text.replace('\n', "\r\n")));
    if !["\r", "\u{feff}", "'''", "\"\"\""].iter().any(|kept| text.contains(kept)) {
        assert_eq!((options(&saved), servers(&saved)), clean);
    }
}

/// The input as each part of a request that toolcell reads itself.
pub fn request(data: &[u8]) {
    let parsed = crate::within_memory((1 << 20) + 200 * data.len(), || api::parse::<api::Execute>(data));
    if let (Ok(request), Ok(reference)) = (parsed, serde_json::from_slice::<Value>(data)) {
        assert_eq!(reference["code"], request.code);
    }
    let Ok(text) = str::from_utf8(data) else { return };
    let access = Access { users: Vec::new(), is_on_loopback: true, names: Vec::new(), origins: Vec::new() };
    if access.check_host(text).is_ok() {
        let name = text.to_ascii_lowercase();
        assert!(["localhost", "127.", "["].iter().any(|start| name.starts_with(start)), "{text}");
    }
    assert!(trace_id_in(text).is_none_or(|id| u128::from_str_radix(id, 16).is_ok_and(|id| id > 0)));
    if transfer::check_names("files", [text].into_iter()).is_ok() {
        assert!(!text.starts_with('/') && text.split('/').all(|part| part != ".."));
    }
}

/// Mending changes nothing that could be read before, and what it marks comes back exact.
pub fn mcp_line(data: &[u8]) {
    let mended = crate::within_memory((16 << 20) + 100 * data.len(), || wire::mend(data));
    if let Ok(reference) = serde_json::from_slice::<Value>(data) {
        let restored = serde_json::from_slice::<Value>(&wire::unmark(&mended)).unwrap();
        assert!(restored == reference || wire::unmark(data) != data);
    }
}
