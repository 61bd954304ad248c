//! What the terminal and the proxy read.

use std::panic::catch_unwind;
use std::sync::Once;
use std::time::Duration;

use toolcell::network::target_of;
use toolcell::sandbox::Hosts;
use toolcell::terminal::rules::Review;
use toolcell::terminal::shell::{Account, Snapshot};
use toolcell::terminal::watch::Watch;
use toolcell::tools::web::page::decode;

/// The grammar's library takes time that doubles with each level. In use, its worker's limits see to that.
const MAX_OPENINGS: usize = 6;

/// Any command can be reviewed, and in quotes it is only text.
pub fn command(data: &[u8]) {
    static HOOK: Once = Once::new();
    // A panic in that library ends only a worker too, and then the command asks for approval.
    HOOK.call_once(|| {
        let abort = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !panic.location().is_some_and(|place| place.file().contains("brush-parser")) {
                abort(panic);
            }
        }));
    });
    let Ok(text) = str::from_utf8(data) else { return };
    assert!(Review::if_plain(text).is_none_or(|plain| plain == Review::of(text)));
    let openings = ["(", "{", "[", "`", "case", "if", "for", "while", "until"];
    if openings.iter().map(|opening| text.matches(opening).count()).sum::<usize>() <= MAX_OPENINGS {
        let _ = catch_unwind(|| Review::of(text));
        if let Ok(quoted) = catch_unwind(|| Review::of(&format!("echo '{}'", text.replace('\'', r"'\''")))) {
            assert!(quoted.matched.is_empty() && !quoted.has_sudo, "{quoted:?}");
        }
    }
}

/// Whatever a shell says of itself is kept in no more room, and a command that changes nothing changes nothing.
pub fn shell_state(data: &[u8]) {
    for snapshot in crate::within_memory((1 << 20) + 1000 * data.len(), || Account::parse(data)).snapshots {
        assert!(snapshot.bytes() <= 2 * data.len() && snapshot.folder().is_none_or(|path| path.starts_with(b"/")));
        let mut shared = Snapshot::default();
        shared.follow(&snapshot, snapshot.clone(), false);
        assert_eq!(shared, Snapshot::default());
        shared.follow(&Snapshot::default(), snapshot.clone(), false);
        assert_eq!(shared, snapshot);
    }
}

/// The same lines match however the output is cut.
pub fn watch(data: &[u8]) {
    let Some((&size, output)) = data.split_first() else { return };
    let now = tokio::time::Instant::now();
    let mut watch = Watch::new(&["ab".into()], Duration::ZERO, now).unwrap();
    output.chunks(usize::from(size) + 1).for_each(|chunk| watch.read(chunk, now));
    let found = watch.take(now).map_or(0, |matches| matches.lines.split('\n').count() + matches.dropped as usize);
    let lines = output.split(|byte| *byte == b'\n');
    assert_eq!(found, lines.filter(|line| line.windows(2).any(|pair| pair == b"ab")).count());
}

/// The input is an entry of the list, a request's target and a page. Only an address opens a private one, and
/// a refusal that quotes a target stays one line.
pub fn network(data: &[u8]) {
    assert!(decode(data, "text/html", true).len() <= 4 * data.len());
    let Ok(text) = str::from_utf8(data) else { return };
    if let Ok(host) = text.parse() {
        let is_open = Hosts(vec![host]).has_address([169, 254, 169, 254].into(), 80, true);
        assert!(
            !is_open || text.contains('/') || text.contains("169.254.169.254") || text.to_lowercase().contains("a9fe")
        );
    }
    for method in ["CONNECT", "GET"] {
        if let Some((host, _)) = text.parse().ok().and_then(|uri| target_of(&method.parse().unwrap(), &uri).ok()) {
            assert!(host.to_string().bytes().all(|byte| byte.is_ascii_graphic() && !b"/@?#".contains(&byte)));
        }
    }
}
