"""How each value of `tokenizer.ggml.pre` splits text into words before byte-level BPE."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each subdivides the words left by the one before; unmatched stretches are words too
    whole_words: bool = False  # a word that is already a token skips merging
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"

# These are the classes that the models were trained with. llama.cpp approximates them by ASCII case.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str, letter: str = r"\p{L}") -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", r"[0-9]{3}")),
        "gpt-2 phi-2 mpt olmo trillion granite-docling gigachat mellum a.x-4.0": PreTokenizer((_GPT2,)),
        "smollm refact starcoder command-r exaone minerva-7b codeshell": PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 pixtral falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
            _by_letters(r"\p{N}{1,3}"), whole_words=True, adds_bos=True
        ),
        "dbrx smaug-bpe": PreTokenizer(_by_letters(r"\p{N}{1,3}")),
        "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer(_by_letters(r"\p{N}")),
        "qwen35": PreTokenizer(_by_letters(r"\p{N}", letter=r"\p{L}\p{M}")),
        "deepseek-coder": PreTokenizer(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"(?:(?!\s)[\u0800-\u9fa5\uac00-\ud7ff])+", r"\p{N}")
        ),
        "tekken": PreTokenizer(_by_case(r"\p{N}"), whole_words=True, adds_bos=True),
        "gpt-4o llama4": PreTokenizer(_by_case(r"\p{N}{1,3}", ending=f"{_CONTRACTION}?")),
    }.items()
    for name in names.split()
}
