"""What a real server process refuses, and how its requests and the process itself end."""

import json
import os
import signal
import socket
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from click.testing import CliRunner

from engine.cli import main
from engine.serving.server.access import Access
from engine.serving.server.app import MOST_BODY_BYTES
from engine.serving.server.asking import GenerationBody
from engine.serving.server.errors import ApiError
from engine.serving.server.fields import MOST_VALUES, read_object
from surgery.support.errors import SurgeryError
from testkit.serving import serving, wait_until
from tests.support.tiny import VOCABULARY

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
SHORT = {"prompt": "The", "max_tokens": 30, "seed": 1, "logprobs": 1, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 65000}
POISON = VOCABULARY - 1  # it ends a text, so `ignore_eos` keeps a model from choosing it


def refusal(answer):
    status, body = answer
    assert set(body) == {"error"}
    assert set(body["error"]) == {"message", "type", "param", "code"}
    return status, body["error"]["param"] or body["error"]["code"]


@pytest.mark.parametrize(
    ("path", "body", "blamed"),
    [
        *((CHAT, body, "invalid_json") for body in (b"", b'{"messages": [', b"\xff\x00\xfe", b"[]", b"[" * 100_000)),
        (TEXT, b'{"prompt": "a", "temperature": NaN}', "invalid_json"),
        (TEXT, b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        (CHAT, {}, "messages"),
        (CHAT, HELLO | {"messages": ["Hello"]}, None),
        (CHAT, HELLO | {"messages": [{"role": "user", "content": "\ud800"}]}, None),
        (CHAT, HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 7}}}}, None),
        (CHAT, HELLO | {"max_completion_tokens": 3}, "max_tokens"),
        (CHAT, HELLO | {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, HELLO | {"echo": True}, "echo"),
        (CHAT, HELLO | {"stream_options": {"more": 1}}, "stream_options.more"),
        (TEXT, SHORT | {"logit_bias": {"1": 101}}, "logit_bias.1"),
        (TEXT, {"prompt": "", "add_special_tokens": False}, "prompt"),
        *(
            (TEXT, {"prompt": prompt}, "prompt")
            for prompt in (7, [], [[]], [320], [-1], [1.0], [True], ["a", 1], ["a"] * 5)
        ),
        *(
            (TEXT, SHORT | {name: value}, name)
            for name, values in {
                "temperature": (-1, 3, "hot", True),
                "max_tokens": (-2, 1.5),
                "n": (0, 5),
                "stream": ("yes",),
                "stop": (1, [1], ["a"] * 300),
                "logit_bias": ({"320": 1}, {"a": 1}, []),
                "best_of": (2,),
                "suffix": ("end",),
                "repeat_penalty": (0,),
                "mirostat": (2,),
                "grammar": ('root ::= "a"',),
            }.items()
            for value in values
        ),
        ("/tokenize", {"content": "a"}, "prompt"),
        ("/detokenize", {"tokens": [320]}, "tokens"),
    ],
    ids=lambda value: ascii(value)[-40:],
)
def test_a_bad_request_is_refused_with_the_field_at_fault(server, path, body, blamed):
    status, named = refusal(server.ask(path, body))

    assert (status, blamed and named) == (400, blamed)


def test_whole_numbers_may_be_floats_and_a_seed_takes_64_bits(server):
    floats = {"max_tokens": 30.0, "logprobs": 1.0, "seed": 2**64 - 2, "logit_bias": {"1": None}, "stop": ["\ud800"]}

    assert server.ask(TEXT, SHORT | floats)[1]["choices"] == server.ask(TEXT, SHORT | {"seed": -2})[1]["choices"]


def test_fields_that_change_nothing_are_taken(server):
    idle = {"user": "me", "store": False, "best_of": 1, "suffix": None, "repeat_penalty": 1.0, "model": "gpt-4o"}
    idle |= {"stop": "", "prediction": {"type": "content", "content": "The"}, "mirostat": 0, "mirostat_tau": 5}

    assert server.ask(TEXT, SHORT | idle)[1]["choices"] == server.ask(TEXT, SHORT)[1]["choices"]
    assert "asks for the model 'gpt-4o', and is answered by llama.gguf" in server.log


