//! The end of a background process's output, by lines.

pub const KEPT_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Log {
    bytes: Vec<u8>,
    /// The lines that have ended before `bytes`.
    dropped_lines: usize,
}

pub struct Page {
    pub text: String,
    /// The number of its first line, from 0.
    pub offset: usize,
    pub lines: usize,
    pub total_lines: usize,
    pub dropped_lines: usize,
}

impl Log {
    pub fn after(dropped_lines: usize, bytes: Vec<u8>) -> Self {
        Log { bytes, dropped_lines }
    }

    pub fn parts(&self) -> (usize, &[u8]) {
        (self.dropped_lines, &self.bytes)
    }

    /// It grows to twice what it must keep, so that each byte is moved once. Says whether it has dropped any.
    pub fn push(&mut self, output: &[u8]) -> bool {
        self.bytes.extend_from_slice(output);
        if self.bytes.len() < 2 * KEPT_BYTES {
            return false;
        }
        let excess = self.bytes.len() - KEPT_BYTES;
        let whole_lines = memchr::memrchr(b'\n', &self.bytes[..excess]).map(|end| end + 1);
        let cut = whole_lines.filter(|cut| excess - cut < KEPT_BYTES / 4).unwrap_or(excess);
        self.dropped_lines += memchr::memchr_iter(b'\n', &self.bytes[..cut]).count();
        self.bytes.drain(..cut);
        true
    }

    pub fn end(&self, characters: usize) -> String {
        let text = String::from_utf8_lossy(&self.bytes[self.bytes.len().saturating_sub(4 * characters)..]);
        let start = text.char_indices().rev().take(characters).last().map_or(0, |(start, _)| start);
        text[start..].into()
    }

    /// Without an `offset`, the last lines.
    pub fn page(&self, offset: Option<usize>, limit: usize) -> Page {
        let (lines, dropped_lines) = (|| self.bytes.split_inclusive(|byte| *byte == b'\n'), self.dropped_lines);
        let total_lines = dropped_lines + lines().count();
        let offset = offset.unwrap_or(total_lines.saturating_sub(limit)).clamp(dropped_lines, total_lines);
        let page: Vec<_> = lines().skip(offset - dropped_lines).take(limit).collect();
        let text = String::from_utf8_lossy(&page.concat()).into_owned();
        Page { text, offset, lines: page.len(), total_lines, dropped_lines }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_keep_their_numbers_when_earlier_ones_are_dropped() {
        let mut log = Log::default();
        let output: String = (0..600_000).map(|number| format!("{number}\n")).collect();
        output.as_bytes().chunks(65_000).for_each(|chunk| _ = log.push(chunk));
        assert!((KEPT_BYTES..2 * KEPT_BYTES).contains(&log.bytes.len()));
        let first = log.page(Some(0), 1);
        assert_eq!((first.text, first.total_lines), (format!("{}\n", first.dropped_lines), 600_000));
        assert_eq!(log.page(Some(500_000), 2).text, "500000\n500001\n");
        assert_eq!(log.page(None, 1).text, "599999\n");
        assert_eq!(log.page(Some(700_000), 1).lines, 0);
    }
}
