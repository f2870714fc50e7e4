"""What a user can do about a tensor type that is not read here, or not run."""

from gguf import GGMLQuantizationType

# ggml's numbers that the `gguf` package may lack.
_NEWER = {42: "Q2_0", 43: "F8_E4M3"}
_WITHDRAWN = {
    **{4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"},
    **{36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"},
}
_CONVERT = "original checkpoint with `convert_hf_to_gguf.py --outtype bf16`"


def unsupported_type(code: int) -> str:
    """The end of a sentence that begins "the tensor has", and then the advice, without its full stop."""
    if code in _WITHDRAWN:
        return (
            f"the tensor type {_WITHDRAWN[code]} ({code}), which llama.cpp has dropped, or a fork's of that number. "
            f"Use a file in Q4_0, or convert the {_CONVERT}"
        )
    name = ({kind.value: kind.name for kind in GGMLQuantizationType} | _NEWER).get(code)
    if name is None:
        return (
            f"the tensor type {code}, which is of a fork of llama.cpp or newer than this release. Use a file in one "
            f"of llama.cpp's usual types, or convert the {_CONVERT}"
        )
    refusal = f"the tensor type {name} ({code:d}), which is not supported"
    if name in ("Q1_0", "Q2_0"):
        return f"{refusal}. Widen the file with `llama-quantize --allow-requantize IN OUT F16`"
    return f"{refusal}. Convert the {_CONVERT}"
