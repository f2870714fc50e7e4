"""A network runs from any source of tensors, such as a lazy transform of a file."""

import shutil

import numpy as np
import pytest

from engine.devices import open_backend
from engine.generation.model import Model
from engine.network import UNCUT, Network, guard_files
from surgery.model_file import ModelFile
from surgery.model_file.transformed import Transformed
from surgery.support.errors import SurgeryError
from tests.support.tiny import EVERY_VARIANT, TOKENS

SCALES = 2.0 ** np.random.default_rng(0).integers(-2, 3, 64)  # powers of two, which round nothing


def logits(source):
    return Model(Network(source, open_backend("cpu")), UNCUT).logits(TOKENS)


def readers(network, norm):
    """The matrices that multiply a norm's output, or experts' copies of it. Gemma 4's experts have their own norm."""
    mixers = "attn_q attn_k attn_v attn_qkv attn_gate attn_q_a attn_kv_a_mqa attn_qkv_gate shortconv.in_proj"
    mixers += " ssm_in ssm_ba ssm_alpha ssm_beta ssm_beta_alpha"
    stems = {*mixers.split(), "ffn_gate", "ffn_up", "ffn_gate_shexp", "ffn_up_shexp", "ffn_gate_inp_shexp"}
    for step in network.steps:
        if norm in step.vectors:
            prefix = f"blk.{step.block}."
            if prefix + "ffn_latent_down" in step.matrices:
                stems |= {"ffn_gate_inp", "ffn_latent_down"}
            elif prefix + "pre_ffw_norm_2" not in step.vectors:
                stems |= {"ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"}
            yield from (name for name in step.matrices if len(step.matrices) == 1 or name[len(prefix) :] in stems)


@pytest.mark.parametrize("variant", [name for name in EVERY_VARIANT if name != "gemma3-62"])
def test_folding_a_scale_between_norms_and_their_readers_gives_equal_logits(tiny, variant):
    file = ModelFile.open(tiny(variant))
    network = Network(file, open_backend("cpu"))
    stems = {"attn": "attn_norm", "mlp": network.anatomy.family.mlp_norm}
    norms = [f"blk.{step.block}.{stems[step.kind]}" for step in network.steps if step.kind in stems]
    vectors = {f"{norm}.{suffix}" for norm in norms for suffix in ("weight", "bias")} & file.tensors.keys()
    matrices = {f"{name}.weight" for norm in norms for name in readers(network, norm)}

    scaled = Transformed(file, dict.fromkeys(vectors, lambda values: values * SCALES))
    folded = Transformed(scaled, dict.fromkeys(matrices, lambda values: values / SCALES))

    np.testing.assert_array_equal(logits(folded), logits(file))
    assert not np.allclose(logits(scaled), logits(file), atol=0.01)


def test_a_transform_waits_until_it_is_read_and_leaves_other_tensors_their_bytes(tiny):
    file, calls, name = ModelFile.open(tiny(tensor_type="Q8_0")), [], "blk.1.ffn_up.weight"
    source = Transformed(file, {name: lambda values: calls.append(1) or -values})

    assert not calls and (source.tensors[name].type.name, file.tensors[name].type.name) == ("F32", "Q8_0")
    np.testing.assert_array_equal(source.values(name), -file.values(name))
    assert np.shares_memory(source.data("blk.1.ffn_down.weight"), file.data("blk.1.ffn_down.weight"))


def test_what_a_transform_cannot_be_is_refused(tiny):
    file = ModelFile.open(tiny())
    with pytest.raises(SurgeryError, match="has no such tensor"):
        Transformed(file, {"blk.1.ffn_up": np.negative})
    with pytest.raises(SurgeryError, match=r"gives the shape \[32\], not \[64\]"):
        logits(Transformed(file, {"output_norm.weight": lambda values: values[:32]}))
    with pytest.raises(SurgeryError, match="is not a GGUF file"):  # its hash would be taken for the parent's
        Network(Transformed(file, {}), open_backend("cpu")).file.sha256()


def test_a_change_to_the_file_beneath_is_noticed(tiny, tmp_path):
    path = shutil.copy(tiny(), tmp_path / "model.gguf")
    network = Network(Transformed(ModelFile.open(path), {}), open_backend("cpu"))

    with pytest.raises(SurgeryError, match="changed while"), guard_files(network), path.open("ab") as file:
        file.write(b"more")
