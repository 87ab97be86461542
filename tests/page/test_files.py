"""Files and long pastes in a message."""

import codecs

from selenium.webdriver.common.keys import Keys

NAMES = ".files summary span"
TEXT = "Grüße\n```\n<b>x</b>\n"


def test_files_are_attached_dropped_and_pasted_and_stay_folded(chat, engine, tmp_path):
    saved = {
        "plain.txt": TEXT.encode(),
        "windows.txt": codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        "mac.txt": TEXT.replace("\n", "\r").encode(),
        "latin.txt": TEXT.encode("latin-1"),
        "wide.txt": TEXT.encode("utf-16"),
        "empty.txt": b"",
        "big.txt": b"x" * 5 * 2**20,
    }
    for name, content in saved.items():
        (tmp_path / name).write_bytes(content)
    chat.find("#composer [type=file]").send_keys("\n".join(str(tmp_path / name) for name in saved))
    chat.shows(
        "#notice-text",
        "Not attached: “latin.txt” is not text in UTF-8. If it is text, save it as UTF-8. “wide.txt” is not text in "
        "UTF-8. If it is text, save it as UTF-8. “empty.txt” is empty. "
        "“big.txt” has 5.0 MiB, and the limit is 4.0 MiB.",
    )
    assert chat.transfer("drop", "#welcome", files={"dropped.py": b"d"})
    chat.shows(NAMES, "plain.txt", "windows.txt", "mac.txt", "dropped.py")
    assert chat.transfer("paste", "#draft", files={"pasted.c": b"p", "picture.png": b"\x89PNG\0"})
    chat.mentions("#notice", "“picture.png” is not text")
    assert not chat.transfer("paste", "#draft", "short")
    chat.press("Remove dropped.py")
    chat.run(
        "return import('./page/drafts.js').then(({ extendDraft }) => extendDraft('', {}))"
    )  # waits for the storage
    chat.reload()
    names = ["plain.txt", "windows.txt", "mac.txt", "pasted.c"]
    chat.shows(NAMES, *names)
    chat.send("Read")
    files = "".join(f"File: {name}\n````\n{TEXT}````\n\n" for name in names[:3])
    assert f"user\n{files}File: pasted.c\n```\np\n```\n\nRead<" in engine.next_prompt()
    chat.shows(f"article {NAMES}, .files pre", *names)
    chat.shows("#composer .files")
    chat.find("article li:first-child summary").click()
    chat.shows(".files pre", TEXT)

    engine.context = 10_000
    long = "line\n" * 1000 + "end"
    assert chat.transfer("paste", "#draft", long.replace("\n", "\r\n"))
    chat.shows("#composer :is(summary, textarea)", "Pasted text 1,001 lines, 4.9 KiB", "")
    chat.press("Move into the message")
    chat.find("#send[aria-disabled=false]")
    chat.type(Keys.ENTER)
    assert f"user\n{long}<" in engine.next_prompt()
    chat.shows(".bubble", "Read", "line\nline\nline\nline…")
    chat.press("Show all 5,003 characters")
    chat.shows(".bubble", "Read", long)


def test_a_browser_that_stores_nothing_says_so_and_goes_on(chat, engine):
    chat.run("IDBObjectStore.prototype.put = () => { throw new DOMException('', 'QuotaExceededError'); }")
    chat.send("one")
    chat.send("two")
    chat.says("one", "Hello", "two", "Hello")
    chat.mentions("#notice", "cannot store the page's data (QuotaExceededError)")
