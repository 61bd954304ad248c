//! The V4A patch format: parses it, and applies its hunks to a file's bytes. It does no I/O.
//!
//! ```text
//! *** Begin Patch
//! *** Update File: tax.py
//! @@ def tax(order):
//! -    rate = 0.20
//! +    rate = 0.25
//! *** End Patch
//! ```

use memchr::memmem;

const BOM: &[u8] = "\u{feff}".as_bytes();

#[derive(Debug)]
pub enum Change<'a> {
    Add { path: &'a str, content: String },
    Delete { path: &'a str },
    Update { path: &'a str, move_to: Option<&'a str>, hunks: Vec<Hunk<'a>> },
}

#[derive(Debug, Default)]
pub struct Hunk<'a> {
    /// Text in lines that come before the hunk, in order.
    anchors: Vec<&'a str>,
    /// Each with its mark: a space, `-` or `+`.
    lines: Vec<(u8, &'a str)>,
    ends_the_file: bool,
}

pub fn parse(text: &str) -> Result<Vec<Change<'_>>, String> {
    let mut lines =
        (1..).zip(text.trim_start_matches('\u{feff}').lines()).skip_while(|(_, line)| line.trim().is_empty());
    if lines.next().is_none_or(|(_, line)| line.trim() != "*** Begin Patch") {
        return Err("the patch must start with `*** Begin Patch`".into());
    }
    let (mut changes, mut blank_lines) = (Vec::new(), 0);
    while let Some((number, line)) = lines.next() {
        // Editors strip the space from an empty line of context. Before a header it is only spacing.
        if line.is_empty() {
            blank_lines += 1;
            continue;
        }
        for _ in (0..std::mem::take(&mut blank_lines)).filter(|_| !line.starts_with("*** ") && !line.starts_with("@@"))
        {
            add_line(changes.last_mut(), "");
        }
        let header = |name| line.strip_prefix(name).map(str::trim);
        if line.trim_end() == "*** End Patch" {
            return match lines.find(|(_, line)| !line.trim().is_empty()) {
                Some((number, _)) => Err(format!("line {number} of the patch follows `*** End Patch`")),
                None => Ok(changes),
            };
        } else if let Some(path) = header("*** Add File:") {
            changes.push(Change::Add { path, content: String::new() });
        } else if let Some(path) = header("*** Delete File:") {
            changes.push(Change::Delete { path });
        } else if let Some(path) = header("*** Update File:") {
            changes.push(Change::Update { path, move_to: None, hunks: Vec::new() });
        } else if let Some((path, to)) = header("*** Move File:").and_then(|paths| paths.split_once(" -> ")) {
            changes.push(Change::Update { path, move_to: Some(to), hunks: Vec::new() });
        } else if add_line(changes.last_mut(), line).is_none() {
            return Err(format!("line {number} of the patch is out of place, or lacks its mark (a space, `-` or `+`)"));
        }
    }
    Err("the patch must end with `*** End Patch`".into())
}

fn add_line<'a>(change: Option<&mut Change<'a>>, line: &'a str) -> Option<()> {
    match change {
        Some(Change::Add { content, .. }) => {
            content.extend([if line.is_empty() { line } else { line.strip_prefix('+')? }, "\n"])
        }
        Some(Change::Update { move_to, hunks, .. }) => {
            if let Some(path) = line.strip_prefix("*** Move to:") {
                *move_to = Some(path.trim());
                return Some(());
            }
            let anchor = line.strip_prefix("@@").map(without_line_numbers);
            if hunks.last().is_none_or(|last| anchor.is_some() && !last.lines.is_empty()) {
                hunks.push(Hunk::default());
            }
            let hunk = hunks.last_mut()?;
            match (anchor, line.as_bytes().first()) {
                (Some(anchor), _) => hunk.anchors.extend(Some(anchor).filter(|anchor| !anchor.is_empty())),
                _ if line.trim_end() == "*** End of File" => hunk.ends_the_file = true,
                (_, Some(&mark @ (b' ' | b'-' | b'+'))) => hunk.lines.push((mark, &line[1..])),
                (_, None) => hunk.lines.push((b' ', line)),
                _ => return None,
            }
        }
        _ => line.trim().is_empty().then_some(())?,
    }
    Some(())
}

