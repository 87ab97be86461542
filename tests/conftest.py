import functools
import logging
import os
import signal
from contextlib import ExitStack

# Before NumPy is imported: its spinning BLAS threads would fight the engine's for the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest

from pyllama.native import runtime
from tests.support.tiny_models import F32, write_model

BROWSER_NAMES = ["chromium", "firefox"]


def pytest_configure():
    # A script's background job starts with Ctrl-C ignored, which the tests of Ctrl-C and their children would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """With --dist loadfile, a browser's tests count as one file, so that each browser is started only once."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return next((name for name in BROWSER_NAMES if f"[{name}" in nodeid), super()._split_scope(nodeid))

    return Scheduling(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_report_header():
    return f"kernels: {', '.join(runtime.supported_isas())}, from {runtime.__file__}"


@pytest.fixture(autouse=True)
def own_logging():
    """A command that runs in this process sets up logging, which must not reach the next test."""
    logger, root = logging.getLogger("pyllama"), logging.getLogger()
    handlers, level, root_level = logger.handlers[:], logger.level, root.level
    yield
    logger.handlers[:] = handlers
    logger.setLevel(level)
    root.setLevel(root_level)


@pytest.fixture(params=["avx512", "avx512bw", "avx2", "neon", "portable"])
def isa(request):
    if request.param not in runtime.supported_isas():
        pytest.skip(f"this CPU or this build has no {request.param} kernels")
    return request.param


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    """The path of a case, written once."""
    folder = tmp_path_factory.mktemp("tiny")
    write = functools.cache(lambda name, kind: write_model(name, folder / f"{name}.{kind.name}.gguf", kind))
    return lambda name, weight_type=F32: write(name, weight_type)


@pytest.fixture(scope="session")
def start_browser(tmp_path_factory):
    """Gives the browser of that name, which is started once."""
    from tests.support.browser import BROWSERS  # the runs under emulators and sanitizers do without Selenium

    with ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(BROWSERS[name](tmp_path_factory.mktemp("downloads"))))


@pytest.fixture(params=BROWSER_NAMES)
def browser(request, start_browser):
    return start_browser(request.param)
