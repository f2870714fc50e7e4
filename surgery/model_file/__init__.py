"""A GGUF on disk: its header, and a read-only view of its tensors."""

from surgery.model_file.file import SHARD_NAME, SPLIT_KEYS, ModelFile, TensorInfo
from surgery.model_file.source import TensorSource

__all__ = ["SHARD_NAME", "SPLIT_KEYS", "ModelFile", "TensorInfo", "TensorSource"]
