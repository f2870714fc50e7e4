"""The layouts that a file can name instead of carrying a template. They write what llama.cpp's of that name do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

Turns = Sequence[tuple[str, str]]  # role and content
Layout = Callable[[Turns, bool], str]  # the flag adds the generation prompt

_SPACES = " \t\n\r\v\f"


@dataclass(frozen=True)
class _TurnByTurn:
    """A turn is a format with `{role}` and `{content}`: that of its role, or else `turn`."""

    turn: str = ""
    prompt: str = ""
    roles: Mapping[str, str] = field(default_factory=dict)
    trims: bool = False
    opening: str = ""

    def __call__(self, turns: Turns, add_prompt: bool) -> str:
        written = (
            self.roles.get(role, self.turn).format(role=role, content=content.strip(_SPACES) if self.trims else content)
            for role, content in turns
        )
        return self.opening + "".join(written) + (self.prompt if add_prompt else "")


@dataclass(frozen=True)
class _Instructions:
    """All that comes before a reply is inside one `[INST]`."""

    first: str
    later: str
    inside: _TurnByTurn
    trims_replies: bool = False

    def __call__(self, turns: Turns, add_prompt: bool) -> str:
        written, opening = [], self.first
        for role, content in turns:
            is_reply = role == "assistant"
            turn = (role, content.strip(_SPACES) if is_reply and self.trims_replies else content)
            written += [opening, self.inside([turn], False)]
            opening = self.later if is_reply else ""
        return "".join(written)


def _roles(system: str, user: str, assistant: str, prompt: str = "", trims: bool = False) -> _TurnByTurn:
    return _TurnByTurn("", prompt, {"system": system, "user": user, "assistant": assistant}, trims)


def _headed(header: str, ending: str, trims: bool = False) -> _TurnByTurn:
    return _TurnByTurn(header + "{content}" + ending, header.format(role="assistant"), trims=trims)


def _mistral(before: str, after: str, trims_replies: bool = False) -> _Instructions:
    inside = _roles("{content}\n\n", "{content}" + before + "[/INST]", after + "{content}</s>")
    return _Instructions(f"{before}[INST]{after}", f"{before}[INST]{after}", inside, trims_replies)


def _mistral_v7(space: str) -> _TurnByTurn:
    content = space + "{content}"
    return _roles(f"[SYSTEM_PROMPT]{content}[/SYSTEM_PROMPT]", f"[INST]{content}[/INST]", f"{content}</s>")


def _llama2(system: str = "<<SYS>>\n{content}\n<</SYS>>\n\n", bos: str = "", trims: bool = False) -> _Instructions:
    return _Instructions("[INST] ", f"{bos}[INST] ", _roles(system, "{content} [/INST]", "{content}</s>", trims=trims))


def _gemma(turns: Turns, add_prompt: bool) -> str:
    """There is no system turn, so its text opens the next of the user's."""
    written, system = [], ""
    for role, untrimmed in turns:
        content = untrimmed.strip(_SPACES)
        if role == "system":
            system += content
            continue
        if system and role != "assistant":
            content, system = f"{system}\n\n{content}", ""
        written.append(f"<start_of_turn>{'model' if role == 'assistant' else role}\n{content}<end_of_turn>\n")
    if add_prompt:
        written.append("<start_of_turn>model\n")
    return "".join(written)


def _monarch(turns: Turns, add_prompt: bool) -> str:
    """The first turn's <s> is the text's own BOS."""
    return _headed("<s>{role}\n", "</s>\n")(turns, add_prompt).removeprefix("<s>")


_BAILING = _roles(
    "<role>SYSTEM</role>{content}",
    "<role>HUMAN</role>{content}",
    "<role>ASSISTANT</role>{content}",
    "<role>ASSISTANT</role>",
)
_EXAONE = _roles(
    "[|system|]{content}[|endofturn|]\n",
    "[|user|]{content}\n",
    "[|assistant|]{content}[|endofturn|]\n",
    "[|assistant|]",
    trims=True,
)
_GRANITE = _headed("<|start_of_role|>{role}<|end_of_role|>", "<|end_of_text|>\n")
_VICUNA = _roles("{content}\n\n", "USER: {content}\n", "ASSISTANT: {content}</s>\n", "ASSISTANT:")
_DEEPSEEK_END = "<｜end▁of▁sentence｜>"

