//! A result as text for a model, as the SDK's `Result.for_model` words it.

use serde_json::{Map, Value};

use super::{Called, RunResult, Variables};
use crate::capture::Capture;

const MAX_BYTES: usize = 50_000;
/// Room for the note of what was left out.
const MARKER_BYTES: usize = 64;

impl RunResult {
    /// Long parts lose their middles, so that no one of them crowds out another.
    pub fn for_model(&self) -> String {
        let error = self.error.as_deref().unwrap_or_default();
        // `error` is the traceback, or a line about a limit and then the traceback. A session may add a line.
        let has_note = matches!(self.variables, Some(Variables::Restored | Variables::Lost));
        let told = error.rsplit_once('\n').filter(|_| has_note).map_or(error, |(told, _)| told);
        let repeated = [told, told.split_once('\n').unwrap_or_default().1].into_iter().filter(|text| !text.is_empty());
        let stderr = repeated.filter_map(|text| self.stderr.rsplit_once(text)).next();
        let stderr = stderr.map_or_else(|| self.stderr.clone(), |(before, after)| [before, after].concat());
        let value =
            self.value.as_ref().map(|value| serde_json::from_str(value.get()).unwrap_or_else(|_| spaced(value.get())));
        let artifacts: Vec<_> = self.artifacts.iter().map(|artifact| &*artifact.name).collect();
        let parts = [
            ("", &*self.output),
            ("value", value.as_deref().unwrap_or_default()),
            ("stderr", &stderr),
            ("artifacts", &artifacts.join(", ")),
            ("discarded, since the workspace does not last", &self.discarded.join(", ")),
            (self.status.name(), error),
        ];
        let labelled =
            |(label, text): (&str, &str)| if label.is_empty() { text.into() } else { format!("[{label}]\n{text}") };
        let said = parts.into_iter().filter(|(_, text)| !text.trim().is_empty());
        let mut sections: Vec<String> =
            said.map(|(label, text)| labelled((label, text.trim_end_matches('\n')))).collect();
        let mut shortest_first: Vec<_> = sections.iter_mut().collect();
        shortest_first.sort_by_key(|section| section.len());
        let (mut room, count) = (MAX_BYTES - shortest_first.len(), shortest_first.len());
        for (done, section) in shortest_first.into_iter().enumerate() {
            let share = room / (count - done);
            fit(section, share);
            room -= section.len();
        }
        if sections.is_empty() { "[no output]".into() } else { sections.join("\n") }
    }
}

impl Called {
    /// A command's output stands as it is, after the other keys as JSON.
    pub fn for_model(&self) -> String {
        let mut fields: Map<_, _> = serde_json::from_str(self.result.get()).unwrap_or_default();
        let mut output =
            if let Some(Value::String(output)) = fields.shift_remove("output") { output } else { String::new() };
        fields.retain(|_, value| !value.is_null());
        fields.extend((!self.discarded.is_empty()).then(|| ("discarded".into(), self.discarded.clone().into())));
        let mut text = spaced(&Value::from(fields).to_string());
        fit(&mut text, MAX_BYTES - output.len().min(MAX_BYTES / 2) - MARKER_BYTES);
        fit(&mut output, MAX_BYTES - text.len() - MARKER_BYTES);
        if output.is_empty() { text } else { format!("{text}\n[output]\n{output}") }
    }
}

fn fit(text: &mut String, bytes: usize) {
    if text.len() > bytes {
        let mut capture = Capture::new(bytes - MARKER_BYTES);
        capture.push(text.as_bytes());
        *text = capture.finish().0;
    }
}

/// Compact JSON, with a space after each comma and colon.
fn spaced(json: &str) -> String {
    let (mut text, mut in_string, mut is_escaped) = (String::new(), false, false);
    for letter in json.chars() {
        text.push(letter);
        in_string ^= letter == '"' && !is_escaped;
        is_escaped = letter == '\\' && !is_escaped;
        text.extend((!in_string && [',', ':'].contains(&letter)).then_some(' '));
    }
    text
}
