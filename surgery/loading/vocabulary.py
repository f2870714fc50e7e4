"""What a header says of its tokenizer, without decoding the tokens. A test holds this to `engine.tokenizer`."""

from surgery.anatomy import Anatomy
from surgery.model_file.header import Field

KINDS = ("gpt2", "llama", "gemma4")
PRE_TOKENIZERS = """
    default gpt-2 phi-2 mpt olmo trillion granite-docling gigachat mellum a.x-4.0 smollm refact starcoder command-r
    exaone minerva-7b codeshell llama-bpe llama3 llama-v3 pixtral falcon3 falcon-h1 midm-2.0 lfm2 dbrx smaug-bpe qwen2
    deepseek-r1-qwen stablelm2 megrez qwen35 deepseek-coder tekken gpt-4o llama4
""".split()  # noqa: SIM905


def token_count(anatomy: Anatomy) -> int:
    return _count(anatomy, "tokens")


def is_mislabelled_gemma4(anatomy: Anatomy) -> bool:
    """Ollama's converter names Gemma 4's vocabulary after the file that it read it from."""
    kind = anatomy.get("tokenizer.ggml.model")
    says_so = anatomy.get("tokenizer.ggml.pre") == "gemma4" or (anatomy.architecture, kind) == ("gemma4", "llama")
    return says_so and kind in ("llama", "gpt2") and _count(anatomy, "merges") > 0


def defect(anatomy: Anatomy) -> str | None:
    """Why no runtime can turn text into this model's tokens."""
    kind = _kind(anatomy)
    if kind in ("none", "no_vocab") or not token_count(anatomy):
        return "it has no vocabulary, so it takes token ids but not text"
    if kind in ("gpt2", "gemma4") and "tokenizer.ggml.merges" not in anatomy.fields:
        return "it lacks tokenizer.ggml.merges, which its tokenizer needs"
    for name in ("token_type", "scores") if kind == "llama" else ("token_type",):
        if f"tokenizer.ggml.{name}" in anatomy.fields and _count(anatomy, name) < anatomy.vocabulary_size:
            return f"tokenizer.ggml.{name} has fewer entries than it has tokens"
    spelt = anatomy.fields["tokenizer.ggml.tokens"].raw
    if kind == "gpt2" and all(Field.string(token).raw in spelt for token in ("<0x80>", "<0xFF>", "▁")):
        return "it calls its vocabulary byte-level, but its tokens are SentencePiece's"
    return None


def unfamiliar(anatomy: Anatomy) -> str | None:
    """The part of its tokenizer that the engine does not have."""
    if (kind := _kind(anatomy)) not in KINDS:
        return f"the tokenizer {kind!r:.40}"
    name = anatomy.get("tokenizer.ggml.pre") or "default"
    return f"the pre-tokenizer {name!r:.40}" if kind == "gpt2" and name not in PRE_TOKENIZERS else None


def _kind(anatomy: Anatomy) -> object:
    return "gemma4" if is_mislabelled_gemma4(anatomy) else anatomy.get("tokenizer.ggml.model", "none")


def _count(anatomy: Anatomy, name: str) -> int:
    field = anatomy.fields.get(f"tokenizer.ggml.{name}")
    return (field and field.count) or 0
