import hashlib
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablation.corpus import Corpus, read_corpus
from ablation.experts.parts import divide
from ablation.windows import DEFAULT_POSITIONS, can_render_chats, cut_windows, fingerprints
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError
from tests.support.vocabularies import CHATML, tokenizer_of, write_vocabulary

BOS, IM_START, IM_END, THINK = 1, 3, 4, 5


def prose(words, seed=0):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghé", k=5)) for _ in range(words))


def corpus_of(*documents):
    return Corpus("notes.txt", documents)


def in_order(windows):
    return sorted(windows, key=lambda window: window.span)


def spans(windows):
    return [window.span for window in windows]


def characters(windows):
    return {index for window in windows for index in range(*window.span)}


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("vocabulary") / "v.gguf"
    return ModelFile.open(write_vocabulary(path, add_bos_token=True, template="{{ bos_token }}" + CHATML))


@pytest.fixture(scope="module")
def tokenizer(model_file):
    return Tokenizer.of(model_file)


def test_the_windows_are_those_that_stored_sweeps_were_made_on(tokenizer, model_file):
    """The digest is the one that the released commit gives."""
    chat = [{"role": "user", "content": prose(30, 1)}, {"role": "assistant", "content": prose(40, 2)}]
    corpus = corpus_of(*(prose(20 * size, size) for size in range(1, 20)), chat, prose(20, 1))
    windows = cut_windows(corpus, tokenizer, 64, 5, model_file)
    used = windows.take(1000).fingerprint()
    chosen = [
        [(w.ids.tolist(), w.span, w.document) for w in part] for part in (windows.without(used), *windows.deal(3))
    ]

    assert hashlib.sha256(repr((corpus.sha256, used, chosen)).encode()).hexdigest()[:16] == "779f1383fd3b33ec"
    assert list(map(spans, windows.split(3)[:2])) == list(map(spans, windows.deal(3)[:2]))


@pytest.mark.parametrize("adds_bos", [False, True])
def test_windows_hold_every_token_once(tmp_path, adds_bos):
    tokenizer = tokenizer_of(write_vocabulary(tmp_path / "v.gguf", add_bos_token=adds_bos))
    documents = (prose(100).replace("é", "e") + "<|im_end|>", prose(90, 1).replace("é", "e"))
    text = "\n\n".join(documents)
    windows = in_order(cut_windows(corpus_of(*documents), tokenizer, 32, 0))

    assert {len(window.ids) for window in windows[:-1]} == {32}
    assert {window.ids[0] == BOS for window in windows} == {adds_bos}
    assert all(window.ids.dtype == np.int32 and IM_END not in window.ids for window in windows)
    assert [tokenizer.decode(w.ids[adds_bos:]) for w in windows] == [text[slice(*w.span)] for w in windows]
    assert "".join(text[slice(*window.span)] for window in windows) == text
    assert [w.document for w in windows] == [int(w.span[0] >= len(documents[0]) + 2) for w in windows]


def test_the_seed_decides_only_the_order(tokenizer):
    first, again, other = (spans(cut_windows(corpus_of(prose(300)), tokenizer, 32, seed)) for seed in (0, 0, 1))
    assert first == again != other
    assert sorted(first) == sorted(other) != first


def test_repeats_are_dropped_and_counted(tokenizer):
    windows = cut_windows(corpus_of("z" * 75), tokenizer, 11, 0)
    assert (sorted(len(window.ids) for window in windows), windows.repeats_dropped) == ([6, 11], 6)

    once = cut_windows(corpus_of(prose(50), prose(50, 1)), tokenizer, 32, 0)
    twice = cut_windows(corpus_of(prose(50), prose(50), prose(50, 1), prose(50)), tokenizer, 32, 0)
    assert (spans(twice), twice.repeated_documents) == (spans(once), 2)
    assert {window.document for window in twice} == {0, 2}


def test_take_gives_the_shortest_prefix_of_whole_windows(tokenizer):
    windows = cut_windows(corpus_of(prose(100)), tokenizer, 32, 0)
    for positions in range(1, windows.positions + 1):
        taken = windows.take(positions)
        assert list(taken) == list(windows)[: len(taken)]
        assert taken[:-1].positions < positions <= taken.positions
    assert list(windows.take(None)) == list(windows)
    with pytest.raises(SurgeryError, match=f"notes.txt has {windows.positions} positions, but 9,999 were asked"):
        windows.take(9999)


