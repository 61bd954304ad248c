//! Python literals.

use std::fmt::Write;

use serde_json::Value;

pub fn string(text: &str) -> String {
    format!("\"{}\"", escape(text, false))
}

/// For a function's body, with later lines indented as there.
pub fn docstring(text: &str) -> String {
    let ending = if text.contains('\n') { "\n    " } else { "" };
    format!("\"\"\"{}{ending}\"\"\"", escape(text, true).replace('\n', "\n    "))
}

pub fn tuple<'a>(items: impl Iterator<Item = &'a str>) -> String {
    format!("({})", items.map(|item| string(item) + ",").collect::<Vec<_>>().join(" "))
}

/// `None` for a list or an object, which as a default would be shared between calls.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::Null => Some("None".into()),
        Value::Bool(true) => Some("True".into()),
        Value::Bool(false) => Some("False".into()),
        Value::Number(number) => Some(number.to_string()),
        Value::String(text) => Some(string(text)),
        Value::Array(_) | Value::Object(_) => None,
    }
}

fn escape(text: &str, keep_line_ends: bool) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter {
            '"' | '\\' => escaped.extend(['\\', letter]),
            '\n' if keep_line_ends => escaped.push(letter),
            '\n' => escaped.push_str("\\n"),
            _ if letter.is_control() => drop(write!(escaped, "\\x{:02x}", letter as u32)),
            _ => escaped.push(letter),
        }
    }
    escaped
}
