"""Conversations, driven in the browser against the real server and a scripted engine."""

from selenium.webdriver.common.keys import Keys

from pyllama.engine.request import Progress
from pyllama.text import ChatTemplate
from tests.support.scripted_engine import PATIENCE

THINKING = "{% for m in messages %}{{ m.content }}{% endfor %}{# </think> #}<think>"


def test_a_conversation_with_versions_outlasts_a_reload(chat, engine):
    engine.text = "**One**"
    chat.type("first", Keys.SHIFT, Keys.ENTER)
    chat.type("line", Keys.ENTER)
    chat.says("first\nline", "One")
    read = len(engine.next_ticket().request.prompt) - 1
    figures = f"tokens/s · prompt: 1 cached, {read} read at {2 * read:.1f} tokens/s"
    chat.wait(lambda: "".join(chat.texts(".figures")).endswith(figures))

    engine.text = "Two"
    chat.press("Regenerate")
    chat.says("first\nline", "Two")
    assert engine.next_words() == "user first line assistant"
    chat.send("more")
    chat.says("first\nline", "Two", "more", "Two")
    assert engine.next_words() == "user first line assistant Two user more assistant"

    engine.text = "Three"
    chat.press("Edit")
    chat.type(" please", Keys.ENTER)
    chat.says("first\nline", "Two", "more please", "Three")
    assert engine.next_words() == "user first line assistant Two user more please assistant"

    chat.has_focus("#draft")
    chat.type("unsent")
    chat.press("Edit")
    chat.type(", half")
    chat.press("New chat")
    chat.says()
    chat.press("first line")
    chat.shows("#chat textarea", "more please, half", "unsent")
    chat.reload()
    chat.shows("#chat textarea", "more please, half", "unsent")
    chat.press("Cancel")
    chat.says("first\nline", "Two", "more please", "Three")
    chat.press("Previous version")
    chat.says("first\nline", "Two", "more", "Two")
    chat.has_focus("[aria-label='Next version']")
    chat.press("Previous version")
    chat.says("first\nline", "One")
    chat.find(".bubble").click()
    chat.has_focus(":not(body)")


def test_progress_with_the_time_left(chat, engine):
    chat.shows("#model", "team/<b>tiny</b>")
    chat.run("window.now = Date.now(); window.Date.now = () => window.now")
    engine.text, engine.ending = "", None
    chat.send("long")
    ticket = engine.next_ticket()
    total = len(ticket.request.prompt)
    chat.shows(".waiting", f"Reading the prompt: 1 of {total} tokens · 1 cached · 1 s so far")
    ticket.send(Progress(total=5000, cached=1000, processed=2000, seconds=10))
    chat.shows(".waiting", "Reading the prompt: 2,000 of 5,000 tokens · 1,000 cached · 100 tokens/s · 30 s left")
    chat.run("window.now += 12000")
    chat.mentions(".waiting", "100 tokens/s · 18 s left")
    ticket.say("Done")
    ticket.end("eos")

    # A prompt that is read in one step reports nothing before its end.
    chat.send("next")
    engine.next_ticket().send(Progress(total=200 * (total - 1), cached=0, processed=0, seconds=0))
    chat.mentions(".waiting", "tokens · about 1 min 40 s left")


def test_a_stream_can_be_copied_from_stopped_and_continued(chat, engine):
    engine.text, engine.ending = "So far\n\n1. Run\n   ```py\nx = 1", None
    chat.type("code")
    chat.mouse().double_click(chat.button("Send")).perform()
    ticket = engine.next_ticket()
    chat.shows("pre .number", "1")

    # The reply grows, and moves the button, between the press and the release.
    more = "\nif x:\n    y = 2" + "\n# more" * 40
    chat.mouse().click_and_hold(chat.button("Copy code")).perform()
    ticket.say(more)
    chat.shows("pre .number", "1", "2")
    chat.mouse().release().perform()
    assert chat.clipboard() == "x = 1" + more

    chat.type("early", Keys.ENTER)
    chat.mentions("#hint", "A reply is still being written")
    assert not ticket.cancelled.is_set()
    chat.type(Keys.ESCAPE)
    assert ticket.cancelled.wait(PATIENCE)
    chat.ends("Stopped.", "Continue")
    chat.shows("#draft, #hint", "early")

    engine.text = "!"
    chat.press("Continue")
    assert engine.next_prompt().endswith("x = 1" + more)
    chat.shows("pre", f"x = 1{more}!")
    chat.press("Stop")
    chat.ends("Stopped.", "Continue")
    chat.has_focus("#draft")


