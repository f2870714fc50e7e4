"""One block of a model: its shape, its tensors and what it keeps of a text."""

from dataclasses import dataclass, field

from surgery.anatomy.families import Family
from surgery.anatomy.recurrence import Recurrence
from surgery.anatomy.roles import KV_STEMS, Role, is_per_expert, role_of, stem_of
from surgery.model_file.header import TensorInfo
from surgery.support.errors import SurgeryError

KV_CACHES = ("full", "window")
_RECURRENT_GATES = ("attn_gate", "attn_qkv_gate")  # a delta net's, though they are named as an attention's would be


@dataclass(frozen=True)
class BlockSpec:
    index: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    window: int | None  # None: global attention
    kv_donor: int | None  # None: the block owns its keys and values
    mlp_width: int
    is_recurrent: bool = False
    is_prediction: bool = False  # a multi-token-prediction head, which the ordinary forward pass does not run
    tensors: dict[str, TensorInfo] = field(default_factory=dict, compare=False, repr=False)  # without `blk.N.`
    expert_width: int = 0  # 0 where the MLP is dense
    mlp_norm: str = "ffn_norm"
    recurrence: Recurrence | None = None  # the mixer in the attention's place, in an architecture that is known

    @property
    def has_attention(self) -> bool:
        """Whether the attention sublayer adds to the stream. True of a linear block and a recurrent one too."""
        return self.heads > 0

    @property
    def attends(self) -> bool:
        """Whether that sublayer really is an attention, over keys and values."""
        return self.heads > 0 and self.kv_heads > 0

    @property
    def mixer(self) -> str | None:
        """The kind of what `attn:N` cuts."""
        if self.recurrence:
            return self.recurrence.kind
        return "attention" if self.attends else "linear" if self.is_linear else None

    @property
    def mixer_output(self) -> str:
        return self.recurrence.output if self.recurrence else "attn_output"

    @property
    def state_bytes(self) -> int:
        """What a recurrent mixer keeps of one sequence. Unlike a KV cache, it does not grow with the context."""
        return self.recurrence.state_bytes if self.recurrence else 0

    @property
    def has_mlp(self) -> bool:
        return self.mlp_width > 0

    @property
    def is_linear(self) -> bool:
        """The attention is one square matrix, `attn_output`, on the normed input."""
        return self.heads > 0 and self.kv_heads == 0 and not self.recurrence

    @property
    def is_empty(self) -> bool:
        """The block is declared absent and has no tensors: the identity."""
        return not (self.tensors or self.heads or self.kv_heads or self.mlp_width)

    @property
    def owns_kv(self) -> bool:
        """Whether the block computes and caches keys and values, for itself or for its readers."""
        return self.kv_heads > 0 and self.kv_donor is None and not self.is_prediction

    @property
    def keys_only(self) -> bool:
        """Whether the keys serve as the values too, as in latent attention, so that only they are cached."""
        return self.value_size == 0

    @property
    def has_experts(self) -> bool:
        return "ffn_down_exps.weight" in self.tensors

    @property
    def expert_tensors(self) -> list[TensorInfo]:
        """Those that hold one share for each expert, the router's included."""
        return [tensor for name, tensor in self.tensors.items() if self.has_experts and is_per_expert(name)]

    @property
    def kv_owner(self) -> int:
        return self.index if self.kv_donor is None else self.kv_donor

    def role(self, name: str) -> Role:
        """Of one of its tensors. `post_attention_norm` is the attention's in some families and the MLP's in others."""
        if self.recurrence and (role_of(name) is Role.RECURRENT or stem_of(name) in _RECURRENT_GATES):
            return Role.ATTENTION
        return Role.MLP_NORM if stem_of(name) == self.mlp_norm else role_of(name)

    def named(self, *roles: Role) -> list[str]:
        """The names, without `blk.N.`, of the block's tensors that have one of these roles."""
        return [name for name in self.tensors if self.role(name) in roles]

    def kv_bytes(self, kv_ctx: int, kv_cache: str = "full") -> int:
        """The block's f16 KV cache at a context of `kv_ctx`. A "window" cache keeps only a sliding block's window."""
        if kv_cache not in KV_CACHES:
            raise SurgeryError(f"{kv_cache!r} is not a kind of KV cache. Use full or window.")
        positions = min(kv_ctx, self.window) if self.window and kv_cache == "window" else kv_ctx
        return 2 * positions * self.kv_heads * (self.head_size + self.value_size) if self.owns_kv else 0

    def stems(self, family: Family, experts: bool, per_layer: bool) -> list[str]:
        """The weights that the block's live sublayers need, but for those of its `recurrence`."""
        stems = self._attention_stems(family) + (self._mlp_stems(family, experts) if self.has_mlp else [])
        if per_layer and not self.is_empty:
            stems += ["inp_gate", "proj", "post_norm"]
        return stems

    def missing(self, family: Family, experts: bool, per_layer: bool) -> list[str]:
        """The full names of those that the file lacks."""
        names = [f"{stem}.weight" for stem in self.stems(family, experts, per_layer)]
        names += self.recurrence.tensors(self.tensors) if self.recurrence else ()
        return [f"blk.{self.index}.{name}" for name in names if name not in self.tensors]

    def undeclared(self) -> list[str]:
        """The full names of matrices that belong to a sublayer which the header declares absent."""
        names = [] if self.has_mlp else self.named(Role.MLP)
        if not self.has_attention:
            names += self.named(Role.RECURRENT)
            names += [name for name in self.named(Role.ATTENTION) if not (self.kv_heads and stem_of(name) in KV_STEMS)]
        return [self.tensors[name].name for name in names if name.endswith(".weight")]

    def _attention_stems(self, family: Family) -> list[str]:
        if self.recurrence:
            return ["attn_norm"]
        if self.is_linear:
            return ["attn_norm", "attn_output"]
        if family.latent_attention:
            return self._latent_stems() if self.has_attention else []
        fused = "attn_qkv.weight" in self.tensors or (family.fused_qkv and "attn_q.weight" not in self.tensors)
        stems = []
        if self.has_attention:
            stems += ["attn_norm", "attn_qkv" if fused else "attn_q", "attn_output"]
            if family.qk_norm:
                stems.append("attn_q_norm")
            if family.sandwich_norms:
                stems.append("post_attention_norm")
            if family.sinks:
                stems.append("attn_sinks")
        if self.owns_kv:
            apart = ["attn_k"] if family.optional_v else ["attn_k", "attn_v"]
            stems += ["attn_qkv"] if fused else apart
            stems += ["attn_norm", "attn_k_norm"] if family.qk_norm else ["attn_norm"]
        return list(dict.fromkeys(stems))

    def _latent_stems(self) -> list[str]:
        queries = ["attn_q"] if "attn_q.weight" in self.tensors else ["attn_q_a", "attn_q_a_norm", "attn_q_b"]
        expansion = ["attn_k_b", "attn_v_b"] if self.keys_only else ["attn_kv_b"]
        return ["attn_norm", *queries, "attn_kv_a_mqa", "attn_kv_a_norm", *expansion, "attn_output"]

    def _mlp_stems(self, family: Family, experts: bool) -> list[str]:
        stems = [family.mlp_norm, "post_ffw_norm"] if family.sandwich_norms else [family.mlp_norm]
        experts = experts and self.expert_width > 0
        if family.dense_beside_experts:
            experts = any("_exps." in name or name.startswith("ffn_gate_inp.") for name in self.tensors)
            if experts:
                stems += ["post_ffw_norm_1", "post_ffw_norm_2", "pre_ffw_norm_2"]
        if experts:
            apart = ["ffn_gate_exps", "ffn_up_exps"] if family.mixture.gated else ["ffn_up_exps"]
            stems += ["ffn_gate_inp", "ffn_down_exps"]
            stems += ["ffn_gate_up_exps"] if "ffn_gate_up_exps.weight" in self.tensors else apart
        if family.dense_beside_experts or not experts:
            stems += ["ffn_up", "ffn_down", "ffn_gate"] if family.separate_gate else ["ffn_up", "ffn_down"]
        return stems
