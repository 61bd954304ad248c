//! Watch patterns: the lines that match, and how often they are told of. It reads no clock.

use std::time::Duration;

use aho_corasick::AhoCorasick;
use tokio::time::Instant;

const MAX_LINES: usize = 20;
const MAX_NOTICE_BYTES: usize = 2000;
/// Of a longer line only the end is kept. No pattern is longer.
const MAX_LINE_BYTES: usize = 1024;
/// A flood is this many windows in a row with more lines than a notice holds, or this many lines in one.
const MAX_STRIKES: u32 = 3;
const FLOOD_LINES: u64 = 1000;
/// How long the rest of a line that has matched is waited for.
const LINE_PATIENCE: Duration = Duration::from_millis(50);

pub struct Watch {
    patterns: AhoCorasick,
    window: Duration,
    /// The line that has not ended yet, and whether it has matched.
    line: Vec<u8>,
    has_matched: bool,
    held: Vec<String>,
    /// If the last of those is that line, when it matched.
    is_growing: Option<Instant>,
    dropped: u64,
    quiet_until: Instant,
    strikes: u32,
}

#[derive(Debug, PartialEq)]
pub struct Matches {
    pub lines: String,
    pub dropped: u64,
}

impl Watch {
    pub fn new(patterns: &[String], window: Duration, now: Instant) -> Result<Self, String> {
        if patterns.iter().any(|pattern| !(1..=MAX_LINE_BYTES).contains(&pattern.len()) || pattern.contains('\n')) {
            return Err(format!("a watch pattern is a part of one line, with 1 to {MAX_LINE_BYTES} bytes"));
        }
        let patterns = AhoCorasick::new(patterns).map_err(|error| error.to_string())?;
        let (line, held) = Default::default();
        Ok(Watch {
            patterns,
            window,
            line,
            has_matched: false,
            held,
            is_growing: None,
            dropped: 0,
            quiet_until: now,
            strikes: 0,
        })
    }

    /// A line matches as soon as its pattern is there, since a prompt has no end.
    pub fn read(&mut self, output: &[u8], now: Instant) {
        for part in output.split_inclusive(|byte| *byte == b'\n').flat_map(|line| line.chunks(MAX_LINE_BYTES)) {
            let excess = self.line.len().saturating_sub(MAX_LINE_BYTES);
            self.line.drain(..excess);
            self.line.extend_from_slice(part);
            if !self.has_matched && self.patterns.is_match(&self.line) {
                self.has_matched = true;
                self.hold(now);
            } else if self.is_growing.take_if(|_| excess > 0).is_none() && self.is_growing.is_some() {
                self.held.pop();
                self.held.push(self.text());
            }
            if part.ends_with(b"\n") {
                self.line.clear();
                (self.has_matched, self.is_growing) = (false, None);
            }
        }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(self.line.trim_ascii_end()).into_owned()
    }

    fn hold(&mut self, now: Instant) {
        let used: usize = self.held.iter().map(String::len).sum();
        match self.held.is_empty() || self.held.len() < MAX_LINES && used + self.line.len() <= MAX_NOTICE_BYTES {
            true => {
                self.held.push(self.text());
                self.is_growing = Some(now);
            }
            false => self.dropped += 1,
        }
    }

    /// When the lines that it holds may be told of.
    pub fn due(&self) -> Option<Instant> {
        let whole = self.is_growing.map(|matched| matched + LINE_PATIENCE);
        (!self.held.is_empty()).then(|| self.quiet_until.max(whole.unwrap_or(self.quiet_until)))
    }

    pub fn take(&mut self, now: Instant) -> Option<Matches> {
        self.due()?;
        let is_in_a_row = now < self.quiet_until + self.window;
        self.strikes = if self.dropped == 0 { 0 } else { 1 + if is_in_a_row { self.strikes } else { 0 } };
        (self.quiet_until, self.is_growing) = (now + self.window, None);
        Some(Matches { lines: std::mem::take(&mut self.held).join("\n"), dropped: std::mem::take(&mut self.dropped) })
    }

    pub fn is_flooded(&self) -> bool {
        self.strikes >= MAX_STRIKES || self.dropped >= FLOOD_LINES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_secs(15);

    fn watch(now: Instant) -> Watch {
        Watch::new(&["ready".into(), "é.*".into()], WINDOW, now).unwrap()
    }

    #[test]
    fn a_line_matches_once_however_it_is_cut() {
        let output = format!("no\nrea\ndy\n{}ready ready\né.*\néa", "x".repeat(3 * MAX_LINE_BYTES - 2));
        for size in [1, 2, 7, 1000, 5000] {
            let mut watch = watch(Instant::now());
            output.as_bytes().chunks(size).for_each(|chunk| watch.read(chunk, Instant::now()));
            assert_eq!((watch.held.len(), watch.dropped), (2, 0), "{size}");
            assert!(watch.held[0].contains("xready") && watch.held[1] == "é.*");
        }
    }

    #[test]
    fn later_matches_wait_for_the_next_window() {
        let start = Instant::now();
        let mut watch = watch(start);
        watch.read(b"ready", start);
        assert_eq!(watch.due(), Some(start + LINE_PATIENCE));
        watch.read(b" 1\n", start);
        assert_eq!((watch.due(), watch.take(start).unwrap().lines), (Some(start), "ready 1".into()));
        assert_eq!(watch.due(), None);
        watch.read(b"ready 2\nready 3\n", start);
        assert_eq!(watch.due(), Some(start + WINDOW));
        assert_eq!(watch.take(start + WINDOW), Some(Matches { lines: "ready 2\nready 3".into(), dropped: 0 }));
    }

    #[test]
    fn only_three_full_windows_in_a_row_are_a_flood() {
        let start = Instant::now();
        let mut watch = watch(start);
        for (window, is_flooded) in [(0, false), (1, false), (5, false), (6, false), (7, true)] {
            watch.read(&b"ready\n".repeat(MAX_LINES + 2), start);
            assert_eq!(watch.take(start + WINDOW * window).unwrap().dropped, 2);
            assert_eq!(watch.is_flooded(), is_flooded);
        }
    }
}
