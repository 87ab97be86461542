"""The page's Markdown, against markdown-it where the two should agree, and against hostile text."""

import random
import re
from contextlib import ExitStack
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from pyllama.server import Service
from tests.support.page import serve_at_new_address

ORDINARY = [
    "*a* **b** ***c*** _d_ __e e__ ~~f~~ **g *h* i** *j **k*** **Note:** l",
    "snake_case_name, 2 * 3 * 4, ** not bold **, *unclosed, ~5 to ~7 and $5 or $6",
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
AS_WRITTEN = [
    "** not bold **, a*(b+c)*d",
    "2*3*4 and a*b*c, 2**3**4, x**2 + y**2, (a+b)*(c+d)*(e+f), x[0]*y[1]*2",
    "f(*args, **kwargs) with 2*3, {**a,**b}, char **argv, *p",
    "*.py,*.js in src/**/*.py or **/*.c, /* a */ /**/ a.*b.* and t.*, u.*, '*' or '*'",
    "__init__ and __main__, obj.__dict__, __init__.py",
    r"C:\Users\me\.config C:\_a\_b\*.txt \\host\share\#1 .\_build src\__init__.py %HOME%\.x",
    r"\d+\.\d+ or \w\*, a\.b, 5\% \\ use \( and \) to group",
    "handlers[name](event) and [guide](docs/guide.md)",
    "$5-$6, $5, then US$, $10k (in US$) or $HOME/$USER, ${A}/${B}, $(a)$(b)",
]
FORMULAS = [
    r"\[ E = mc^2 \]",
    "$2*x*y$",
    r"\(a_1 * b_1 * c\)",
    "$ x^2 $",
    r"$$\|x\|_*$$",
    "$$\n- a \\\\ *b*\n===\n$$",
    "\\[ a\n+ b \\]",
    "\\begin{align*}\na &= b \\\\\n- c\n\\end{align*}",
]
FENCES = [  # the text, its code, and its paragraphs
    ("1. Run:\n   ```py\ndef f():\n    pass\n\n- x\n   ```\n2. Go", ["def f():\n    pass\n\n- x"], ["Run:", "Go"]),
    ("- a\n  - b\n    ```\nif x:\n\ty\n```\nafter", ["if x:\n\ty"], ["a", "b", "after"]),
    ("1. ```sh\n   ls\n     -l\n   ```", ["ls\n  -l"], []),
    ("```markdown\n# A\n```sh\nls\n```\nB\n```\nafter", ["# A\n```sh\nls\n```\nB"], ["after"]),
    ("```md\nRun:\n```\nls\n```\nB\n```\nafter", ["Run:\n```\nls\n```\nB"], ["after"]),
    ('```py\ns = """\n```json\n{}\n```"""\n```\nafter', ['s = """\n```json\n{}\n```"""'], ["after"]),
    ("Here it is: ```python\nx = 2*3\n```\nafter", ["x = 2*3"], ["Here it is:", "after"]),
    ("- Try ```c\n  f();```\n- then:```\ng()\n``` and so on", ["f();", "g()"], ["Try", "then:", "and so on"]),
    ("```a\n1\n```\nbetween\n```b\n2\n```", ["1", "2"], ["between"]),
    ("A fence is ~~~, or as in ```py\nand more", [], ["A fence is ~~~, or as in ```py\nand more"]),
    ("> ```py\n> a\n>   b\n> ```\n\0" + "0", ["a\n  b"], ["\ufffd0"]),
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
TAGS = "a|blockquote|br|code(-block)?|del|div|em|fig(caption|ure)|h[1-6]|hr|li|ol|p|pre|span|strong|ul|tex-formula"
TAGS += "|t(able|body|d|h|head|r)"
ATTRIBUTE = r"(class|dir|start|target|rel|title|value)=.*|href=(https?|mailto):.*"

# An outline has the tags that carry meaning and the text. Paragraphs only part it, since tight lists have none.
SCRIPT = """
const [texts, references] = arguments;
const outline = (node) => {
  if (node.nodeType === Node.TEXT_NODE) return node.data.replace(/\\s+/g, " ");
  const tag = { s: "del" }[node.localName] ?? node.localName;
  if (tag === "figcaption") return "";
  if (tag === "pre") return `<pre>${JSON.stringify(node.textContent.trimEnd()).replaceAll(" ", "·")}</pre>`;
  const inner = [...node.childNodes].map(outline).join("");
  if (["div", "code-block", "figure", "p", "body"].includes(tag)) return ` ${inner} `;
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
    code: [...whole.node.querySelectorAll("pre")].map((node) => node.textContent),
    cells: [...whole.node.querySelectorAll("td")].map((node) => node.textContent),
    formulas: [...whole.node.querySelectorAll("tex-formula")].map((node) => node.textContent),
    prose: [...whole.node.querySelectorAll("p")].map((node) => node.textContent),
    tags: [...new Set(nodes.map((node) => node.localName))],
    attributes: [...new Set(nodes.flatMap((node) => [...node.attributes].map((a) => `${a.name}=${a.value}`)))],
  };
}));
"""


@pytest.fixture(scope="module")
def url():
    with ExitStack() as stack:
        yield serve_at_new_address(stack, Service())


@pytest.fixture
def render(browser, url):
    """The page stays open from one test to the next."""
    if browser.current_url != f"{url}/":
        browser.get(url)
        browser.execute_script("window.setTimeout = () => 0")  # or it would ask for a model until the session ends
    yield lambda texts, references=(): browser.execute_script(SCRIPT, texts, references)
    assert browser.faults() == []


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
        "**Note:**text, **N**ASA": "<strong >Note:</strong>text, <strong >N</strong>ASA",
        "**a**/**b** 是**重点**的": "<strong >a</strong>/<strong >b</strong> 是<strong >重点</strong>的",
        r"**C:\Users\me** 1\. \[1\] \$5": r"<strong >C:\Users\me</strong> 1\. [1] $5",
        "a<br>b": "a<br ></br>b",
    }
    assert [result["outline"] for result in render(list(expected))] == list(expected.values())


def test_no_character_vanishes(render):
    assert [result["outline"] for result in render(AS_WRITTEN)] == AS_WRITTEN


def test_formulas_are_found_whole(render):
    texts = [around.format(formula) for formula in FORMULAS for around in ("{}", "So {}, *and* on", "- a\n  {}\n- b")]
    results = render(texts)
    found = [[re.sub(r"\n *", "\n", formula) for formula in result["formulas"]] for result in results]
    assert found == [[formula] for formula in FORMULAS for _ in range(3)]
    assert_harmless(texts, results)


def test_a_pipe_in_code_or_in_a_formula_parts_no_cells(render):
    rows = {
        "| `a | b` | `c || d` |": ["a | b", "c || d"],
        r"| $|x|$ | $\|y\|$ |": ["$|x|$", r"$\|y\|$"],
        "| a ` b | c ` d |": ["a ` b", "c ` d"],
        "| $a | b$ |": ["$a", "b$"],
        "|| b |": ["", "b"],
    }
    assert [result["cells"] for result in render([f"| `x|y` | z |\n|-|-|\n{row}" for row in rows])] == [*rows.values()]


def test_fences_as_models_write_them(render):
    results = render([text for text, *_ in FENCES])
    assert [(result["code"], result["prose"]) for result in results] == [(code, prose) for _, code, prose in FENCES]
    assert_harmless(FENCES, results)


def test_hostile_text_stays_text(render):
    results = render(HOSTILE)
    assert_harmless(HOSTILE, results)
    assert [result["text"] for result in results[:3]] == HOSTILE[:3]
    assert not any("a" in result["tags"] for result in results[3:6])


def test_any_mixture_is_harmless_and_the_same_when_streamed(render):
    pieces = (
        re.findall(r"\w+:?|\W", "".join(ORDINARY + HOSTILE + FORMULAS))
        + ["\n", "```", "](", "](https://a.b)", "**"] * 20
    )
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=30)) for _ in range(100)]
    assert_harmless(texts, render(texts))


def test_a_model_that_repeats_itself_does_not_hang_the_page(render, browser):
    units = ["[", "*a ", "> ", "- ", "`", "[a](", "$", "\\(", "|", " ", "#", "<http:", "- a\n "]
    units += ["\\", "\\[", "$$ a\n", "a ```b\n", "```a\n", "_"]
    texts = [unit * 10_000 + "end" for unit in units] + ["*a " * 5000 + "end" + " a*" * 5000]
    script = """return import("./page/markdown.js").then(({ Markdown }) => arguments[0].map((text) => {
        const markdown = new Markdown();
        markdown.show(text);
        return markdown.node.textContent.includes("end");
    }))"""
    assert browser.execute_script(script, texts) == [True] * len(texts)
