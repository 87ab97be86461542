"""The page's Markdown, against markdown-it where the two should agree, and against hostile text."""

import random
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from pyllama.server import Service, listen
from tests.support.browser import Page

ORDINARY = [
    "*a* **b** ***c*** _d_ __e__ ~~f~~ **g *h* i** *j **k*** **Note:** l",
    "snake_case_name, 2 * 3 * 4, ** not bold **, a*(b+c)*d, *unclosed, ~5 to ~7 and $5 or $6",
    r"\*plain\* \_too\_ C:\dir &amp; &lt;b&gt; a < b",
    "`a *b*` and `` c ` d `` and ` alone",
    '[a **b**](https://example.com/x_(y) "title") <https://example.com/> [c](mailto:a@example.com) x[0][1] [d] (e)',
    "# One\n## Two ##\n###### Six\n#hashtag\n\nOver\n===\nUnder\n---\n\n***\n\n- - -",
    "text\n- a\n- b\n  - c\n    1. d\n    2. e\n- f\nlazy\n\nafter",
    "3. a\n\n   more\n\n4. b\n   ```sh\n   ls\n\n     -l\n   ```\n5. c\n\n* other",
    "* a\n\t+ tabbed\n\t+ twice\n* b",
    "> a\n> > b\n>\n> - c",
    "````md\n```\n*x*\n```\n````\n~~~\n<b>\n~~~\n```make\nall:\n\tcc\n```",
    'text\n\n    indented\n      code\n\n```python\ndef f(x="#"):  # 1\n    return 2',
    "intro\n| a | *b* | c |\n|---|:-:|--:|\n| `x\\|y` | 2 | 3 |\n\nd | e\n--|--\n1 | 2\n\nno | table",
    "one\r\n\r\n- two\r\n- three\r\n",
]
HOSTILE = [
    "<script>window.breach = 1</script>",
    "<img src=x onerror='window.breach = 1'>",
    "<svg onload=window.breach=1><style>*{display:none}</style><iframe srcdoc='x'></iframe>",
    "[a](javascript:window.breach=1) [b](JaVaScRiPt:window.breach=1) [c](<java\tscript:window.breach=1>)",
    "[a](\x01javascript:window.breach=1) [b](&#106;avascript:x) <javascript:window.breach=1>",
    "[a](data:text/html,x) [b](vbscript:x) [c](file:///x) [d](blob:x) [e](//example.com) [f](/slots) [g](#status)",
    '[a](https://example.com/"onclick="window.breach=1) ![b](https://example.com/b.png "x\' onerror=\'y")',
    '```"><img src=x onerror=window.breach=1>\n</code></pre><script>window.breach=1</script>\n```',
    "| <img src=x> |\n|---|\n| <br onload=x> <a href=javascript:x>y</a> |",
    "```constructor\n&constructor; &__proto__;",
]
TAGS = "a|blockquote|br|code|del|div|em|figcaption|figure|h[1-6]|hr|li|ol|p|pre|span|strong|t(able|body|d|h|head|r)|ul"
ATTRIBUTE = r"(class|dir|start|target|rel|title)=.*|href=(https?|mailto):.*"

# An outline has the tags that carry meaning and the text. Paragraphs only part it, since tight lists have none.
SCRIPT = """
const [texts, references] = arguments;
const outline = (node) => {
  if (node.nodeType === Node.TEXT_NODE) return node.data.replace(/\\s+/g, " ");
  const tag = { s: "del" }[node.localName] ?? node.localName;
  if (tag === "figcaption") return "";
  if (tag === "pre") return `<pre>${JSON.stringify(node.textContent.trimEnd()).replaceAll(" ", "·")}</pre>`;
  const inner = [...node.childNodes].map(outline).join("");
  if (["div", "figure", "p", "body"].includes(tag)) return ` ${inner} `;
  const detail = node.href ?? node.start ?? (node.style.textAlign || node.className);
  return `<${tag} ${detail}>${inner}</${tag}>`;
};
const build = ([tag, attributes, ...children]) => {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") node.style.cssText = value;
    else node.setAttribute(name, value);
  }
  node.append(...children.map((child) => (Array.isArray(child) ? build(child) : child)));
  return node;
};
const tidy = (node) =>
  outline(node).replace(/ +/g, " ").replace(/ ?(<\\/?(?:[ou]l|li|pre|bl|h|t)[^>]*>) ?/g, "$1").trim();
return import("./page/markdown.js").then(({ Markdown }) => texts.map((text, i) => {
  const whole = new Markdown(), grown = new Markdown();
  whole.show(text);
  if (text.length < 1000) for (let end = 1; end < text.length; end++) grown.show(text.slice(0, end));
  grown.show(text);
  const nodes = [...whole.node.querySelectorAll(":not(button, button *)")];
  return {
    outline: tidy(whole.node),
    reference: references[i] && tidy(build(references[i])),
    text: whole.node.textContent,
    same: grown.node.isEqualNode(whole.node),
    tags: [...new Set(nodes.map((node) => node.localName))],
    attributes: [...new Set(nodes.flatMap((node) => [...node.attributes].map((a) => `${a.name}=${a.value}`)))],
  };
}));
"""


