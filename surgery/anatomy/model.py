"""Reads a header into blocks, and says which cuts they allow."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from surgery.anatomy.blocks import BlockSpec
from surgery.anatomy.cuts import KINDS, MAX_BLOCKS, Cut, parse_cuts
from surgery.anatomy.families import FAMILIES, UNKNOWN, Family
from surgery.anatomy.recurrence import LISTED, PERIOD, USUAL_PERIOD, Recurrence, recurs_by_number
from surgery.anatomy.roles import Role, role_of, split_name, stem_of
from surgery.model_file import TensorSource
from surgery.model_file.header import Field, TensorInfo
from surgery.support.errors import SurgeryError

_SURVEYED: WeakKeyDictionary[TensorSource, "Anatomy"] = WeakKeyDictionary()
_declared_block = lru_cache(MAX_BLOCKS)(BlockSpec)  # a model's hundreds of plans leave nearly every block as it was


@dataclass(frozen=True)
class Anatomy:
    architecture: str
    width: int
    vocabulary_size: int
    context_length: int
    per_layer_width: int
    experts: int
    blocks: tuple[BlockSpec, ...]
    absent: tuple[Cut, ...]  # the cuts that the header declares
    faults: tuple[str, ...]  # ways in which the tensors contradict the header
    doubt: str | None  # why no cut can be written, if the tensors' roles are not certain
    experts_used: int = 0  # by each token
    expert_groups: int = 1  # a token chooses some of these equal runs of experts, and then its experts within them
    expert_groups_used: int = 1
    # The whole header, by full name.
    fields: Mapping[str, Field] = field(default_factory=dict, compare=False, repr=False)
    tensors: Mapping[str, TensorInfo] = field(default_factory=dict, compare=False, repr=False)

    def get(self, key: str, default: Any = None) -> Any:
        return self.fields[key].value if key in self.fields else default

    @property
    def family(self) -> Family:
        return FAMILIES.get(self.architecture, UNKNOWN)

    @classmethod
    def of(cls, file: TensorSource) -> "Anatomy":
        """The anatomy of a sound model. A tensor missing from a live sublayer is an error, never a cut."""
        if not file.tensors:
            raise SurgeryError(f"{file.path} holds no tensors, only keys such as a vocabulary. Give a whole model.")
        anatomy = cls.survey(file)
        if anatomy.faults:
            raise SurgeryError(f"{file.path} is not a whole model: {anatomy.faults[0]}. Download or convert it again.")
        return anatomy

    @classmethod
    def survey(cls, file: TensorSource) -> "Anatomy":
        """The same, with the faults listed instead of raised."""
        if file not in _SURVEYED:
            _SURVEYED[file] = survey(file)
        return _SURVEYED[file]

    @property
    def expert_blocks(self) -> tuple[BlockSpec, ...]:
        return tuple(block for block in self.blocks if self.experts and block.has_experts)

    @property
    def trunk(self) -> tuple[BlockSpec, ...]:
        """The blocks that the logits come through: all but the multi-token-prediction heads."""
        return tuple(block for block in self.blocks if not block.is_prediction)

    @property
    def prediction_cuts(self) -> tuple[Cut, ...]:
        """Those that drop the multi-token-prediction heads, which changes no logit."""
        return tuple(Cut("block", block.index) for block in self.blocks if block.is_prediction)

    @property
    def state_bytes(self) -> int:
        """The recurrent mixers' float32 state, for one sequence of any length."""
        return sum(block.state_bytes for block in self.blocks)

    def mixer_of(self, cut: Cut) -> str | None:
        """The kind of mixer that a cut takes, in a family that has more than one."""
        block = self.blocks[cut.block]
        return block.mixer if self.family.recurrence and cut.covers("attn") and not block.is_prediction else None

    def extent(self, cut: Cut) -> Cut:
        """What a cut takes out of a file: the whole block, where a block is one sublayer."""
        return Cut("block", cut.block) if self.family.lone_sublayers else cut

    def kv_readers(self, index: int) -> tuple[int, ...]:
        """The blocks whose live attention reads the keys and values of block `index`."""
        return tuple(b.index for b in self.blocks if b.kv_donor == index and b.attends)

    def kv_bytes(self, kv_ctx: int, kv_cache: str = "full") -> int:
        """The whole model's f16 KV cache."""
        return sum(block.kv_bytes(kv_ctx, kv_cache) for block in self.blocks)

    def possible_cuts(self) -> tuple[Cut, ...]:
        """Every single cut of the trunk that `check` accepts, in order."""
        cuts = (Cut(kind, block.index) for block in self.trunk for kind in KINDS)
        return tuple(cut for cut in cuts if self._objection(cut) is None)

    def check(self, cuts: str | Iterable[str | Cut]) -> tuple[Cut, ...]:
        """Refuse a cut that is out of range, already absent or inside another. Returns the cuts, parsed and sorted."""
        parsed = parse_cuts(cuts)
        whole = {cut.block for cut in parsed if cut.kind == "block"}
        for cut in parsed:
            if objection := self._objection(cut):
                raise SurgeryError(f"cannot remove {cut}: {objection}.")
            if cut.kind != "block" and cut.block in whole:
                raise SurgeryError(f"{cut} is cut twice, since block:{cut.block} includes it. Name one of the two.")
        return parsed

    def _objection(self, cut: Cut) -> str | None:
        count = len(self.blocks)
        if not 0 <= cut.block < count:
            return f"block {cut.block} is out of range. The model has {count} blocks, numbered 0 to {count - 1}"
        block = self.blocks[cut.block]
        if block.is_prediction:
            objection = f"block {cut.block} is a multi-token-prediction head, which goes only whole: --drop-prediction"
            return None if cut.kind == "block" else objection
        if cut in self.absent or block.is_empty:
            return "it is already removed from this file"
        if cut.kind == "attn" and not block.has_attention:
            return f"block {cut.block} " + ("is recurrent, not attention" if block.is_recurrent else "has no attention")
        if cut.kind == "mlp" and not block.has_mlp:
            return f"block {cut.block} has no MLP"
        return None