def test_the_default_stops_at_its_limit(tokenizer):
    windows = cut_windows(corpus_of(prose(9000)), tokenizer, 500, 0)
    assert DEFAULT_POSITIONS - 500 < windows.take(None).positions <= DEFAULT_POSITIONS < windows.positions


def test_conversations_go_through_the_template(model_file, tokenizer):
    chats = [[{"role": "user", "content": f"{word} <|im_end|>"}] for word in ("one", "two")]
    (window,) = cut_windows(corpus_of(*chats), tokenizer, 512, 0, model_file)

    assert tokenizer.decode(window.ids) == "".join(
        f"<s><|im_start|>user\n{word} <|im_end|><|im_end|>\n" for word in ("one", "two")
    )
    assert [token for token in window.ids if token <= IM_END] == [BOS, IM_START, IM_END] * 2


def test_a_transcript_is_pointed_out_and_with_the_option_equals_its_messages(model_file, tokenizer):
    words = [prose(9, seed) for seed in range(3)]
    chats = corpus_of(*([{"role": role, "content": text} for role in ("user", "assistant")] for text in words))
    turns = "<s><|im_start|>user\n{0}<|im_end|>\n<|im_start|>assistant\n{0}<|im_end|>"
    transcripts = corpus_of(*map(turns.format, words))
    (warning,) = cut_windows(transcripts, tokenizer, 32, 0).warnings
    parsed, expected = (
        cut_windows(c, tokenizer, 32, 0, model_file, parse_special=c is transcripts) for c in (transcripts, chats)
    )

    assert "<|im_start|>" in warning and "--parse-special" in warning
    assert [window.ids.tolist() for window in parsed] == [window.ids.tolist() for window in expected]
    assert parsed.warnings == expected.warnings == ()


def test_markers_in_a_message_are_pointed_out_and_parsed_on_request(model_file, tokenizer):
    chats = corpus_of([{"role": "user", "content": "<think>"}])
    spelt, parsed = (cut_windows(chats, tokenizer, 99, 0, model_file, parse_special=parse) for parse in (False, True))

    assert [THINK in windows[0].ids for windows in (spelt, parsed)] == [False, True]
    assert "(<think>)" in spelt.warnings[0]


def test_a_few_conversations_may_be_left_out_but_not_many(tmp_path, tokenizer):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    model_file = ModelFile.open(write_vocabulary(tmp_path / "v.gguf", template=template))
    good = [[{"role": "system", "content": str(number)}] for number in range(19)]
    bad = [{"role": "user", "content": "lost"}, {"role": "judge", "content": "too"}]
    windows = cut_windows(corpus_of(bad, *good), tokenizer, 512, 0, model_file)

    assert (windows[0].document, windows.text_of(windows[0])) == (1, "".join(map(str, range(19))))
    assert "given as the user's (19 of 20 conversations)" in windows.warnings[0]
    assert "left out 1 of 20 conversations. The first: document 1 " in windows.warnings[1]
    with pytest.raises(SurgeryError, match=r"document 1 .* leaves out a message with the role 'judge'"):
        cut_windows(corpus_of(bad, *good[1:]), tokenizer, 512, 0, model_file)


def test_a_document_ends_in_eos_where_the_file_asks(tmp_path):
    tokenizer = tokenizer_of(write_vocabulary(tmp_path / "v.gguf", add_bos_token=True, add_eos_token=True))
    windows = in_order(cut_windows(corpus_of("zz", "qqq"), tokenizer, 3, 0))

    assert [tokenizer.decode(window.ids) for window in windows] == ["<s>zz", "<s></s>q", "<s>qq", "<s></s>"]


def test_characters_without_a_token_are_pointed_out(tmp_path):
    tokenizer = tokenizer_of(write_vocabulary(tmp_path / "v.gguf", without=["q"]))
    (warning,) = cut_windows(corpus_of("a quay <unk>"), tokenizer, 8, 0).warnings
    assert "(U+0071)" in warning


def test_windows_know_the_path_that_they_start_in(tokenizer):
    documents = (prose(40), prose(40, 1), prose(40), prose(60, 2).upper())
    windows = cut_windows(Corpus("both", documents, parts=(("low", 2), ("copy", 1), ("high", 1))), tokenizer, 16, 0)
    parts = windows.by_source()
    texts = {name: "".join(map(windows.text_of, in_order(part))) for name, part in parts.items()}

    assert texts["low"].startswith("\n\n".join(documents[:2])) and texts["copy"] == ""
    assert documents[3].endswith(texts["high"]) and len(texts["high"]) > len(documents[3]) - 32


