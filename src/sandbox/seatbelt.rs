//! A view as a Seatbelt profile, for macOS. It does no I/O.
//!
//! The last rule that matches decides. Paths go in as parameters, so none can be read as a part of the profile.

use std::ffi::OsString;
use std::fmt::Write;
use std::path::Path;

use toolcell_keeper::{Access, View};

use super::InterpreterFolders;

const BASE: &str = include_str!("../../sandbox-profiles/seatbelt.sb");

pub struct Cell<'a> {
    pub view: &'a View,
    pub private: &'a Path,
    /// The one on the loopback that it may reach.
    pub port: Option<u16>,
    pub programs: bool,
    pub interpreter: &'a InterpreterFolders,
}

impl Cell<'_> {
    /// For `sandbox-exec`, up to the program.
    pub fn arguments(&self) -> Vec<OsString> {
        let (mut profile, mut arguments) = (String::from(BASE), Vec::<OsString>::new());
        let mut rule = |path: &Path, rules: &[&str]| {
            let name = format!("P{}", arguments.len());
            arguments.push([format!("-D{name}=").as_ref(), path.as_os_str()].into_iter().collect());
            for rule in rules {
                let _ = writeln!(profile, "{}", rule.replace("PATH", &format!("(param \"{name}\")")));
            }
        };
        for (path, access) in &self.view.entries {
            rule(
                path,
                match access {
                    Access::Hidden => &["(deny file-read* file-write* file-link (subpath PATH))"],
                    Access::Read => {
                        &["(allow file-read* (subpath PATH))", "(deny file-write* file-link (subpath PATH))"]
                    }
                    // It must stay where it is, or the rules beneath it would guard something else.
                    Access::Write => &[
                        "(allow file-read* file-write* file-link (subpath PATH))",
                        "(deny file-write-unlink (literal PATH))",
                    ],
                },
            );
        }
        self.view.absent.iter().for_each(|path| rule(path, &["(deny file-write* (subpath PATH))"]));
        self.view.listable.iter().for_each(|path| rule(path, &["(allow file-read* (literal PATH))"]));
        let own = [
            "(allow file-read* file-write* file-link (subpath PATH))",
            "(allow network-bind network-inbound network-outbound (subpath PATH))",
        ];
        rule(self.private, &own);
        // A framework's `python3` only starts the real interpreter, further down.
        self.interpreter.prefixes.iter().for_each(|prefix| rule(prefix, &["(allow process-exec (subpath PATH))"]));
        profile.extend(self.programs.then_some("(allow process-exec process-fork)\n"));
        profile.extend(self.port.map(|port| format!("(allow network-outbound (remote tcp \"localhost:{port}\"))\n")));
        arguments.into_iter().chain(["-p".into(), profile.into(), "--".into()]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arguments(programs: bool) -> Vec<String> {
        let entries =
            [("/w\") (allow default", Access::Write), ("/w/.git/hooks", Access::Read), ("/w/.ssh", Access::Hidden)];
        let view = View {
            entries: entries.map(|(path, access)| (path.into(), access)).into(),
            absent: vec!["/w/.git/commondir".into()],
            ..View::default()
        };
        let cell = Cell {
            view: &view,
            private: "/private/cell".as_ref(),
            port: Some(7),
            programs,
            interpreter: &InterpreterFolders::default(),
        };
        cell.arguments().into_iter().map(|argument| argument.into_string().unwrap()).collect()
    }

    #[test]
    fn it_denies_by_default_and_a_guard_follows_the_grant_that_holds_it() {
        let arguments = arguments(true);
        let rules: Vec<_> = arguments[6].lines().filter(|line| line.starts_with('(')).collect();
        assert_eq!(rules[..2], ["(version 1)", "(deny default)"]);
        let place = |rule: &str| rules.iter().position(|line| *line == rule).unwrap();
        let grant = place(r#"(allow file-read* file-write* file-link (subpath (param "P0")))"#);
        assert!(grant < place(r#"(deny file-write* file-link (subpath (param "P1")))"#));
        assert!(grant < place(r#"(deny file-read* file-write* file-link (subpath (param "P2")))"#));
        assert!(grant < place(r#"(deny file-write* (subpath (param "P3")))"#));
        assert_eq!(
            rules.iter().filter(|rule| rule.contains("remote")).collect::<Vec<_>>(),
            [&r#"(allow network-outbound (remote tcp "localhost:7"))"#]
        );
    }

    #[test]
    fn a_path_stays_out_of_the_profile() {
        let arguments = arguments(false);
        assert_eq!(arguments[0], "-DP0=/w\") (allow default");
        assert!(!arguments[6].contains("allow default") && !arguments[6].contains("process-fork"));
        assert_eq!(arguments[6].matches('(').count(), arguments[6].matches(')').count());
    }
}
