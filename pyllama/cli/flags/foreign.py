"""The flags of llama.cpp's and ik_llama.cpp's servers for which pyllama has no setting, and their variables.

One that cannot change an answer is ignored, so that a command line carries over. One that can, or that decides who may
connect, is refused, unless its value asks for nothing.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from pyllama.cli.flags.parser import Command
from pyllama.cli.flags.readers import boolean, number
from pyllama.cli.flags.table import Flag, Groups, nothing


def _flag(usage: str) -> Flag:
    return Flag(usage, nothing(usage), "")


def _flags(usages: str) -> list[Flag]:
    return [_flag(usage.strip()) for usage in re.split(r"[,\n]", usages) if usage.strip()]


def _unless(usage: str, neutral: str, asks: Callable[[str], bool] | None = None) -> Flag:
    """A refused flag that passes with the value `neutral`, or with any for which `asks` is false."""
    return replace(_flag(usage), help=neutral, read=asks or (lambda text: number()(text) != float(neutral)))


def _switch(usage: str, opposite: str) -> list[Flag]:
    """A refused flag that passes when it is turned off."""
    flag = _unless(usage, "off", lambda text: text.lower() == "auto" or boolean(text))
    return [flag, Flag(opposite, flag.field, "", stores=False)]


def _scaled(text: str) -> bool:
    """Whether any file has a scale but 0. llama.cpp writes FILE:SCALE,... and ik_llama.cpp FILE SCALE."""
    return not all(re.fullmatch(r".+[: ][+-]?0+\.?0*", item) for item in text.split(","))


def _names(text: str) -> set[str]:
    return {name.strip().upper() for name in text.split(",")}


IGNORED = {
    "pyllama computes on the CPU only": _flags("""
        -ngl --gpu-layers --n-gpu-layers N, -ncmoe --n-cpu-moe N, -cmoe --cpu-moe, -ncffn --n-cpu-ffn N
        -ts --tensor-split LIST, -sm --split-mode MODE, -mg --main-gpu N, -dev --device LIST, --rpc LIST
        -ot --override-tensor RULE, -fit --fit [on|off], -fitt --fit-target LIST, -fitc --fit-ctx N, --fit-margin N
        -kvo --kv-offload, -nkvo --no-kv-offload, --op-offload, --no-op-offload, --no-host, -bs --backend-sampling
        --mmproj-offload, --no-mmproj-offload, --max-gpu N, -cuda --cuda-params LIST, -op --offload-policy LIST
        -gfm --gpu-fit-margin LIST, -grt --graph-reduce-type TYPE, -wgt --worst-graph-tokens N
        -mea --max-extra-alloc N, -no-ooae --no-offload-only-active-experts, -smgs --split-mode-graph-scheduling
        -sas --scheduler-async, -smf16 --split-mode-f16, -smf32 --split-mode-f32
        -mmdev --mmproj-device DEVICE, --moe-cache-mib N, --moe-cache-cpu-share X
    """),
    "pyllama has one way to compute, with pinned threads and repacked weights": _flags("""
        -fa --flash-attn [on|off|auto], -no-fa --no-flash-attn, --poll N, --poll-batch N, --prio N, --prio-batch N
        --threads-http N, --repack, -nr --no-repack, -rtr --run-time-repack, -thp --transparent-huge-pages
        -dio --direct-io, -ndio --no-direct-io, -cb --cont-batching, -nocb --no-cont-batching, --perf, --no-perf
        -mla --mla-use N, -amb --attention-max-batch N, -fmoe --fused-moe, -no-fmoe --no-fused-moe
        -no-fug --no-fused-up-gate, -no-mmad --no-fused-mul-multiadd, -mqkv --merge-qkv
        -muge --merge-up-gate-experts, -gr --graph-reuse, -no-gr --no-graph-reuse, -rcache --rope-cache
        -khad --k-cache-hadamard, -vhad --v-cache-hadamard, --defer-experts, --prefetch-experts
        --sleep-idle-seconds N, --cpu-strict 0|1, --cpu-strict-batch 0|1, -lzm --lazy-mode MODE
    """),
    "all requests share one KV cache, which reuses any prefix to the exact token": _flags("""
        -no-kvu --no-kv-unified, --kv-unified-per-slot N, -sps --slot-prompt-similarity X
        -crs --cache-ram-similarity X, -cram-n-min --cache-ram-n-min N, --cache-reuse N, --keep N
        -dt --defrag-thold X, --swa-full, --cache-idle-slots, --no-cache-idle-slots
        -ctxcp -ctx-ckpt --ctx-checkpoints --swa-checkpoints N, -cpent --checkpoint-every-n-tokens N
        -cms --checkpoint-min-step N, -ctx-ckpt-i --ctx-checkpoints-interval N
        -ctx-ckpt-t --ctx-checkpoints-tolerance N, -ctx-ckpt-e --ctx-checkpoints-eviction MODE
    """),
    "drafts come from MTP heads and from the context, with no second model": _flags("""
        -hfd -hfrd --hf-repo-draft REPO, --spec-* [VALUE], --spec-replace FROM TO
        --draft-min --draft-n-min N, --draft-p-split X, --recurrent-ckpt-mode MODE
        -mtprot --mtp-requantize-output-tensor TYPE
        -ngld --gpu-layers-draft --n-gpu-layers-draft N, -devd --device-draft LIST, -cd --ctx-size-draft N
        --no-spec-draft-backend-sampling
        -td --threads-draft N, -tbd --threads-batch-draft N, -ctkd --cache-type-k-draft TYPE
        -ctvd --cache-type-v-draft TYPE, -otd --override-tensor-draft RULE, -cmoed --cpu-moe-draft
        -ncmoed --n-cpu-moe-draft N, -Cd --cpu-mask-draft MASK, -Crd --cpu-range-draft RANGE
        -Cbd --cpu-mask-batch-draft MASK, --cpu-strict-draft N, --cpu-strict-batch-draft N, --prio-draft N
        --prio-batch-draft N, --poll-draft N, --poll-batch-draft N, -lcs --lookup-cache-static FILE
        -lcd --lookup-cache-dynamic FILE
    """),
    "the model's own template is used, or the one that --chat-template gives": _flags("--no-jinja"),
    "the log and the chat page have one form": _flags("""
        --log-colors [on|off|auto], --log-format FORMAT, --log-prefix, --no-log-prefix, --log-timestamps
        --no-log-timestamps, --tags LIST, --path FOLDER, --ui-config --webui-config JSON
        --ui-config-file --webui-config-file FILE, --send-done, --log-jsonl, --no-log-jsonl, --log-prompts-dir FOLDER
    """),
    "they adjust something that is absent": _flags("""
        --no-mmproj --no-mmproj-auto, --mmproj-auto, --image-min-tokens N, --image-max-tokens N, --media-path FOLDER
        --models-max N, --models-autoload, --no-models-autoload, --lora-init-without-apply, --adaptive-decay X
        --models-memory-margin N, --mtmd-batch-max-tokens N, --media-allow-private-urls, --video-fps X
        --video-timestamp-interval N, --video-ffmpeg-dir FOLDER, --tts-lang LANGUAGE, --tts-voice VOICE
        --ui-mcp-proxy-allow-private-urls, --allow-unauthenticated-tools, --tools-runtime RUNTIME, --connect-code CODE
    """),
}

REFUSED = {
    "pyllama computes with the file's own weights; merge the change into the GGUF file": [
        _unless("--lora-scaled FILE [SCALE]", "0", _scaled),
        _unless("--control-vector-scaled FILE [SCALE]", "0", _scaled),
        _unless("-ser --smart-expert-reduction N,X", "-1,0", lambda text: text.replace(" ", "") != "-1,0"),
        *_flags("""
            --lora FILE, --control-vector FILE, --control-vector-layer-range FIRST LAST
            -ger --grouped-expert-routing, -dsa [VALUE]
        """),
    ],
    "all layers have one type of KV cache; use -ctk and -ctv": _flags("""
        -ctk-first --cache-type-k-first TYPE, -ctk-last --cache-type-k-last TYPE
        -ctv-first --cache-type-v-first TYPE, -ctv-last --cache-type-v-last TYPE
    """),
    "self-extend is not implemented; use --rope-scaling": [
        _unless("-gan --grp-attn-n N", "1"),
        _unless("-gaw --grp-attn-w N", "512"),
    ],
    "a reply ends when the context is full, and nothing is dropped from it; raise -c instead": _switch(
        "--context-shift [on|off]", "--no-context-shift"
    ),
    "this way of decoding is not implemented": [
        _unless("--adaptive-target X", "-1", lambda text: number()(text) >= 0),
        _unless("--tfs X", "1"),
        _unless("--cfg-scale X", "1"),
        *_flags("""
            --cfg-* [VALUE], --allowlist-* [VALUE], --banned-string-file FILE, -spf --system-prompt-file FILE
        """),
    ],
    "embeddings have length 1; scale them in the client": [_unless("--embd-normalize N", "2")],
    "one server runs one text model, named by -m or -hf": _flags("""
        -mu --model-url URL, -dr --docker-repo [NAME], --models-dir FOLDER, --models-preset FILE, -mm --mmproj FILE
        -mmu --mmproj-url URL, -mv --model-vocoder FILE, -hfv -hfrv --hf-repo-v REPO, -hffv --hf-file-v FILE
        --rerank --reranking
    """),
    "a preset stands for a model and its flags; give those, with -hf": _flags("""
        --embd-gemma-default, --fim-qwen-1.5b-default, --fim-qwen-3b-default, --fim-qwen-7b-default, --fim-qwen-7b-spec
        --fim-qwen-14b-spec, --fim-qwen-30b-default, --gpt-oss-20b-default, --gpt-oss-120b-default
        --vision-gemma-4b-default, --vision-gemma-12b-default
    """),
    "all shards are read from the folder of the first; link the others there": _flags("--ple --shard FILES"),
    "pyllama prints no list of cached models and no completion script": _flags("-cl --cache-list, --completion-bash"),
    "pyllama info checks a model and its flags without loading it, and lists the hardware": _flags(
        "--dry-run, --list-devices"
    ),
    "the server runs no tools and opens no connections for its clients": [
        *_flags("--tools LIST, --mcp-servers-config FILE, --mcp-servers-json JSON, --connect"),
        *_switch("-ag --agent", "-no-ag --no-agent"),
        *_switch("--ui-mcp-proxy --webui-mcp-proxy", "--no-ui-mcp-proxy --no-webui-mcp-proxy"),
    ],
    "--cors-origins alone decides which pages may call, and only those that it names may send credentials": [
        _unless("--cors-methods LIST", "with GET and POST", lambda text: not {"GET", "POST"} <= _names(text)),
        _unless("--cors-headers LIST", "*", lambda text: text.strip() != "*"),
        Flag("--cors-credentials", nothing("credentials"), "", stores=False),
        Flag("--no-cors-credentials", nothing("credentials"), ""),
    ],
    "the server speaks plain HTTP on a port of its own; put a reverse proxy in front of it": _flags(
        "--ssl-key-file FILE, --ssl-cert-file FILE, --reuse-port"
    ),
}

# What llama-bench and llama-perplexity have besides.
BENCH_IGNORED = {"they mean nothing outside llama-bench": _flags("-nopo, -rpc LIST, --progress, --print-overrides")}
BENCH_REFUSED = {"embeddings are not timed": _flags("-embd --embeddings")}
PERPLEXITY_IGNORED = {"the report has one form": _flags("--ppl-output-type N")}
PERPLEXITY_REFUSED = {
    "only whole chunks of a text are scored; lm-evaluation-harness can run tasks against pyllama serve": [
        _unless("--ppl-stride N", "0"),
        *_flags("""
            --hellaswag, --hellaswag-tasks N, --winogrande, --winogrande-tasks N, --multiple-choice
            --multiple-choice-tasks N, -bf --binary-file FILE
        """),
    ]
}

# Every long flag also has the variable LLAMA_ARG_ + its name.
VARIABLES = {
    "LLAMA_API_KEY": "--api-key",
    "LLAMA_ARG_BATCH": "--batch-size",
    "LLAMA_ARG_CHECKPOINT_EVERY_NT": "--checkpoint-every-n-tokens",
    "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "LLAMA_ARG_DIO": "--direct-io",
    "LLAMA_ARG_ENDPOINT_METRICS": "--metrics",
    "LLAMA_ARG_ENDPOINT_PROPS": "--props",
    "LLAMA_ARG_ENDPOINT_SLOTS": "--slots",
    "LLAMA_ARG_MODEL_ALIAS": "--alias",
    "LLAMA_ARG_N_PARALLEL": "--parallel",
    "LLAMA_ARG_ROPE_SCALING_TYPE": "--rope-scaling",
    "LLAMA_ARG_STATIC_PATH": "--path",
    "LLAMA_ARG_THINK": "--reasoning-format",
    "LLAMA_ARG_THINK_BUDGET": "--reasoning-budget",
    "LLAMA_ARG_THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "LLAMA_ARG_UBATCH": "--ubatch-size",
    "LLAMA_CHAT_TEMPLATE_KWARGS": "--chat-template-kwargs",
    "LLAMA_LOG_COLORS": "--log-colors",
    "LLAMA_LOG_FILE": "--log-file",
    "LLAMA_LOG_VERBOSITY": "--log-verbosity",
    "LLAMA_OFFLINE": "--offline",
}


def drop_in_command(name: str, summary: str, groups: Groups) -> Command:
    """A command that takes llama-server's command lines and variables."""
    return Command(name, summary, groups, ignored=IGNORED, refused=REFUSED, variables=VARIABLES)
