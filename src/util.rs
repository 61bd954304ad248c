//! Small pieces that several layers share.

use std::io::{self, Read};
use std::pin::Pin;
use std::time::{Duration, SystemTime};

/// Of a script or a command that toolcell has stopped.
pub const TIMEOUT_EXIT_CODE: i32 = 124;
pub const INTERRUPTED_EXIT_CODE: i32 = 130;
/// Work that prepares for the next request waits this long, so that the last result goes out first.
pub const RESULT_HEAD_START: Duration = Duration::from_millis(1);

/// A negated signal as a shell reports it.
pub fn shell_exit_code(code: i32) -> i32 {
    if code < 0 { 128 - code } else { code }
}

pub fn seconds_since_1970() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// `BYTES` random bytes, in hexadecimal.
pub fn random_hex<const BYTES: usize>() -> String {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).expect("the kernel has randomness");
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect()
}

/// At most `limit` characters of `text`, for a message that quotes what a script sent.
pub fn shorten(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// All of a file that was last seen to have `size`, or `FileTooLarge` if it holds more than `limit` bytes.
pub fn read_whole(file: impl Read, size: u64, limit: usize) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::new(io::ErrorKind::FileTooLarge, format!("it is larger than {} MiB", limit >> 20));
    if size > limit as u64 {
        return Err(too_large());
    }
    let mut content = Vec::with_capacity(size as usize + 1);
    file.take(limit as u64 + 1).read_to_end(&mut content)?;
    if content.len() > limit { Err(too_large()) } else { Ok(content) }
}

#[expect(deprecated, reason = "it lacks post-quantum key exchange, but the other provider takes minutes to build")]
pub fn tls_provider() -> tokio_rustls::rustls::crypto::CryptoProvider {
    tokio_rustls::rustls::crypto::ring::default_provider()
}