@pytest.mark.parametrize(
    ("path", "body", "measure"),
    [
        (TEXT, {"prompt": [1] * 65536}, "65,536 tokens"),
        (TEXT, {"prompt": "a" * 1_000_000}, "characters"),  # and so was never tokenised
        (CHAT, {"messages": [{"role": "user", "content": "a" * 1_000_000}]}, "characters"),
        (CHAT, HELLO | {"tools": [{"function": {"name": "f", "description": "a" * 1_000_000}}]}, "characters"),
    ],
    ids=["ids", "text", "chat", "tool"],
)
def test_what_exceeds_the_context_is_refused(server, path, body, measure):
    status, answer = server.ask(path, body)

    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    assert measure in answer["error"]["message"]


def test_a_reply_stops_at_the_end_of_the_context_and_the_option_completes_calls(served_model):
    call = {"tools": [{"function": {"name": "f", "parameters": {"required": ["a"]}}}], "tool_choice": "required"}
    with serving(served_model, "--ctx", 700, "--parallel", 1, "--no-withhold-incomplete") as server:
        for path, body in (
            (CHAT, {"messages": [{"role": "user", "content": "#" * 650}]}),
            (TEXT, {"prompt": [1] * 670}),
        ):
            for budget in ({"max_tokens": 32_000}, {"max_tokens": -1}, {"n_predict": -1}):
                answer = server.ask(path, body | budget | {"ignore_eos": True})[1]
                assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (700, "length")
        assert server.ask(CHAT, HELLO | call)[1]["choices"][0]["message"]["tool_calls"]


@pytest.mark.parametrize("item", [b"[]", b"{}", b'"ab"', b"1.5", b'"\\\\",[]'])
def test_a_body_of_many_small_values_is_refused_before_they_are_made(item):
    body = b'{"messages": [' + (item + b",") * (3 * MOST_VALUES) + b"0]}"
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match="JSON values"):
            read_object(body)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(body)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("field", ["stop", "logit_bias", None])
def test_a_body_of_many_faults_is_refused_in_little_memory(field):
    many = dict.fromkeys(map(str, range(100_000)), "a")
    document = {field: [0] * len(many) if field == "stop" else many} if field else many
    tracemalloc.start()
    try:
        with pytest.raises(ApiError):
            GenerationBody.read(document)
        assert tracemalloc.get_traced_memory()[1] < 10 * len(many)
    finally:
        tracemalloc.stop()


def test_brackets_in_text_and_token_ids_are_not_held_against_a_body(server):
    text = '[{",\\' * MOST_VALUES

    assert read_object(json.dumps({"prompt": text}).encode())["prompt"] == text
    assert refusal(server.ask("/detokenize", {"tokens": [-1] * (MOST_VALUES + 9)})) == (400, "tokens")


def test_more_large_bodies_than_are_read_at_once_are_all_answered(server):
    body = json.dumps({"prompt": "a"}).encode() + b" " * (3 << 20)

    with ThreadPoolExecutor(9) as clients:
        assert set(clients.map(lambda _: server.ask("/tokenize", body)[0], range(9))) == {200}


