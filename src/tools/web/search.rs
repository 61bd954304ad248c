//! `web_search`, through the provider that the host has set up. A script chooses only the query.

use reqwest::header::{ACCEPT, CONTENT_TYPE};
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::{Result, body_of, client, explain};
use crate::sandbox::{Profile, SearchProvider};
use crate::util::shorten;

/// The variable that sets each provider up, and its usual address.
const PROVIDERS: [(SearchProvider, &str, &str); 3] = [
    (SearchProvider::Searxng, "SEARXNG_URL", ""),
    (SearchProvider::Brave, "BRAVE_SEARCH_API_KEY", "https://api.search.brave.com"),
    (SearchProvider::Tavily, "TAVILY_API_KEY", "https://api.tavily.com"),
];
/// Brave and Tavily refuse to give more.
const MAX_RESULTS: usize = 20;

#[derive(Deserialize)]
pub struct Arguments {
    query: String,
    limit: Option<usize>,
}

pub async fn web_search(profile: &Profile, Arguments { query, limit }: Arguments) -> Result<Value> {
    let (provider, base, key) = chosen(profile)?;
    // The host's proxy would take it for its own loopback.
    let is_local = Url::parse(&base)
        .is_ok_and(|url| ["localhost", "127.0.0.1", "[::1]"].contains(&url.host_str().unwrap_or_default()));
    let client = if is_local { client().no_proxy() } else { client() };
    let (limit, client) = (limit.unwrap_or(5), client.build().map_err(explain)?);
    let count = limit.min(MAX_RESULTS);
    let url = |path, query: &[(&str, &str)]| {
        let mut url = Url::parse(&format!("{}{path}", base.trim_end_matches('/')))
            .map_err(|_| "the search provider's address is not valid")?;
        query.iter().for_each(|(name, value)| _ = url.query_pairs_mut().append_pair(name, value));
        Result::Ok(url)
    };
    let (request, list, snippet) = match provider {
        SearchProvider::Brave => {
            let url = url(
                "/res/v1/web/search",
                &[("q", &query), ("count", &count.to_string()), ("text_decorations", "false")],
            )?;
            (client.get(url).header("X-Subscription-Token", &key), "/web/results", "description")
        }
        SearchProvider::Tavily => {
            let request = client.post(url("/search", &[])?).bearer_auth(&key).header(CONTENT_TYPE, "application/json");
            (request.body(json!({"query": query, "max_results": count}).to_string()), "/results", "content")
        }
        _ => (client.get(url("/search", &[("q", &query), ("format", "json")])?), "/results", "content"),
    };
    let answer = async {
        let body = body_of(request.header(ACCEPT, "application/json").send().await.map_err(explain)?).await?;
        serde_json::from_slice::<Value>(&body.bytes)
            .ok()
            .filter(Value::is_object)
            .ok_or_else(|| "its answer is not a JSON object".to_owned())
    };
    let failed = |problem: String| {
        let is_format_off = provider == SearchProvider::Searxng && problem.contains("403");
        let advice = if is_format_off { "; add json to search.formats in its settings" } else { "" };
        format!("the search provider {provider:?} failed: {problem}{advice}")
    };
    let answer = answer.await.map_err(failed)?;
    if answer["results"][0].is_null() && !answer["unresponsive_engines"][0].is_null() {
        return Err(failed(shorten(&format!("its engines did not answer: {}", answer["unresponsive_engines"]), 1000)));
    }
    let found = answer.pointer(list).and_then(Value::as_array).into_iter().flatten().take(limit).zip(1..).map(
        |(hit, position)| {
            let [title, url, description] = ["title", "url", snippet].map(|key| hit[key].as_str().unwrap_or_default());
            json!({"title": title, "url": url, "description": description, "position": position})
        },
    );
    Ok(json!({"success": true, "data": {"web": found.collect::<Vec<_>>()}}))
}

/// With its address and its key.
fn chosen(profile: &Profile) -> Result<(SearchProvider, String, String)> {
    let (wanted, named) = (profile.network.search, Some(&*profile.network.search_url).filter(|url| !url.is_empty()));
    let candidates = PROVIDERS.into_iter().filter(|(provider, ..)| [SearchProvider::Auto, *provider].contains(&wanted));
    let set_up = candidates.clone().find_map(|(provider, variable, usual)| {
        let value = std::env::var(variable).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        match provider {
            SearchProvider::Searxng => Some((provider, named.map(Into::into).or(value)?, String::new())),
            _ => Some((provider, named.unwrap_or(usual).into(), value?)),
        }
    });
    set_up.ok_or_else(|| {
        let variables: Vec<_> = candidates.map(|(_, variable, _)| variable).collect();
        format!("no search provider is set up; set {} where toolcell runs", variables.join(" or "))
    })
}
