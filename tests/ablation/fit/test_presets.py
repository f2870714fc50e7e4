import numpy as np
import pytest

from ablation.fit.presets import PRESETS, preset_types
from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile
from surgery.model_file.imatrix import Importance, write_imatrix
from testkit import llama_cpp


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("llama", {"width": 256, "blocks": 17}),
        ("qwen3", {"width": 256, "blocks": 8, "keys": {"attention.head_count_kv": 1}}),
        ("granitemoe", {"width": 256}),
        ("granitemoe", {"width": 256, "keys": {"expert_count": 8}}),
        ("phi3", {"width": 256}),
        ("gemma4-e", {"width": 256}),
        ("llama", {}),
    ],
)
def test_each_tensor_gets_the_type_that_llama_quantize_plans(tiny, tmp_path, variant, options):
    path = tiny(variant, **options)
    anatomy = Anatomy.of(ModelFile.open(path))
    imatrix = tmp_path / "imatrix.gguf"  # the rules ask only whether there is one
    write_imatrix(imatrix, {"other.weight": Importance(np.ones((1, 32)), np.ones(1))}, ["text"], 1, 32)
    for preset in PRESETS:
        assert preset_types(anatomy, preset) == llama_cpp.planned_types(path, preset, "--imatrix", imatrix), preset
