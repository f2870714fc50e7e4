"""How each value of `tokenizer.ggml.pre` splits text into words before BPE.

No pattern may scan a run of characters again for each word in it, which would take quadratic time.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each subdivides the words left by the one before; unmatched stretches are words too
    whole_words: bool = False  # a word that is already a token skips merging
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_LETTERS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{3}"  # 1234567 is 1, 234, 567
_AFTER_THOUSANDS = rf"\P{{N}}++(?:{_THOUSANDS})?|{_THOUSANDS}"  # llama.cpp does not split before a number
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_LINE_SIGNS, _PATH_SIGNS = _SIGNS + r"[\r\n]*", _SIGNS + r"[\r\n/]*"
_SYMBOLS = r" ?[\p{P}\p{S}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_HALVED_SPACES = "|".join(
    [r"(?<![^\S\r\n])\s*[\r\n]+", *(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, 0, -1)), r"\s"]
)
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_BLOOM = r" ?[^\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"
_DEEPSEEK = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"

# These are the classes that the models were trained with. llama.cpp approximates them by ASCII case.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_ANY_CASE = rf"{_LEAD}[\p{{L}}\p{{M}}]+{_CONTRACTION}?"  # all that llama.cpp makes of such classes in other models

_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_HAN = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f"
_INDIC_TO_HANGUL = r"[^\s\x00-\u07ff\u9fa6-\uabff\ud800-\U0010ffff]+"
_UNSPACED_SCRIPTS = (
    r"[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf\u4e00-\ufaff"
    r"\uff65-\uff9f]+"
)
_EAST_ASIAN_RUNS = (
    r"[\uac00-\ud7a3\u3131-\u318e]+|[\u2014\u2018\u2019\u201c\u201d\u2026\u3001-\u303f\ufe30-\ufe4f\uff01\uff0c\uff1a"
    rf"\uff1b]+|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
_OLDER_CASED_LETTERS = (  # those with a case, less the blocks that DeepSeek's list lacks
    r"(?:[^\P{LC}\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\ua7ff\uab30-\uab6f\U00010570-\U000105bf"
    r"\U00010d40-\U00010d8f\U00016e40-\U0001dfff]++|\u0295)++"
)


def _words(letters: str = _LETTERS, digits: str = _DIGIT, signs: str = _LINE_SIGNS, spaces: str = _SPACES) -> str:
    return "|".join(filter(None, (letters, digits, signs, spaces)))


_LLAMA3 = _words(digits=_THREE_DIGITS)
_GPT4O = _words(f"{_BY_CASE}{_CONTRACTION}?", _THREE_DIGITS, _PATH_SIGNS)
_DEEPSEEK3 = _words(_DEEPSEEK, "", _SYMBOLS + r"[\r\n]*")

PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", r"[0-9]{3}")),
        "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, r"[0-9]{3}")),
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat mellum a.x-4.0 exaone4 modern-bert roberta-bpe "
        "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((_GPT2,)),
        "smollm refact starcoder command-r exaone minerva-7b codeshell mellum2": PreTokenizer((_DIGIT, _GPT2)),
        "chameleon": PreTokenizer(
            (r"<sentinel:[0-9]+>", r"IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT, r"[\p{P}$+<=>^~|`]", _GPT2),
            adds_bos=True,
        ),
        "llama-bpe llama3 llama-v3 pixtral falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
            (_LLAMA3,), whole_words=True, adds_bos=True
        ),
        "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
        "glm4 glm5": PreTokenizer((_LLAMA3,), whole_words=True),
        "minicpm5": PreTokenizer((_THREE_DIGITS, _LLAMA3), whole_words=True),
        "jais-2": PreTokenizer((_words(digits=_THREE_DIGITS, spaces=_HALVED_SPACES),)),
        "k2-horizon": PreTokenizer(
            (_words(rf"{_CONTRACTION}|'\u017f|{_LEAD}[\p{{L}}\p{{M}}\u200c\u200d]+", _THREE_DIGITS),)
        ),
        "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2 bailingmoe "
        "bailingmoe2 llada-moe": PreTokenizer((_words(),)),
        "qwen35": PreTokenizer(
            (_words(rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+", signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)
        ),
        "seed-coder": PreTokenizer((_words(signs=_SIGNS),)),
        "ufakzeka": PreTokenizer((_words(rf"{_LEAD}\p{{L}}+"),)),
        "laguna": PreTokenizer((r"\n+", _words())),
        "exaone-moe": PreTokenizer(
            (_words(rf"{_CONTRACTION}|{_LEAD}\p{{L}}(?:[\p{{L}}\p{{M}}]++| \p{{L}})*+", signs=_SIGNS + r"[\r\n/]?"),)
        ),
        "tekken": PreTokenizer((_words(_BY_CASE, _DIGIT, _PATH_SIGNS),), whole_words=True, adds_bos=True),
        "tekken-num3": PreTokenizer((_words(_BY_CASE, _THOUSANDS, _PATH_SIGNS),), whole_words=True, adds_bos=True),
        "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
        "granite-embed-multi-97m inkling2": PreTokenizer((_GPT4O,), whole_words=True),
        "tiny_aya cohere2moe": PreTokenizer((_AFTER_THOUSANDS, _words(_ANY_CASE, _THREE_DIGITS, _PATH_SIGNS))),
        "youtu": PreTokenizer((_EAST_ASIAN_RUNS, _words(_ANY_CASE, _DIGIT, _PATH_SIGNS)), whole_words=True),
        "flint": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _words(_ANY_CASE, "", _SYMBOLS + r"[\r\n]*"))),
        "kimi-k2": PreTokenizer((_words(rf"[{_HAN}]+|{_LEAD}[^\P{{L}}{_HAN}]+{_CONTRACTION}?", _THREE_DIGITS),)),
        "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _INDIC_TO_HANGUL, _DIGIT)),
        "deepseek-llm": PreTokenizer(
            (
                r"[\r\n]",
                rf"\s?{_OLDER_CASED_LETTERS}",
                r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
                r"(?<!\s)\s++\Z",
                _INDIC_TO_HANGUL,
                r"\p{N}+",
            )
        ),
        "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)),
        "spark2_5": PreTokenizer(
            (_THREE_DIGITS, _HAN_AND_KANA, _words(_DEEPSEEK, "", _SYMBOLS, r"[\r\n]|\s+(?!\S)|\s+"), _DIGIT)
        ),
        "afmoe": PreTokenizer((_AFTER_THOUSANDS, _UNSPACED_SCRIPTS, _DEEPSEEK3)),
        "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
        "viking": PreTokenizer((_BLOOM, _DIGIT)),
        # The second pattern is empty, and stands before each group of thousands: the first of a number, then the rest.
        "superbpe": PreTokenizer((r"\p{N}+", r"(?<![0-9]{3})(?=(?:[0-9]{3})++(?![0-9]))|(?<=\G[0-9]{3})(?=[0-9])")),
        "zonos3": PreTokenizer((r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
    }.items()
    for name in names.split()
}
