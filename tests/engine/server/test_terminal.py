"""`gguf-engine chat`."""

import signal

import pytest
from click.testing import CliRunner

from engine.cli import main
from engine.generation import batching
from engine.serving import terminal
from surgery.support.console import say
from surgery.support.errors import SurgeryError


def chat(model, typed, *options):
    return CliRunner().invoke(main, ["chat", "-m", str(model), *options], input=typed, catch_exceptions=False)


def reply(client, *texts, tokens=6):
    roles = ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, ["Be brief.", *texts], strict=False)]
    answer = client.chat.completions.create(model="", messages=messages, max_tokens=tokens, temperature=0)
    return answer.choices[0].message.content


def test_it_holds_the_conversation_that_the_server_does(served_model, client):
    first = reply(client, "Hello")
    second = reply(client, "Hello", first, "One\nand two")

    result = chat(
        served_model, "Hello\n\nOne\\\nand two\n/clear\nHello\n/exit\nMore\n", "--system", "Be brief.", "-n", "6"
    )

    assert (result.exit_code, result.stdout_bytes.decode()) == (0, f"{first}\n{second}\n{first}\n")
    assert first != second
    assert "cut after 6 tokens, by -n" in result.stderr


def test_ctrl_c_stops_only_the_reply(served_model, client, monkeypatch):
    written, handler = [], signal.getsignal(signal.SIGINT)

    def write(text):
        written.append(text)
        if len(written) == 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(terminal, "write_generated", write)
    result = chat(served_model, "Hello\nGo on\n", "--system", "Be brief.", "-n", "20")

    end = written.index("\n")
    stopped, whole = "".join(written[:end]), reply(client, "Hello", tokens=20)
    assert (result.exit_code, whole.startswith(stopped), len(stopped) < len(whole)) == (0, True, True)
    assert "".join(written[end + 1 :]) == reply(client, "Hello", stopped, "Go on", tokens=20) + "\n"
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("command", [["run", "--chat", "-p", "Hello"], ["chat"]], ids=["run", "chat"])
def test_no_message_lands_in_the_text(served_model, monkeypatch, command):
    decode, steps = batching.DecodeStep.__call__, []

    def noisy(*arguments):
        steps.append(len(steps))
        if len(steps) == 1:
            say("Compiling.")
        if len(steps) == 9:
            raise SurgeryError("it failed.")
        return decode(*arguments)

    monkeypatch.setattr(batching.DecodeStep, "__call__", noisy)
    result = CliRunner().invoke(main, [*command, "-m", str(served_model)], input="Hello\n")

    assert len(result.stdout) > 5
    assert result.output.endswith(f"Compiling.\n{result.stdout}Error: it failed.\n")
    assert result.stdout.endswith("\n")


def test_a_full_context_and_a_model_without_a_template_are_refused(served_model, tiny):
    full, bare = chat(served_model, "Hello " * 20, "--ctx", "40"), chat(tiny(), "")

    assert (full.exit_code, bare.exit_code) == (1, 1)
    assert "no room in a context of 40" in full.stderr
    assert "has no chat template" in bare.stderr
