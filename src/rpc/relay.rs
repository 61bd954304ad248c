//! The file transport, where the folder is on another machine. `runtime-stubs/far/_toolcell_mailbox.py` watches it.
//!
//! That removes a request before it sends it on, so none is served twice. A request comes as its number, its file's
//! size, and as much of it as is read. A reply goes as that number, a length and the line. A forged request gets no line.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::Link;
use super::flow::Reply;

/// How many forged requests may wait to be told of, before no more are read.
const UNSENT_REPLIES: usize = 64;

/// Until the requests end.
pub async fn serve(requests: impl AsyncRead + Unpin, replies: impl AsyncWrite + Unpin, link: Arc<Link>) {
    let (answered, unsent) = mpsc::channel(UNSENT_REPLIES);
    let _ = tokio::join!(read(BufReader::new(requests), link, answered), write(BufWriter::new(replies), unsent));
}

async fn read(
    mut requests: impl AsyncRead + Unpin,
    link: Arc<Link>,
    answered: mpsc::Sender<(u32, Option<Reply>)>,
) -> io::Result<()> {
    let mut calls = JoinSet::new();
    while let Ok(number) = requests.read_u32_le().await {
        let (length, is_whole) = link.part_to_read(requests.read_u64_le().await?);
        let (admission, mut content) = (link.admit(length).await, vec![0; length]);
        requests.read_exact(&mut content).await?;
        let Some((seat, message)) = link.open_request(content, is_whole) else {
            let _ = answered.send((number, None)).await;
            continue;
        };
        let (link, answered) = (link.clone(), answered.clone());
        calls.spawn(
            async move { drop(answered.send((number, Some(link.answer(&seat, message, admission).await))).await) },
        );
        while calls.try_join_next().is_some() {}
    }
    calls.join_all().await;
    Ok(())
}

async fn write(
    mut replies: impl AsyncWrite + Unpin,
    mut unsent: mpsc::Receiver<(u32, Option<Reply>)>,
) -> io::Result<()> {
    while let Some((number, reply)) = unsent.recv().await {
        let line = reply.as_ref().map_or(&[][..], |reply| &reply.line);
        replies.write_u32_le(number).await?;
        replies.write_u32_le(line.len() as u32).await?;
        replies.write_all(line).await?;
        if unsent.is_empty() {
            replies.flush().await?;
        }
    }
    Ok(())
}
