"""The chat page as a user handles it."""

from contextlib import contextmanager
from urllib.parse import urlsplit

from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

from pyllama.server import listen
from tests.support.scripted_engine import PATIENCE

_used_ports = set()

_BUTTON = """return [...document.querySelectorAll("button, a")].findLast(
    n => (n.ariaLabel ?? n.innerText) === arguments[0] && n.checkVisibility() && !n.disabled)"""

_WRITE = """const draft = document.querySelector("#composer:has(#send[aria-disabled=false]) textarea");
if (draft) draft.value += arguments[0];
draft?.dispatchEvent(new Event("input"));
return draft"""

# A driver cannot fill the clipboard or drag from the desktop, so the page gets the event that would follow.
_TRANSFER = """
const [kind, selector, text, files] = arguments;
const data = new DataTransfer();
if (text) data.setData("text/plain", text);
for (const name in files) data.items.add(new File([new Uint8Array(files[name])], name));
const event = new Event(kind, { bubbles: true, cancelable: true });
event[kind === "paste" ? "clipboardData" : "dataTransfer"] = data;
return !document.querySelector(selector).dispatchEvent(event);
"""


def serve_at_new_address(stack, service):
    """Gives a URL that no test has had, since a browser keeps what a page has stored by its address."""
    while urlsplit(url := stack.enter_context(listen(service, "127.0.0.1", 0))).port in _used_ports:
        pass
    _used_ports.add(urlsplit(url).port)
    return url


class Page:
    def __init__(self, driver):
        self.driver = driver
        self.run = driver.execute_script

    def open(self, url):
        self.driver.get(url)
        self.find("#sidebar [aria-current]")

    def reload(self):
        self.driver.refresh()
        self.find("#sidebar [aria-current]")

    def wait(self, condition, describe=lambda: ""):
        try:
            return WebDriverWait(self.driver, PATIENCE, poll_frequency=0.05).until(lambda _: condition())
        except Exception as error:
            error.add_note(describe())
            raise

    def find(self, selector):
        """The last match, once there is one."""
        return self.wait(lambda: self.driver.find_elements(By.CSS_SELECTOR, selector), lambda: selector)[-1]

    def texts(self, selector):
        """Of the matches that can be seen."""
        script = "return [...document.querySelectorAll(arguments[0])].filter(n => n.checkVisibility())"
        return self.run(f"{script}.map(n => n.value ? String(n.value) : n.innerText)", selector)

    def shows(self, selector, *texts):
        """Waits until the visible matches read exactly so."""
        self.wait(lambda: self.texts(selector) == list(texts), lambda: f"{selector}: {self.texts(selector)}")

    def mentions(self, selector, words):
        self.wait(lambda: words in "".join(self.texts(selector)), lambda: f"{selector}: {self.texts(selector)}")

    def says(self, *messages):
        """Waits until these are the messages of the conversation."""
        self.shows(".bubble, article > .markdown:not(:empty)", *messages)

    def ends(self, text, *offers):
        """Waits for this notice under the last reply, with these buttons."""
        self.shows("article:last-child .ending > :not(:disabled)", text, *offers)

    def button(self, label):
        """The last of that name, once it can be pressed."""
        return self.wait(lambda: self.run(_BUTTON, label), lambda: f"no button {label}")

    def press(self, label):
        self.button(label).click()
        self.has_focus(":not(body)")

    def has_focus(self, selector):
        script = "const n = document.activeElement; return n.matches(arguments[0]) && n.checkVisibility()"
        self.wait(lambda: self.run(script, selector), lambda: self.run("return document.activeElement.outerHTML")[:99])

    def type(self, *keys):
        """Into whatever has the focus."""
        self.driver.switch_to.active_element.send_keys(*keys)

    def fill(self, selector, *keys):
        """In place of what the field has."""
        field = self.find(selector)
        self.run("arguments[0].focus(); arguments[0].select()", field)
        field.send_keys(*keys)

    def send(self, text):
        """Once no reply is being written. The text comes at once, since each key takes a driver long."""
        self.wait(lambda: self.run(_WRITE, text)).send_keys(Keys.ENTER)

    def mouse(self):
        return ActionChains(self.driver, duration=0)

    def transfer(self, kind, selector, text="", files=None):
        """Pastes or drops, and tells whether the page took it over from the browser."""
        return self.run(_TRANSFER, kind, selector, text, {name: list(data) for name, data in (files or {}).items()})

    def clipboard(self):
        """What it holds, by way of the message box, which is left empty."""
        self.fill("#draft", Keys.CONTROL, "v")
        text = self.find("#draft").get_property("value")
        self.fill("#draft", Keys.DELETE)
        return text

    def download(self, label, name):
        """Presses the button, and gives the text of the file that comes."""
        path = self.driver.downloads / name
        self.press(label)
        self.wait(
            lambda: list(path.parent.iterdir()) == [path] and path.stat().st_size,
            lambda: f"{name}: {list(path.parent.iterdir())}",
        )
        text = path.read_text(encoding="utf-8")
        path.unlink()
        return text

    def hurry(self):
        """Until the next load, the page's pauses are a tenth as long."""
        self.run("const wait = window.setTimeout; window.setTimeout = (then, ms) => wait(then, ms / 10)")
        self.run("return import('./page/connection.js').then(({ check }) => check())")  # its pause has begun already

    @contextmanager
    def second_tab(self, url):
        """Gives a function that turns to the other tab."""
        first = self.driver.current_window_handle
        self.driver.switch_to.new_window("tab")
        second = self.driver.current_window_handle
        try:
            self.open(url)
            yield lambda: self.driver.switch_to.window(second if self.driver.current_window_handle == first else first)
        finally:
            self.driver.switch_to.window(second)
            self.driver.close()
            self.driver.switch_to.window(first)
