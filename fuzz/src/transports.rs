//! Each transport must give the replies, and make the calls, that the broker does with no transport.
//! So they all agree, however the bytes are cut up.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use toolcell::rpc::lines::{Frame, HEAD_BYTES};
use toolcell::rpc::{Handler, Link};
use toolcell::runtime::native::listener::Listener;

use crate::calls::{messages, new_broker};

const MESSAGE_BYTES: usize = 512;
/// Far more than the server may hold, so keeping an overlong message fails the memory check.
const FLOOD_BYTES: usize = 4 << 20;
const MEMORY_BYTES: usize = 2 << 20;

fn check(data: &[u8], carry: impl AsyncFnOnce((Arc<Link>, &str), &[Vec<u8>], usize) -> Vec<u8>) {
    let [step, rest @ ..] = data else { return };
    let mut messages = messages(rest);
    if *step == b'F' {
        messages[0].resize(FLOOD_BYTES, b' ');
    }
    let (direct, direct_witness) = new_broker(1000);
    let frame = |message: &Vec<u8>| match message.len() > MESSAGE_BYTES {
        true => Frame::TooLong(message[..HEAD_BYTES].to_vec().into()),
        false => Frame::Line(message.clone().into()),
    };
    let mut expected: Vec<_> = messages.iter().map(|message| crate::block_on(direct.answer(frame(message)))).collect();

    let ((broker, witness), link) = (new_broker(1000), Link::new(MESSAGE_BYTES, 4));
    let seat = link.new_seat();
    seat.attach(broker);
    let step = if *step == b'F' { FLOOD_BYTES } else { usize::from(*step) + 1 };
    let carried = async {
        tokio::time::timeout(Duration::from_secs(20), carry((link, seat.token()), &messages, step))
            .await
            .expect("it stalled")
    };
    let replies = crate::within_memory(MEMORY_BYTES, || crate::block_on(carried));

    let mut replies: Vec<_> = replies.split_inclusive(|&byte| byte == b'\n').collect();
    replies.sort();
    expected.sort();
    assert_eq!(replies, expected);
    assert_eq!(witness.calls(), direct_witness.calls());
}

async fn over_stream(
    listener: Listener,
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    (link, token): (Arc<Link>, &str),
    messages: &[Vec<u8>],
    step: usize,
) -> Vec<u8> {
    let token = token.as_bytes().to_vec();
    let serving = tokio::spawn(listener.serve(link, 1));
    for line in [&token].into_iter().chain(messages) {
        for piece in line.chunks(step).chain([&b"\n"[..]]) {
            stream.write_all(piece).await.unwrap();
            tokio::task::yield_now().await;
        }
    }
    stream.shutdown().await.unwrap();
    let mut replies = Vec::new();
    stream.read_to_end(&mut replies).await.unwrap();
    serving.abort();
    replies
}

pub fn uds(data: &[u8]) {
    check(data, async |link, messages, step| {
        let folder = tempfile::tempdir().unwrap();
        let listener = std::os::unix::net::UnixListener::bind(folder.path().join("socket")).unwrap();
        let stream = tokio::net::UnixStream::connect(folder.path().join("socket")).await.unwrap();
        over_stream(Listener::unix(listener.into()).unwrap(), stream, link, messages, step).await
    });
}

pub fn tcp(data: &[u8]) {
    // One port for all inputs, or closed connections would use the others up.
    static LISTENER: std::sync::LazyLock<std::net::TcpListener> =
        std::sync::LazyLock::new(|| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    check(data, async |link, messages, step| {
        let stream = tokio::net::TcpStream::connect(LISTENER.local_addr().unwrap()).await.unwrap();
        stream.set_nodelay(true).unwrap();
        over_stream(Listener::tcp(LISTENER.try_clone().unwrap().into()).unwrap(), stream, link, messages, step).await
    });
}

pub fn file(data: &[u8]) {
    use std::io::Write;

    check(data, async |(link, token), messages, step| {
        let folder = tempfile::tempdir().unwrap();
        let path = |index: usize, kind: &str| folder.path().join(format!("{index}.{kind}"));
        let serving = tokio::spawn(toolcell::runtime::native::mailbox::serve(
            cap_std::fs::Dir::from_std_file(std::fs::File::open(&folder).unwrap()),
            link.clone(),
            step % 8 == 0,
        ));
        for (index, message) in messages.iter().enumerate() {
            let mut request = std::fs::File::create(path(index, "tmp")).unwrap();
            [token.as_bytes(), b"\n", message, b"\n"].iter().for_each(|part| request.write_all(part).unwrap());
            std::fs::rename(path(index, "tmp"), path(index, "req")).unwrap();
            // Without the token, the same message must reach nobody.
            std::fs::write(folder.path().join(format!("-{index}.req")), &message[..message.len().min(MESSAGE_BYTES)])
                .unwrap();
        }
        let mut replies = Vec::new();
        for index in 0..messages.len() {
            while !path(index, "res").exists() {
                tokio::task::yield_now().await;
            }
            replies.extend(std::fs::read(path(index, "res")).unwrap());
        }
        serving.abort();
        replies
    });
}

pub fn relay(data: &[u8]) {
    check(data, async |(link, token), messages, step| {
        let (mut far, near) = tokio::io::duplex(step.max(16));
        let (requests, replies) = tokio::io::split(near);
        let serving = tokio::spawn(toolcell::rpc::relay::serve(requests, replies, link));
        let mut lines = Vec::new();
        for (number, message) in (0..).zip(messages) {
            let size = token.len() + message.len() + 2;
            let part =
                if message.len() > MESSAGE_BYTES { &[&message[..HEAD_BYTES]][..] } else { &[&message[..], b"\n"] };
            far.write_u32_le(number).await.unwrap();
            far.write_u64_le(size as u64).await.unwrap();
            far.write_all(&[token.as_bytes(), b"\n", &part.concat()].concat()).await.unwrap();
            assert_eq!(far.read_u32_le().await.unwrap(), number);
            let length = far.read_u32_le().await.unwrap();
            (&mut far).take(length.into()).read_to_end(&mut lines).await.unwrap();
        }
        serving.abort();
        lines
    });
}
