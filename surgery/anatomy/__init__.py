"""A model's anatomy, stated once: the rewriter, the engine and the sweep all ask here."""

from surgery.anatomy.blocks import BlockSpec
from surgery.anatomy.model import Anatomy, Contents, declared_blocks, gemma3_slides, survey

__all__ = ["Anatomy", "BlockSpec", "Contents", "declared_blocks", "gemma3_slides", "survey"]
