"""Runs lm-evaluation-harness against the server and against transformers, and compares their log-likelihoods.

    python -m venv /tmp/harness && /tmp/harness/bin/pip install 'lm-eval[api]' torch transformers accelerate
    python -m tools.check_lm_eval /tmp/harness/bin/lm_eval CHECKPOINT_FOLDER F16.gguf [Q8_0.gguf ...]

The two tasks are cut from Python's own documentation: choosing how a passage goes on, and the perplexity of whole
passages. The harness gets an empty environment and home, and a network of loopback alone, which needs `unshare -rn`
or root.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from tests.support.namespace import loopback_only
from tools.server_client import serve

QUESTIONS, CHOICES, PASSAGES = 50, 4, 8
TASKS: dict[str, dict[str, Any]] = {
    "continuation": {
        "output_type": "multiple_choice", "doc_to_text": "start", "doc_to_choice": "endings", "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
    "passages": {
        "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text",
        "metric_list": [{"metric": "word_perplexity"}],
    },
}  # fmt: skip


def write_tasks(folder: Path) -> None:
    texts = [words for name in sorted(topics) if len(words := topics[name].split()) >= 60]
    endings = [" ".join(words[30:33]) for words in texts]
    questions = [
        {
            "start": " ".join(texts[index][:30]),
            "endings": [endings[(index + choice - index % CHOICES) % len(endings)] for choice in range(CHOICES)],
            "answer": index % CHOICES,
        }
        for index in range(QUESTIONS)
    ]
    passages = [{"text": " ".join(words[:300])} for words in texts[:PASSAGES]]
    documents: dict[str, Sequence[object]] = {"continuation": questions, "passages": passages}
    for name, task in TASKS.items():
        data = folder / f"{name}.jsonl"
        data.write_text("\n".join(map(json.dumps, documents[name])))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **source, **task}))


def evaluate(harness: Path, home: Path, back_end: str, arguments: str) -> dict[str, Any]:
    """The scores, each ending's log-likelihood, and whether it is what the model would have written."""
    output = Path(tempfile.mkdtemp(dir=home))
    command: list[Any] = [harness, "--model", back_end, "--model_args", arguments, "--tasks", ",".join(TASKS)]
    command += ["--include_path", home, "--batch_size", "4", "--device", "cpu"]
    command += ["--log_samples", "--output_path", output]
    switches = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "OMP_NUM_THREADS")
    subprocess.run(
        command, env={"HOME": str(home), "PATH": "/usr/bin", **dict.fromkeys(switches, "1")}, cwd=home, check=True
    )
    scores = json.loads(next(output.rglob("results_*.json")).read_text())["results"]
    lines = next(output.rglob("samples_continuation_*.jsonl")).read_text().splitlines()
    answers = [answer for line in lines for answer in json.loads(line)["filtered_resps"]]
    return {
        "accuracy": scores["continuation"]["acc,none"],
        "perplexity": scores["passages"]["word_perplexity,none"],
        "likelihoods": np.array([float(likelihood) for likelihood, _ in answers]),
        "greedy": np.array([str(greedy) == "True" for _, greedy in answers]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("harness", "checkpoint", "models"):
        parser.add_argument(name, type=lambda text: Path(text).absolute(), nargs="+" if name == "models" else None)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, loopback_only():
        home = Path(scratch)
        write_tasks(home)
        expected = evaluate(args.harness, home, "hf", f"pretrained={args.checkpoint},dtype=float32,max_length=2048")
        results = {"transformers": expected}
        for model in args.models:
            with serve("-m", model, "-c", 8192, "-t", 1) as server:
                arguments = f"model={args.checkpoint},base_url=http://{server.address}/v1/completions"
                results[model.name] = evaluate(args.harness, home, "local-completions", arguments)
    for name, result in results.items():
        gaps = abs(result["likelihoods"] - expected["likelihoods"])
        print(
            f"{name}: accuracy {result['accuracy']:.2f}, word perplexity {result['perplexity']:.3f}; "
            f"{len(gaps)} log-likelihoods differ by {gaps.mean():.4f}, at most {gaps.max():.4f}; "
            f"{result['greedy'].sum()} endings are greedy, and {(result['greedy'] != expected['greedy']).sum()} differ"
        )


if __name__ == "__main__":
    main()
