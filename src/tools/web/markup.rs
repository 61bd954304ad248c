//! Rewrites the parts of a page that would lose their meaning on the way to Markdown, or be taken for clutter.

use dom_query::{Document, NodeRef};

/// A table with wider or higher cells than this is a layout.
const MAX_SPAN: usize = 64;
/// A heading's wrapper holds no more text besides it, such as a link to edit.
const DECORATION_CHARACTERS: usize = 20;

pub fn simplify(page: &Document) {
    let each = |selector, change: &dyn Fn(&NodeRef)| page.select(selector).nodes().iter().for_each(change);
    // Ids are often made from headings, and readability drops whatever is named like "comments" or "headers".
    each("section, .section, h1, h2, h3, h4, h5, h6, dl, dt", &|part| part.remove_attr("id"));
    each("div > :is(h2, h3, h4):first-child", &unwrap_heading);
    each(":is(article, main, [role=main]) aside:not(:has(nav))", &|aside| {
        aside.rename("blockquote");
        aside.remove_all_attrs();
    });
    each("pre", &flatten_code);
    each("table:has([colspan], [rowspan])", &fill_spans);
    each("dt, dd, summary, figcaption", &|block| block.rename("div"));
    each("sup:not(:has(a))", &|raised| raised.set_text(format!("^{}", raised.text())));
    each("del, s, strike", &|struck| struck.set_text(format!("(struck out: {}) ", struck.text())));
}

fn unwrap_heading(heading: &NodeRef) {
    let is_bare = |wrapper: &NodeRef| wrapper.text().trim().len() <= heading.text().len() + DECORATION_CHARACTERS;
    let wrapper = heading.parent().filter(|wrapper| wrapper.element_children().len() <= 2 && is_bare(wrapper));
    wrapper
        .filter(|wrapper| wrapper.element_children().iter().skip(1).all(|other| other.is("span, a")))
        .inspect(|wrapper| wrapper.replace_with(heading));
}

/// Highlighters end a line with `<br>`, or wrap each in a block.
fn flatten_code(block: &NodeRef) {
    let mut text = String::new();
    for part in block.descendants_it() {
        if part.is_text() {
            text += &part.text();
        } else if part.has_name("br") || part.has_name("div") && !text.is_empty() && !text.ends_with('\n') {
            text += "\n";
        }
    }
    let classes: Vec<_> = block.first_element_child().iter().chain([block]).filter_map(NodeRef::class).collect();
    let language =
        classes.iter().flat_map(|names| names.split_whitespace()).find_map(|name| name.strip_prefix("language-"));
    block.remove_all_attrs();
    language.inspect(|language| block.set_attr("data-lang", language));
    block.set_text(text);
}

/// Markdown has no cell that spans, so each place gets a copy.
fn fill_spans(table: &NodeRef) {
    // For each column, the text that comes down from above, and for how many more rows.
    let mut above: Vec<(String, usize)> = Vec::new();
    for row in table.element_children().iter().flat_map(NodeRef::element_children).filter(|row| row.has_name("tr")) {
        let (mut cells, mut column) = (row.element_children().into_iter(), 0);
        let add = |name: &str, text: &str| {
            let cell = row.tree.new_element(name);
            cell.set_text(text);
            row.append_child(&cell);
        };
        loop {
            if let Some((text, rows @ 1..)) = above.get_mut(column) {
                add("td", text);
                (*rows, column) = (*rows - 1, column + 1);
                continue;
            }
            let Some(cell) = cells.next() else { break };
            let span = |name| cell.attr(name).and_then(|span| span.parse().ok()).unwrap_or(1).clamp(1, MAX_SPAN);
            let (columns, rows, text) = (span("colspan"), span("rowspan"), cell.text().to_string());
            cell.remove_attrs(&["colspan", "rowspan"]);
            row.append_child(&cell);
            (1..columns).for_each(|_| add(if cell.has_name("th") { "th" } else { "td" }, &text));
            above.resize(above.len().max(column + columns), Default::default());
            above[column..column + columns].fill((text, rows - 1));
            column += columns;
        }
    }
}
