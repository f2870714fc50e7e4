"""The routes of a real server process, through the `openai` package."""

import numpy as np
import openai
import pytest
from scipy.special import log_softmax

import engine
from engine.generation.chat import chat_prompt
from tests.support.tiny import TOKENS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of /v1/completions

MESSAGES = [{"role": "user", "content": "Name three rivers."}]
LETTERS = dict.fromkeys(map(str, range(ord("a"), ord("z") + 1)), 30)  # a bias under which a random model writes text


@pytest.fixture(scope="module")
def model(served_model):
    return engine.load(served_model)


@pytest.fixture(scope="module")
def name(served_model):
    return served_model.name


def generated(model, ids, tokens, **sampling):
    session = model.session(len(ids) + tokens, activations="int16")
    return "".join(model.generate(ids, tokens, engine.Sampling(**sampling), session))


def test_the_model_is_listed(client, name):
    assert [model.id for model in client.models.list()] == [name]
    assert client.models.retrieve(name).max_model_len == 65536
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.9, "top_p": 0.8, "seed": 5}])
def test_a_chat_is_what_the_engine_generates_streamed_or_not(client, model, name, sampling):
    ids = chat_prompt(model.network.file, model.tokenizer, MESSAGES)
    request = {"model": name, "messages": MESSAGES, "max_completion_tokens": 12, **sampling}

    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})

    assert whole.choices[0].message.content == generated(model, ids, 12, **sampling)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(ids), 12)
    assert (last.choices, last.usage.total_tokens) == ([], len(ids) + 12)


def test_the_next_turn_starts_from_the_cached_prompt(client, name):
    messages = [{"role": "user", "content": "Tell me of the sea. " * 20}]
    first = client.chat.completions.create(model=name, messages=messages, max_tokens=4)
    client.chat.completions.create(model=name, messages=MESSAGES, max_tokens=1)  # as an interface asks for a title
    messages += [first.choices[0].message, {"role": "user", "content": "Go on."}]

    second = client.chat.completions.create(model=name, messages=messages, max_tokens=4)

    assert first.usage.prompt_tokens_details.cached_tokens < 20
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1 > 200


def cached(server, path, body):
    return server.ask(path, body | {"max_tokens": 1})[1]["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_cache_tells_nothing_of_a_guess_at_anothers_prompt(server, model):
    system, secret = {"role": "system", "content": "Keep secrets. " * 5}, "My PIN is 4921, and that is all."
    chat = {"messages": [system, {"role": "user", "content": secret}]}
    ids = chat_prompt(model.network.file, model.tokenizer, chat["messages"])
    first = len(ids) - 1 - ids[::-1].index(ord("4"))  # a digit's id is its byte

    def after(path, body, guess_path, guess):
        cached(server, path, body)
        return cached(server, guess_path, guess)

    by_chat, by_ids, by_text = set(), set(), set()
    for right in range(4):
        guess = secret[: 10 + right] + "#"
        messages = [system, {"role": "user", "content": guess}]
        by_chat.add(after("/v1/chat/completions", chat, "/v1/chat/completions", {"messages": messages}))
        by_ids.add(after("/v1/chat/completions", chat, "/v1/completions", {"prompt": [*ids[: first + right], 1, 1]}))
        by_text.add(after("/v1/completions", {"prompt": secret}, "/v1/completions", {"prompt": guess}))

    assert by_chat == by_ids and len(by_chat) == 1 and min(by_chat) > 30, "the system message alone is shared"
    assert by_text == {1}, "the BOS"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Not kept. " * 9}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Not kept. " * 9}]}),
    ],
)
def test_a_prompt_that_is_not_to_be_cached_neither_gives_nor_takes(server, path, body):
    private = body | {"cache_prompt": False}

    counts = [cached(server, path, request) for request in (private, body, body, private)]

    assert counts[0] == counts[3] == 0
    assert counts[1] < 5 < 40 < counts[2]


def test_a_last_message_is_continued_as_its_text_would_be(server, model):
    messages, sampling = [*MESSAGES, {"role": "assistant", "content": "1."}], {"max_tokens": 8, "temperature": 0}
    ids = chat_prompt(model.network.file, model.tokenizer, MESSAGES) + list(b"1.")
    fields = {"continue_final_message": True, "add_generation_prompt": False}

    answer = server.ask("/v1/chat/completions", {"messages": messages, **sampling, **fields})[1]

    assert answer["usage"]["prompt_tokens"] == len(ids)
    assert answer["choices"][0]["message"]["content"] == generated(model, ids, 8)


def test_choices_take_consecutive_seeds_and_an_absent_seed_is_drawn(client, model, name):
    def texts(**fields):
        answer = client.completions.create(model=name, max_tokens=10, **fields)
        assert [choice.index for choice in answer.choices] == list(range(len(answer.choices)))
        return [choice.text for choice in answer.choices], answer.usage.prompt_tokens

    prompts = [TOKENS[:9], TOKENS[9:14]]
    expected = [generated(model, ids, 10, temperature=1, seed=seed) for ids in prompts for seed in (7, 8)]

    assert texts(prompt=prompts, n=2, seed=7) == (expected, 14)
    for drawn in ({}, {"seed": -1}):
        assert texts(prompt="The", logit_bias=LETTERS, **drawn) != texts(prompt="The", logit_bias=LETTERS, **drawn)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_before_it(client, name, stream):
    request = {"model": name, "prompt": "The", "max_tokens": 20, "seed": 1, "logit_bias": LETTERS}
    text = client.completions.create(**request).choices[0].text
    stops = ["never", text[8:11], text[3:5] + "!"]  # the last is held back for a while, and then sent

    answer = client.completions.create(**request, stop=stops, stream=stream)

    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert len(text) == 20
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (text[:8], "stop")


