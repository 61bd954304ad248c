//! What carries over from one command's shell to the next. It does no I/O; `runtime-stubs/shell.bash` is its other half.

use std::collections::BTreeMap;

use crate::environment::{Command, Input, NOTES_FD};

const PREPARE: &str = include_str!("../../runtime-stubs/shell.bash");
/// On one line, so that the shell's messages have the command's own line numbers.
const LAUNCH: &str = r#"read -rd '' -u 63 _toolcell; _toolcell_has_password=${_toolcell:+1}; read -rd '' -u 63 _toolcell; eval "$_toolcell"; builtin eval -- "$_toolcell_command"; { _toolcell_save $?; } 2>&-"#;
const _: () = assert!(NOTES_FD == 63);
/// bash reads a pipe a byte at a time.
const MAX_PIPED_BYTES: usize = 2000;
/// Each shell sets these for itself.
const OWN_VARIABLES: [&[u8]; 3] = [b"_", b"PWD", b"SHLVL"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Variable,
    Function,
    Alias,
    Folder,
}

/// A shell's folder, and the text that defines each of its exported variables, functions and aliases.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot(BTreeMap<(Kind, Vec<u8>), Vec<u8>>);

/// What a shell has said of itself, on a channel that its output cannot reach.
#[derive(Debug, Default)]
pub struct Account {
    /// A shell that had none to start from takes one before its command too.
    pub snapshots: Vec<Snapshot>,
    /// Its folder was gone, so it went up.
    pub has_moved: bool,
    /// It could not enter `workdir` from this folder, and has run nothing.
    pub missed_workdir_from: Option<String>,
}

pub struct Invocation<'a> {
    pub command: &'a str,
    pub workdir: Option<&'a str>,
    pub password: Option<&'a str>,
    pub input: Input,
    pub saves_state: bool,
}

impl Invocation<'_> {
    /// A shell that waits for its command, which then has no other input.
    pub fn awaited(snapshot: &Snapshot) -> Command {
        let waiting = Invocation { command: "", workdir: None, password: None, input: Input::Empty, saves_state: true };
        let mut command = Command { input: Input::Pipe, waits: true, ..waiting.after(Some(snapshot)) };
        command.notes.truncate(command.notes.len() - waiting.order().len());
        command
    }

    /// What to send such a shell, if one will do.
    pub fn for_waiting_shell(&self) -> Option<Vec<u8>> {
        let length = self.command.len() + self.workdir.map_or(0, str::len);
        (self.input == Input::Empty && self.password.is_none() && length <= MAX_PIPED_BYTES).then(|| self.order())
    }

    fn order(&self) -> Vec<u8> {
        // So that it is no option, and CDPATH has no say.
        let workdir = self.workdir.map(|path| if path.starts_with('/') { path.into() } else { format!("./{path}") });
        // In the background, `server &` means the server.
        let is_job = !self.saves_state
            && self.command.trim_end().strip_suffix('&').is_some_and(|rest| !rest.ends_with(['&', '\\']));
        [workdir.as_deref().unwrap_or_default(), "\0", self.command, if is_job { "\nwait $!\0" } else { "\0" }]
            .concat()
            .into()
    }

    /// Without a snapshot, the shell logs in. No text may hold a NUL.
    pub fn after(&self, snapshot: Option<&Snapshot>) -> Command {
        let texts = |kinds: &[Kind], end: &[u8]| -> Vec<u8> {
            let entries = snapshot.into_iter().flat_map(|snapshot| &snapshot.0);
            entries.filter(|((kind, _), _)| kinds.contains(kind)).flat_map(|(_, text)| [text, end].concat()).collect()
        };
        let flag = |is_set| if is_set { &b"1"[..] } else { b"" };
        let fields: [&[u8]; 8] = [
            self.password.unwrap_or_default().as_bytes(),
            PREPARE.as_bytes(),
            &[&texts(&[Kind::Variable], b"\n")[..], if snapshot.is_some() { b":" } else { b"" }].concat(),
            &texts(&[Kind::Function, Kind::Alias], b"\n"),
            &texts(&[Kind::Folder], b""),
            flag(self.input != Input::Empty),
            flag(!self.saves_state),
            &self.order(),
        ];
        Command {
            arguments: ["--norc", "-c", LAUNCH, "bash"].map(Into::into).into(),
            has_variables: snapshot.is_none(),
            input: self.input,
            waits: false,
            notes: fields.join(&0),
        }
    }
}

