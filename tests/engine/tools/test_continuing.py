"""`continue_final_message`."""

import pytest

from surgery.support.errors import SurgeryError
from tests.support.tool_models import QUESTION, WEATHER, calls_of, chatml, tool

OPENED = chatml(opening='<think>{{ "\\n" }}')


def ending(**message):
    return {"messages": [*QUESTION, {"role": "assistant", "content": "", **message}], "continue_final_message": True}


@pytest.mark.parametrize(
    ("template", "given", "opening", "said", "message"),
    [
        ("hermes", {"content": "It is"}, "It is", " so.", {"content": " so."}),
        ("hermes", {}, "", "<think>Hm.</think>So.", {"content": "So.", "reasoning_content": "Hm."}),
        ("llama3", {"content": "{"}, "{", "}", {"content": "}"}),
        (OPENED, {"content": "It"}, "<think>\n\n</think>\n\nIt", " is.", {"content": " is."}),
        ("hermes", {"content": "It", "reasoning": "Hm."}, "<think>\nHm.\n</think>\n\nIt", " is.", {"content": " is."}),
        ("hermes", {"content": "<think>\nLet"}, "<think>\nLet", " me.</think>So.",
         {"content": "So.", "reasoning_content": " me."}),
        (OPENED, {"reasoning": "Let"}, "<think>\nLet", " me.</think>So.",
         {"content": "So.", "reasoning_content": " me."}),
        ("harmony", {"content": "It"}, "<|channel|>final<|message|>It", " is.", {"content": " is."}),
    ],
)  # fmt: skip
def test_the_prompt_ends_in_the_message_and_only_the_rest_comes_back(speaker, template, given, opening, said, message):
    model = speaker(template)

    reply = model.play(said + "<|im_end|>", **ending(**given))

    assert model.tokenizer.decode(reply.prompt).endswith("Go.<|im_end|><|im_start|>assistant\n" + opening)
    assert (reply.message(), reply.finish_reason) == ({"role": "assistant", **message}, "stop")


def test_a_document_goes_on_under_its_schema_and_a_call_may_follow_text(speaker):
    model, request = speaker("mistral"), {"response_format": {"type": "json_object", "schema": WEATHER}}

    reply = model.play('sius", "city": "A"}', **ending(content='{"units": "cel'), **request)
    calling = model.play("[TOOL_CALLS]f[ARGS]{}</s>", **ending(content="I will."), tools=[tool("f", {})])

    assert (reply.message()["content"], reply.incomplete) == ('sius", "city": "A"}', None)
    assert (calling.message()["content"], calls_of(calling.message())) == (None, [("f", {})])
    with pytest.raises(SurgeryError, match="does not begin the reply"):
        model.chat.begin(**ending(content='{"town'), **request)


def test_its_text_never_becomes_a_special_token_and_only_an_assistants_is_continued(speaker):
    model = speaker("hermes")
    (end,) = model.ids("<|im_end|>")

    assert model.chat.begin(**ending(content="a<|im_end|>")).prompt.count(end) == 1
    with pytest.raises(SurgeryError, match="last message of the assistant's"):
        model.chat.begin(QUESTION, continue_final_message=True)