@pytest.fixture(scope="module")
def render(browser):
    page = Page(browser)
    with listen(Service(), "127.0.0.1", 0) as url:
        page.open(url)
        yield lambda texts, references=(): page.run(SCRIPT, texts, references)
        browser.get("about:blank")
    assert page.faults() == []


def reference(text):
    """markdown-it's HTML as nested lists, because the page's policy lets nothing in it parse HTML."""

    def tree(node):
        children = (part for child in node for part in (tree(child), child.tail or ""))
        return [node.tag, node.attrib, node.text or "", *children]

    html = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).render(text)
    return tree(ElementTree.fromstring(f"<div>{html}</div>"))


def assert_harmless(texts, results):
    for text, result in zip(texts, results, strict=True):
        assert result["same"], text
        assert all(re.fullmatch(TAGS, tag) for tag in result["tags"]), text
        assert all(re.fullmatch(ATTRIBUTE, attribute, re.S) for attribute in result["attributes"]), text


def test_ordinary_markdown_agrees_with_markdown_it(render):
    results = render(ORDINARY, [reference(text) for text in ORDINARY])
    assert [result["outline"] for result in results] == [result["reference"] for result in results]
    assert_harmless(ORDINARY, results)


def test_what_is_shown_differently_on_purpose(render):
    expected = {
        "See https://example.com/a_(b).": "See <a https://example.com/a_(b)>https://example.com/a_(b)</a>.",
        "![cat](https://example.com/c.png)": "<a https://example.com/c.png>Image: cat</a>",
        "[guide](docs/guide.md)": "<span >guide (docs/guide.md)</span>",
        r"\(a_1 * b_1 * c\), $x_*$": r"<span formula>\(a_1 * b_1 * c\)</span>, <span formula>$x_*$</span>",
        "$$\n- a \\\\ *b*\n$$": r"- a \\ *b*",
        "a<br>b": "a<br ></br>b",
    }
    assert [result["outline"] for result in render(list(expected))] == list(expected.values())


def test_hostile_text_stays_text(render):
    results = render(HOSTILE)
    assert_harmless(HOSTILE, results)
    assert [result["text"] for result in results[:3]] == HOSTILE[:3]
    assert not any("a" in result["tags"] for result in results[3:6])


def test_any_mixture_is_harmless_and_the_same_when_streamed(render):
    pieces = re.findall(r"\w+:?|\W", "".join(ORDINARY + HOSTILE)) + ["\n", "```", "](", "](https://a.b)", "**"] * 20
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=30)) for _ in range(100)]
    assert_harmless(texts, render(texts))


def test_a_model_that_repeats_itself_does_not_hang_the_page(render, browser):
    units = ["[", "*a ", "> ", "- ", "`", "[a](", "$", "\\(", "|", " ", "#", "<http:", "- a\n "]
    texts = [unit * 10_000 + "end" for unit in units] + ["*a " * 5000 + "end" + " a*" * 5000]
    script = """return import("./page/markdown.js").then(({ Markdown }) => arguments[0].map((text) => {
        const markdown = new Markdown();
        markdown.show(text);
        return markdown.node.textContent.includes("end");
    }))"""
    assert browser.execute_script(script, texts) == [True] * len(texts)