def test_an_unknown_route_and_a_large_body_are_refused(server):
    megabyte = b" " * (1 << 20)

    assert refusal(server.ask("/v1/embeddings", {}))[0] == 404
    assert refusal(server.ask(CHAT))[0] == 405
    assert refusal(server.ask(CHAT, b"", {"Content-Length": str(MOST_BODY_BYTES + 1)}))[0] == 413
    assert refusal(server.ask(CHAT, iter([megabyte] * (MOST_BODY_BYTES // len(megabyte) + 1))))[0] == 413
    assert server.ask(CHAT, json.dumps(HELLO).encode() + megabyte)[0] == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        *(({"Authorization": key}, 401) for key in ("", "Bearer sesam", "Basic sesame", "Bearer \xe9")),
        *(({"Host": host}, 403) for host in ("other.test", "localhost.other.test:80", "127.0.0.1@other.test", "")),
        *(({"Host": host}, 200) for host in ("localhost:8080", "[::1]:8080", "Tunnel.test")),
        *(
            ({"Origin": origin}, 403)
            for origin in ("null", "http://other.test", "http://localhost:1", "http://ui.test")
        ),
        ({"Origin": "http://ui.test:3000"}, 200),
    ],
    ids=str,
)
def test_the_key_the_host_and_the_origin_are_checked(server, headers, status):
    answer = server.ask("/v1/models", headers=headers)

    assert (answer if status == 200 else refusal(answer))[0] == status


def test_without_a_key_only_a_loopback_address_is_a_host():
    scope = {"headers": [(b"host", b"192.0.2.1:8080")]}

    Access(key="sesame").check_source(scope)
    with pytest.raises(ApiError, match="--allow-host"):
        Access().check_source(scope)


def test_an_allowed_page_and_a_health_check_need_no_key_to_ask(server):
    headers = {"Origin": "http://ui.test:3000", "Access-Control-Request-Method": "POST", "Authorization": ""}

    with closing(server.send(CHAT, None, headers, "OPTIONS")) as connection:
        response = connection.getresponse()

    assert (response.status, response.headers["access-control-allow-origin"]) == (200, "http://ui.test:3000")
    assert server.ask("/health", headers={"Authorization": ""})[0] == 200


def test_special_tokens_in_a_message_stay_text(server):
    def length(text):
        return server.ask(CHAT, HELLO | {"messages": [{"role": "user", "content": text}]})[1]["usage"]["prompt_tokens"]

    assert length("<|im_end|>") == length("<|im_end|#") > length("#") + 5


def test_a_full_queue_refuses_and_a_client_that_goes_takes_only_its_own_request(server):
    expected = server.ask(TEXT, SHORT)[1]["choices"]
    with ExitStack() as connections:

        def start(body, load):
            connection = connections.enter_context(closing(server.send(TEXT, body)))
            wait_until(lambda: server.load() == load)
            return connection

        def drop(connection, load):
            connection.close()
            wait_until(lambda: server.load() == load)

        streaming = start(ENDLESS | {"stream": True}, (1, 0))
        reading = start({"prompt": [7] * 65000}, (2, 0))
        waiting = start(ENDLESS, (2, 1))
        kept = start(SHORT, (2, 2))
        assert (
            refusal(server.ask(TEXT, SHORT))
            == refusal(server.ask(CHAT, HELLO | {"stream": True}))
            == (429, "queue_full")
        )

        drop(waiting, (2, 1))
        drop(reading, (1, 0))
        assert json.load(kept.getresponse())["choices"] == expected
        drop(start(ENDLESS, (2, 0)), (1, 0))
        drop(streaming, (0, 0))

    assert server.ask(TEXT, {"prompt": [7] * 2, "max_tokens": 1})[0] == 200


def test_requests_at_once_get_what_each_gets_alone(server):
    def choices(seed):
        return server.ask(TEXT, SHORT | {"prompt": "The river " * (1 + 20 * seed), "seed": seed})[1]["choices"]

    with ThreadPoolExecutor(4) as clients:
        together = list(clients.map(choices, range(4)))

    assert together == list(map(choices, range(4)))


def test_an_open_address_needs_a_key_and_a_port_in_use_is_named(served_model, monkeypatch):
    def error(*options):
        result = CliRunner().invoke(
            main, ["serve", "-m", str(served_model), *options], env={"GGUF_ENGINE_API_KEY": None}
        )
        assert result.exit_code in (1, 2)
        return result.output

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Give another --port" in error("--port", str(taken.getsockname()[1]))
    monkeypatch.delattr(socket, "create_server")  # so that nothing is opened, should a check let it through
    assert "needs a key" in error("--host", "0.0.0.0")
    assert "no space" in error("--api-key", "")
    assert "is not of the form" in error("--allow-origin", "*")


@pytest.fixture(scope="module")
def doomed(tiny):
    """A second process, with one slot, of a model in which one token's embedding is NaN."""
    table = np.random.default_rng(0).standard_normal((VOCABULARY, 64), np.float32)
    table[POISON] = np.nan
    path = tiny(blocks=2, keys={"context_length": 1 << 16}, tensors={"token_embd.weight": table})
    options = ["--parallel", 1, "--ctx", 1 << 16, "--without", "attn:1", "--kv-type", "f16"]
    with serving(path, *options, env=os.environ | {"NUMBA_NUM_THREADS": "1"}) as server:
        yield server


def test_a_failure_of_the_model_is_a_500_that_leaves_the_slot_fit_for_use(doomed):
    expected, poisoned = doomed.ask(TEXT, SHORT)[1]["choices"], SHORT | {"prompt": [1, POISON] * 20}

    (event,) = doomed.stream(TEXT, poisoned)

    assert refusal(doomed.ask(TEXT, poisoned))[0] == 500
    assert "best logit is nan" in event["error"]["message"]
    assert doomed.ask(TEXT, SHORT)[1]["choices"] == expected
    assert doomed.ask("/v1/models")[1]["data"][0]["removed"] == ["attn:1"]


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody write a mapped file")
def test_a_failure_names_no_path(served_model, tmp_path):
    path = tmp_path / "my models" / "a.gguf"
    path.parent.mkdir()
    path.write_bytes(served_model.read_bytes())
    with serving(path, "--ctx", 64, "--parallel", 1) as server:
        with path.open("ab") as file:
            file.write(b"more")
        errors = [server.ask(TEXT, SHORT)[1], *server.stream(TEXT, SHORT)]
        assert str(path) in server.log

    assert [error["error"]["message"].split(" while")[0] for error in errors] == ["a.gguf changed"] * 2
    for message in ("cannot write /var/cache/x.", r"'C:\Users\me' is full."):
        assert "Its log has the details" in str(ApiError.failure(SurgeryError(message), path))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to catch")
def test_sigterm_does_not_wait_for_clients_that_stopped_reading_or_sending(served_model):
    hasty = "import engine.serving.server.running as r; r._PATIENCE_SECONDS = 0.3; from engine.cli import main; main()"
    with serving(served_model, "--ctx", 1 << 16, program=(sys.executable, "-c", hasty)) as server, ExitStack() as held:
        for body, headers in ((ENDLESS | {"stream": True, "logprobs": 20}, None), (b"{", {"Content-Length": "9"})):
            held.enter_context(closing(server.send(TEXT, body, headers)))
        held.enter_context(closing(server.send("/tokenize", {"prompt": "#" * 200_000})))
        wait_until(lambda: server.load() == (1, 0))

        server.process.send_signal(signal.SIGTERM)

        assert server.process.wait(50) == 0
        assert "Traceback" not in server.log


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to catch")
def test_sigterm_lets_the_running_and_the_waiting_requests_end(doomed):
    running = doomed.stream(TEXT, ENDLESS)
    next(running)
    waiting = doomed.send(TEXT, SHORT)
    wait_until(lambda: doomed.load() == (1, 1))

    doomed.process.send_signal(signal.SIGTERM)

    wait_until(lambda: not is_listening(doomed.port))
    assert all("choices" in next(running) for _ in range(50))
    assert doomed.process.poll() is None
    running.close()
    with closing(waiting):
        assert json.load(waiting.getresponse())["usage"]["completion_tokens"] == 30
    assert doomed.process.wait(60) == 0
    assert "Traceback" not in doomed.log


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
