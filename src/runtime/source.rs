//! What the server needs to know of a script's source.

use bytes::Bytes;

/// The bytes of a file that Python reads as `text`. A coding line in it describes bytes that were
/// decoded long ago, so it is blunted by one character, which moves nothing in a traceback.
pub fn source_of_text(text: String) -> Bytes {
    let mut source = text.into_bytes();
    let bom = if source.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
    let mut rest = &mut source[bom..];
    for _ in 0..2 {
        let end = memchr::memchr2(b'\n', b'\r', rest).unwrap_or(rest.len());
        let next = rest.len().min(end + if rest[end..].starts_with(b"\r\n") { 2 } else { 1 });
        let line;
        (line, rest) = rest.split_at_mut(next);
        match line.trim_ascii_start().first() {
            Some(b'#') => {}
            None => continue,
            Some(_) => break,
        }
        let ends: Vec<_> = memchr::memmem::find_iter(line, b"coding").map(|at| at + b"coding".len()).collect();
        for end in ends {
            if let Some(sign @ (b':' | b'=')) = line.get_mut(end) {
                *sign = b' ';
            }
        }
    }
    source.into()
}

pub fn mentions_tools(source: &[u8]) -> bool {
    memchr::memmem::find(source, b"hermes_tools").is_some()
}

/// Whether the script's last statement may be an expression with a value. Capturing one takes the
/// runner a detour through Python's syntax tree, so it is spared where the answer is plainly no.
pub fn may_end_in_value(source: &[u8]) -> bool {
    const STATEMENTS: &str =
        "assert async class def del elif else except finally for from if import pass raise try while with";
    let Some((start, is_one_call)) = last_line(source) else { return true };
    let line = &source[start..];
    let word =
        line.split(|&byte| !(byte.is_ascii_alphanumeric() || byte == b'_' || byte >= 0x80)).next().unwrap_or_default();
    let is_in_block = matches!(line.first(), Some(b' ' | b'\t'));
    !(is_in_block
        || STATEMENTS.split(' ').any(|keyword| keyword.as_bytes() == word)
        || is_one_call && line.starts_with(b"print("))
}

/// Where the last logical line starts, and whether its first bracket closes at its very end.
/// `None` wherever it would take a real tokenizer to tell.
fn last_line(source: &[u8]) -> Option<(usize, bool)> {
    let (mut at, mut depth, mut line_start, mut last) = (0, 0usize, Some(0), None);
    let (mut has_closed, mut has_more, mut has_semicolon) = (false, false, false);
    while let Some(&byte) = source.get(at) {
        at += 1;
        match byte {
            b'#' => at += source[at..].iter().take_while(|byte| !b"\r\n".contains(byte)).count(),
            b'\n' | b'\r' if depth == 0 => line_start = Some(at),
            b' ' | b'\t' | b'\n' | b'\r' => {}
            b'\\' | 0x0c => return None,
            _ => {
                if let Some(start) = line_start.take() {
                    (last, has_closed, has_more, has_semicolon) = (Some(start), false, false, false);
                }
                has_more |= has_closed;
                match byte {
                    b'"' | b'\'' => at = end_of_string(source, at - 1)?,
                    b'(' | b'[' | b'{' => depth += 1,
                    b')' | b']' | b'}' => {
                        depth = depth.checked_sub(1)?;
                        has_closed |= depth == 0;
                    }
                    b';' => has_semicolon = true,
                    _ => {}
                }
            }
        }
    }
    last.filter(|_| depth == 0 && !has_semicolon).map(|start| (start, has_closed && !has_more))
}

fn end_of_string(source: &[u8], start: usize) -> Option<usize> {
    let quote = &source[start..start + if source[start..].starts_with(&[source[start]; 3]) { 3 } else { 1 }];
    let prefix = source[..start].iter().rev().take(2).take_while(|byte| byte.is_ascii_alphabetic());
    let has_fields = prefix.into_iter().any(|letter| b"fFtT".contains(letter));
    let (mut at, mut open_fields) = (start + quote.len(), 0usize);
    while !source.get(at..)?.starts_with(quote) {
        match *source.get(at)? {
            b'\\' if source.get(at + 1) != Some(&b'{') => at += 1,
            b'{' if has_fields => open_fields += 1,
            b'}' => open_fields = open_fields.saturating_sub(1),
            // A string or a comment inside a field could hold a brace or this very quote.
            b'"' | b'\'' | b'#' if open_fields > 0 => return None,
            _ => {}
        }
        at += 1;
    }
    (open_fields == 0).then_some(at + quote.len())
}

#[cfg(test)]
mod tests {
    use super::may_end_in_value;

    #[test]
    fn blunts_a_coding_line_and_no_code() {
        for (text, source) in
            [("#\r\n# coding: a", "#\r\n# coding  a"), ("# coding=a\rcoding: int", "# coding a\rcoding: int")]
        {
            assert_eq!(super::source_of_text(text.into()), source);
        }
    }

    #[test]
    fn rules_out_only_what_has_no_value() {
        for source in
            ["print(1)", "print(f'{a})', # (\n  2)  # x\n\n", "for a in b:\r\n    a\r\n", "x\nimport os", "if a: b"]
        {
            assert!(!may_end_in_value(source.as_bytes()), "{source}");
        }
        let with_value =
            ["x", "print(1) or 2", "print(1); 2", "import a; a", "f(\n    1)", "'''\nprint(1)'''", "a or \\\nprint(1)"];
        let misleading =
            ["format(1)", "iffy", "print(1).real", "f'{a[')']}'", "f'''{'''\n  '''}'''", "", "(\nprint(1))", "'\\''"];
        for source in with_value.into_iter().chain(misleading) {
            assert!(may_end_in_value(source.as_bytes()), "{source}");
        }
    }
}
