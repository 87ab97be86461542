"""The list of conversations, and export and import."""

import copy
import json
import random
from datetime import datetime

from selenium.webdriver.common.keys import Keys

from tests.released.records import RECORDS

ROWS = "#conversations :is(a, .day)"
STOP_THE_CLOCK = """const now = Date.now();
window.Date = class extends Date { constructor(time = now) { super(time); } static now = () => now; }"""
RELEASED = json.loads((RECORDS / "browser.json").read_text(encoding="utf-8"))["conversations"]


def archive(conversations):
    return {"format": "pyllama conversations", "version": 1, "conversations": conversations}


def import_text(page, path, text):
    path.write_bytes(text.encode())
    page.find("#import-file").send_keys(str(path))


def test_dates_search_rename_export_import_and_delete(chat, engine, tmp_path):
    chat.run(STOP_THE_CLOCK)
    old = copy.deepcopy(RELEASED)
    old[0]["updated"] = datetime(2020, 3, 4, 12).timestamp() * 1000
    old[1]["updated"] = chat.run("const date = new Date(); return date.setDate(date.getDate() - 1)")
    import_text(chat, tmp_path / "old.json", "\ufeff" + json.dumps(archive(old), indent=1).replace("\n", "\r\n"))
    chat.shows("#notice-text", "Imported 2 conversations.")
    engine.text, engine.ending = "Here:\n```py\nx", None
    chat.transfer("drop", "#draft", files={"a.txt": b"needle"})
    chat.find(".files li")
    chat.send("New one")
    chat.shows(ROWS, "Today", "New one", "Yesterday", "Second chat", "Mar 4, 2020", "First question")
    chat.press("Second chat")
    chat.shows("#conversations li:has(.running:not([hidden])) a", "New one")

    for words, found in {"GRÜßE an": ["First question"], "needle": ["New one"], "absent": []}.items():
        chat.fill("#search", words)
        chat.shows("#conversations a", *found)
    chat.shows("#no-match", "Nothing found")
    chat.fill("#search", "new")
    chat.press("New one")
    chat.fill("#search", Keys.DELETE)
    chat.find("#conversations li:nth-child(2) a").send_keys(Keys.TAB, Keys.ENTER)
    chat.type("Plans: a/b", Keys.ENTER)
    chat.shows("#conversations a", "Plans: a/b", "Second chat", "First question")
    chat.has_focus("#conversations a")
    chat.press("Stop")
    chat.ends("Stopped.", "Continue")

    chat.press("Export")
    markdown = (
        "# Plans: a/b\n\n## You\n\nFile: a.txt\n```\nneedle\n```\n\nNew one\n\n## Model\n\nHere:\n```py\nx\n```\n"
    )
    assert chat.download("This conversation as Markdown", "Plans a b.md") == markdown
    chat.press("Export")
    one = json.loads(chat.download("This conversation as JSON", "Plans a b.json"))
    chat.find("#conversations li:nth-child(2) a").send_keys(Keys.TAB, Keys.TAB)
    chat.mouse().send_keys(Keys.ENTER).perform()
    chat.driver.switch_to.alert.accept()
    chat.shows("#conversations a", "Second chat", "First question")

    changed = copy.deepcopy(old[1])
    changed["messages"][1]["content"] = "No"
    import_text(chat, tmp_path / "more.json", json.dumps(archive([*one["conversations"], old[0], changed])))
    chat.shows("#notice-text", "Imported 2 conversations. Already here: 1.")
    import_text(chat, tmp_path / "bad.json", json.dumps(archive([old[0] | {"id": "x"}, old[1] | {"leaf": 9}])))
    chat.mentions("#notice", "Nothing was imported. “bad.json” cannot be used: conversations[1].leaf must be the place")
    chat.shows("#conversations a", "Plans: a/b", "Second chat", "Second chat", "First question")
    chat.reload()
    chat.press("Export")
    everything = json.loads(chat.download("All conversations as JSON", "pyllama conversations.json"))["conversations"]
    assert len(everything) == 4 and all(each in everything for each in [*old, *one["conversations"]])
    assert any(each["messages"] == changed["messages"] for each in everything)


def test_a_damaged_export_is_refused_by_its_fault_or_can_be_shown(chat):
    rng, texts = random.Random(0), ["{", "[]", json.dumps(archive([]) | {"version": 2})]
    for _ in range(200):
        conversation = copy.deepcopy(RELEASED[0]) | {"title": "t", "cutAfter": 2}
        message = rng.choice(conversation["messages"])
        message |= {"files": [{"name": "a", "text": "b"}], "overflow": {"part": "message", "context": 10**6}}
        part = rng.choice([conversation, message, message, message.get("timings", message), message["files"][0]])
        part[rng.choice(list(part))] = rng.choice(
            [None, -2, -1, 0, 0.5, 1, 3, 99, 1e300, "", "user", [], [1], {}, True]
        )
        texts.append(json.dumps(archive([conversation])))
    script = """
        const modules = ["archive.js", "store.js", "chat.js", "sidebar.js"].map((name) => import(`./page/${name}`));
        return Promise.all(modules).then(([archive, store, chat, sidebar]) => arguments[0].map((text) => {
          let conversation;
          try {
            [conversation] = archive.fromJson(text);
          } catch (error) {
            return error.message;
          }
          store.conversations.set(conversation.id, conversation);
          for (const id of [conversation.id, ""]) chat.openChat(id);
          sidebar.showSidebar();
          return archive.toMarkdown(conversation) && "";
        }))"""
    results = chat.run(script, texts)
    assert results[0].startswith("it is not JSON")
    assert results[1:3] == ["it was not exported by this page", "its version must be the number 1"]
    assert {result.partition(".")[0] for result in results[3:]} == {"", "conversations[0]"}