LAYOUTS: dict[str, Layout] = {
    "bailing": _BAILING,
    "bailing-think": replace(_BAILING, prompt=_BAILING.prompt + "<think>"),
    "chatglm3": _TurnByTurn("<|{role}|>\n {content}", "<|assistant|>", opening="[gMASK]sop"),
    "chatglm4": replace(_headed("<|{role}|>\n", ""), opening="[gMASK]<sop>"),
    "chatml": _headed("<|im_start|>{role}\n", "<|im_end|>\n"),
    "command-r": _roles(
        "<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>{content}<|END_OF_TURN_TOKEN|>",
        "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>{content}<|END_OF_TURN_TOKEN|>",
        "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>{content}<|END_OF_TURN_TOKEN|>",
        "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>",
        trims=True,
    ),
    "deepseek": _roles(
        "{content}", "### Instruction:\n{content}\n", "### Response:\n{content}\n<|EOT|>\n", "### Response:\n"
    ),
    "deepseek2": _roles("{content}\n\n", "User: {content}\n\n", "Assistant: {content}" + _DEEPSEEK_END, "Assistant:"),
    "deepseek3": _roles(
        "{content}\n\n", "<｜User｜>{content}", "<｜Assistant｜>{content}" + _DEEPSEEK_END, "<｜Assistant｜>"
    ),
    "exaone-moe": _headed("<|{role}|>\n", "<|endofturn|>\n", trims=True),
    "exaone3": _EXAONE,
    "exaone4": replace(_EXAONE, turn="[|{role}|]{content}[|endofturn|]\n"),
    "falcon3": _headed("<|{role}|>\n", "\n"),
    "gemma": _gemma,
    "glmedge": _TurnByTurn("<|{role}|>\n{content}", "<|assistant|>"),
    "gpt-oss": _TurnByTurn(
        "<|start|>{role}<|message|>{content}<|end|>",
        "<|start|>assistant",
        {"assistant": "<|start|>assistant<|message|>{content}<|return|>"},
    ),
    "granite": _GRANITE,
    "granite-4.0": _GRANITE,
    "granite-4.1": _GRANITE,
    "hunyuan-moe": _roles(
        "<|startoftext|>{content}<|extra_4|>", "<|startoftext|>{content}<|extra_0|>", "{content}<|eos|>"
    ),
    "kimi-k2": replace(
        _headed("<|im_{role}|>{role}<|im_middle|>", "<|im_end|>"),
        roles={"tool": "<|im_system|>tool<|im_middle|>{content}<|im_end|>"},
    ),
    "llama2": _llama2("{content}\n"),
    "llama2-sys": _llama2(),
    "llama2-sys-bos": _llama2(bos="<s>"),
    "llama2-sys-strip": _llama2(trims=True),
    "llama3": _headed("<|start_header_id|>{role}<|end_header_id|>\n\n", "<|eot_id|>", trims=True),
    "llama4": _headed("<|header_start|>{role}<|header_end|>\n\n", "<|eot|>", trims=True),
    "megrez": _headed("<|role_start|>{role}<|role_end|>", "<|turn_end|>"),
    "minicpm": _roles("{content}", "<用户>{content}<AI>", "{content}", trims=True),
    "mistral-v1": _mistral(" ", " "),
    "mistral-v3": _mistral("", " ", trims_replies=True),
    "mistral-v3-tekken": _mistral("", ""),
    "mistral-v7": _mistral_v7(" "),
    "mistral-v7-tekken": _mistral_v7(""),
    "monarch": _monarch,
    "openchat": _roles(
        "{content}<|end_of_turn|>",
        "GPT4 Correct User: {content}<|end_of_turn|>",
        "GPT4 Correct Assistant: {content}<|end_of_turn|>",
        "GPT4 Correct Assistant:",
    ),
    "phi3": _headed("<|{role}|>\n", "<|end|>\n"),
    "phi4": _headed("<|im_start|>{role}<|im_sep|>", "<|im_end|>"),
    "smolvlm": replace(
        _roles(
            "{content}\n\n",
            "User: {content}<end_of_utterance>\n",
            "Assistant: {content}<end_of_utterance>\n",
            "Assistant:",
        ),
        opening="<|im_start|>",
    ),
    "solar-open": _TurnByTurn("<|begin|>{role}<|content|>{content}<|end|>", "<|begin|>assistant"),
    "vicuna": _VICUNA,
    "vicuna-orca": replace(_VICUNA, roles={**_VICUNA.roles, "system": "SYSTEM: {content}\n"}),
    "zephyr": _headed("<|{role}|>\n", "<|endoftext|>\n"),
}
