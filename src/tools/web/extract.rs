//! `web_extract`: fetches pages, with each step of the way checked by the gate.

use futures_util::StreamExt;
use reqwest::header::{ACCEPT, CONTENT_TYPE, LOCATION};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use url::Url;

use super::page::{Page, Source, decode, shortened};
use super::{Body, MAX_BODY_BYTES, PATIENCE, Result, body_of, client, explain, too_slow};
use crate::network::Gate;
use crate::worker::Workers;

const BOM: &[u8] = "\u{feff}".as_bytes();
const MAX_REDIRECTS: usize = 10;
const PAGES_AT_ONCE: usize = 8;

static READERS: Workers = Workers::new("page");
static READING: Semaphore = Semaphore::const_new(4);

#[derive(Deserialize)]
pub struct Arguments {
    urls: Vec<String>,
    char_limit: Option<usize>,
}

pub async fn web_extract(gate: &Gate, Arguments { urls, char_limit }: Arguments) -> Result<Value> {
    let char_limit = char_limit.unwrap_or(usize::MAX).min(MAX_BODY_BYTES);
    let mut pages = futures_util::stream::iter(urls)
        .map(|url| async { (extract(gate, &url, char_limit).await, url) })
        .buffered(PAGES_AT_ONCE);
    let (mut results, mut room) = (Vec::new(), gate.policy.profile.limits.message_bytes());
    while let Some((page, url)) = pages.next().await {
        results.push(match page {
            Ok(Page { title, content }) => {
                room = room.checked_sub(content.len()).ok_or("the pages are larger than message_mb; set char_limit")?;
                json!({"url": url, "title": title, "content": content, "error": null})
            }
            Err(error) => json!({"url": url, "title": "", "content": "", "error": error}),
        });
    }
    Ok(json!({"results": results}))
}

async fn extract(gate: &Gate, address: &str, char_limit: usize) -> Result<Page> {
    let url = Url::parse(address).map_err(|error| format!("it is not a whole http:// or https:// address: {error}"))?;
    let (url, content_type, body) =
        tokio::time::timeout(PATIENCE, fetch(gate, url)).await.map_err(|_| too_slow())??;
    let (kind, body) = (content_type.split(';').next().unwrap_or_default().trim(), &body.bytes);
    if kind.contains("html")
        || kind.is_empty() && body.strip_prefix(BOM).unwrap_or(body).trim_ascii_start().starts_with(b"<")
    {
        let _turn = READING.acquire().await;
        let source = Source { url: url.into(), html: decode(body, &content_type, true), char_limit };
        return match READERS.ask::<Page>(&source).await.map_err(|error| format!("could not read it: {error}"))? {
            Some(page) if page.content.is_empty() => Err("it has no text, unless a browser runs it".into()),
            page => page.ok_or_else(|| "it is too deeply nested or too complex to read".into()),
        };
    } else if !kind.starts_with("text/") && !str::from_utf8(body).is_ok_and(|text| !text.contains('\0')) {
        return Err(format!("it is {:?}, which is neither a page nor text", crate::util::shorten(kind, 100)));
    }
    Ok(Page { title: String::new(), content: shortened(decode(body, &content_type, false), char_limit) })
}

/// Returns where it ended up, and the type and the body there.
async fn fetch(gate: &Gate, mut url: Url) -> Result<(Url, String, Body)> {
    for _ in 0..=MAX_REDIRECTS {
        let target = url.host().zip(url.port_or_known_default()).filter(|_| ["http", "https"].contains(&url.scheme()));
        let (host, port) = target.ok_or("it is not an http:// or https:// address")?;
        let addresses = gate.open(Some("web_extract"), &host.to_owned(), port).await.map_err(|why| why.to_string())?;
        let client = client().no_proxy().resolve_to_addrs(&host.to_string(), &addresses).build().map_err(explain)?;
        let response = client
            .get(url.clone())
            .header(ACCEPT, "text/html, text/*;q=0.9, */*;q=0.5")
            .send()
            .await
            .map_err(explain)?;
        let header = |name| Some(String::from_utf8_lossy(response.headers().get(name)?.as_bytes()).into_owned());
        let Some(location) = header(LOCATION).filter(|_| response.status().is_redirection()) else {
            let content_type = header(CONTENT_TYPE).unwrap_or_default().to_ascii_lowercase();
            return Ok((url, content_type, body_of(response).await?));
        };
        url = url.join(&location).map_err(|error| format!("it redirects to no address: {error}"))?;
    }
    Err(format!("it redirects more than {MAX_REDIRECTS} times"))
}
