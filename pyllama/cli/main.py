"""The entry points: pick a command, set up logging, and turn failures into one sentence."""

import difflib
import importlib
import logging
import signal
import sys
from collections.abc import Sequence

from pyllama.errors import ConfigError, PyllamaError
from pyllama.version import __version__

# Each is a module of this package, imported only when it runs.
COMMANDS = {
    "serve": "serve a model over HTTP, as llama-server does",
    "bench": "measure prompt and generation speed",
    "perplexity": "measure a model's perplexity on a text",
    "convert": "convert a safetensors model to GGUF",
}


def main(argv: Sequence[str] | None = None) -> int:
    """`pyllama`. The exit status is 1 after a failure and 130 after Ctrl-C."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S", stream=_Stderr())
    logging.getLogger("pyllama").setLevel(logging.INFO)
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (PyllamaError, OSError) as error:
        print(f"pyllama: {error}", file=sys.stderr)
        return 1


def server_main() -> int:
    """`pyllama-server`."""
    return main(["serve", *sys.argv[1:]])


def _dispatch(argv: list[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in COMMANDS:
        status: int = importlib.import_module(f"pyllama.cli.{name}").main(argv[1:])
        return status
    if name == "--version":
        print(f"pyllama {__version__}")
    elif name in ("-h", "--help", "--usage", "help"):
        print("usage: pyllama COMMAND [FLAGS]\n")
        for command, summary in COMMANDS.items():
            print(f"  {command:12}{summary}")
        print("\npyllama COMMAND --help lists a command's flags.")
    else:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"start with one of {', '.join(COMMANDS)}"
        raise ConfigError(f"{name!r} is not a command; {hint}")
    return 0


class _Stderr:
    """Looks sys.stderr up for each line, because a progress bar replaces it to keep the log above itself."""

    def write(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)
