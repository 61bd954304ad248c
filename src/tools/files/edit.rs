//! Replaces text in a file's bytes, and changes no other byte. It does no I/O.

use std::borrow::Cow;

use memchr::memmem;

/// Replaces `old`, which must occur exactly once unless `all` is set. A line end in `old` matches
/// either kind in the file, and those in `new` become the kind that the file has at that place.
pub fn replace(content: &[u8], old: &str, new: &str, all: bool, max_bytes: usize) -> Result<Vec<u8>, String> {
    if old.is_empty() {
        return Err("old_string is empty".into());
    }
    // A text that differs from the other only in its line ends is meant to change those.
    let is_literal = old != new && with_lf(old) == with_lf(new) || old.ends_with('\r');
    let (needle, new) = if is_literal { (old.into(), new.into()) } else { (with_lf(old), with_lf(new)) };
    let dropped: Vec<usize> = if is_literal { Vec::new() } else { memmem::find_iter(content, b"\r\n").collect() };
    let haystack = without(content, &dropped);
    // Where each carriage return would be in the haystack.
    let gaps: Vec<usize> = dropped.iter().enumerate().map(|(index, at)| at - index).collect();
    let original = |at: usize| at + gaps.partition_point(|&gap| gap < at);

    let finder = memmem::Finder::new(needle.as_bytes());
    let first = finder.find(&haystack).ok_or("old_string is not in the file")?;
    if !all && finder.find(&haystack[first + 1..]).is_some() {
        let count = finder.find_iter(&haystack).count().max(2);
        return Err(format!(
            "old_string occurs {count} times; add text around it to single one out, or set replace_all"
        ));
    }
    let with_crlf = new.replace('\n', "\r\n");
    let (mut edited, mut copied, mut line_end) = (Vec::with_capacity(content.len() + new.len()), 0, None);
    for at in finder.find_iter(&haystack) {
        let (start, end) = (original(at), original(at + needle.len()));
        if line_end.is_none_or(|(found, _)| found < start) {
            let next = memchr::memchr(b'\n', &content[start..]).map(|offset| start + offset);
            let nearest = next.or_else(|| memchr::memrchr(b'\n', content));
            line_end = Some((next.unwrap_or(usize::MAX), nearest.is_some_and(|at| content[..at].ends_with(b"\r"))));
        }
        let is_crlf = !is_literal && line_end.is_some_and(|(_, is_crlf)| is_crlf);
        edited.extend_from_slice(&content[copied..start]);
        edited.extend_from_slice(if is_crlf { with_crlf.as_bytes() } else { new.as_bytes() });
        copied = end;
        if edited.len() > max_bytes {
            return Err(format!("the result would be larger than {} MiB", max_bytes >> 20));
        }
    }
    edited.extend_from_slice(&content[copied..]);
    Ok(edited)
}

fn with_lf(text: &str) -> Cow<'_, str> {
    if text.contains("\r\n") { text.replace("\r\n", "\n").into() } else { text.into() }
}

fn without<'a>(content: &'a [u8], positions: &[usize]) -> Cow<'a, [u8]> {
    if positions.is_empty() {
        return content.into();
    }
    let (mut kept, mut copied) = (Vec::with_capacity(content.len()), 0);
    for &at in positions.iter().chain([&content.len()]) {
        kept.extend_from_slice(&content[copied..at]);
        copied = at + 1;
    }
    kept.into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    fn replace(content: &str, old: &str, new: &str, all: bool) -> Result<String, String> {
        super::replace(content.as_bytes(), old, new, all, 1 << 20).map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn line_ends_follow_the_file() {
        assert_eq!(replace("a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", false).unwrap(), "x\r\ny\r\nz\r\nc\r\n");
        assert_eq!(replace("a\r\nb", "b", "b\nc", false).unwrap(), "a\r\nb\r\nc");
        assert_eq!(replace("a\nb\n", "a\r\nb", "x\r\ny", false).unwrap(), "x\ny\n");
        assert_eq!(replace("k\nk\r\n", "k", "1\n2", true).unwrap(), "1\n2\n1\r\n2\r\n");
        assert_eq!(replace("a\r\nb\r\n", "\nb", "", false).unwrap(), "a\r\n");
    }

    #[test]
    fn line_ends_change_when_that_is_the_edit() {
        assert_eq!(replace("a\r\nb\r\n", "\r\n", "\n", true).unwrap(), "a\nb\n");
    }

    #[test]
    fn an_ambiguous_or_missing_text_is_refused() {
        assert!(replace("aaa", "aa", "b", false).unwrap_err().contains("2 times"));
        assert!(replace("rate = 0.20", "rate = 0.05", "", false).unwrap_err().contains("not in the file"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn either_kind_of_file_gets_the_same_edit(content in "[ab\n]{0,12}\n", old in "[ab\n]{1,3}", new in "[xy\n]{0,3}") {
            prop_assume!(content.contains(&old));
            let expected = content.replace(&old, &new);
            prop_assert_eq!(replace(&content, &old, &new, true).unwrap(), expected.clone());
            prop_assert_eq!(replace(&content.replace('\n', "\r\n"), &old, &new, true).unwrap(), expected.replace('\n', "\r\n"));
        }
    }
}
