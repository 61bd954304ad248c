//! Turns any name into a Python identifier that no other name has.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex::Regex;
use unicode_normalization::UnicodeNormalization;

const KEYWORDS: &str = "False None True and as assert async await break class continue def del elif else except finally for from \
                        global if import in is lambda nonlocal not or pass raise return try while with yield";

// Unicode 13 is what Python 3.9 knows.
static FOREIGN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[^\p{XID_Continue}&&\p{Age=13.0}&&\p{Alphabetic}]").expect("it is valid"));
static START: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^[\p{XID_Start}_]").expect("it is valid"));

pub struct Names {
    taken: HashSet<String>,
    /// The last number given to each base, so that many clashes cost no more than a few.
    numbered: HashMap<String, usize>,
}

impl Names {
    pub fn reserving(reserved: &[&str]) -> Self {
        Names { taken: reserved.iter().map(|&name| name.into()).collect(), numbered: HashMap::new() }
    }

    /// An identifier for each name. One that is an identifier already stays as it is.
    pub fn assign<'a>(&mut self, names: impl Iterator<Item = &'a str>) -> Vec<String> {
        let mut wanted: Vec<_> =
            names.map(|name| (identifier(name), name)).map(|(wish, name)| (wish == name, wish)).collect();
        for (is_kept, wish) in &mut wanted {
            *is_kept = *is_kept && self.taken.insert(wish.clone());
        }
        wanted.into_iter().map(|(is_kept, wish)| if is_kept { wish } else { self.unique(&wish) }).collect()
    }

    pub fn unique(&mut self, base: &str) -> String {
        let mut name = base.to_owned();
        while !self.taken.insert(name.clone()) {
            let number = self.numbered.entry(base.into()).or_insert(1);
            *number += 1;
            name = format!("{base}_{number}");
        }
        name
    }
}

pub fn is_keyword(name: &str) -> bool {
    KEYWORDS.split_whitespace().any(|keyword| keyword == name)
}

fn identifier(name: &str) -> String {
    let is_valid = |letter: char| match letter.is_ascii() {
        true => letter.is_ascii_alphanumeric(),
        false => !FOREIGN.is_match(letter.encode_utf8(&mut [0; 4])),
    };
    // Python normalises identifiers, so two that differ only until then would be one.
    let mut name: String = name.nfkc().map(|letter| if is_valid(letter) { letter } else { '_' }).collect();
    let starts_well = match name.chars().next() {
        Some(first) if first.is_ascii() => !first.is_ascii_digit(),
        Some(_) => START.is_match(&name),
        None => false,
    };
    if !starts_well {
        name.insert(0, '_');
    }
    // Names such as `__getattr__` and `__debug__` are the interpreter's.
    if name.len() > 4 && name.starts_with("__") && name.ends_with("__") {
        name.insert(0, 'x');
    }
    if is_keyword(&name) {
        name.push('_');
    }
    name
}
