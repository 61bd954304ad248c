//! `web_extract`: fetches pages, with each step of the way checked by the gate.

use futures_util::StreamExt;
use reqwest::header::{ACCEPT, CONTENT_TYPE, LOCATION};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use url::Url;

use super::page::{Page, Source, decode};
use super::{PATIENCE, Result, body_of, client, explain, too_slow};
use crate::network::Gate;
use crate::worker::Workers;

const MAX_REDIRECTS: usize = 10;
const PAGES_AT_ONCE: usize = 8;

static READERS: Workers = Workers::new("page");
/// For the whole server, since each page in progress takes memory there.
static FETCHING: Semaphore = Semaphore::const_new(64);
static READING: Semaphore = Semaphore::const_new(4);

#[derive(Deserialize)]
pub struct Arguments {
    urls: Vec<String>,
    char_limit: Option<usize>,
}

pub async fn web_extract(gate: &Gate, Arguments { urls, char_limit }: Arguments) -> Result<Value> {
    let mut pages =
        futures_util::stream::iter(urls).map(|url| async { (extract(gate, &url).await, url) }).buffered(PAGES_AT_ONCE);
    let (mut results, mut room) = (Vec::new(), gate.policy.profile.limits.message_bytes());
    while let Some((page, url)) = pages.next().await {
        results.push(match page {
            Ok(Page { title, content }) => {
                let content = shortened(content, char_limit.unwrap_or(usize::MAX));
                room = room.checked_sub(content.len()).ok_or("the pages are larger than message_mb; set char_limit")?;
                json!({"url": url, "title": title, "content": content, "error": null})
            }
            Err(error) => json!({"url": url, "title": "", "content": "", "error": error}),
        });
    }
    Ok(json!({"results": results}))
}

async fn extract(gate: &Gate, address: &str) -> Result<Page> {
    let url = Url::parse(address).map_err(|error| format!("it is not a whole http:// or https:// address: {error}"))?;
    let _place = FETCHING.acquire().await;
    let (url, content_type, body) =
        tokio::time::timeout(PATIENCE, fetch(gate, url)).await.map_err(|_| too_slow())??;
    match content_type.split(';').next().unwrap_or_default().trim() {
        "" | "text/html" | "application/xhtml+xml" => {
            let (source, _turn) =
                (Source { url: url.into(), html: decode(&body, &content_type, true) }, READING.acquire().await);
            let page = READERS.ask(&source).await.map_err(|error| format!("could not read it: {error}"))?;
            page.ok_or_else(|| "it is too deeply nested or too complex to read".into())
        }
        kind if kind.starts_with("text/")
            || ["json", "xml", "javascript", "yaml"].iter().any(|end| kind.ends_with(end)) =>
        {
            Ok(Page { title: String::new(), content: decode(&body, &content_type, false) })
        }
        kind => Err(format!("it is {}, which is neither a page nor text", crate::util::shorten(kind, 100))),
    }
}

/// Returns where it ended up, and the type and the body there.
async fn fetch(gate: &Gate, mut url: Url) -> Result<(Url, String, Vec<u8>)> {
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

fn shortened(text: String, limit: usize) -> String {
    let Some(omitted) = text.chars().count().checked_sub(limit).filter(|omitted| *omitted > 0) else { return text };
    let head = limit - limit / 4;
    let [start, end] =
        [head, head + omitted].map(|place| text.char_indices().nth(place).map_or(text.len(), |(at, _)| at));
    format!("{}\n[… {omitted} characters left out …]\n{}", &text[..start], &text[end..])
}
