"""The settings and the API key."""

from dataclasses import replace

from selenium.webdriver.common.keys import Keys

from pyllama.engine.reply_defaults import ReplyDefaults

TYPED = {
    "temperature": {"0,7": 0.7, " .5 ": 0.5, "1,": 1, "1e-2": 0.01, "０．７": 0.7, "0": 0}
    | dict.fromkeys(["0,7,1", "1.000,5", "0 7", "-1", "0x10", "Infinity", ",", "1e999", "warm"]),
    "top_p": {"0,9": 0.9, "1": 1} | dict.fromkeys(["9", "90%", "1,01"]),
    "repeat_penalty": {"1,1": 1.1, "0": None},
    "presence_penalty": {"-0,5": -0.5, "−1": -1},
    "max_tokens": {"2000": 2000} | dict.fromkeys(["2k", "2,000", "2.000", "2 000", "0", "1e3"]),
    "seed": {"0": 0, "9" * 17: None},
}


def test_only_changed_and_valid_settings_are_sent(page, serve, model, engine):
    defaults = replace(engine.default_sampling, top_p=0.75, temperature=0.5)
    page.open(serve(replace(model, defaults=ReplyDefaults.of(defaults)))[1])
    script = """return import("./page/sampling.js").then(({ readNumber }) => arguments[0].map(([name, typed]) => {
        const { value, problem } = readNumber(name, typed);
        return problem ? null : Number(value);
    }))"""
    cases = {(name, typed): value for name in TYPED for typed, value in TYPED[name].items()}
    assert dict(zip(cases, page.run(script, list(cases)), strict=True)) == cases

    page.press("Settings")
    page.find("[name=top_p][placeholder='0.75']")
    page.type("Be brief.")
    page.fill("[name=temperature]", "0,7", Keys.TAB)
    page.has_focus("[name=top_k]")
    page.type("x", Keys.TAB)
    page.has_focus("[name=top_p]")
    page.fill("[name=top_k]", Keys.DELETE)
    page.fill("[name=repeat_penalty]", "1,1")
    page.fill("[name=max_tokens]", "2k", Keys.ENTER)
    page.mentions("#settings .problem", "Max tokens must be a whole number from 1 up, in at most 15 digits, not “2k”.")
    page.fill("[name=max_tokens]", "7")
    page.fill("[name=top_p]", "0,9", Keys.ESCAPE)
    page.shows("#settings, #notice")
    page.press("Settings")
    page.fill("[name=max_tokens]", "30x", Keys.ESCAPE)
    page.mentions("#notice", "Not saved: Max tokens must be a whole number")
    page.reload()
    page.send("hi")
    request = engine.next_ticket().request
    assert request.sampling == replace(defaults, temperature=0.7, repeat_penalty=1.1, top_p=0.9)
    assert request.max_tokens == 7 and "system\nBe brief." in engine.tokenizer.decode(request.prompt)

    page.press("Settings")
    page.press("Reset sampling")
    page.press("Done")
    page.press("Regenerate")
    request = engine.next_ticket().request
    assert (request.sampling, request.max_tokens) == (defaults, None)


def test_a_key_a_prefix_and_a_model_that_is_still_loading(page, serve, model):
    service, url = serve(model=None, api_keys=["sésame"], api_prefix="/a/llm", cors_origins=[])
    service.loading(42, 100)
    page.open(url.removesuffix("/"))
    page.shows("#connection-text", "This server needs an API key.")
    page.type("wrong", Keys.ENTER)
    page.shows("#connection-text", "The server does not accept this API key.")
    page.press("New chat")
    page.type("sésame", Keys.ENTER)
    page.shows("#connection-text", "Loading the model: 42%")
    page.has_focus("#draft")
    page.send("early")
    page.shows(".waiting", "Waiting for the model to load…")
    service.open(model)
    page.says("early", "Hello")
    page.shows("#connection, #conversations a", "early")

    service.options = replace(service.options, api_keys=["new"])
    page.run("arguments[0].value = 'late'; arguments[0].oninput()", page.find("#draft"))
    page.run("arguments[0].requestSubmit()", page.find("#composer"))  # whether or not the page has noticed by now
    page.shows(".waiting", "Waiting for the API key…")
    page.type("new", Keys.ENTER)
    page.says("early", "Hello", "late", "Hello")
