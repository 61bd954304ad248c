//! The server's messages to the runner inside a cell.

use std::ffi::OsStr;

use super::variables::Variables;

/// A value in Python's `marshal` format, which an interpreter reads without importing anything.
pub enum Marshal<'a> {
    Bytes(&'a [u8]),
    Bool(bool),
    Number(u64),
    Tuple(Vec<Marshal<'a>>),
}

impl<'a> Marshal<'a> {
    pub fn text(text: &'a (impl AsRef<OsStr> + ?Sized)) -> Self {
        Marshal::Bytes(text.as_ref().as_encoded_bytes())
    }

    pub fn pairs(variables: &'a Variables) -> Self {
        let pair = |(name, value)| Marshal::Tuple(vec![Marshal::text(name), Marshal::text(value)]);
        Marshal::Tuple(variables.iter().map(pair).collect())
    }

    /// A message to the runner: its length, then a tuple of `fields`.
    pub fn message(fields: Vec<Marshal>) -> Vec<u8> {
        let mut message = vec![0; 4];
        Marshal::Tuple(fields).write(&mut message);
        let length = (message.len() - 4) as u32;
        message[..4].copy_from_slice(&length.to_le_bytes());
        message
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        let mut sized = |tag, size: usize| out.extend([tag].into_iter().chain((size as u32).to_le_bytes()));
        match self {
            Marshal::Bool(value) => out.push(if *value { b'T' } else { b'F' }),
            Marshal::Number(number) => {
                // Digits of 15 bits, the lowest first.
                let digits = (u64::BITS - number.leading_zeros()).div_ceil(15);
                sized(b'l', digits as usize);
                out.extend((0..digits).flat_map(|place| ((number >> (15 * place)) as u16 & 0x7fff).to_le_bytes()));
            }
            Marshal::Bytes(bytes) => {
                sized(b's', bytes.len());
                out.extend_from_slice(bytes);
            }
            Marshal::Tuple(items) => {
                sized(b'(', items.len());
                items.iter().for_each(|item| item.write(out));
            }
        }
    }
}
