"""The recall probe and the multiple-choice task."""

import json
import re

import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import binomtest

import engine
from ablation.probes import recall
from ablation.probes.paired import RatedPrompt, paired_accuracy, rate
from ablation.probes.task import Task
from ablation.study import Settings, Study
from surgery.provenance.removal import remove
from surgery.support.errors import SurgeryError
from tests.support.sweeps import corpus_file

GOOD = {"question": "The sky is", "choices": ["green", "blue", "a wide thing"], "answer": 1}


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    child = remove(tiny(), "block:1", tmp_path_factory.mktemp("child") / "child.gguf").path
    return [engine.load(path, "cpu") for path in (tiny(), child)]


@pytest.fixture(scope="module")
def windows(tiny, tmp_path_factory):
    corpus = corpus_file(tmp_path_factory.mktemp("corpus") / "text.txt", 12_000)
    return Study(tiny(), None, Settings(corpus=corpus, ctx=64, device="cpu")).windows


def logprob(model, ids, answer):
    logprobs = log_softmax(model.logits(ids).astype(float), 1)
    return sum(logprobs[position - 1, ids[position]] for position in answer)


def run_task(models, path, text):
    path.write_bytes(text.encode())
    networks = [model.network for model in models]
    return Task(path, models[0].tokenizer, networks).run(*networks)


@pytest.mark.parametrize(("only_parent", "only_child"), [(0, 0), (1, 0), (6, 0), (3, 9), (5, 5), (700, 620)])
def test_the_p_value_is_the_exact_test_of_the_disagreements(only_parent, only_child):
    right = np.array([[1, 0]] * only_parent + [[0, 1]] * only_child + [[1, 1]] * 7 + [[0, 0]] * 2, bool)
    found, disagreements = paired_accuracy(right), only_parent + only_child

    assert found["p_value"] == pytest.approx(binomtest(only_parent, disagreements).pvalue if disagreements else 1)
    assert (found["only_parent_right"], found["accuracy"]) == (only_parent, (only_child + 7) / len(right))


