"""A GGUF on disk: its header, and a read-only view of its tensors."""

from surgery.model_file.file import SHARD_NAME, SPLIT_KEYS, ModelFile, TensorInfo

__all__ = ["SHARD_NAME", "SPLIT_KEYS", "ModelFile", "TensorInfo"]
