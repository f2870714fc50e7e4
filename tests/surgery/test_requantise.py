import hashlib
import json
import re
from dataclasses import replace
from importlib.metadata import EntryPoint, EntryPoints

import gguf
import numpy as np
import pytest

import surgery
from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile
from surgery.model_file.types import file_type_of
from surgery.plan import plan
from surgery.plan.edits import Requantise, Slice
from surgery.plan.requantising import requantisable
from surgery.provenance import encoders
from surgery.provenance.descent import history_of
from surgery.provenance.removal import Provenance, write
from surgery.provenance.replay import replay
from surgery.provenance.verify import verify
from surgery.support.errors import SurgeryError
from surgery.writing import stream
from testkit import llama_cpp
from tests.support.commands import run
from tests.support.encodings import encoded, mixed
from tests.support.schemas import faults

ENCODING = {"encoder": "rounding", "note": [1, 2]}
CUTS = ["block:1", "expert:0.1", "expert:2.0", "expert:3.3"]


def rounding(parent, edits, encoding, scratch, corpus, show_progress):
    """An encoder. Any text that it is given stands for another machine, whose rounding differs."""
    assert encoding == ENCODING
    assert scratch.is_dir()
    typed = [edit for edit in edits if isinstance(edit, Requantise)]
    return {edit.tensor: encoded(parent.path, edit.tensor, edit.type_name).packed ^ bool(corpus) for edit in typed}


@pytest.fixture
def installed(monkeypatch):
    entry = EntryPoint("rounding", f"{__name__}:rounding", encoders.GROUP)
    monkeypatch.setattr(encoders, "entry_points", lambda group: EntryPoints([entry]).select(group=group))


@pytest.fixture
def parent(tiny):
    return tiny("granitemoe")


@pytest.fixture
def made(parent, tmp_path):
    edits, provenance = [*CUTS, *mixed(parent)], Provenance(encoding=ENCODING, fit={"size": 1})
    return write(plan(ModelFile.open(parent), edits, "stock"), tmp_path / "child.gguf", provenance)


def test_only_the_named_tensors_change_and_the_file_is_stock(tiny, tmp_path):
    edit = encoded(tiny(), "blk.2.ffn_down.weight", "Q4_0")
    removal = surgery.remove(tiny(), [edit], tmp_path / "child.gguf")
    before, after = (
        {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors} for path in (tiny(), removal.path)
    )

    assert [name for name in before if before[name].data.tobytes() != after[name].data.tobytes()] == [edit.tensor]
    assert (after[edit.tensor].tensor_type.name, after[edit.tensor].data.tobytes()) == ("Q4_0", edit.packed.tobytes())
    assert removal.record["recipe"]["form"] == "stock"
    assert removal.record["tensors_changed"] == [
        {
            **{"name": edit.tensor, "type": "Q4_0", "parent_type": "F32", "shape": [64, 192], "bytes": 64 * 6 * 18},
            **{"content": "encoded", "sha256": hashlib.sha256(edit.packed).hexdigest()},
        }
    ]


def test_a_plan_without_bytes_has_the_exact_size_and_cannot_be_written(made, parent, tmp_path):
    edits = [*CUTS, *(replace(edit, packed=None) for edit in made.plan.requantised)]

    assert plan(ModelFile.open(parent), edits, "stock").size == made.path.stat().st_size
    assert surgery.remove(parent, edits, form="stock", dry_run=True).record["bytes_freed"] == made.record["bytes_freed"]
    with pytest.raises(SurgeryError, match="its new bytes were not given"):
        surgery.remove(parent, edits, tmp_path / "other.gguf", form="stock")