/// An anchor's text, less the `-1,2 +1,2 @@` of a unified diff.
fn without_line_numbers(anchor: &str) -> &str {
    let is_numbers = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit() || b" +-,".contains(&byte));
    let text = anchor.split_once("@@").filter(|(numbers, _)| is_numbers(numbers)).map_or(anchor, |(_, text)| text);
    text.trim().trim_end_matches("@@").trim()
}

/// Applies hunks in order. Kept lines keep their bytes, and new ones get their neighbours' line end.
pub fn apply(content: &[u8], hunks: &[Hunk]) -> Result<Vec<u8>, String> {
    let body = content.strip_prefix(BOM).unwrap_or(content);
    let lines: Vec<&[u8]> = body.split_inclusive(|&byte| byte == b'\n').collect();
    let index = Index::new(&lines);
    let (mut edited, mut copied) = (content[..content.len() - body.len()].to_vec(), 0);
    let start_of_body = edited.len();
    for (number, hunk) in (1..).zip(hunks) {
        let mut at = index.find(hunk, copied).map_err(|problem| format!("hunk {number} {problem}"))?;
        lines[copied..at].iter().for_each(|line| edited.extend_from_slice(line));
        let neighbour = lines
            .get(at..)
            .into_iter()
            .flatten()
            .take(1)
            .chain(lines[..at].iter().rev())
            .find(|line| line.ends_with(b"\n"));
        let line_end: &[u8] = if neighbour.is_some_and(|line| line.ends_with(b"\r\n")) { b"\r\n" } else { b"\n" };
        for &(mark, text) in &hunk.lines {
            if mark == b'+' {
                if edited.len() > start_of_body && !edited.ends_with(b"\n") {
                    edited.extend_from_slice(line_end);
                }
                edited.extend([text.as_bytes(), line_end].concat());
                continue;
            }
            if mark == b' ' {
                edited.extend_from_slice(lines[at]);
            }
            at += 1;
        }
        copied = at;
    }
    lines[copied..].iter().for_each(|line| edited.extend_from_slice(line));
    if !body.is_empty() && !body.ends_with(b"\n") {
        edited.truncate(without_line_end(&edited).len());
    }
    Ok(edited)
}

fn without_line_end(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r\n").or_else(|| line.strip_suffix(b"\n")).unwrap_or(line)
}

/// A file with a line feed before and after each line, so that whole lines can be searched for.
struct Index {
    text: Vec<u8>,
    /// Where the line feed before each line is, and then the last one.
    starts: Vec<usize>,
}

impl Index {
    fn new(lines: &[&[u8]]) -> Self {
        let mut index = Index { text: vec![b'\n'], starts: vec![0] };
        for line in lines {
            index.text.extend_from_slice(without_line_end(line));
            index.starts.push(index.text.len());
            index.text.push(b'\n');
        }
        index
    }

    /// The line, from `first` on, at which `needle` starts.
    fn search(&self, needle: &[u8], first: usize) -> Option<usize> {
        let from = *self.starts.get(first)?;
        let at = from + memmem::find(&self.text[from..], needle)?;
        Some(self.starts.partition_point(|&start| start <= at) - 1)
    }

    /// The one line, from `first` on, that is `anchor`, or else the one that holds it.
    fn anchor(&self, anchor: &str, first: usize, is_inner: bool) -> Result<Option<usize>, String> {
        let holding = || {
            std::iter::successors(self.search(anchor.as_bytes(), first), |line| {
                self.search(anchor.as_bytes(), line + 1)
            })
        };
        let is_whole =
            |&line: &usize| self.text[self.starts[line]..self.starts[line + 1]].trim_ascii() == anchor.as_bytes();
        let mut found: Vec<_> = holding().filter(is_whole).take(2).collect();
        if found.is_empty() {
            found = holding().take(2).collect();
        }
        // After an outer anchor, the nearest is the one inside it.
        match found.len() > 1 && !is_inner {
            true => Err(format!(
                "follows `{anchor}`, which is in several places; give the whole line, or an outer @@ line before it"
            )),
            false => Ok(found.first().copied()),
        }
    }