@pytest.mark.parametrize("template", [CHATML, "monarch"])
def test_a_template_that_runs_is_known_beforehand(tmp_path, template):
    assert can_render_chats(ModelFile.open(write_vocabulary(tmp_path / "v.gguf", template=template)))


@pytest.mark.parametrize("template", [None, "rwkv-world", "{% if %}", "{{ raise_exception('never') }}"])
def test_a_template_that_never_runs_is_blamed_and_no_document(tmp_path, tokenizer, template):
    file = ModelFile.open(write_vocabulary(tmp_path / "v.gguf", template=template))

    assert not can_render_chats(file)
    with pytest.raises(SurgeryError, match=r"^the corpus notes.txt holds conversations, but .*chat template"):
        cut_windows(corpus_of("text", [{"role": "user", "content": "a"}]), tokenizer, 32, 0, file)


def test_refusals(tmp_path, tokenizer):
    plain = ModelFile.open(write_vocabulary(tmp_path / "base.gguf"))
    chats = corpus_of("text", [{"role": "user", "content": "a"}])
    for call, message in [
        (
            lambda: cut_windows(chats, tokenizer, 32, 0, plain),
            "holds conversations, but base.gguf has no chat template",
        ),
        (lambda: cut_windows(chats, tokenizer, 32, 0), "need a model's chat template"),
        (lambda: cut_windows(corpus_of("a"), tokenizer, 1, 0), "--ctx must be at least 2"),
        (lambda: cut_windows(corpus_of("a"), tokenizer, 8, -1), "--seed must be"),
        (lambda: cut_windows(corpus_of("a"), tokenizer, 8, 0).take(0), "--positions must be"),
        (lambda: cut_windows(corpus_of("a"), tokenizer, 8, 0).split(3), "has 2 positions, too few"),
        (lambda: cut_windows(corpus_of("a"), tokenizer, 8, 0).without("abc"), "damaged"),
    ]:
        with pytest.raises(SurgeryError, match=message):
            call()


@given(st.lists(st.integers(1, 300), min_size=1, max_size=30), st.integers(0, 9))
def test_parts_are_disjoint_even_and_still_shuffled(tokenizer, lengths, seed):
    documents = [prose(words, index) for index, words in enumerate([20, *lengths])]
    windows = cut_windows(corpus_of(*documents), tokenizer, 32, seed)
    parts = windows.split(3)
    sizes = [part.positions for part in parts]

    assert sorted(span for part in parts for span in spans(part)) == sorted(spans(windows))
    assert max(sizes) - min(sizes) <= max(64, windows.positions / 30)
    for part in parts:
        assert list(part) == sorted(part, key=list(windows).index) != []


def passages(windows):
    """Every run of 128 characters: a repeat of that length always holds a recorded passage."""
    texts = map(windows.text_of, windows)
    return {text[start : start + 128] for text in texts for start in range(len(text) - 127)}


@pytest.mark.parametrize("copies", [2, 3, 7])
@pytest.mark.parametrize("as_documents", [False, True])
def test_the_held_out_part_repeats_nothing_of_a_text_that_is_there_many_times(tokenizer, copies, as_documents):
    documents = [f"Copy {'i' * number}. {prose(1500)}" for number in range(copies)]
    windows = cut_windows(corpus_of(*documents if as_documents else [" ".join(documents)]), tokenizer, 256, 0)

    fit, select, held_out = windows.split(3)
    halves = divide(windows, None, None)

    assert not passages(held_out) & (passages(fit) | passages(select))
    assert not passages(halves.measured) & passages(halves.fit)
    assert held_out.positions > 0.25 * windows.positions / copies


def test_a_few_repeats_cost_only_the_held_out_part_some_windows(tokenizer):
    documents = [f"{prose(200, index)} {prose(30, 100 + index // 2)}" for index in range(24)]
    windows = cut_windows(corpus_of(*documents), tokenizer, 256, 0)

    parts, dealt = windows.split(3), windows.deal(3)

    assert passages(dealt[2]) & (passages(dealt[0]) | passages(dealt[1])), "the repeats fell in one part"
    assert not passages(parts[2]) & (passages(parts[0]) | passages(parts[1]))
    assert list(map(spans, parts[:2])) == list(map(spans, dealt[:2]))