impl Account {
    /// A snapshot that was cut short is left out.
    pub fn parse(records: &[u8]) -> Account {
        let (mut account, mut entries) = (Account::default(), BTreeMap::new());
        for record in records.split(|byte| *byte == 0) {
            match record {
                [b'v', text @ ..] => {
                    entries = named(Kind::Variable, text).filter(|((_, name), _)| !is_own(name)).collect()
                }
                [b'a', text @ ..] => entries.extend(named(Kind::Alias, text)),
                [b'f', text @ ..] => entries.extend(
                    memchr::memchr(b'\n', text)
                        .map(|end| ((Kind::Function, text[..end].into()), text[end + 1..].into())),
                ),
                [b'd', path @ .., b'\n'] if path.starts_with(b"/") => {
                    drop(entries.insert((Kind::Folder, Vec::new()), path.into()))
                }
                b"." => account.snapshots.push(Snapshot(std::mem::take(&mut entries))),
                b"m" => account.has_moved = true,
                [b'w', path @ ..] => account.missed_workdir_from = Some(String::from_utf8_lossy(path).into_owned()),
                _ => {}
            }
        }
        account
    }
}

fn is_own(name: &[u8]) -> bool {
    OWN_VARIABLES.contains(&name) || name.starts_with(b"_toolcell")
}

/// The statements that `export -p` or `alias -p` has printed, each by the word before its `=`.
fn named(kind: Kind, mut text: &[u8]) -> impl Iterator<Item = ((Kind, Vec<u8>), Vec<u8>)> {
    std::iter::from_fn(move || {
        let statement = text.split_off(..statement_length(text)?)?;
        text.split_off_first();
        let name = statement.split(|byte| *byte == b'=').next()?.rsplit(|byte| *byte == b' ').next()?;
        Some(((kind, name.into()), statement.into()))
    })
}

/// Up to the first line end that is not quoted.
fn statement_length(text: &[u8]) -> Option<usize> {
    // The byte that closes the open quote, and whether a backslash escapes in it.
    let (mut quote, mut bytes, mut last) = (None, text.iter().copied().enumerate(), 0);
    while let Some((at, byte)) = bytes.next() {
        match (quote, byte) {
            (None, b'\n') => return Some(at),
            (None | Some((_, true)), b'\\') => drop(bytes.next()),
            (None, b'"' | b'\'') => quote = Some((byte, byte == b'"' || last == b'$')),
            (Some((closing, _)), _) if byte == closing => quote = None,
            _ => {}
        }
        last = byte;
    }
    None
}

impl Snapshot {
    /// Takes over only what one command has changed, so that commands that overlap do not undo each other.
    pub fn follow(&mut self, before: &Snapshot, after: Snapshot, keeps_folder: bool) {
        let follows = |(kind, name): &(Kind, Vec<u8>)| !(keeps_folder && (*kind == Kind::Folder || name == b"OLDPWD"));
        self.0.retain(|key, _| !follows(key) || after.0.contains_key(key) || !before.0.contains_key(key));
        self.0.extend(after.0.into_iter().filter(|(key, text)| follows(key) && before.0.get(key) != Some(text)));
    }

    pub fn folder(&self) -> Option<&[u8]> {
        self.0.get(&(Kind::Folder, Vec::new())).map(Vec::as_slice)
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|((_, name), text)| name.len() + text.len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn snapshot(variables: &str, folder: &str) -> Snapshot {
        Account::parse(format!("v{variables}\0a\0d{folder}\n\0.\0").as_bytes()).snapshots.remove(0)
    }

    #[test]
    fn a_value_that_looks_like_a_statement_stays_a_value() {
        let statements = [
            r#"declare -x A="1\"
declare -x B=\\""#,
            r#"declare -x C=$'\'"'"#,
            r"declare -x D='\'",
            "declare -x E",
        ];
        let Snapshot(entries) = snapshot(&(statements.join("\n") + "\ndeclare -x SHLVL=\"1\"\n"), "/a\n");
        let texts: Vec<_> = entries.values().map(|text| str::from_utf8(text).unwrap()).collect();
        assert_eq!(texts, [&statements[..], &["/a\n"]].concat());
    }

    #[test]
    fn commands_that_overlap_keep_each_others_changes() {
        let start = snapshot("x A=1\nx B=1\n", "/start");
        let mut shared = start.clone();
        shared.follow(&start, snapshot("x A=2\n", "/moved"), false);
        shared.follow(&start, snapshot("x A=1\nx B=1\nx C=3\n", "/start"), false);
        shared.follow(&start, snapshot("x A=1\nx B=1\n", "/workdir"), true);
        assert_eq!(shared, snapshot("x A=2\nx C=3\n", "/moved"));
    }

    #[test]
    fn a_snapshot_that_was_cut_short_is_not_one() {
        assert!(Account::parse(b"vdeclare -x A=\"1\"\n\0a\0d/a\n").snapshots.is_empty());
    }
}
