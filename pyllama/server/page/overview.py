"""What the status view shows. It is the page's own, so its shape may change with the page."""

from pathlib import Path

from pyllama.hardware.cgroup import read_cgroup
from pyllama.hardware.usage import machine_usage, process_usage
from pyllama.server.http import wire
from pyllama.server.http.wire import Json, Response
from pyllama.server.service import Call

_REQUEST_FIELDS = ("id", "max_tokens", "prompt_tokens", "cached_tokens", "computed_tokens", "generated_tokens")
_TOTALS = ("cached_tokens", "prompt_tokens", "prompt_seconds", "generated_tokens", "first_tokens", "generated_seconds")
_SOURCES = ("memory_tokens", "disk_tokens", "read_ahead_tokens")  # of the cached ones


async def overview(call: Call) -> Response:
    engine = call.model.engine
    status = engine.status()
    running = [
        {"slot": number} | {name: getattr(slot.request, name) for name in _REQUEST_FIELDS}
        for number, slot in enumerate(status.slots)
        if slot.running
    ]
    return wire.json_response(
        {
            "model": {"parameters": engine.file.parameters, "bytes": engine.file.size, "context": engine.context},
            "placement": engine.placement,
            "kv": {
                "running_bytes": status.running_bytes,
                "running_limit": engine.kv.running_bytes,
                "cache_bytes": status.cache_bytes,
                "cache_limit": status.cache_limit,
                "disk_bytes": status.disk_bytes,
                "disk_limit": status.disk_limit,
            },
            "memory": _memory(),
            "slots": len(status.slots),
            "running": running if call.options.slots else None,  # --no-slots keeps single requests private
            "busy": len(running),
            "waiting": status.waiting,
            "totals": {name: getattr(status.totals, name) for name in _TOTALS + _SOURCES},
        }
    )


def _memory() -> Json:
    machine = machine_usage()
    return {
        "resident": process_usage().resident,
        "limit": read_cgroup(Path("/")).memory_limit,
        "total": machine.memory,
        "available": machine.available,
    }