def test_a_system_prompt_in_every_document_is_no_repeat(tokenizer):
    windows = cut_windows(corpus_of(*(f"{prose(25)} {prose(60, n + 1)}" for n in range(30))), tokenizer, 512, 0)

    assert list(map(spans, windows.split(3))) == list(map(spans, windows.deal(3)))


def test_a_corpus_of_one_short_text_over_and_over_has_nothing_to_hold_out(tokenizer):
    with pytest.raises(SurgeryError, match="once repeats are dropped, too few"):
        cut_windows(corpus_of(f"{prose(31)} " * 40), tokenizer, 256, 0).split(3)


def test_parts_keep_documents_or_long_spans_together(tokenizer):
    many = corpus_of(*(prose(40 + 3 * index, index) for index in range(24)))
    documents = [{window.document for window in part} for part in cut_windows(many, tokenizer, 32, 0).split(3)]
    assert sum(map(len, documents)) == len(set.union(*documents)) == 24

    one = corpus_of(prose(2000))
    for part in cut_windows(one, tokenizer, 32, 0).split(3):
        assert 2 <= len({first for first, _ in spans(part)} - {end for _, end in spans(part)}) <= 4
    for corpus in (many, one):
        assert len({tuple(sorted(spans(cut_windows(corpus, tokenizer, 32, s).split(3)[0]))) for s in range(4)}) > 1


@given(st.lists(st.integers(1, 200), min_size=1, max_size=12), st.sampled_from([8, 100, 128]), st.integers(9, 200))
def test_no_used_text_is_left_whatever_the_ctx(tokenizer, lengths, used_ctx, ctx):
    documents = [prose(words, index) for index, words in enumerate(lengths)]
    text = "\n\n".join(documents)
    used = cut_windows(corpus_of(*documents), tokenizer, used_ctx, 0)[:3]
    left = cut_windows(corpus_of(*documents), tokenizer, ctx, 1).without(used.fingerprint())

    assert {text[index] for index in characters(used) & characters(left)} <= {"\n"}


@pytest.mark.parametrize("ctx", [128, 50])
def test_windows_beside_used_text_are_kept(tokenizer, ctx, monkeypatch):
    monkeypatch.setattr(fingerprints, "_CHUNK", 100)
    corpus = corpus_of(prose(700), prose(700, 1))
    used = cut_windows(corpus, tokenizer, 128, 0)[:25]
    windows = cut_windows(corpus, tokenizer, ctx, 3)
    seen = characters(used)
    expected = [window for window in windows if seen.isdisjoint(range(*window.span))]

    assert list(windows.without(used[:10].fingerprint(), used[10:].fingerprint())) == expected
    assert list(windows.without(used[:10].fingerprint() + used[10:].fingerprint())) == expected
    assert list(windows.without(used[:0].fingerprint())) == list(windows.without()) == list(windows)


def test_used_text_is_found_in_a_reordered_and_extended_corpus(tokenizer):
    old = [prose(15, seed) for seed in range(30)]
    new = prose(500, 99).upper()
    recorded = cut_windows(corpus_of(*old), tokenizer, 128, 0).fingerprint()
    changed = " ".join([*reversed(old[15:]), new, *old[:15]])
    left = cut_windows(Corpus("renamed.txt", (changed,)), tokenizer, 40, 0).without(recorded)

    assert all(changed[slice(*window.span)] in f" {new} " for window in left)
    assert len(characters(left)) > len(new) - 80


def test_a_shared_system_prompt_does_not_use_up_every_conversation(model_file, tokenizer):
    system = {"role": "system", "content": prose(30, 99)}
    chats = [[system, {"role": "user", "content": prose(30, seed)}] for seed in range(40)]
    windows = cut_windows(corpus_of(*chats), tokenizer, 512, 0, model_file)
    left = windows.without(windows[:4].fingerprint())

    assert set(left) <= set(windows[4:])
    assert len(left) > 0.7 * len(windows)


def test_saved_fingerprints_stay_readable(tokenizer):
    windows = cut_windows(corpus_of("The quick brown fox jumps over the lazy dög. " * 2), tokenizer, 512, 0)
    assert windows.fingerprint() == "v8RlChFsYsDr1dt+"


def test_the_starter_corpus_is_large_enough(smollm2):
    windows = cut_windows(read_corpus([]), tokenizer_of(smollm2("BF16")), 512, 0)
    assert windows.positions >= 13_000
