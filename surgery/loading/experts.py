"""How a header says that tokens are routed to experts, and what stands beside those."""

from dataclasses import dataclass

from surgery.anatomy import Anatomy
from surgery.loading.keys import Keys, Refusal

GATING, SOFTMAX, SIGMOID = "expert_gating_func", 1, 2
_GLM_FLASH_WORDS, _GLM_FLASH_BLOCKS = 154_880, (47, 48)


@dataclass(frozen=True)
class ExpertSpec:
    sigmoid: bool = False  # in place of a softmax over all the experts
    normalised: bool = True  # the weights of the experts in use add up to 1
    scale: float = 1.0  # of those weights, after that
    shared_width: int = 0
    latent_width: int = 0


def unstated_gating(anatomy: Anatomy, blocks: int) -> int:
    """What llama.cpp takes where the key is absent. It knows GLM-4.7-Flash's first files by their size."""
    mixture = anatomy.family.mixture
    is_flash = mixture.stated_gating and anatomy.vocabulary_size == _GLM_FLASH_WORDS and blocks in _GLM_FLASH_BLOCKS
    return SIGMOID if mixture.gating == "sigmoid" or is_flash else SOFTMAX


def read_experts(keys: Keys) -> ExpertSpec:
    anatomy, mixture = keys.anatomy, keys.anatomy.family.mixture
    keys.read |= {"leading_dense_block_count"} if mixture.leading_dense else set()  # in the anatomy
    if not anatomy.experts:
        keys.pass_over("expert_")
        return ExpertSpec()
    _check_groups(keys)
    return ExpertSpec(
        sigmoid=_gating(keys) == SIGMOID,
        normalised=not mixture.stated_weights or bool(keys.number("expert_weights_norm", False)),
        scale=(keys.number("expert_weights_scale", 0) or 1.0) if mixture.stated_weights else 1.0,
        shared_width=_shared_width(keys),
        latent_width=keys.count("moe_latent_size", 0) if mixture.latent else 0,
    )


def _check_groups(keys: Keys) -> None:
    anatomy = keys.anatomy
    groups, used = anatomy.expert_groups, anatomy.expert_groups_used
    keys.read |= {"expert_group_count", "expert_group_used_count"}  # in the anatomy
    if groups == 1:
        return
    size, rest = divmod(anatomy.experts, groups)
    if rest or size < 2 or used > groups or used * size < anatomy.experts_used:
        raise Refusal(
            f"its {anatomy.experts} experts do not form {groups} equal groups of two or more, of which {used} hold the "
            f"{anatomy.experts_used} that a token uses"
        )
    if anatomy.family.mixture.gating == "chosen":
        raise Refusal(f"{keys.prefix}expert_group_count asks for groups of experts, which its router cannot rank")


def _gating(keys: Keys) -> int:
    anatomy = keys.anatomy
    usual = unstated_gating(anatomy, sum(not block.is_prediction for block in anatomy.blocks))
    if not anatomy.family.mixture.stated_gating:
        keys.read |= {GATING} if anatomy.get(keys.prefix + GATING) == usual else set()
        return usual
    stated = keys.count(GATING, 0)
    if stated not in (0, SOFTMAX, SIGMOID):
        raise Refusal(f"{keys.prefix}{GATING} is {stated}, which is neither softmax (1) nor sigmoid (2)")
    biased = any("exp_probs_b.bias" in block.tensors for block in anatomy.blocks)
    if not stated and anatomy.family.mixture.gating == "softmax" and (usual == SIGMOID or biased):
        function = "the sigmoid" if usual == SIGMOID else "softmax"
        keys.assume(f"has no {keys.prefix}{GATING}, so {function} is used, as in llama.cpp")
    return stated or usual


def _shared_width(keys: Keys) -> int:
    kind, blocks = keys.anatomy.family.mixture.shared, keys.anatomy.blocks
    if kind == "none":
        return 0
    keys.read |= {"expert_shared_count", "expert_shared_feed_forward_length"}  # converters write both
    if kind == "count":
        return keys.count("expert_shared_count") * max(block.expert_width for block in blocks)
    stated = keys.count("expert_shared_feed_forward_length", 0)
    return stated or (max(block.mlp_width for block in blocks) if kind == "gated" else 0)
