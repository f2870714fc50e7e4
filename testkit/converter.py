"""What llama.cpp's converter makes of the tiny checkpoints, stored for the tests that hold the importer to it.

python -m testkit.converter LLAMA_CPP_SOURCE tests/surgery/importer/converted.json
"""

import hashlib
import json
import logging
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

# These come of exponentials and powers, whose last bit depends on the library.
_COMPUTED = re.compile(r"rope_freqs\.weight|.*\.ssm_a")


def write_checkpoint(name: str, folder: Path) -> Path:
    from testkit import checkpoints

    if name in checkpoints.QUANTISED:
        checkpoints.quantised_checkpoint(name, folder)
    else:
        checkpoints.random_checkpoint(name, folder, "bfloat16")
    return folder


def tensor_hashes(file) -> dict[str, str]:
    """For the tensors of one name in all blocks, a hash of their names, types, shapes and bytes."""
    import ml_dtypes

    digests = defaultdict(hashlib.sha256)
    for name, tensor in sorted(file.tensors.items()):
        data = file.values(name).astype(ml_dtypes.bfloat16) if _COMPUTED.fullmatch(name) else file.data(name)
        digest = digests[re.sub(r"^blk\.\d+\.|\.weight$", "", name)]
        digest.update(f"{name} {tensor.type.name} {[size for size in tensor.shape if size > 1]}".encode())
        digest.update(data.tobytes())
    return {name: digest.hexdigest()[:8] for name, digest in digests.items()}


def convert(folder: Path, out: Path) -> Path:
    """As `convert_hf_to_gguf.py --outtype bf16 --no-mtp`. It knows no tiny model's tokenizer, so that is left out."""
    import conversion
    import gguf

    settings = conversion.ModelBase.load_hparams(folder, False)
    kind = conversion.get_model_class(conversion.get_model_architecture(settings, conversion.ModelType.TEXT))
    kind.no_mtp = True
    kind._SHARED_INPUT_MERGES = ()  # which fuse Qwen 3.5's matrices in a way that no tested build loads
    # `transformers` gives every Nemotron-H a count of experts, by which the converter takes it to have them.
    stated = json.loads((folder / "config.json").read_bytes())
    options = {"hparams": stated} if "hybrid_override_pattern" in stated else {}
    model = kind(folder, gguf.LlamaFileType.MOSTLY_BF16, out, eager=True, **options)
    getattr(model, "impl", model).set_vocab = lambda: None
    model.write()
    return out


def main(tree: str, output: str) -> None:
    # The converter needs its own `gguf`, so nothing that imports that is imported before.
    sys.path[:0] = [tree, str(Path(tree, "gguf-py"))]
    sys.dont_write_bytecode = True
    logging.disable(logging.WARNING)
    from surgery.model_file import ModelFile
    from testkit.checkpoints import CONFIGS, QUANTISED

    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in (*CONFIGS, *QUANTISED):
            file = ModelFile.open(convert(write_checkpoint(name, Path(scratch, name)), Path(scratch, f"{name}.gguf")))
            keys = {key: file.get(key) for key in file.fields if not key.startswith("general.")}
            keys = {key.removeprefix(f"{file.architecture}."): value for key, value in keys.items()}
            made = {"architecture": file.architecture, "keys": keys, "tensors": tensor_hashes(file)}
            lines.append(f"{json.dumps(name)}: {json.dumps(made, separators=(',', ':'))}")
    Path(output).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
