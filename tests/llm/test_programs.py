"""Whole programs: the examples, and uses that could crash or hang the interpreter."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

ROUGH_USE = """
import atexit, gc, os, sys, threading, warnings
from pyllama import LLM, EngineError

HI = [{"role": "user", "content": "Hi"}]

def load():
    return LLM(sys.argv[1], threads=2)

def refused(action):
    try:
        action()
    except EngineError:
        return True

def keep_asking(llm, asked):
    while not refused(lambda: llm.chat(HI, max_tokens=2)):
        asked.set()

def start_threads(llm, **options):
    asked = threading.Event()
    threads = [threading.Thread(target=keep_asking, args=(llm, asked), **options) for _ in range(4)]
    for thread in threads:
        thread.start()
    asked.wait()
    return threads

# Closed under the hands of several threads.
llm = load()
threads = start_threads(llm)
llm.close()
for thread in threads:
    thread.join()

# Dropped in mid-reply, as part of a cycle; and freed as part of one, which an error's traceback makes.
cycle = [load().stream("x", ignore_eos=True)]
cycle += [cycle, cycle[0]._owner._engine._loop]
del cycle
gc.collect()
gc.collect()
assert threading.active_count() == 1

# Forked in mid-reply. The child is refused, can load a model of its own, and exits as usual.
llm = load()
stream, other = (llm.stream_chat(HI, ignore_eos=True) for _ in range(2))
warnings.simplefilter("ignore", DeprecationWarning)
if os.fork() == 0:
    assert refused(stream.result) and refused(lambda: list(other)) and refused(lambda: llm.chat(HI))
    llm.close()
    assert load().chat(HI, max_tokens=1).tokens
    sys.exit()
assert os.wait()[1] == 0 and next(stream) and llm.chat(HI, max_tokens=1).tokens

# The program ends with work running.
start_threads(llm, daemon=True)
atexit.register(lambda: llm.stream("x", ignore_eos=True))
"""


def python(*arguments):
    run = subprocess.run([sys.executable, *arguments], capture_output=True, timeout=120)
    assert run.returncode == 0 and not run.stderr, run.stderr.decode()
    return run.stdout.decode()


def test_rough_use_neither_crashes_nor_hangs_nor_prints(path):
    assert python("-c", ROUGH_USE, path) == ""


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("stream_chat", r"\[\d+ tokens, ended by (eos|length)\]"),
        ("batch", r"The capital of Italy is ['\"].*"),
        ("async_chat", r"\[title: .*\]"),
        ("json_output", r"\{'city': .*, 'is_capital': (True|False)\}"),
    ],
)
def test_the_examples(path, name, ending):
    assert re.fullmatch(ending, python(EXAMPLES / f"{name}.py", path).split("\n")[-2])


def test_a_decoder_may_be_freed_as_part_of_a_cycle(path):
    """The collector clears the oldest objects first, and the decoder's destructor still needs its model's pool."""
    code = """
import gc, sys
sys.path.insert(0, sys.argv[2])
from tests.support.engine import make_decoder
gc.collect()
gc.disable()
decoder = make_decoder(sys.argv[1])
cycle = [decoder]
cycle.append(cycle)
del cycle, decoder
print(gc.collect() > 0)
"""
    assert python("-c", code, path, EXAMPLES.parent) == "True\n"


def test_importing_is_light():
    assert python("-c", "import sys, pyllama; print({'numpy', 'aiohttp'} & set(sys.modules))") == "set()\n"
