"""Questions, recall and greedy replies, for the parent, each file and its preset."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

import ablation
import engine
from ablation.fit import peers
from ablation.fit.behaviour import share_of
from ablation.probes.paired import rate
from ablation.probes.replies import REPLY_TOKENS, REQUESTS, greedy_replies
from testkit.serving import CHATML
from tests.support.fitting import FASTEST, fit, refusal
from tests.support.reports import succeed


def questions(path, count):
    choices = ["red", "a tower", "seven", "no"]
    rows = ({"question": f"What is number {n}?", "choices": choices, "answer": n % 4} for n in range(count))
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("variant", ["llama", "qwen35"])
def test_following_a_reply_finds_where_a_models_own_would_part_from_it(tiny, variant):
    keys = {"tokenizer.chat_template": CHATML}
    parent, child = (engine.load(tiny(variant, keys=keys, tensor_type=kind), "cpu") for kind in ("F32", "Q5_0"))
    theirs = greedy_replies(parent.network, parent.tokenizer, "float32", 1 << 30)
    ours = greedy_replies(child.network, child.tokenizer, "float32", 1 << 21)  # a few at a time

    followed = [int(rating.leading[1]) for rating in rate(None, child.network, theirs, 256, "")]

    def shared(first, second):
        pairs = list(zip(first.ids, second.ids, strict=False))[first.answers[0].start :]
        return int(np.cumprod([a == b for a, b in pairs]).sum())

    assert followed == list(map(shared, theirs, ours)) and len(set(followed)) > 3
    assert len(theirs) == len(REQUESTS) and max(len(reply.answers[0]) for reply in theirs) == REPLY_TOKENS
    assert parent.tokenizer.decode(theirs[0].ids[: theirs[0].answers[0].start]).endswith("<|im_start|>assistant\n")


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_a_shares_interval_is_the_exact_one(hits):
    found = share_of(np.arange(20) < hits)
    assert (found["low"], found["high"]) == pytest.approx(tuple(binomtest(hits, 20).proportion_ci()))


def test_each_model_is_scored_once_and_only_when_asked_and_the_card_shows_it(tiny, tmp_path, corpus, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parent, task = tiny(blocks=2, tensor_type="F16"), questions(Path("quiz.jsonl"), 12)
    options = ["--file-size", "Q4_K_M,Q8_0", *FASTEST]
    plain = fit(parent, "m.gguf", corpus, *options)
    assert "behaviour" not in json.dumps(plain)
    stored, write = [], peers.Peers._write

    def watched(*arguments):
        write(*arguments)
        stored.append(len(list(Path("m-fit").glob("work-*/*.gguf"))))

    monkeypatch.setattr(peers.Peers, "_write", watched)
    document = fit(parent, "m.gguf", corpus, *options, "--task", task)

    reference, (small, large) = document["behaviour"]["reference"], (file["behaviour"] for file in document["files"])
    assert stored == [1, 1] and document["behaviour"]["protocol"]["recall_ctx"] == 256
    assert [one["kld"] for one in document["presets"]] == pytest.approx([one["kld"] for one in plain["presets"]])
    of_preset = document["presets"][0]["behaviour"]
    assert of_preset["replies"]["mean"] < small["replies"]["mean"] < large["replies"]["low"]
    assert large["replies"]["mean"] < reference["replies"]["mean"] and small["recall"]["count"] >= 3
    scored = ablation.run_score("m-Q4_K_M.gguf", parent, corpus=corpus, ctx=64, positions=64, recall_ctx=0, task=task)
    assert [small["task"]["mean"], reference["task"]["mean"]] == [
        scored["task"][key] for key in ("accuracy", "parent_accuracy")
    ]
    succeed("publish", "m-fit", "-o", "up", "--license", "mit")
    for page in (Path("up/README.md"), Path("m-fit/report.html")):
        for scores in (reference, small, of_preset):
            replies = scores["replies"]
            assert f"{replies['mean']:.1f} tokens ({replies['low']:.1f} to" in page.read_text("utf-8")

    assert (
        fit(parent, "m.gguf", corpus, *options) == fit(parent, "m.gguf", corpus, *options, "--task", task) == document
    )
    other = fit(parent, "m.gguf", corpus, "--file-size", "Q8_0", *FASTEST, "--task", questions(task, 5))
    assert [file.get("behaviour", {}).get("task", {}).get("count") for file in other["files"]] == [None, 5]
    assert json.loads(Path("m-fit/fit.json.1.old").read_bytes()) == document


def test_a_bad_task_is_refused_before_any_work(tiny, tmp_path, corpus):
    (task := tmp_path / "task.jsonl").write_text('{"question": "Why?"}')
    assert "needs a question" in refusal(tiny(), tmp_path, corpus, "--task", task, *FASTEST)
