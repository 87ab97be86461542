"""Records the base file that llama-perplexity writes for a tiny model, and its report on a changed model.

python -m tools.record_divergence llama.cpp/build/bin/llama-perplexity
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from tests.support.divergence import BASE, CASE, CHANGE, CHUNKS, FOLDER, REPORT, TEXT
from tests.support.tiny_models import write_model

FLAGS = "-b 32 -t 1 -ngl 0 -fa off -ctk f32 -ctv f32 --no-warmup"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    program = parser.parse_args().program
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        model, text = write_model(CASE, Path(scratch, "model.gguf")), Path(scratch, "text.txt")
        text.write_text(TEXT)
        command = [program, "-m", model, "-f", text, *CHUNKS, *FLAGS.split(), "--kl-divergence-base", BASE]
        subprocess.run(command, check=True)
        report = subprocess.check_output([*command, "--kl-divergence", *CHANGE], encoding="utf-8")
    REPORT.write_text(report[report.index("chunk ") :].strip() + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