@pytest.mark.parametrize("chunk_bytes", [1000, 1 << 20])
def test_a_slice_keeps_the_survivors_of_a_read_only_map(parent, tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(stream, "CHUNK_BYTES", chunk_bytes)
    edit = encoded(parent, "blk.0.ffn_up_exps.weight", "Q4_0")
    np.save(tmp_path / "packed.npy", edit.packed)
    mapped = Requantise(edit.tensor, "Q4_0", np.load(tmp_path / "packed.npy", mmap_mode="r"))
    child = surgery.remove(parent, [mapped, *(Slice(block, (1,)) for block in range(4))], tmp_path / "child.gguf").path

    assert ModelFile.open(child).data(edit.tensor).tobytes() == edit.packed[[0, 2, 3]].tobytes()
    assert "digest" not in vars(mapped), "nothing here needs it"


def test_a_zeroed_tensor_shrinks_to_its_new_type_and_needs_no_bytes(tiny, tmp_path):
    edits = ["mlp:1", Requantise("blk.1.ffn_down.weight", "Q4_0")]
    zeroed = surgery.remove(tiny(), edits, tmp_path / "zeroed.gguf", form="zeroed")

    assert zeroed.record["bytes_freed"] == 64 * 192 * 4 - 64 * 6 * 18
    assert verify(ModelFile.open(zeroed.path), ModelFile.open(tiny())).ok
    assert plan(ModelFile.open(tiny()), edits).bytes_freed == plan(ModelFile.open(tiny()), "mlp:1").bytes_freed


@pytest.mark.parametrize(("most", "label"), [("Q4_K", "Q4_K_M"), ("IQ3_XXS", "IQ3_XXS"), ("BF16", "BF16")])
def test_the_file_is_named_after_the_type_that_holds_most_weights(tiny, most, label):
    file = ModelFile.open(tiny(width=256, blocks=1))
    edits = [Requantise(t.name, most if "ffn" in t.name else "Q8_0") for t in requantisable(Anatomy.of(file))]
    fields = plan(file, edits).fields

    assert file_type_of({key: field.value for key, field in fields.items()}) == label
    assert fields["general.quantization_version"].value == 2


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ([("blk.0.attn_norm.weight", "Q8_0")], "not a matrix"),
        ([("blk.0.attn_q.weight", "Q4_K_M")], "'Q4_K_M' is not a type of weights"),
        ([("blk.0.attn_q.weight", "Q8_K")], "'Q8_K' is not a type of weights"),
        ([("blk.0.attn_q.weight", "Q4_K")], "groups of 256 weights, and its rows hold 64"),
        ([("blk.0.attn_q", "Q8_0")], "no such tensor"),
        ([("output.weight", "Q8_0"), ("output.weight", "Q4_0")], "requantised twice"),
        ([("output.weight", "Q8_0", np.zeros((320, 36), np.uint8))], r"must be \[320, 68\]"),
        ([("output.weight", "F16", np.zeros((320, 64), np.float16))], "contiguous array of uint8"),
    ],
)
def test_refusals(tiny, edits, message):
    with pytest.raises(SurgeryError, match=message):
        plan(ModelFile.open(tiny()), [Requantise(*edit) for edit in edits])


@pytest.mark.parametrize("options", [{"encoding": {}}, {"fit": {"kld": float("nan")}}, {"fit": [1]}])
def test_what_a_record_could_not_hold_is_refused_before_any_work(tiny, tmp_path, options):
    with pytest.raises(SurgeryError, match=r"must name its encoder|plain values"):
        write(plan(ModelFile.open(tiny()), mixed(tiny())), tmp_path / "child.gguf", Provenance(**options))
    assert not list(tmp_path.iterdir())


def test_edits_are_equal_when_their_bytes_are(tiny):
    first, again = (encoded(tiny(), "output.weight", "Q4_0") for _ in range(2))
    other = replace(first, packed=first.packed ^ 1)

    assert (first, str(first)) == (again, str(again))
    assert first != other
    assert str(first) != str(other)
    assert str(replace(first, known_digest="abc")) == "type:output.weight=Q4_0~abc"


def test_verify_holds_requantised_tensors_to_their_hashes(made, parent):
    said = run("surgery", "verify", str(made.path), "--parent", str(parent))
    assert "without block:1, 3 experts, and with 29 tensors requantised, in the stock form" in said

    with made.path.open("r+b") as file:
        file.seek(ModelFile.open(made.path).place("blk.1.ffn_up_exps.weight")[1] + 100)
        file.write(b"\x01\x02\x03")
    difference = verify(ModelFile.open(made.path), ModelFile.open(parent)).difference
    assert difference == "the requantised tensor blk.1.ffn_up_exps.weight does not have its recorded SHA-256"


def test_verify_notices_a_recipe_with_another_type(made, parent):
    path = made.path.with_name("SURGERY.json")
    document = json.loads(path.read_bytes())
    document["surgeries"][0]["recipe"]["types"]["blk.0.attn_q.weight"] = "Q5_0"
    path.write_text(json.dumps(document))

    assert "blk.0.attn_q.weight is " in verify(ModelFile.open(made.path), ModelFile.open(parent)).difference


def test_a_replay_gets_the_bytes_from_the_encoder(made, parent, installed, tmp_path):
    (recipe := tmp_path / "recipe.json").write_text(json.dumps(made.record["recipe"]))
    (folder := tmp_path / "again").mkdir()

    assert replay(recipe, parent, folder / "again.gguf").sha256 == made.sha256
    with pytest.raises(SurgeryError, match="only with the same instruction set"):
        replay(made.path.with_name("SURGERY.json"), parent, folder / "other.gguf", corpus="text.txt")
    assert sorted(path.name for path in folder.iterdir()) == ["SURGERY.json", "again.gguf"]


