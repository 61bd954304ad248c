//! How messages share the one channel to a far keeper. It does no I/O; `runtime-stubs/far/_toolcell_wire.py` is its other half.
//!
//! A frame is a byte for its kind, two numbers of four bytes for its id and its length, and the payload.
//! A lone zero between frames says that the sender is still there.

use bytes::{Buf, Bytes, BytesMut};

pub const BEAT: u8 = 0;
const HEADER_BYTES: usize = 9;
/// The far side's longest is the listing of a folder.
pub const MAX_PAYLOAD_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A request, or the reply to the one with its id.
    Call = 1,
    /// These four concern the stream with their id.
    Data,
    End,
    /// Room for so many more bytes.
    Credit,
    /// Nobody reads it any more.
    Shut,
    /// JSON from the far side, about the whole cell.
    Note,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Frame {
    pub kind: Kind,
    pub id: u32,
    pub payload: Bytes,
}

pub fn encode(kind: Kind, id: u32, payload: &[u8]) -> Vec<u8> {
    [&[kind as u8][..], &id.to_le_bytes(), &(payload.len() as u32).to_le_bytes(), payload].concat()
}

/// Takes the next frame from what has arrived, if it is whole.
pub fn decode(arrived: &mut BytesMut) -> Result<Option<Frame>, &'static str> {
    const KINDS: [Kind; 6] = [Kind::Call, Kind::Data, Kind::End, Kind::Credit, Kind::Shut, Kind::Note];
    arrived.advance(arrived.iter().take_while(|byte| **byte == BEAT).count());
    let Some(mut header) = arrived.get(..HEADER_BYTES) else { return Ok(None) };
    let (kind, id, length) = (header.get_u8(), header.get_u32_le(), header.get_u32_le() as usize);
    let kind = KINDS.into_iter().find(|known| *known as u8 == kind).filter(|_| length <= MAX_PAYLOAD_BYTES);
    let kind = kind.ok_or("it sent what is not a message of toolcell's")?;
    if arrived.len() < HEADER_BYTES + length {
        return Ok(None);
    }
    arrived.advance(HEADER_BYTES);
    Ok(Some(Frame { kind, id, payload: arrived.split_to(length).freeze() }))
}
