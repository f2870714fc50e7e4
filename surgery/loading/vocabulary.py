"""What a header says of its tokenizer, without decoding the tokens. A test holds this to `engine.tokenizer`."""

from surgery.anatomy import Anatomy
from surgery.model_file.header import Field

KINDS = ("gpt2", "llama", "gemma4")
CHARACTER_LEVEL = ("sarvam-moe", "domyn-small")  # these make a `gpt2` vocabulary one of characters, not of bytes
_OTHERS_OF_CHARACTERS = ("granite-embed-multi-311m", "mmbert", "soprano", "whitespace")  # of encoders and speech
_KNOWN_FROM = {
    9222: """
        default falcon gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat mellum a.x-4.0 exaone4 modern-bert
        roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code smollm refact starcoder command-r
        exaone minerva-7b codeshell chameleon llama-bpe llama3 llama-v3 pixtral falcon3 falcon-h1 midm-2.0 lfm2
        jina-v5-nano dbrx smaug-bpe chatglm-bpe glm4 jais-2 qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2
        hunyuan solar-open grok-2 bailingmoe bailingmoe2 llada-moe qwen35 seed-coder exaone-moe tekken gpt-4o llama4
        kanana2 minimax-m2 tiny_aya youtu kimi-k2 deepseek-coder deepseek-llm deepseek-v3 hunyuan-dense joyai-llm afmoe
        bloom poro-chat gpt3-finnish viking superbpe sarvam-moe
    """,
    11549: "mellum2 glm5 minicpm5 k2-horizon ufakzeka laguna talkie granite-embed-multi-97m cohere2moe hy_v4 spark2_5",
    None: "domyn-edge domyn-small tekken-num3 inkling2 flint zonos3",
}
# Each that the engine has, and the older of the tested builds of llama.cpp that has it too. None is later than both.
PRE_TOKENIZERS = {name: build for build, names in _KNOWN_FROM.items() for name in names.split()}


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
    of_bytes = kind == "gpt2" and pre_tokenizer(anatomy) not in (*CHARACTER_LEVEL, *_OTHERS_OF_CHARACTERS)
    if of_bytes and all(Field.string(token).raw in spelt for token in ("<0x80>", "<0xFF>", "▁")):
        return "it calls its vocabulary byte-level, but its tokens are SentencePiece's"
    return None


def unfamiliar(anatomy: Anatomy) -> str | None:
    """The part of its tokenizer that the engine does not have."""
    if (kind := _kind(anatomy)) not in KINDS:
        return f"the tokenizer {kind!r:.40}"
    name = pre_tokenizer(anatomy)
    return None if name in PRE_TOKENIZERS else f"the pre-tokenizer {name!r:.40}"


def pre_tokenizer(anatomy: Anatomy) -> str:
    """Only a `gpt2` vocabulary has its key read."""
    return str(anatomy.get("tokenizer.ggml.pre") or "default") if _kind(anatomy) == "gpt2" else "default"


def _kind(anatomy: Anatomy) -> object:
    return "gemma4" if is_mislabelled_gemma4(anatomy) else anatomy.get("tokenizer.ggml.model", "none")


def _count(anatomy: Anatomy, name: str) -> int:
    field = anatomy.fields.get(f"tokenizer.ggml.{name}")
    return (field and field.count) or 0
