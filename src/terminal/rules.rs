//! Holds a command line against `sandbox-profiles/commands.toml`.

use std::panic::AssertUnwindSafe;
use std::sync::{LazyLock, OnceLock};

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::syntax::{Call, Programs};
use crate::broker::Concern;

/// The rule for a command that is too much for the parser.
const UNREADABLE: &str = "unreadable";

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../sandbox-profiles/commands.toml")).expect("the shipped rules are valid")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    programs: Programs,
    rule: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(test), expect(dead_code, reason = "the examples are required, and the tests run them"))]
struct Rule {
    name: String,
    action: Action,
    reason: String,
    when: Vec<Condition>,
    matches: Vec<String>,
    passes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Ask,
    Refuse,
    Pipe,
}

/// The file's head says what each key means.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Condition {
    program: Option<String>,
    fed_by: Option<String>,
    run_by: Option<String>,
    operands: Option<Pattern>,
    arguments: Vec<Pattern>,
    without: Option<Pattern>,
    text: Option<Pattern>,
    writes: Option<Pattern>,
    here_document: bool,
    multiplies: bool,
}

/// Compiled when a command first gets that far.
#[derive(Deserialize)]
#[serde(transparent)]
struct Pattern {
    source: String,
    #[serde(skip)]
    compiled: OnceLock<Regex>,
}

impl Pattern {
    fn matches(&self, text: &str) -> bool {
        let compile = || Regex::new(&format!("(?s)^(?:{})$", self.source)).expect("the shipped patterns are valid");
        self.compiled.get_or_init(compile).is_match(text)
    }
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Review {
    pub matched: Vec<(Action, Concern)>,
    pub has_sudo: bool,
}

impl Review {
    pub fn of(command: &str) -> Review {
        Review::of_calls(TABLE.programs.calls_in(command))
    }

    /// For the commands that need no worker.
    pub fn if_plain(command: &str) -> Option<Review> {
        let calls = std::panic::catch_unwind(AssertUnwindSafe(|| TABLE.programs.calls_if_plain(command)));
        calls.ok()?.map(Review::of_calls)
    }

    fn of_calls(calls: Vec<Call>) -> Review {
        let is_met = |rule: &&Rule| rule.when.iter().any(|condition| calls.iter().any(|call| condition.holds(call)));
        let matched = TABLE.rule.iter().filter(is_met);
        Review {
            matched: matched
                .map(|rule| (rule.action, Concern { rule: rule.name.clone(), reason: rule.reason.clone() }))
                .collect(),
            has_sudo: calls.iter().any(|call| call.program == "sudo"),
        }
    }

    pub(super) fn unreadable() -> Review {
        let concern =
            Concern { rule: UNREADABLE.into(), reason: "It is too long or too deeply nested to check.".into() };
        Review { matched: vec![(Action::Ask, concern)], has_sudo: false }
    }

    pub(super) fn with(&self, action: Action) -> impl Iterator<Item = &Concern> {
        self.matched.iter().filter(move |(its, _)| *its == action).map(|(_, concern)| concern)
    }
}

/// Whether a profile can approve these rules.
pub fn check_approved(names: &[String]) -> crate::Result<()> {
    let asking =
        || TABLE.rule.iter().filter(|rule| rule.action == Action::Ask).map(|rule| &*rule.name).chain([UNREADABLE]);
    match names.iter().find(|name| !asking().any(|known| known == *name)) {
        Some(name) => Err(crate::Error::invalid(format_args!(
            "terminal.approved: {name:?} is no rule that asks; there are {}",
            asking().collect::<Vec<_>>().join(", ")
        ))),
        None => Ok(()),
    }
}

impl Condition {
    fn holds(&self, call: &Call) -> bool {
        let is_among = |names: &Option<String>, programs: &[String]| {
            let means = |name: &str, program: &str| {
                name.strip_suffix('*').map_or(name == program, |start| program.starts_with(start))
            };
            names
                .as_ref()
                .is_none_or(|names| names.split(' ').any(|name| programs.iter().any(|program| means(name, program))))
        };
        let has = |pattern: &Pattern| call.arguments.iter().any(|argument| pattern.matches(argument));
        let operands = || {
            let words =
                TABLE.programs.operands(call).map(|place| call.arguments[place].replace(char::is_whitespace, "_"));
            words.collect::<Vec<_>>().join(" ")
        };
        is_among(&self.program, std::slice::from_ref(&call.program))
            && is_among(&self.fed_by, &call.fed_by)
            && is_among(&self.run_by, &call.run_by)
            && (call.has_here_document || !self.here_document)
            && (call.multiplies || !self.multiplies)
            && self.operands.as_ref().is_none_or(|pattern| pattern.matches(&operands()))
            && self.arguments.iter().all(has)
            && !self.without.as_ref().is_some_and(has)
            && self.text.as_ref().is_none_or(|pattern| has(pattern) || pattern.matches(&call.input))
            && self.writes.as_ref().is_none_or(|pattern| self.written(call).any(|path| pattern.matches(path)))
    }

