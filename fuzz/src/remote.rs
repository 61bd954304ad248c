//! What comes from a far keeper, which a script may have taken over, and what `--env` names.

use bytes::BytesMut;
use toolcell::environment::backends::Address;
use toolcell::runtime::remote::line::Line;
use toolcell::runtime::remote::{disk, frames};

/// However the bytes are cut up, they give the same frames, and a line takes them all.
pub fn channel(data: &[u8]) {
    let [step, bytes @ ..] = data else { return };
    let decode = |step| {
        let (mut arrived, mut found) = (BytesMut::new(), Vec::new());
        for piece in bytes.chunks(step) {
            arrived.extend_from_slice(piece);
            while let Some(frame) = frames::decode(&mut arrived).transpose() {
                let Ok(frame) = frame else { return (found, false) };
                found.push(frame);
            }
        }
        (found, true)
    };
    let whole = crate::within_memory(1 << 20, || decode(bytes.len() + 1));
    assert_eq!(decode(usize::from(*step) + 1), whole);
    crate::block_on(async {
        let line = Line::new("fuzz".into(), tokio::sync::mpsc::unbounded_channel().0);
        let (reply, (reader, _writer)) = (line.call("question", []), line.stream(1));
        let mut sent = Vec::new();
        for frame in whole.0 {
            let again = frames::encode(frame.kind, frame.id, &frame.payload);
            assert_eq!(frames::decode(&mut again[..].into()).unwrap().as_ref(), Some(&frame));
            sent.extend(frame.payload.iter().filter(|_| (frame.kind, frame.id) == (frames::Kind::Data, 1)));
            let _ = line.receive(frame);
        }
        line.close();
        assert_eq!(reader.take_all(), sent);
        let _ = reply.await;
    });
    for (name, _) in disk::entries(bytes) {
        assert_eq!(std::path::Path::new(&name).file_name(), Some(&*name));
    }
}

pub fn address(data: &[u8]) {
    let Ok(Some(address)) = Address::parse(&String::from_utf8_lossy(data)) else { return };
    let words = match &address {
        Address::Ssh(login) => login.user.iter().chain([&login.host]).collect(),
        Address::Container { image, .. } | Address::Apptainer { image, .. } | Address::Cloud { image, .. } => {
            vec![image]
        }
        Address::Program(program) => vec![program],
    };
    assert!(words.iter().all(|word| !word.is_empty() && !word.starts_with('-')));
    assert_eq!(Address::parse(&address.to_string()), Ok(Some(address)));
}