def test_a_reload_in_mid_reply_keeps_all_of_it_and_is_no_error(chat, engine):
    engine.ending = None
    chat.send("one")
    ticket = engine.next_ticket()
    chat.run("IDBObjectStore.prototype.put = () => ({})")  # from here on, the page is gone before a write has ended
    ticket.say(" there")
    chat.says("one", "Hello there")
    chat.reload()
    assert ticket.cancelled.wait(PATIENCE)
    chat.says("one", "Hello there")
    chat.ends("Stopped.", "Continue")


def test_formulas_are_typeset_and_code_is_coloured_by_its_language(chat, engine):
    engine.text = "\n".join(
        [
            r"So \[ E = mc^2 \] and $2*x*y$, $\frac{a}{b}$, $x^$ or $\href{javascript:x}{y}\style{color:red}{z}$",
            "```haskell\nlet x = 1 -- a # b\n```\n```sh\nls -- a # b\n```\n```unheard\n1 # b\n```",
        ]
    )
    chat.send("show")
    script = "return [...document.querySelectorAll('math')].map(n => n.textContent)"
    chat.wait(lambda: chat.run(script) == ["E=mc2", "2*x*y", "ab", "yz"], lambda: str(chat.run(script)))
    chat.shows("tex-formula:not(:has(math))", "$x^$")
    above, below = (chat.find(f"mfrac > :{which}-child").rect for which in ("first", "last"))
    assert above["y"] + above["height"] <= below["y"]
    assert chat.run("return document.querySelector('math [href], math [style]')") is None
    chat.shows("pre .comment", "-- a # b", "# b")
    chat.shows("pre", "let x = 1 -- a # b", "ls -- a # b", "1 # b")
    loaded = chat.run("return performance.getEntriesByType('resource').map(entry => new URL(entry.name).origin)")
    assert set(loaded) == {chat.run("return location.origin")}


def test_reasoning_is_folded_and_html_is_text(chat, engine):
    html = "<img src=x onerror=window.breach=1>"
    engine.template = ChatTemplate({}, engine.tokenizer, THINKING)
    engine.text = f"Hmm {html}</think>So {html}"
    chat.send(html)
    chat.says(html, f"So {html}")
    chat.shows("#model", "team/<b>tiny</b>")
    assert chat.texts("details p") == []
    chat.find("summary").send_keys(Keys.ENTER)
    chat.shows("details p", f"Hmm {html}")
    assert chat.run("return [window.breach, document.querySelector('img[src=x]')]") == [None, None]


def test_a_phone_needs_no_sideways_scrolling_and_settings_has_a_way_out(chat, engine):
    engine.text = f"{'w' * 90}\n```\n{'x ' * 90}\n```\n{'|head' * 12}\n{'|-' * 12}\n\n" + "line\n\n" * 20
    engine.text += f"${'a+' * 40}b$\n\nlast"
    with chat.driver.screen(360, 640):
        chat.send("y" * 90)
        chat.wait(lambda: chat.texts(".markdown p")[-1:] == ["last"])
        chat.find("math")
        script = "const s = arguments[0]; return [s.scrollWidth - s.clientWidth, document.body.scrollWidth]"
        assert chat.run(script, chat.find("#scroller")) == [0, 360]
        assert chat.run("return arguments[0].getBoundingClientRect().bottom", chat.find("article footer")) < 640
        assert chat.texts("#new-chat") == []
        chat.press("Conversations")
        chat.type(Keys.ENTER)
        chat.says()
        chat.shows("#sidebar")

        chat.press("Settings")
        seen = """const { x, y, width, height } = arguments[0].getBoundingClientRect();
            return document.elementFromPoint(x + width / 2, y + height / 2) === arguments[0]"""
        for top in (0, 1000):
            chat.run("arguments[0].scrollTop = arguments[1]", chat.find("#settings"), top)
            assert chat.run(seen, chat.button("Close")) and chat.run(seen, chat.button("Done"))
        chat.press("Close")
        chat.shows("#settings")
