"""`web_extract` and `web_search`, against servers on the loopback. The search providers are stand-ins."""

import gzip
import json
import re
import urllib.parse

import pytest
import trustme
from harness import Site, value_of
from toolcell import ToolError

PARAGRAPH = "<p>Crème brûlée needs cream, eggs and sugar, and a long and slow time in the oven to set.</p>"
ARTICLE = f"""<html><head><title>Dessert</title><script>var hidden = 1</script></head><body>
<nav><a href="/">Menu</a></nav><article><h2>How</h2>{PARAGRAPH * 8}<ul><li><a href="more">See more</a></li></ul>{PARAGRAPH}</article></body></html>"""
HITS = [
    {"title": f"T{n}", "url": f"https://{n}.invalid/", "content": f"d{n}", "description": f"d{n}"} for n in range(3)
]
QUERY = "é & q=1 #\r\nX: y"


def extract(machine, site, *paths, **arguments):
    with machine.sandbox(tools=["web_extract"], allow_host=site.host) as box:
        urls = [urllib.parse.urljoin(site.url, path) for path in paths]
        return box.call("web_extract", {"urls": urls, **arguments})["results"]


def test_a_page_becomes_markdown(machine):
    with Site({"/old": (301, {"Location": "/a/page"}, ""), "/a/page": ARTICLE}) as site:
        (page,) = extract(machine, site, "/old")
        (short,) = extract(machine, site, "/old", char_limit=100)
    assert (page["url"], page["title"], page["error"]) == (f"{site.url}/old", "Dessert", None)
    assert page["content"].startswith("## How\n\nCrème brûlée") and f"[See more]({site.url}/a/more)" in page["content"]
    assert "Menu" not in page["content"] and "hidden" not in page["content"]
    assert "characters left out" in short["content"] and short["content"].endswith(page["content"][-25:])


@pytest.mark.parametrize(
    ("html", "markdown"),
    [
        (
            "<section id='response-headers'><h2>Headers</h2><p>They are a dict.</p></section>",
            "## Headers\n\nThey are a dict",
        ),
        ("<div class='mw-heading'><h2>Past</h2><span><a href='/edit'>edit</a></span></div>", "## Past\n"),
        ("<aside class='warning'><p>Never do this</p></aside>", "> Never do this"),
        (
            "<pre><code class='language-js'><span class='comment'>// a</span><br>b &lt; c</code></pre>",
            "```js\n// a\nb < c\n```",
        ),
        ("<pre><div>npm install</div><div>npm test</div></pre>", "npm install\nnpm test"),
        ("<table><tr><th colspan=2>H<tr><td rowspan=2>2020<td>A<tr><td>B</table>", "| 2020 | A |\n| 2020 | B |"),
        ("<p>It is 10<sup>6</sup>, for <del>20</del><ins>10</ins></p>", "10^6, for (struck out: 20) 10"),
        ("<dl><dt>timeout</dt><dd>seconds</dd></dl>", "timeout\n\nseconds"),
        ("<p>See <a href='https://a.invalid/?a=1&amp;b=2'>this</a> for more on it</p>", "(https://a.invalid/?a=1&b=2)"),
    ],
)
def test_the_markdown_keeps_a_manuals_meaning(machine, html, markdown):
    with Site({"/": ARTICLE.replace("<ul>", f"{html}{PARAGRAPH}<ul>")}) as site:
        assert markdown in extract(machine, site, "/")[0]["content"].replace("\\", "")


def test_a_page_reads_the_same_however_it_is_sent(machine):
    pages = {
        "/plain": ARTICLE,
        "/saved": "\ufeff" + ARTICLE.replace("\n", "\r\n"),
        "/header": (200, {"Content-Type": "Text/HTML; charset=ISO-8859-1"}, ARTICLE.encode("latin-1")),
        "/meta": ARTICLE.replace("<head>", "<head><meta charset='windows-1252'>").encode("latin-1"),
        "/packed": (200, {"Content-Encoding": "gzip"}, gzip.compress(ARTICLE.encode())),
    }
    with Site(pages) as site:
        plain, *others = (page["content"] for page in extract(machine, site, *pages))
    assert others == [plain] * 4


def test_text_stays_as_it_is_and_a_short_page_is_not_lost(machine):
    with Site({"/data": (200, {"Content-Type": "application/json"}, '{"a": "<b>"}'), "/short": "<p>Open</p>"}) as site:
        assert [page["content"] for page in extract(machine, site, "/data", "/short")] == ['{"a": "<b>"}', "Open"]