def test_a_replay_without_its_encoder_is_refused(made, parent, tmp_path):
    recipe = made.record["recipe"]
    for changed, message in (
        (recipe, "needs the encoder 'rounding', which is not installed"),
        ({key: recipe[key] for key in recipe if key != "encoding"}, "does not say how they were encoded"),
    ):
        (tmp_path / "recipe.json").write_text(json.dumps(changed))
        with pytest.raises(SurgeryError, match=message):
            replay(tmp_path / "recipe.json", parent, tmp_path / "again.gguf")


def test_a_recipe_with_types_has_a_version_that_the_first_release_refuses(made, tiny):
    recipe = made.record["recipe"]

    assert (recipe["schema_version"], made.record["fit"]) == ("gguf-surgery.recipe.v2", {"size": 1})
    assert faults(recipe | {"schema_version": "gguf-surgery.recipe.v1"})
    assert surgery.remove(tiny(), "attn:1", dry_run=True).record["recipe"]["schema_version"].endswith(".v1")


def test_another_quantisation_of_the_parent_does_not_inherit_the_history(tiny, tmp_path):
    edits = mixed(tiny(), ["Q8_0"])
    fitted = surgery.remove(tiny(), [replace(e, packed=nudged(e.packed)) for e in edits], tmp_path / "fitted.gguf").path
    (tmp_path / "elsewhere").mkdir()
    preset = surgery.remove(tiny(), edits, tmp_path / "elsewhere/preset.gguf").path.rename(tmp_path / "preset.gguf")
    (padded := tmp_path / "padded.gguf").write_bytes(fitted.read_bytes() + bytes(32))

    assert history_of(ModelFile.open(preset)).note is None
    assert history_of(ModelFile.open(padded)).inferred["child"]["name"] == "fitted.gguf"


def nudged(packed):
    """One weight is rounded the other way, in a row that no sample takes."""
    packed = packed.copy()
    packed[1, 5] ^= 1
    return packed


def test_views_stay_short_however_the_types_are_mixed(tiny, tmp_path):
    parent, random = tiny("granitemoe", blocks=24), np.random.default_rng(0)
    edits = mixed(parent, random.choice(["Q4_0", "Q5_0", "Q5_1", "Q8_0"], 200).tolist())
    child = surgery.remove(parent, ["expert:0-23.2", *edits], tmp_path / "child.gguf").path
    inspected, compared = run("surgery", "inspect", str(child)), run("surgery", "diff", str(parent), str(child))

    assert len(inspected.splitlines()) < 30
    assert len(re.findall(r"blk\.N\.(?!ffn_gate_inp)", compared)) == 7
    lost = json.loads(run("surgery", "diff", str(parent), str(child), "--json"))["experts_lost"]
    assert lost == [{"block": block, "experts": [2]} for block in range(24)]


@pytest.mark.parametrize(
    ("variant", "cuts"), [("llama", ["block:0"]), ("granitemoe", []), ("gemma4-e", []), ("gpt2", [])]
)
def test_llama_quantize_gives_each_tensor_its_planned_type(tiny, variant, cuts, tmp_path):
    parent = ModelFile.open(tiny(variant, width=256, blocks=9 if variant == "gemma4-e" else 2))
    types, tensors = ["Q4_0", "F16", "Q5_0", "Q6_K", "Q4_1", "Q8_0", "Q4_0"], requantisable(Anatomy.of(parent))
    # Some stay as they are, which must be said too.
    edits = [Requantise(tensor.name, types[index % 7]) for index, tensor in enumerate(tensors) if index % 9 != 4]
    planned = plan(parent, [*cuts, *edits], "stock")
    (tmp_path / "types.txt").write_text(planned.tensor_type_file())
    source = surgery.remove(parent, cuts, tmp_path / "cut.gguf", form="stock").path if cuts else parent.path

    # llama-quantize ignores the types that it is given unless the base type is a quantised one. No tensor falls to it.
    llama_cpp.quantize(source, tmp_path / "out.gguf", "Q8_0", "--tensor-type-file", str(tmp_path / "types.txt"))

    written = ModelFile.open(tmp_path / "out.gguf").tensors
    assert {name: tensor.type for name, tensor in written.items()} == {p.info.name: p.info.type for p in planned.pieces}


@pytest.mark.parametrize("variant", ["granitemoe", "gemma4-e", "gpt2"])
def test_the_tensors_that_may_be_requantised_are_those_that_llama_quantize_changes(tiny, variant, tmp_path):
    written = ModelFile.open(llama_cpp.quantize(tiny(variant), tmp_path / "out.gguf", "Q8_0")).tensors

    assert {tensor.name for tensor in requantisable(Anatomy.of(ModelFile.open(tiny(variant))))} == {
        name for name, tensor in written.items() if tensor.type.name == "Q8_0"
    }
