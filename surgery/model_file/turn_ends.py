"""The tokens that end generation whatever a header says."""

# Converters often leave these unmarked, so they are known by their spelling, as in llama.cpp.
TURN_ENDS = (
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>",
    "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]",
    "<｜end▁of▁sentence｜>", "<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<|eot|>", "[e~[", "<|ifm|im_end|>",
)  # fmt: skip
