"""The flags of `pyllama serve`, in llama-server's spellings.

A key that is a field of EngineConfig, Sampling, or the server's Options or Model sets that field, so a new setting
needs only a row.
"""

from pyllama.cli.engine_flags import ENGINE, HUB, MODEL
from pyllama.cli.flags import Command
from pyllama.cli.foreign_flags import IGNORED, REFUSED, VARIABLES
from pyllama.cli.http_flags import ROUTES, SERVER
from pyllama.cli.logs import LOG
from pyllama.cli.reply_flags import CHAT, REPLIES, SAMPLING

COMMAND = Command(
    "pyllama serve",
    "Serves a model over HTTP, with llama-server's flags and routes. pyllama-server is the same command. A request "
    "overrides the flags for replies, sampling and chat, and those override what the model's file recommends.",
    {
        "Model": [*MODEL, *HUB],
        "Engine": ENGINE,
        "Server": SERVER,
        "Routes": ROUTES,
        "Chat": CHAT,
        "Replies": REPLIES,
        "Sampling": SAMPLING,
        "General": LOG,
    },
    ignored=IGNORED,
    refused=REFUSED,
    variables=VARIABLES,
)
