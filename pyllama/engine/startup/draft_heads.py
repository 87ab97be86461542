"""Finds the MTP heads that the settings ask for."""

import logging
from pathlib import Path

from pyllama.engine.config import EngineConfig
from pyllama.errors import PyllamaError
from pyllama.modelfile import ModelFile, open_model
from pyllama.models import ModelSpec
from pyllama.models.draft_heads import has_draft_heads, with_draft_heads
from pyllama.models.loader import check_types
from pyllama.native.runtime import Isa

logger = logging.getLogger(__name__)


def with_heads_in_use(file: ModelFile, spec: ModelSpec, config: EngineConfig) -> ModelSpec:
    """Drafts change no reply, so heads that cannot be used get a warning, and the model runs without them."""
    if not config.drafts or config.draft_heads == 0:
        return spec
    most = min(filter(None, (config.draft_heads, config.draft_max)), default=None)
    if config.draft_model is not None:
        try:
            heads = open_model(Path(config.draft_model).expanduser())
            if has_draft_heads(heads):
                check_types(heads, Isa())
                return with_draft_heads(spec, config.overrides.applied_to_keys(heads), most)
            logger.warning("ignoring -md: %s has no MTP heads, and pyllama runs no second model", heads.path)
        except PyllamaError as error:
            logger.warning("ignoring -md: %s", error)
    try:
        return with_draft_heads(spec, file, most) if has_draft_heads(file) else spec
    except PyllamaError as error:
        logger.warning("the MTP heads are not used: %s", error)
        return spec
