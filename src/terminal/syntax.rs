//! Finds the programs that a command line runs, by bash's grammar. It expands nothing.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use brush_parser::ast::{
    AndOr, Command, CommandPrefixOrSuffixItem as Item, CompoundCommand, CompoundList, ExtendedTestExpr,
    IoFileRedirectKind, IoFileRedirectTarget, IoRedirect, RedirectList, SeparatorOperator, SimpleCommand,
};
use brush_parser::word::{self, WordPiece, WordPieceWithSource};
use brush_parser::{Parser, ParserOptions};
use regex::Regex;
use serde::Deserialize;

const PLAIN_BYTES: usize = 400;
/// All that can nest begins with one of these, or hides a keyword.
const OPENINGS: [char; 5] = ['(', '{', '[', '`', '\\'];
const COMPOUNDS: [&str; 9] = ["case", "coproc", "do", "for", "function", "if", "select", "until", "while"];

/// The parser takes the quotes and brackets in such a document, as in a commit's message, for the command's own.
static SUBSTITUTED_DOCUMENT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"\$\( *cat +<<-? *['"](?-u:(\w+))['"]"#).expect("it is valid"));
static DOCUMENT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?:^|[^<])<<-? *['"\\]?(?-u:([A-Za-z_]\w*))"#).expect("it is valid"));

/// One program in command position.
#[derive(Clone, Debug, Default)]
pub struct Call {
    /// Without its folder. Empty for redirections that stand alone.
    pub program: String,
    /// Without their quotes.
    pub arguments: Vec<String>,
    /// The files that it is redirected to.
    pub writes: Vec<String>,
    /// A here-document, or the words that are piped to it.
    pub input: String,
    pub has_here_document: bool,
    /// The programs before it in a pipeline, or whose output is among its words.
    pub fed_by: Vec<String>,
    /// The programs that run it, such as `sudo` or `xargs`.
    pub run_by: Vec<String>,
    /// Whether it starts, in the background or twice in a pipeline, the function that it is a part of.
    pub multiplies: bool,
}

/// What is known of how programs read their arguments.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Programs {
    shells: Vec<String>,
    /// Those that run their operands, each with how many of its own come first.
    wrappers: BTreeMap<String, usize>,
    /// The options that take the next word as their value.
    values: BTreeMap<String, String>,
}

impl Programs {
    /// The places of the arguments that are neither options nor their values.
    pub fn operands<'a>(&'a self, call: &'a Call) -> impl Iterator<Item = usize> + 'a {
        let (valued, mut arguments) = (self.values.get(&call.program), call.arguments.iter().enumerate());
        std::iter::from_fn(move || {
            loop {
                match arguments.next()? {
                    (_, option) if valued.is_some_and(|valued| valued.split(' ').any(|one| one == option)) => {
                        arguments.next();
                    }
                    (_, option) if option.starts_with('-') => {}
                    (place, _) => return Some(place),
                }
            }
        })
    }

    pub fn calls_in(&self, text: &str) -> Vec<Call> {
        self.find(text, None).calls
    }

    /// The same in a time that is sure to be short, or `None`.
    pub fn calls_if_plain(&self, text: &str) -> Option<Vec<Call>> {
        let finder = self.find(text, Some(PLAIN_BYTES));
        (finder.plain_bytes != Some(0)).then_some(finder.calls)
    }

    fn find(&self, text: &str, plain_bytes: Option<usize>) -> Finder<'_> {
        let mut finder = Finder {
            programs: self,
            calls: Vec::new(),
            functions: Vec::new(),
            defined: HashSet::new(),
            is_concurrent: false,
            plain_bytes,
        };
        finder.script(text);
        finder
    }
}

/// Empties each here-document whose `start` has its last line as its group.
fn without_documents<'a>(text: &'a str, start: &LazyLock<Regex>) -> Cow<'a, str> {
    if !text.contains("<<") {
        return text.into();
    }
    let mut last = None;
    let is_kept = |line: &&'a str| {
        let is_in_document = last.is_some_and(|last| line.trim().trim_end_matches([')', '"']) != last);
        if !is_in_document {
            last = start.captures(line).and_then(|found| found.get(1)).map(|name| name.as_str());
        }
        !is_in_document
    };
    text.split_inclusive('\n').filter(is_kept).collect()
}

