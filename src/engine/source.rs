//! A script that arrives as text.

use bytes::Bytes;

/// The bytes of a file that Python reads as `text`. A coding line in it describes bytes that were
/// decoded long ago, so it is blunted by one character, which moves nothing in a traceback.
pub fn source_of_text(text: String) -> Bytes {
    let mut source = text.into_bytes();
    let bom = if source.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
    for line in source[bom..].split_mut(|&byte| byte == b'\n').take(2) {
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