def test_answers_are_rated_as_each_model_alone_rates_them(models):
    random, prompts = np.random.default_rng(0), []
    for length in (250, 9, 240, 250, 200, 180):  # more than one batch, and more than one tile of logits
        ids = random.integers(0, 300, length).tolist()
        ids[-1] = int(models[0].logits(ids[:-1])[-1].argmax())
        prompts.append(RatedPrompt(ids, [range(1, length // 4), range(length - 1, length)]))

    ratings = rate(*(model.network for model in models), prompts, 256, "Rating")

    expected = [[logprob(model, p.ids, answer) for model in models] for p in prompts for answer in p.answers]
    np.testing.assert_allclose([rating.logprobs for rating in ratings], expected, rtol=1e-5)
    assert [rating.greedy[0] for rating in ratings] == [False, True] * 6
    assert not all(rating.greedy[1] for rating in ratings[1::2])


@pytest.mark.parametrize("ctx", [256, 2048])
def test_each_code_was_stated_once_before_at_exactly_its_distance(models, windows, ctx):
    tokenizer = models[0].tokenizer
    prompts, distances = recall.generate(tokenizer, windows, ctx)
    answers = [(prompt.ids, answer) for prompt in prompts for answer in prompt.answers]

    assert max(distances) == ctx * 3 // 4
    assert len(set(distances)) > 1
    for (ids, answer), distance in zip(answers, distances, strict=True):
        assert (len(ids), ids[0]) == (ctx, tokenizer.bos_id)
        assert re.fullmatch(r" ?\d{4}", tokenizer.decode(ids[answer.start : answer.stop]))
        assert ids[answer.start - 12 : answer.stop] == ids[answer.start - 12 - distance : answer.stop - distance]
        subject = re.search(r"of the \w+ \w+ is(?= ?$)", tokenizer.decode(ids[: answer.start]))[0]
        assert tokenizer.decode(ids).count(subject) == 2


@pytest.mark.parametrize("ctx", [0, 1, 16])
def test_there_is_no_probe_where_no_fact_fits(models, windows, ctx):
    assert recall.probe(*(model.network for model in models), models[0].tokenizer, windows, ctx) is None


def test_a_real_model_recalls_until_it_loses_the_attention_that_does_it(smollm2, tmp_path):
    parent = smollm2("BF16")
    child = remove(parent, "attn:15-29", tmp_path / "child.gguf").path
    study = Study(child, parent, Settings(ctx=256, device="cpu"))

    parts = recall.probe(study.reference, study.network, study.tokenizer, study.windows[:1], 256)["by_distance"]

    assert np.mean([part["parent_accuracy"] for part in parts]) > 0.5
    assert not any(part["accuracy"] for part in parts)


def test_a_task_is_answered_by_log_probability_for_each_character(models, tmp_path):
    random, words = np.random.default_rng(0), ["in", "the", "river", "seven", "Zebra crossing", "x", "on and on and on"]
    questions = [
        {"question": f"Item {number} is", "choices": random.choice(words, 3, replace=False).tolist(), "answer": 0}
        for number in range(24)
    ]

    def is_right(model, question):
        start, scores = len(model.tokenize(question["question"])), []
        for choice in question["choices"]:
            ids = model.tokenize(f"{question['question']} {choice}")
            scores.append(logprob(model, ids, range(start, len(ids))) / len(choice))
        return np.argmax(scores) == 0

    expected = paired_accuracy(np.array([[is_right(model, question) for model in models] for question in questions]))
    found = run_task(models, tmp_path / "task.jsonl", "\n".join(map(json.dumps, questions)))

    assert found.items() >= (expected | {"questions": 24, "name": "task.jsonl"}).items()
    assert expected["only_parent_right"] + expected["only_child_right"] > 0


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + json.dumps(GOOD) + "\r\n\r\n",
        json.dumps([GOOD], indent=2),
        json.dumps(GOOD | {"answer": "b"}),
        json.dumps(GOOD | {"answer": "blue"}),
        json.dumps(GOOD | {"answer": 1.0}),
        json.dumps({"prompt": "The sky is ", "choices": [" green", " blue", " a wide thing"], "answer": 1, "id": 7}),
    ],
)
def test_a_task_as_users_save_it_gives_the_same_result(models, tmp_path, text):
    path = tmp_path / "task.jsonl"

    assert run_task(models, path, text) == run_task(models, path, json.dumps(GOOD))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": 3}, "none of its choices"),
        ({"answer": -1}, "none of its choices"),
        ({"answer": True}, "none of its choices"),
        ({"answer": "1"}, "without quotes"),
        ({"answer": "A", "choices": ["B", "A"]}, "could mean two"),
        ({"passage": "All skies are green."}, "'passage', which no model would see"),
        ({"answer": None}, "needs a question"),
        ({"choices": ["blue", "blue"]}, "right answer twice"),
        ({"choices": [1, 2]}, "text in quotes"),
        ({"choices": ["only"], "answer": 0}, "two or more"),
        ({"question": "long " * 300}, "more than the 256"),
    ],
)
def test_a_bad_question_is_refused_by_its_line(models, tmp_path, change, message):
    with pytest.raises(SurgeryError, match=f"line 2 of .*{message}"):
        run_task(models, tmp_path / "task.jsonl", f"{json.dumps(GOOD)}\n{json.dumps(GOOD | change)}")


@pytest.mark.parametrize("name", ["task.csv", "task.txt", "task.jsonl"])
def test_a_table_is_told_what_a_task_looks_like_and_that_works(models, tmp_path, name):
    with pytest.raises(SurgeryError, match="Write each question on a line such as") as refusal:
        run_task(models, tmp_path / name, "question,A,B,answer\n2 + 2 =,3,4,B\n")
    example = str(refusal.value).rpartition("such as ")[2].removesuffix(".")

    assert ".txt to" not in str(refusal.value)
    assert run_task(models, tmp_path / name, example)["questions"] == 1


def test_an_empty_task_is_refused(models, tmp_path):
    with pytest.raises(SurgeryError, match="has no questions"):
        run_task(models, tmp_path / "task.jsonl", "\n")
