"""Tells one model from another without reading all of it. Slot files hold the result, so the recipe must not change."""

import hashlib
import json
import os
from contextlib import ExitStack

from pyllama.modelfile.files import unreadable
from pyllama.modelfile.shards import ModelFile

_SAMPLES, _SAMPLE_BYTES = 4, 1024  # of each tensor: a fine-tune has the same headers as its base


def fingerprint(model: ModelFile) -> str:
    """Covers what decides the logits of given tokens, and so not the names, the chat template or the sharding."""
    prefix = f"{model.metadata.get('general.architecture')}."
    keys = {key: value for key, value in model.metadata.items() if key.startswith(prefix)}
    digest = hashlib.sha256(json.dumps(keys, sort_keys=True).encode())
    try:
        with ExitStack() as stack:
            files = {path: stack.enter_context(path.open("rb", buffering=0)) for path in model.paths}
            for name, tensor in sorted(model.tensors.items()):
                digest.update(json.dumps([name, int(tensor.type), tensor.shape]).encode())
                size = min(_SAMPLE_BYTES, tensor.nbytes)
                for sample in range(_SAMPLES):
                    offset = tensor.offset + (tensor.nbytes - size) * sample // (_SAMPLES - 1)
                    digest.update(os.pread(files[tensor.path].fileno(), size, offset))
    except OSError as error:
        raise unreadable(model.path, error) from None
    return digest.hexdigest()