def test_each_page_fails_alone_and_says_why(machine):
    pages = {
        "/loop": (302, {"Location": "/loop"}, ""),
        "/bomb": (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(50 << 20))),
        "/image": (200, {"Content-Type": "image/png"}, b"\x89PNG"),
        "/app": "<div id=root></div><script>start()</script>",
        "/file": (302, {"Location": "file:///etc/passwd"}, ""),
        "/fine": ARTICLE,
    }
    with Site(pages) as site:
        *failed, fine = extract(machine, site, "/missing", *pages)
    for page, why in zip(
        failed, ["404", "more than 10 times", "larger than 10 MiB", "image/png", "no text", "not an http"], strict=True
    ):
        assert why in page["error"]
    assert fine["error"] is None


def test_a_private_address_is_closed_also_behind_a_name_or_a_redirect(machine):
    with Site({"/": ARTICLE}) as other, Site({"/": (307, {"Location": other.url}, "")}) as site:
        for page in extract(machine, site, "/", other.url, f"http://localhost:{other.port}/"):
            assert re.search(f"refused .* --allow-host (127.0.0.1|ADDRESS):{other.port}", page["error"])
        assert other.visits == []
        assert extract(machine, other, "/")[0]["title"] == "Dessert"


def test_a_certificate_is_checked(machine):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(machine.outside / "ca.pem")
    with Site({"/": ARTICLE}, authority.issue_cert("127.0.0.1")) as site:
        assert "certificate" in extract(machine, site, "/")[0]["error"]
        machine.environment["SSL_CERT_FILE"] = str(machine.outside / "ca.pem")
        assert extract(machine, site, "/")[0]["title"] == "Dessert"


@pytest.mark.parametrize(
    ("provider", "variable", "path", "answer", "header"),
    [
        ("searxng", "UNUSED", "/search", {"results": HITS}, (None, None)),
        (
            "brave",
            "BRAVE_SEARCH_API_KEY",
            "/res/v1/web/search",
            {"web": {"results": HITS}},
            ("X-Subscription-Token", "k3y"),
        ),
        ("tavily", "TAVILY_API_KEY", "/search", {"results": HITS}, ("Authorization", "Bearer k3y")),
    ],
)
def test_a_search_goes_to_the_provider_and_the_key_stays_on_the_host(machine, provider, variable, path, answer, header):
    machine.environment[variable] = "k3y"
    with Site({path: json.dumps(answer)}) as site:
        profile = machine.profile(f"[network]\nsearch = '{provider}'\nsearch_url = '{site.url}/'")
        code = f"import os\nfrom hermes_tools import web_search\nweb_search({QUERY!r}, limit=2), str(os.environ)"
        found, variables = value_of(machine.execute(code, tools=["web_search"], profile=profile))
        site.pages[path] = (401, {}, "k3y is wrong")
        failure = machine.execute(code, tools=["web_search"], profile=profile).error
    hits = [
        {"title": f"T{n}", "url": f"https://{n}.invalid/", "description": f"d{n}", "position": n + 1} for n in range(2)
    ]
    assert found == {"success": True, "data": {"web": hits}}
    visit = site.visits[0]
    asked = (
        json.loads(visit.body)["query"] if visit.body else urllib.parse.parse_qs(visit.path.partition("?")[2])["q"][0]
    )
    assert (asked, dict(visit.headers.items()).get(str(header[0]).lower())) == (QUERY, header[1])
    assert "401" in failure and "k3y" not in variables + failure


def test_engines_that_did_not_answer_are_a_failure(machine):
    with Site({"/search": json.dumps({"results": [], "unresponsive_engines": [["a", "CAPTCHA"]]})}) as site:
        machine.environment["SEARXNG_URL"] = site.url
        with machine.sandbox(tools=["web_search"]) as box, pytest.raises(ToolError, match="CAPTCHA"):
            box.call("web_search", {"query": "a"})


def test_without_a_provider_the_error_names_the_variables(machine):
    with (
        machine.sandbox(tools=["web_search"]) as box,
        pytest.raises(ToolError, match="SEARXNG_URL or BRAVE_SEARCH_API_KEY"),
    ):
        box.call("web_search", {"query": "a"})
