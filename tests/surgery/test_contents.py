import shutil

import numpy as np
import pytest

from surgery import remove
from surgery.model_file import ModelFile
from surgery.model_file.contents import find_hole
from surgery.support.errors import SurgeryError
from tests.support.tiny import VARIANTS


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_form_of_a_cut_looks_like_a_hole(tiny, tmp_path, variant):
    models = [tiny(variant)]
    for form in ("zeroed", "stock"):
        last = ModelFile.open(models[0]).get(f"{ModelFile.open(models[0]).architecture}.block_count") - 1
        try:
            models.append(remove(models[0], f"attn:0,mlp:0,attn:{last},mlp:{last}", tmp_path / form, form=form).path)
        except SurgeryError:
            assert form == "stock" or variant == "deci"
    assert [find_hole(ModelFile.open(model)) for model in models] == [None] * len(models)


def test_padding_and_dead_experts_are_no_holes(tiny):
    plain = ModelFile.open(tiny("llama-experts"))
    zeroed = {"token_embd.weight": np.s_[-40:], "blk.1.ffn_down_exps.weight": np.s_[2]}
    zeroed |= {"blk.1.attn_q.weight": np.s_[16:48], "blk.2.attn_output.weight": np.s_[:, 32:]}
    tensors = {name: plain.data(name).view(np.float32).reshape(plain.tensors[name].shape).copy() for name in zeroed}
    for name, part in zeroed.items():
        tensors[name][part] = 0

    assert find_hole(ModelFile.open(tiny("llama-experts", tensors=tensors))) is None


@pytest.mark.parametrize("tensor_type", ["F32", "BF16", "Q4_0"])
def test_missing_pages_are_found(tiny, tmp_path, tensor_type):
    whole, random = tiny(tensor_type=tensor_type, width=256), np.random.default_rng(0)
    first = min(offset for _, offset in map(ModelFile.open(whole).place, ModelFile.open(whole).tensors))
    size, missed = whole.stat().st_size, []
    for trial in range(20):
        start = int(random.integers(first // 4096 + 1, size // 4096 - 8)) * 4096
        with shutil.copyfile(whole, tmp_path / f"{trial}.gguf").open("r+b") as file:
            file.seek(start)
            file.write(bytes(size - start if trial % 2 else 8 * 4096))
        if not find_hole(ModelFile.open(tmp_path / f"{trial}.gguf")):
            missed.append(trial)
    assert missed == []