def test_the_end_of_text_stops_it_unless_it_is_ignored(client, model, name):
    request = {"model": name, "prompt": "The", "max_tokens": 5, "logit_bias": {str(model.tokenizer.eos_id): 100}}

    ended = client.completions.create(**request, logprobs=0).choices[0]
    ignored = client.completions.create(**request, extra_body={"ignore_eos": True})

    assert (ended.text, ended.finish_reason, ended.logprobs.tokens) == ("", "stop", ["</s>"])
    assert (ignored.choices[0].finish_reason, ignored.usage.completion_tokens) == ("length", 5)


@pytest.mark.parametrize(
    "field",
    [
        {"top_k": 1},
        {"top_p": 0},
        {"min_p": 1},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"repetition_penalty": 5},
        {"repeat_penalty": 5},
    ],
    ids=str,
)
def test_each_sampling_field_has_its_effect(client, name, field):
    def text(**fields):
        request = {"prompt": "The", "max_tokens": 40, "seed": 2, "logit_bias": LETTERS, "extra_body": fields}
        return client.completions.create(model=name, **request).choices[0].text

    greedy = text(temperature=0)
    if "penalty" in str(field):
        assert len(set(text(temperature=0, **field))) > len(set(greedy))
    else:
        assert text(**field) == greedy != text()


def test_an_echo_rates_the_prompt_as_the_engine_does(client, model, name):
    """This is lm-eval's request. The prompt is longer than one round's part of it, and is cached already."""
    ids = TOKENS * 7
    expected = log_softmax(model.logits(ids).astype(np.float64), axis=1)
    request = {"model": name, "prompt": [ids, ids[:1]], "max_tokens": 1, "temperature": 0}
    client.completions.create(**request)

    rated, single = (c.logprobs for c in client.completions.create(**request, echo=True, logprobs=1).choices)

    assert (rated.token_logprobs[0], rated.top_logprobs[0], len(single.tokens)) == (None, None, 2)
    following = [*ids[1:], expected[-1].argmax()]
    np.testing.assert_allclose(rated.token_logprobs[1:], expected[np.arange(len(ids)), following], rtol=0, atol=1e-12)
    np.testing.assert_allclose(
        [max(top.values()) for top in rated.top_logprobs[1:]], expected.max(1), rtol=0, atol=1e-12
    )
    assert rated.token_logprobs[-1] == max(rated.top_logprobs[-1].values())


def test_an_echo_of_text_has_each_tokens_place(client, name):
    request = {"model": name, "prompt": "Zoë in the model", "echo": True, "logprobs": 2, "logit_bias": LETTERS}

    alone = client.completions.create(**request, max_tokens=0).choices[0]
    chunks = [chunk.choices[0] for chunk in client.completions.create(**request, max_tokens=3, stream=True)]

    assert alone.text == "Zoë in the model"
    assert alone.logprobs.tokens == ["<s>", "Z", "o", r"bytes:\xc3", r"bytes:\xab", " in", " the", " model"]
    assert alone.logprobs.text_offset == [0, 0, 1, 2, 2, 3, 6, 10]
    assert [at for chunk in chunks for at in chunk.logprobs.text_offset] == [*alone.logprobs.text_offset, 16, 17, 18]
    assert "".join(chunk.text for chunk in chunks)[:-3] == alone.text


def test_a_chats_logprobs_are_the_models_own(client, model, name):
    request = {
        "messages": MESSAGES,
        "max_tokens": 4,
        "seed": 3,
        "logprobs": True,
        "top_logprobs": 3,
        "logit_bias": LETTERS,
    }
    choice = client.chat.completions.create(model=name, **request).choices[0]
    chunks = client.chat.completions.create(model=name, **request, stream=True)

    written = list(choice.message.content.encode())  # a letter's id is its byte
    logits = model.logits(chat_prompt(model.network.file, model.tokenizer, MESSAGES) + written)
    for entry, token, row in zip(choice.logprobs.content, written, log_softmax(logits, axis=1)[-5:-1], strict=True):
        assert (entry.token, entry.bytes, entry.logprob) == (chr(token), [token], pytest.approx(row[token], abs=5e-3))
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(np.sort(row)[:-4:-1], abs=5e-3)
    streamed = [chunk.choices[0].logprobs for chunk in chunks]
    assert [entry for logprobs in streamed if logprobs for entry in logprobs.content] == choice.logprobs.content


def test_the_tokenizer_is_served_as_lm_eval_expects(server, model):
    def tokens(text, **fields):
        return server.ask("/tokenize", {"prompt": text, **fields})[1]["tokens"]

    text, end = "Zoë in the model", server.ask("/tokenizer_info")[1]["eos_token"]

    assert tokens(text) == tokens("<s>" + text) == model.tokenize(text)
    assert tokens(end, add_special_tokens=False) == [model.tokenizer.eos_id]
    assert tokens(end, parse_special=False) == model.tokenize(end)
    assert server.ask("/detokenize", {"tokens": tokens(text, add_special_tokens=False)}) == (200, {"prompt": text})
