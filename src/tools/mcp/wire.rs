//! Mends lines of JSON that other programs write freely, and that the MCP library would drop or round.

use std::borrow::Cow;
use std::sync::LazyLock;

use bytes::Bytes;
use futures_util::StreamExt;
use regex::bytes::{Captures, Regex};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio_util::io::StreamReader;

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("it is valid")
}

/// A whole surrogate pair, half of one (the group), or another escape.
static ESCAPE: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?i-u)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})|\\."));
static TOKEN: LazyLock<Regex> = LazyLock::new(|| regex(r#"(?s-u)"(?:[^"\\]|\\.)*"|-?[0-9][0-9.eE+-]*"#));
static MAY_NEED_MENDING: LazyLock<Regex> = LazyLock::new(|| regex(r"(?-u)\\u[dD]|[0-9]{19}"));
static MARKED: LazyLock<Regex> = LazyLock::new(|| regex(r#"(?-u)"\\u0000toolcell integer (-?[1-9][0-9]*)""#));

/// Half of a surrogate pair becomes U+FFFD, and an integer past 64 bits becomes a string that `unmark` knows.
pub fn mend(json: &[u8]) -> Cow<'_, [u8]> {
    if !MAY_NEED_MENDING.is_match(json) {
        return json.into();
    }
    let whole = ESCAPE.replace_all(json, |found: &Captures| found.get(1).map_or(&found[0], |_| br"\ufffd").to_vec());
    let mark = |found: &Captures| match is_long_integer(&found[0]) {
        true => [br#""\u0000toolcell integer "#, &found[0], b"\""].concat(),
        false => found[0].to_vec(),
    };
    TOKEN.replace_all(&whole, mark).into_owned().into()
}

pub fn unmark(json: &[u8]) -> Cow<'_, [u8]> {
    if !MARKED.is_match(json) {
        return json.into();
    }
    // Only a whole value, and not a key, or the end of a string that has a quote in it.
    let unmark = |token: &Captures| {
        let is_key = json[token.get_match().end()..].trim_ascii_start().starts_with(b":");
        let marked = MARKED.captures(&token[0]).filter(|marked| marked[0] == token[0] && !is_key);
        marked.map_or_else(|| token[0].to_vec(), |marked| marked[1].to_vec())
    };
    TOKEN.replace_all(json, unmark)
}

pub fn has_long_integer(json: &[u8]) -> bool {
    MAY_NEED_MENDING.is_match(json) && TOKEN.find_iter(json).any(|token| is_long_integer(token.as_bytes()))
}

fn is_long_integer(token: &[u8]) -> bool {
    let digits = token.strip_prefix(b"-").unwrap_or(token);
    let fits = |text: &str| text.parse::<i64>().is_ok() || text.parse::<u64>().is_ok();
    digits.iter().all(u8::is_ascii_digit) && !digits.starts_with(b"0") && !str::from_utf8(token).is_ok_and(fits)
}

/// `input`, with each line mended. One that is longer than `limit` passes in pieces, for its reader to refuse.
pub fn mended(input: impl AsyncRead + Send + Unpin + 'static, limit: usize) -> impl AsyncRead + Send + Unpin {
    let pieces =
        futures_util::stream::unfold((BufReader::new(input), true), move |(mut input, starts_line)| async move {
            let mut piece = Vec::new();
            (&mut input).take(limit as u64).read_until(b'\n', &mut piece).await.ok().filter(|read| *read > 0)?;
            let ends_line = piece.ends_with(b"\n");
            if starts_line
                && ends_line
                && let Cow::Owned(mended) = mend(&piece)
            {
                piece = mended;
            }
            Some((std::io::Result::Ok(Bytes::from(piece)), (input, ends_line)))
        });
    StreamReader::new(pieces.fuse().boxed())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_integer_comes_back_and_text_stays() {
        let json = br#"[-100000000000000000000001, "100000000000000000000001", "\"\u0000toolcell integer 1", {"\u0000toolcell integer 1" : 2}]"#;
        assert_eq!(*super::unmark(&super::mend(json)), *json);
    }
}