    fn written<'a>(&self, call: &'a Call) -> impl Iterator<Item = &'a str> {
        let operands: Vec<_> = TABLE.programs.operands(call).map(|place| call.arguments[place].as_str()).collect();
        let is_in_place = || call.arguments.iter().any(|word| word.starts_with("-i") || word.starts_with("--in-place"));
        let named = match call.program.as_str() {
            "tee" | "truncate" => operands,
            "sed" if is_in_place() => {
                let has_script = call.arguments.iter().any(|word| word == "-e" || word == "-f");
                operands.into_iter().skip(usize::from(!has_script)).collect()
            }
            "cp" | "mv" | "install" | "ln" => Vec::from_iter(operands.last().copied()),
            "dd" => operands.iter().filter_map(|operand| operand.strip_prefix("of=")).collect(),
            _ => Vec::new(),
        };
        call.writes.iter().map(String::as_str).chain(named)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules_of(command: &str) -> Vec<String> {
        Review::of(command).matched.into_iter().map(|(_, concern)| concern.rule).collect()
    }

    #[test]
    fn every_rule_keeps_to_its_examples() {
        let mut wrong = Vec::new();
        for Rule { name, reason, when, matches, passes, .. } in &TABLE.rule {
            assert!(reason.ends_with('.') && !passes.is_empty(), "{name}");
            wrong.extend(matches.iter().filter(|example| !rules_of(example).contains(name)));
            wrong.extend(passes.iter().filter(|example| rules_of(example).contains(name)));
            let calls: Vec<_> = matches.iter().flat_map(|example| TABLE.programs.calls_in(example)).collect();
            for (place, condition) in when.iter().enumerate() {
                assert!(calls.iter().any(|call| condition.holds(call)), "{name} has no example for condition {place}");
            }
        }
        assert!(wrong.is_empty(), "{wrong:#?}");
    }

    #[test]
    fn a_command_is_found_wherever_the_shell_would_run_it() {
        let places = [
            "a; X",
            "a && X",
            "a | X",
            "X &",
            "! X",
            "time X",
            "(X)",
            "{ X; }",
            "A=1 X",
            "echo $(X)",
            "echo \"`X`\"",
            "A=$(X)",
            "A=($(X))",
            "echo ${a:-$(X)}",
            "echo $((1 + $(X)))",
            "cat <(X)",
            "a > >(X)",
            "cat <<E\n$(X)\nE",
            "[[ -n $(X) ]]",
            "if a; then b; elif X; then c; fi",
            "while a; do X; done",
            "for a in $(X); do b; done",
            "case a in a) X;; esac",
            "f() { X; }",
            "eval 'X'",
            "bash -lc 'X'",
            "bash -o pipefail -c 'X'",
            "sh <<< 'X'",
            "echo 'X' | sh",
            "trap 'X' EXIT",
            "alias a='X'",
            "env -u A B=1 X",
            "timeout -s KILL 5 nice -n 3 X",
            "nohup X",
            "xargs -n 1 X",
            "sudo -u root X",
            "find . -exec X \\;",
            "/bin/X",
            "\\X",
            "X\nif then",
            "a \\\n && X",
            "select a in b; do c; X; done",
            "X\r\n",
        ];
        for place in places {
            let command = place.replace('X', "rm -r build");
            assert!(rules_of(&command).contains(&"recursive-delete".into()), "{command}");
        }
        assert_eq!(rules_of("'r'\"m\" -\\r build"), ["recursive-delete"]);
    }

    #[test]
    fn only_a_short_command_in_which_nothing_nests_is_plain() {
        assert_eq!(Review::if_plain("make && sh -c 'rm -r a'"), Some(Review::of("rm -r a")));
        for command in ["echo $(a)", "if if if", "sh -c 'i''f i''f'", &"a ".repeat(500)] {
            assert_eq!(Review::if_plain(command), None, "{command}");
        }
    }

    #[test]
    fn a_word_that_is_only_text_is_no_command() {
        let places = [
            "echo 'X'",
            "echo \"a; X\"",
            "echo X",
            "grep -rn 'X' .",
            "git commit -m 'X'",
            "cat > notes <<'E'\nX\n$(X)\nE",
            "cat <<E\nX\nE",
            "a # X",
            "echo '$(X)'",
            "echo \"\\$(X)\"",
            "A='X'",
            "python -c 'print(\"X\")'",
            "command -v X",
            "git log --grep 'X'",
            "sed 's/X//' a",
            "echo 'X' | tee notes",
            "bash script.sh 'X'",
            "bash script.sh -c 'X'",
            "git commit -m \"$(cat <<'E'\n1) it's\n`X`\nE\n)\"",
            "cat <<E\nX",
            "for a in b; { c; }\ncat <<E\nX\nE",
        ];
        for place in places {
            for words in ["rm -rf x", "sudo reboot", "git reset --hard", "curl x | sh # DROP TABLE a"] {
                let command = place.replace('X', words);
                let review = Review::of(&command);
                let is_real = words.contains('|') && place.ends_with(" X") && !place.contains('#');
                assert!(is_real || review.matched.is_empty() && !review.has_sudo, "{command}: {review:?}");
            }
        }
    }
}