    fn find(&self, hunk: &Hunk, mut first: usize) -> Result<usize, String> {
        let line_count = self.starts.len() - 1;
        let mut anchored = None;
        for anchor in &hunk.anchors {
            let from = anchored.map_or(first, |line| line + 1);
            match self.anchor(anchor, from, anchored.is_some())? {
                Some(line) => (first, anchored) = (line, Some(line)),
                // An earlier hunk has passed it.
                None if anchored.is_none() && self.search(anchor.as_bytes(), 0).is_some() => {}
                None => return Err(format!("follows `{anchor}`, which is not in the file")),
            }
        }
        let old: Vec<_> = hunk.lines.iter().filter(|(mark, _)| *mark != b'+').map(|(_, text)| *text).collect();
        if old.is_empty() {
            return Ok(anchored.filter(|_| !hunk.ends_the_file).map_or(line_count, |line| line + 1));
        }
        if hunk.ends_the_file {
            first = first.max(line_count.saturating_sub(old.len()));
        }
        let needle = format!("\n{}\n", old.join("\n"));
        let at = self.search(needle.as_bytes(), first).ok_or("does not match the file")?;
        match anchored.is_none() && self.search(needle.as_bytes(), at + 1).is_some() {
            true => Err("matches in several places; give it more context, or an @@ line".into()),
            false => Ok(at),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(content: &str, hunks: &str) -> Result<String, String> {
        let text = format!("*** Begin Patch\n*** Update File: a\n{hunks}\n*** End Patch\n");
        let [Change::Update { hunks, .. }] = &parse(&text)?[..] else { panic!("one update") };
        apply(content.as_bytes(), hunks).map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn keeps_line_ends_a_bom_and_a_missing_last_line_end() {
        assert_eq!(update("\u{feff}a\r\nb\r\nc", "-a\n+x\n+y\n b").unwrap(), "\u{feff}x\r\ny\r\nb\r\nc");
        assert_eq!(update("a\r\nb", " b\n+c").unwrap(), "a\r\nb\r\nc");
        assert_eq!(update("", "+a").unwrap(), "a\n");
    }

    #[test]
    fn an_anchor_or_the_end_singles_out_a_place() {
        let file = "def a():\n    pass\ndef b():\n    pass\n";
        assert!(update(file, "-    pass\n+    1").unwrap_err().contains("several places"));
        let second = "def a():\n    pass\ndef b():\n    1\n";
        assert_eq!(update(file, "@@ def b():\n-    pass\n+    1").unwrap(), second);
        assert_eq!(update(file, "-    pass\n+    1\n*** End of File").unwrap(), second);
    }

    #[test]
    fn an_anchor_never_picks_one_of_several() {
        let file = "class UserBase:\n    x = 1\nclass User:\n    x = 1\n";
        assert!(update(file, "@@ class User\n-    x = 1\n+    x = 2").unwrap_err().contains("several places"));
        assert!(
            update(file, "@@ class User:\n-    x = 1\n+    x = 2").unwrap().ends_with("1\nclass User:\n    x = 2\n")
        );
    }

    #[test]
    fn reads_patches_as_models_write_them() {
        let (file, edited) = ("class A:\n  a\n\n  b\n", "class A:\n  x\n\n  y\n");
        assert_eq!(update(file, "@@ class A:\n-  a\n+  x\n\n@@ class A:\n-  b\n+  y\n").unwrap(), edited);
        assert_eq!(update(file, "@@ -2,3 +2,3 @@\n-  a\n+  x\n\n-  b\n+  y").unwrap(), edited);
    }

    #[test]
    fn only_whole_lines_match() {
        assert!(update("rate = 0.205\n", "-rate = 0.20\n+rate = 0").unwrap_err().contains("does not match"));
    }

    #[test]
    fn a_cut_off_patch_is_refused() {
        assert!(parse("*** Begin Patch\n*** Add File: a\n+x\n").unwrap_err().contains("End Patch"));
    }
}