struct Finder<'a> {
    programs: &'a Programs,
    calls: Vec<Call>,
    /// The definitions that it is inside.
    functions: Vec<String>,
    /// All that it has passed.
    defined: HashSet<String>,
    is_concurrent: bool,
    /// If set, how much more it may parse, of text in which nothing nests. 0 once it has given up.
    plain_bytes: Option<usize>,
}

impl Finder<'_> {
    fn script(&mut self, text: &str) {
        if let Some(left) = &mut self.plain_bytes {
            let nests = || {
                text.contains(OPENINGS)
                    || text.split(|letter: char| !letter.is_ascii_lowercase()).any(|word| COMPOUNDS.contains(&word))
            };
            *left = left.checked_sub(text.len()).filter(|_| !nests()).unwrap_or(0);
            if *left == 0 {
                return;
            }
        }
        let text = &*without_documents(text, &SUBSTITUTED_DOCUMENT);
        match Parser::new(text.as_bytes(), &ParserOptions::default()).parse_program() {
            Ok(program) => program.complete_commands.iter().for_each(|list| self.list(list)),
            // bash runs the lines before a mistake, and may know a form that this parser does not.
            Err(_) if text.contains('\n') => {
                without_documents(text, &DOCUMENT).lines().for_each(|line| self.script(line))
            }
            Err(_) if text.contains([';', '&', '|']) => text.split([';', '&', '|']).for_each(|part| self.script(part)),
            Err(_) => {}
        }
    }

    fn list(&mut self, list: &CompoundList) {
        let was_concurrent = self.is_concurrent;
        for item in &list.0 {
            let others = item.0.additional.iter().map(|(AndOr::And(pipeline) | AndOr::Or(pipeline))| pipeline);
            for pipeline in [&item.0.first].into_iter().chain(others) {
                let start = self.calls.len();
                let recurs = |command: &&Command| matches!(command, Command::Simple(SimpleCommand { word_or_name: Some(name), .. }) if self.functions.contains(&name.value));
                let is_concurrent =
                    pipeline.seq.iter().filter(recurs).count() > 1 || matches!(item.1, SeparatorOperator::Async);
                for command in &pipeline.seq {
                    self.is_concurrent = was_concurrent || is_concurrent;
                    let echo =
                        self.calls[start..].last().filter(|call| ["echo", "printf", "cat"].contains(&&*call.program));
                    let input = echo.map(|call| call.arguments.join(" ") + "\n" + &call.input).unwrap_or_default();
                    self.command(command, Call { fed_by: self.programs_since(start), input, ..Call::default() });
                }
            }
        }
        self.is_concurrent = was_concurrent;
    }

    fn programs_since(&self, start: usize) -> Vec<String> {
        self.calls[start..].iter().map(|call| call.program.clone()).collect()
    }

    fn command(&mut self, command: &Command, mut call: Call) {
        let redirects = match command {
            Command::Simple(simple) => return self.simple(simple, call),
            Command::Compound(compound, redirects) => {
                self.compound(compound);
                redirects
            }
            Command::Function(definition) => {
                self.defined.insert(definition.fname.value.clone());
                self.functions.push(definition.fname.value.clone());
                self.compound(&definition.body.0);
                self.functions.pop();
                &definition.body.1
            }
            Command::ExtendedTest(test, redirects) => {
                self.test(&test.expr);
                redirects
            }
        };
        if let Some(RedirectList(redirects)) = redirects {
            redirects.iter().for_each(|redirect| self.redirect(redirect, &mut call));
            self.calls.push(call);
        }
    }

    fn compound(&mut self, compound: &CompoundCommand) {
        match compound {
            CompoundCommand::Arithmetic(command) => self.within(&command.expr.value),
            CompoundCommand::ArithmeticForClause(command) => self.list(&command.body.list),
            CompoundCommand::BraceGroup(group) => self.list(&group.list),
            CompoundCommand::Subshell(subshell) => self.list(&subshell.list),
            CompoundCommand::ForClause(command) => {
                command.values.iter().flatten().for_each(|value| drop(self.word(&value.value)));
                self.list(&command.body.list);
            }
            CompoundCommand::CaseClause(command) => {
                self.word(&command.value.value);
                command.cases.iter().flat_map(|case| &case.cmd).for_each(|list| self.list(list));
            }
            CompoundCommand::IfClause(command) => {
                let others =
                    command.elses.iter().flatten().flat_map(|other| other.condition.iter().chain([&other.body]));
                [&command.condition, &command.then].into_iter().chain(others).for_each(|list| self.list(list));
            }
            CompoundCommand::WhileClause(command) | CompoundCommand::UntilClause(command) => {
                self.list(&command.0);
                self.list(&command.1.list);
            }
            CompoundCommand::Coprocess(command) => self.command(&command.body, Call::default()),
        }
    }

    fn test(&mut self, test: &ExtendedTestExpr) {
        match test {
            ExtendedTestExpr::And(left, right) | ExtendedTestExpr::Or(left, right) => {
                self.test(left);
                self.test(right);
            }
            ExtendedTestExpr::Not(inner) | ExtendedTestExpr::Parenthesized(inner) => self.test(inner),
            ExtendedTestExpr::UnaryTest(_, operand) => drop(self.word(&operand.value)),
            ExtendedTestExpr::BinaryTest(_, left, right) => {
                drop([left, right].map(|operand| self.word(&operand.value)))
            }
        }
    }

    fn simple(&mut self, simple: &SimpleCommand, mut call: Call) {
        let (start, mut words) = (self.calls.len(), Vec::new());
        for item in simple.prefix.iter().flat_map(|prefix| &prefix.0) {
            self.item(item, &mut call);
        }
        words.extend(simple.word_or_name.as_ref().map(|name| self.word(&name.value)));
        for item in simple.suffix.iter().flat_map(|suffix| &suffix.0) {
            words.extend(self.item(item, &mut call));
        }
        call.fed_by.extend(self.programs_since(start));
        self.run(&words, call);
    }

    fn item(&mut self, item: &Item, call: &mut Call) -> Option<String> {
        match item {
            Item::Word(word) | Item::AssignmentWord(_, word) => return Some(self.word(&word.value)),
            Item::IoRedirect(redirect) => self.redirect(redirect, call),
            Item::ProcessSubstitution(_, subshell) => self.list(&subshell.list),
        }
        None
    }

    fn redirect(&mut self, redirect: &IoRedirect, call: &mut Call) {
        match redirect {
            IoRedirect::File(_, kind, IoFileRedirectTarget::Filename(name) | IoFileRedirectTarget::Duplicate(name)) => {
                let is_written = !matches!(kind, IoFileRedirectKind::Read | IoFileRedirectKind::DuplicateInput);
                call.writes.extend(Some(self.word(&name.value)).filter(|_| is_written));
            }
            IoRedirect::File(_, _, IoFileRedirectTarget::ProcessSubstitution(_, subshell)) => self.list(&subshell.list),
            IoRedirect::File(_, _, IoFileRedirectTarget::Fd(_)) => {}
            IoRedirect::OutputAndError(name, _) => call.writes.push(self.word(&name.value)),
            IoRedirect::HereString(_, text) => call.input = self.word(&text.value),
            IoRedirect::HereDocument(_, document) => {
                if document.requires_expansion {
                    self.within(&document.doc.value);
                }
                (call.input, call.has_here_document) = (document.doc.value.clone(), true);
            }
        }
    }

    /// Notes a call, and whatever that runs in turn.
    fn run(&mut self, words: &[String], mut call: Call) {
        let Some((name, arguments)) = words.split_first() else { return self.calls.push(call) };
        (call.program, call.arguments) = (name.rsplit('/').next().unwrap_or_default().into(), arguments.into());
        if call.run_by.is_empty() && self.defined.contains(name) {
            let multiplies = self.is_concurrent && self.functions.contains(name);
            return self.calls.push(Call { program: String::new(), multiplies, ..call });
        }
        self.calls.push(call.clone());
        let operands: Vec<_> = self.programs.operands(&call).collect();
        // What follows a shell's script is for the script.
        let own = &arguments[..operands.first().copied().filter(|_| call.program != "su").unwrap_or(arguments.len())];
        let has_flag =
            |letter| own.iter().any(|word| word.starts_with('-') && !word.starts_with("--") && word.contains(letter));
        let texts = operands.iter().map(|&place| arguments[place].as_str());
        let inner = |call: &Call| Call {
            run_by: [&call.run_by[..], std::slice::from_ref(&call.program)].concat(),
            ..call.clone()
        };
        match call.program.as_str() {
            // It only looks the program up.
            "command" if arguments.first().is_some_and(|first| ["-v", "-V"].contains(&first.as_str())) => {}
            "eval" | "watch" => self.script(&texts.collect::<Vec<_>>().join(" ")),
            "trap" => texts.take(1).for_each(|text| self.script(text)),
            "alias" => texts.filter_map(|text| text.split_once('=')).for_each(|(_, text)| self.script(text)),
            "find" => {
                for action in
                    arguments.split(|word| ["-exec", "-execdir", "-ok", "-okdir"].contains(&word.as_str())).skip(1)
                {
                    self.run(action.split(|word| word == ";" || word == "+").next().unwrap_or_default(), inner(&call));
                }
            }
            _ if self.programs.shells.contains(&call.program) && has_flag('c') => {
                texts.take(2).for_each(|text| self.script(text))
            }
            _ if self.programs.shells.contains(&call.program) && operands.is_empty() => self.script(&call.input),
            program => {
                let is_assignment =
                    |place: &usize| arguments[*place].split_once('=').is_some_and(|(name, _)| !name.contains('/'));
                let mut commands = operands.into_iter().filter(|place| !is_assignment(place));
                if let Some(start) = self.programs.wrappers.get(program).and_then(|&own| commands.nth(own)) {
                    self.run(&arguments[start..], inner(&call));
                }
            }
        }
    }

    /// A word without its quotes. What the shell would expand stays as it is written.
    fn word(&mut self, written: &str) -> String {
        match word::parse(written, &ParserOptions::default()) {
            // In quotes it is a file's name, and not the home folder.
            Ok(pieces) if ["'~", "\"~", "\\~"].iter().any(|start| written.starts_with(start)) => {
                format!("./{}", self.pieces(&pieces, written))
            }
            Ok(pieces) => self.pieces(&pieces, written),
            Err(_) => written.into(),
        }
    }

    /// Looks for substitutions in text where quotes mean nothing.
    fn within(&mut self, text: &str) {
        if text.contains("$(") || text.contains('`') {
            self.pieces(&word::parse_heredoc(text, &ParserOptions::default()).unwrap_or_default(), text);
        }
    }

    fn pieces(&mut self, pieces: &[WordPieceWithSource], written: &str) -> String {
        let mut text = String::new();
        for WordPieceWithSource { piece, start_index, end_index } in pieces {
            let source = written.get(*start_index..*end_index).unwrap_or_default();
            match piece {
                WordPiece::Text(plain) | WordPiece::SingleQuotedText(plain) | WordPiece::AnsiCQuotedText(plain) => {
                    text += plain
                }
                WordPiece::EscapeSequence(escaped) => text += escaped.strip_prefix('\\').unwrap_or(escaped),
                WordPiece::DoubleQuotedSequence(inner) | WordPiece::GettextDoubleQuotedSequence(inner) => {
                    text += &self.pieces(inner, written)
                }
                WordPiece::CommandSubstitution(command) | WordPiece::BackquotedCommandSubstitution(command) => {
                    self.script(command);
                    text += "$()";
                }
                WordPiece::TildeExpansion(_)
                | WordPiece::ParameterExpansion(_)
                | WordPiece::ArithmeticExpression(_) => {
                    self.within(source.get(1..).unwrap_or_default());
                    text += source;
                }
            }
        }
        text
    }
}
