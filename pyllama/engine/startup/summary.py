"""One line each about the build, the machine, the model and the plan: for the start-up log and `pyllama info`."""

import platform
from collections import Counter

from gguf import LlamaFileType

from pyllama.engine.startup.plan import Plan
from pyllama.hardware.kernel_files import format_ranges
from pyllama.hardware.memory import format_size, usable_memory
from pyllama.hardware.threads import ThreadPlan
from pyllama.hardware.topology import Topology, count_cores
from pyllama.modelfile import ModelFile
from pyllama.models import ModelSpec
from pyllama.native.runtime import Isa
from pyllama.version import __version__


def build(isa: Isa) -> str:
    return f"pyllama {__version__} with {isa.name} kernels, Python {platform.python_version()}"


def system(topology: Topology) -> str:
    counts = (
        _count(len(topology.nodes), "node"),
        _count(count_cores(topology.cpus), "core"),
        _count(len(topology.cpus), "CPU"),
    )
    return f"{', '.join(counts)}, {format_size(usable_memory(topology))} free for a model"


def model(file: ModelFile, spec: ModelSpec) -> str:
    size = f"{file.parameters / 1e9:.2f} B" if file.parameters >= 1e9 else f"{file.parameters / 1e6:.1f} M"
    parts = [spec.architecture, f"{size} parameters", _count(len(spec.layers), "layer")]
    if router := next(filter(None, (layer.feed_forward.router for layer in spec.layers)), None):
        parts.append(f"{router.used} of {router.weights.rows} experts")
    parts.append(f"{format_size(file.size)} in {_count(len(file.paths), 'file')}, mostly {next(iter(types(file)))}")
    return ", ".join(parts)


def types(file: ModelFile) -> dict[str, int]:
    """The bytes of each tensor type, the largest first."""
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type.name] += tensor.nbytes
    return dict(sizes.most_common())


def draft_heads(spec: ModelSpec) -> str:
    return f"{_count(len(spec.draft_heads), 'MTP head')} from {spec.draft_heads[0].join.tensor.path.name}"


def quantization(file: ModelFile) -> str:
    """As its maker named it, such as Q4_K_M; failing that, the type that most of its bytes have."""
    names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType if kind is not LlamaFileType.GUESSED}
    stated = file.metadata.get("general.file_type")
    return names[stated] if type(stated) is int and stated in names else next(iter(types(file)))


def threads(plan: ThreadPlan) -> str:
    decode, prefill = map(len, plan.teams)
    return f"{decode} for generation and {prefill} for prompts, on node {format_ranges(plan.nodes)}"


def memory(plan: Plan) -> str:
    line = f"needs {format_size(plan.memory.needed)}; {format_size(plan.memory.available)} is free"
    if plan.memory.file_backed_bytes:
        line += f"; {format_size(plan.memory.file_backed_bytes)} of experts are left in their files"
    return line


def kv(plan: Plan, spec: ModelSpec, chosen: bool) -> str:
    """`chosen`: whether the context was left to us."""
    context, trained = plan.kv.context, spec.trained_context
    note = f"the model was trained for {trained}"
    if context == trained:
        note = "as trained"
    elif chosen and not plan.memory.refusal:
        note = f"the most that fits; {note}"
    state = f", recurrent states of {format_size(plan.kv.state_bytes)}" if plan.kv.state_bytes else ""
    return (
        f"{format_size(plan.kv.running_bytes)} (K {plan.limits.key_type}, V {plan.limits.value_type}{state}) "
        f"for a context of "
        f"{context} tokens ({note}), and up to {format_size(plan.kv.cache_bytes)} for earlier requests"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
