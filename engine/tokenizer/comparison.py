"""Whether two models' logits mean the same, id for id."""

import numpy as np
from gguf import TokenType

from engine.tokenizer.tokenizer import Tokenizer
from surgery.support.errors import SurgeryError

_MOST_RESPELT = 0.01  # of the vocabulary, among ordinary tokens


def compare_vocabularies(ours: Tokenizer, reference: Tokenizer, used: np.ndarray, sample: str) -> list[str]:
    """Refuse a reference that cannot be given our ids, or return sentences on how it differs.

    `used` holds the ids that both models will read, and `sample` is some of their text. Converters and fine-tunes
    spell padding and reserved tokens as they please, which changes nothing while the text has none of them.
    """
    first, second = ours.vocabulary, reference.vocabulary

    def refusal(reason: str) -> SurgeryError:
        return SurgeryError(
            f"{first.name} and {second.name} have different vocabularies ({reason}), so their logits cannot be "
            "compared. Give a reference that was made from the same model."
        )

    def spellings(index: int) -> str:
        return f"token {index} is {first.tokens[index][:40]!r} in one and {second.tokens[index][:40]!r} in the other"

    if len(ours) != len(reference):
        raise refusal(f"{len(ours):,} and {len(reference):,} tokens")
    respelt = [i for i, (a, b) in enumerate(zip(first.tokens, second.tokens, strict=True)) if a != b]
    ordinary = [i for i in respelt if TokenType.NORMAL == first.types[i] == second.types[i]]
    moved = [i for i in ordinary if first.tokens[i] in second.ids or second.tokens[i] in first.ids]
    if in_use := np.intersect1d(respelt, used).astype(int).tolist():
        raise refusal(f"{spellings(in_use[0])}, and the text uses it")
    if moved or len(ordinary) > max(1, _MOST_RESPELT * len(ours)):
        raise refusal(spellings((moved or ordinary)[0]))

    sentences = []
    if respelt:
        sentences.append(
            f"{first.name} and {second.name} spell {len(respelt):,} of their tokens differently "
            f"({spellings(respelt[0])}). The text uses none of them, and they are compared by id."
        )
    if ours.encode(sample) != reference.encode(sample):
        sentences.append(
            f"{second.name} would tokenise the text otherwise than {first.name}, whose tokens both models were given."
        )
    return sentences
