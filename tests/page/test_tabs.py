"""Two tabs on one conversation."""

from selenium.webdriver.common.keys import Keys

from tests.support.scripted_engine import PATIENCE

SIGN = "#conversations .running"


def test_a_reply_and_unsent_text_outlast_whatever_the_other_tab_does(chat, engine):
    engine.text = "Old"
    chat.send("one")
    engine.next_ticket()
    chat.shows("article[aria-busy=false] .markdown p", "Old")
    engine.text, engine.ending = "New", None
    chat.press("Regenerate")
    ticket = engine.next_ticket()
    with chat.second_tab(chat.driver.current_url) as turn:
        chat.shows("article[aria-busy=true] :is(.markdown p, .ending)", "New")
        chat.shows(SIGN, "")
        chat.type("from B", Keys.ENTER)
        chat.mentions("#hint", "still being written")
        chat.press("Previous version")
        chat.says("one", "Old")
        ticket.say(" and more")

        turn()
        chat.says("one", "New and more")
        chat.fill("#draft", "from A")
        assert not ticket.cancelled.is_set()
        ticket.say(" to the end")
        ticket.end("eos")
        chat.shows(SIGN)
        chat.reload()
        chat.says("one", "New and more to the end")
        chat.shows("#draft, .ending", "from A")

        turn()
        chat.reload()
        chat.says("one", "Old")
        chat.shows("#draft", "from B")
        chat.press("Next version")
        chat.says("one", "New and more to the end")
        chat.send("")
        ticket = engine.next_ticket()
        chat.type("left in B")

        turn()
        chat.says("one", "New and more to the end", "from B", "New")
        chat.press("Stop")
        assert ticket.cancelled.wait(PATIENCE)
        chat.press("Continue")
        engine.next_ticket().end("eos")
        chat.shows("#draft, .ending", "from A")
        chat.fill("#draft", Keys.DELETE)

        turn()
        chat.says("one", "New and more to the end", "from B", "NewNew")
        chat.press("Regenerate")
        engine.next_ticket().say(" at last")
        chat.says("one", "New and more to the end", "from B", "New at last")
    chat.ends("Stopped.", "Continue")
    chat.reload()
    chat.says("one", "New and more to the end", "from B", "New at last")
    chat.shows("#draft", "left in B")


def test_changes_at_the_same_moment_and_a_tab_that_crashes(chat, engine):
    chat.send("one")
    chat.shows("article[aria-busy=false] .markdown p", "Hello")
    chat.hurry()
    # A second copy of a module stands for another tab, which has the same database and a memory of its own.
    script = """
        const id = location.hash.split("/")[1];
        const modules = ["store.js", "store.js?other", "conversation.js"].map((name) => import(`./page/${name}`));
        const [mine, other, { add }] = await Promise.all(modules);
        const turn = (text) => (conversation) => ["user", "assistant"].map((role) => add(conversation, role, text));
        const [, [, reply]] = await Promise.all([mine.update(id, turn("a")), other.update(id, turn("b"))]);
        const run = { id, tab: "gone", reply: { ...reply, content: "b, unsaved", finish: "stopped", revision: 1 } };
        new BroadcastChannel("pyllama tabs").postMessage({ kind: "run", detail: run });"""
    chat.run(f"return (async () => {{ {script} }})()")
    chat.ends("Stopped.", "Continue")
    chat.says("one", "Hello", "a", "a", "b", "b, unsaved")
