"""The flags of `pyllama serve` that concern HTTP."""

from pyllama.cli.flags import Flag, integer


def _host(text: str) -> str:
    if not text.strip():  # an unset shell variable must not open the server to every network
        raise ValueError("an address, such as 127.0.0.1")
    return text


SERVER = [
    Flag("--host HOST", "host", "the address to listen on", _host, default="127.0.0.1"),
    Flag("--port PORT", "port", "the port; 0: any free one", integer(0, 65535), default=8080),
    Flag("-a --alias NAME", "alias", "the model's name in replies (default: the repository or the file's name)"),
]
