//! From a page's bytes to its main content as Markdown.

use std::sync::LazyLock;

use dom_smoothie::{Config, Readability, TextMode};
use encoding_rs::{Encoding, UTF_8};
use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

use crate::util::shorten;

const MAX_TITLE_BYTES: usize = 1000;
/// HTML has its encoding declared within this many bytes.
const DECLARATION_BYTES: usize = 1024;

static LINK_TARGET: LazyLock<regex::Regex> =
    LazyLock::new(|| regex::Regex::new(r"\]\(https?://[^)\s]*").expect("it is valid"));
static CHARSET: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?i-u)(?:^|<meta\s)[^<>]*?charset\s*=\s*["']?([\w-]+)"#).expect("it is valid"));

#[derive(Serialize, Deserialize)]
pub struct Source {
    pub url: String,
    pub html: String,
    pub char_limit: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Page {
    pub title: String,
    pub content: String,
}

/// In the encoding that it declares, or else UTF-8.
pub fn decode(body: &[u8], content_type: &str, is_html: bool) -> String {
    let declared = |text| Encoding::for_label(&CHARSET.captures(text)?[1]);
    let in_page =
        || declared(&body[..body.len().min(DECLARATION_BYTES)]).filter(|_| is_html).map(Encoding::output_encoding);
    declared(content_type.as_bytes()).or_else(in_page).unwrap_or(UTF_8).decode(body).0.into_owned()
}

impl Page {
    /// A page in which no article is found has no content.
    pub fn of(Source { url, html, char_limit }: Source) -> Page {
        let config = Config { text_mode: TextMode::Markdown, ..Config::default() };
        let Ok(mut page) = Readability::new(html, Some(&url), Some(config)) else { return Page::default() };
        let title = page.get_article_title().to_string();
        super::markup::simplify(&page.doc);
        let (title, content) = match page.parse() {
            Ok(article) => (article.title, article.text_content),
            Err(_) => (title, Default::default()),
        };
        // A script takes an address as it stands.
        let content =
            LINK_TARGET.replace_all(content.trim(), |target: &regex::Captures| target[0].replace("&amp;", "&"));
        Page { title: shorten(&title, MAX_TITLE_BYTES), content: shortened(content.into(), char_limit) }
    }
}

pub(super) fn shortened(text: String, limit: usize) -> String {
    let Some(omitted) = text.chars().count().checked_sub(limit).filter(|omitted| *omitted > 0) else { return text };
    let head = limit - limit / 4;
    let [start, end] =
        [head, head + omitted].map(|place| text.char_indices().nth(place).map_or(text.len(), |(at, _)| at));
    format!("{}\n[… {omitted} characters left out …]\n{}", &text[..start], &text[end..])
}