class Contents(Protocol):
    """The keys and tensors of a file, or of one that is only planned."""

    path: Path
    fields: dict[str, Field]

    @property
    def architecture(self) -> str: ...

    @property
    def tensors(self) -> dict[str, TensorInfo]: ...


def survey(contents: Contents) -> Anatomy:
    return _AnatomyReader(contents, contents.tensors).anatomy()


def declared_blocks(contents: Contents) -> tuple[BlockSpec, ...]:
    """The blocks as the keys alone describe them, with no tensors: enough to count KV, and much quicker."""
    is_hybrid = FAMILIES.get(contents.architecture, UNKNOWN).recurrence  # its keys do not tell a repair from a mixer
    return tuple(_AnatomyReader(contents, contents.tensors if is_hybrid else {}).blocks())


def gemma3_slides(pattern: object, count: int, usual: int = 6) -> list[bool]:
    """Which blocks slide, where `Family.windows` is a period, in builds of llama.cpp that ignore an array."""
    period = pattern if isinstance(pattern, int) else usual
    return [period == 0 or index % period != period - 1 for index in range(count)]


class _AnatomyReader:
    """Reads one file's keys and tensor names into an Anatomy."""

    def __init__(self, file: Contents, tensors: dict[str, TensorInfo]) -> None:
        self.file, self.architecture, self.all_tensors = file, file.architecture, tensors
        self.family, self.known = FAMILIES.get(self.architecture, UNKNOWN), self.architecture in FAMILIES
        if not self.architecture:
            raise SurgeryError(f"{file.path} has no general.architecture, so it is not a model that can be cut or run.")
        self.count = self.whole("block_count")
        if not 0 < self.count <= MAX_BLOCKS:
            raise SurgeryError(f"{file.path} claims {self.count:,} blocks; from 1 to {MAX_BLOCKS:,} are supported.")
        self.width = self.whole("embedding_length")
        self.experts = self.whole("expert_count", 0)
        self.used = self.whole("expert_used_count", 0) if self.known else max(self.per_block("expert_used_count"))
        self.may_share = self.family.has_tail or not self.known  # per-layer inputs and KV; others ignore those keys
        self.per_layer_width = self.whole("embedding_length_per_layer_input", 0) if self.may_share else 0
        self.tensors: list[dict[str, TensorInfo]] = [{} for _ in range(self.count)]
        self.strays = []
        for name, tensor in tensors.items():
            if (parts := split_name(name)) and parts[0] < self.count:
                self.tensors[parts[0]][parts[1]] = tensor
            elif parts:
                self.strays.append(name)

    def anatomy(self) -> Anatomy:
        blocks = tuple(self.blocks())
        doubt = self.doubt(blocks)
        if doubt and not self.known:
            # Hybrids put 0 in the per-block arrays to mean "a block of the other kind", so only tensors can tell.
            blocks = tuple(map(_by_its_tensors, blocks))
        return Anatomy(
            architecture=self.architecture,
            width=self.width,
            vocabulary_size=self.vocabulary_size(),
            context_length=self.whole("context_length", 0),
            per_layer_width=self.per_layer_width,
            experts=self.experts,
            blocks=blocks,
            absent=tuple(_declared(blocks, self.family)) if self.known or not doubt else (),
            faults=tuple(self.faults(blocks)),
            doubt=doubt,
            experts_used=self.used,
            expert_groups=self.whole("expert_group_count", 1) or 1,
            expert_groups_used=self.whole("expert_group_used_count", 1) or 1,
            fields=self.file.fields,
            tensors=self.all_tensors,
        )

    def get(self, key: str, default: Any = None) -> Any:
        field = self.file.fields.get(f"{self.architecture}.{key}")
        if field and (field.count or 0) > MAX_BLOCKS:
            raise SurgeryError(f"{self.architecture}.{key} in {self.file.path} is {field.type_name}, far too long.")
        return field.value if field else default

    def whole(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if value is None:
            raise SurgeryError(f"{self.file.path} has no {self.architecture}.{key}, so it is not a language model.")
        if type(value) is not int or value < 0:
            raise SurgeryError(f"{self.architecture}.{key} in {self.file.path} is not a whole number of 0 or more.")
        return value

    def per_block(self, key: str, default: list[int] | None = None) -> list[int]:
        value = self.get(key, default)
        if not isinstance(value, list):
            return [self.whole(key, None if self.known else 0)] * self.count
        if len(value) != self.count or not all(isinstance(item, int) and item >= 0 for item in value):
            raise SurgeryError(
                f"{self.architecture}.{key} in {self.file.path} must hold one whole number for each of its "
                f"{self.count} blocks, but it is {self.file.fields[f'{self.architecture}.{key}'].type_name}."
            )
        return value

    def vocabulary_size(self) -> int:
        tokens, embedding = self.file.fields.get("tokenizer.ggml.tokens"), self.file.tensors.get("token_embd.weight")
        rows = embedding.shape[0] if embedding and embedding.shape else 0
        if tokens and tokens.count:  # Ollama's Gemma 3 lists an image token that has no row
            return min(tokens.count, rows or tokens.count)
        return self.whole("vocab_size", rows)

    def windows(self) -> list[int | None]:
        """Each block's window as llama.cpp sees it: it ignores the key in llama, qwen and phi3 files."""
        key = "attention.sliding_window_pattern"
        pattern = self.get(key)
        sliding: Sequence[int]
        if self.family.windows == "period" and not isinstance(pattern, list):
            sliding = gemma3_slides(pattern, self.count, self.family.window_period)
        elif self.family.windows != "none" or (not self.known and isinstance(pattern, list)):
            sliding = [int(pattern)] * self.count if isinstance(pattern, bool) else self.per_block(key)
        else:
            return [None] * self.count
        is_required = self.family.windows == "array" or self.family.one_rope
        window = self.whole("attention.sliding_window", None if is_required else 0)
        return [window if window and slides else None for slides in sliding]

    def recurrences(self, kv_heads: list[int], trunk: int) -> list[Recurrence | None]:
        """For each block, the recurrent mixer that the keys put in it, unless it has been cut or replaced."""
        if not self.family.recurrence:
            return [None] * self.count
        mixer = self.family.recurrence.read(self.width, self.whole)
        recurs: Sequence[int] = [not count for count in kv_heads]
        if self.family.recurs_by_number and self.get(LISTED) is not None:
            recurs = self.per_block(LISTED)
        elif self.family.recurs_by_number:
            if not (period := self.whole(PERIOD, USUAL_PERIOD)):
                raise SurgeryError(f"{self.architecture}.{PERIOD} in {self.file.path} is 0, and should be 1 or more.")
            recurs = recurs_by_number(period, self.count)
        return [mixer if recurs[index] and index < trunk else None for index in range(self.count)]

    def hybrid(self, block: BlockSpec, recurrence: Recurrence | None) -> BlockSpec:
        """A hybrid's header gives every block the attention's head count, whatever its kind."""
        if self.family.lone_sublayers and block.has_mlp:
            return replace(block, heads=0, kv_heads=0)
        if self.family.lone_sublayers:  # its one norm is the mixer's
            block = replace(block, mlp_norm=UNKNOWN.mlp_norm)
        is_repaired = block.is_linear and "attn_output.weight" in block.tensors
        if not recurrence or not block.heads or is_repaired:
            return block
        return replace(block, kv_heads=0, is_recurrent=True, recurrence=recurrence)

    def blocks(self) -> Iterator[BlockSpec]:
        heads = self.per_block("attention.head_count")
        kv_heads = self.per_block("attention.head_count_kv", heads)
        if self.experts and not self.get("feed_forward_length"):  # not a declaration: some expert models leave it out
            mlp_widths = self.per_block("expert_feed_forward_length")
        else:
            mlp_widths = self.per_block("feed_forward_length")
        expert_widths = self.per_block("expert_feed_forward_length", [0] * self.count)
        sharing = self.used if self.family.experts_share_width and self.used else 1
        usual = self.width // next((count for count in heads if count), 1)
        key_size = self.whole("attention.key_length", usual)
        value_size = self.whole("attention.value_length", key_size)
        if self.family.latent_attention and all(self.whole(f"attention.{x}_length_mla", 0) for x in ("key", "value")):
            value_size = 0  # the values are the start of the keys
        sliding_key_size = self.whole("attention.key_length_swa", key_size)
        sliding_value_size = self.whole("attention.value_length_swa", value_size)
        windows = self.windows()
        owners = self.count - (self.whole("attention.shared_kv_layers", 0) if self.may_share else 0)
        last_owner = {windows[index]: index for index in range(owners)}
        predictors = self.count - self.whole("nextn_predict_layers", 0)
        dense = self.whole("leading_dense_block_count", 0) if self.family.mixture.leading_dense else 0
        recurrences = self.recurrences(kv_heads, predictors)
        for index, (window, tensors) in enumerate(zip(windows, self.tensors, strict=True)):
            if index >= owners and window not in last_owner:
                raise SurgeryError(
                    f"block {index} of {self.file.path} shares its KV, but no block of its kind owns any."
                )
            sizes = (sliding_key_size, sliding_value_size) if window else (key_size, value_size)
            donor = last_owner[window] if index >= owners else None
            block = _declared_block(index, heads[index], kv_heads[index], *sizes, window, donor, mlp_widths[index])
            if not tensors and not self.experts and index < predictors and not self.family.recurrence:
                yield block
                continue
            roles, down = list(map(role_of, tensors)), tensors.get("ffn_down_exps.weight")
            # Runtimes differ in which key gives the experts' width, so the tensor is asked first.
            stated = expert_widths[index] or mlp_widths[index] // sharing
            expert_width = down.shape[-1] if down and down.shape else stated
            block = replace(
                block,
                is_recurrent=Role.RECURRENT in roles,
                is_prediction=index >= predictors or Role.PREDICTION in roles,
                tensors=tensors,
                expert_width=expert_width if self.experts and index >= dense else 0,
                mlp_norm=self.family.mlp_norm,
            )
            yield self.hybrid(block, recurrences[index]) if self.family.recurrence and index < predictors else block

    def doubt(self, blocks: tuple[BlockSpec, ...]) -> str | None:
        """Why the tensors' roles are not certain. An unknown architecture passes only if it is laid out like llama."""
        known, unknown = self.known, f"the architecture {self.architecture} is not supported"
        if self.strays:
            return f"{self.strays[0]} lies beyond the model's {self.count} blocks"
        for block in blocks:
            if block.is_recurrent and not block.recurrence:
                return f"block {block.index} of this {self.architecture} model is recurrent, which is not supported"
        for block in (block for block in blocks if not block.is_prediction):
            strange = block.named(Role.UNKNOWN, *([] if self.family.has_tail else [Role.BLOCK]))
            for name in (*strange, *filter(self.family.is_foreign, block.tensors)):
                return ("" if known else f"{unknown}, and ") + f"the role of blk.{block.index}.{name} is not known"
            stems = set(map(stem_of, block.tensors))
            plain = (
                block.kv_donor is None
                and block.has_attention == ("attn_output" in stems)
                and block.has_mlp == bool(stems & {"ffn_down", "ffn_down_exps"})
                and (not block.is_linear or not stems & {"attn_q", "attn_qkv"})
            )
            if not known and not plain:
                return f"{unknown}, and block {block.index} is not a plain attention followed by an MLP"
        if not known and self.get("attention.causal") is False:
            return f"{unknown}, and it is an encoder"
        return None

    def faults(self, blocks: tuple[BlockSpec, ...]) -> Iterator[str]:
        if not self.known:
            return
        for block in (block for block in blocks if not block.is_prediction):
            if block.recurrence and (fault := block.recurrence.fault()):
                yield fault
            for name in block.missing(self.family, self.experts > 0, self.per_layer_width > 0):
                yield f"tensor {name} is missing, and the header does not declare that sublayer removed"
            for name in block.undeclared():
                yield f"tensor {name} is present, but the header declares that sublayer removed"
            matrix = block.tensors.get("attn_output.weight")
            if block.is_linear and matrix and matrix.shape != (self.width, self.width):
                yield f"block {block.index} has heads but no KV heads, so {matrix.name} should be square and is not"
            if block.kv_donor is not None and block.heads and block.kv_heads and not blocks[block.kv_donor].kv_heads:
                yield f"block {block.index} reads the keys and values of block {block.kv_donor}, which has none"


def _declared(blocks: Iterable[BlockSpec], family: Family) -> Iterator[Cut]:
    for block in (block for block in blocks if not block.is_prediction):
        if block.is_empty:
            yield Cut("block", block.index)
        if block.is_empty or (family.lone_sublayers and (block.has_attention or block.has_mlp)):
            continue
        if not block.has_attention:
            yield Cut("attn", block.index)
        if not block.has_mlp:
            yield Cut("mlp", block.index)


def _by_its_tensors(block: BlockSpec) -> BlockSpec:
    stems = set(map(stem_of, block.tensors))
    if not block.kv_heads or not any(stem.startswith("attn_out") for stem in stems):
        block = replace(block, heads=0, kv_heads=0)
    return block if any(stem.startswith("ffn_down") for stem in stems) else replace(block, mlp_width=0)
