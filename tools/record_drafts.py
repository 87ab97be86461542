"""Record the drafts that llama.cpp makes with the tiny test models' MTP heads, so that the tests need no llama.cpp.

python -m tools.record_drafts PATH/TO/llama-server
"""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.support.draft_models import DRAFT_CASES, RECORDED_DRAFTS, write_with_heads
from tests.support.records import TOKENS, checksum
from tools.record_fixtures import call, serving

LENGTHS, DRAFTS = range(3, len(TOKENS), 6), 3
FLAGS = f"--spec-type draft-mtp --spec-draft-n-max {DRAFTS} --spec-draft-p-min 0 -ctkd f32 -ctvd f32 -v"
CANDIDATE = re.compile(rb"draft candidate +0, pos +\d+: +(\d+)")  # the likeliest token for a place in the draft


def record(program: str, model: Path) -> dict[str, Any]:
    """For each prompt's length, the first token of the reply and then the drafts that follow it."""
    body = {"n_predict": DRAFTS + 2, "temperature": 0, "ignore_eos": True, "return_tokens": True}
    found = {}
    for length in LENGTHS:
        with serving(program, model, FLAGS) as url:  # an earlier request would change its drafts a little
            build = call(f"{url}/props")["build_info"]
            reply = call(f"{url}/completion", body | {"prompt": TOKENS[:length]})["tokens"]
            time.sleep(0.3)  # another thread writes its log
        drafts = CANDIDATE.findall(model.with_suffix(".log").read_bytes())[:DRAFTS]
        found[length] = [reply[0], *map(int, drafts)]
    return {"build": build, "checksum": checksum(model), "after": found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("server", help="llama.cpp's llama-server")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        records = {name: record(args.server, write_with_heads(name, Path(folder, "m.gguf"))) for name in DRAFT_CASES}
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in records.items())
    RECORDED_DRAFTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
