import numpy as np
import pytest

import engine
from ablation.walk import Side, Walk, batched
from engine.architectures.sublayer import Tap
from engine.network import UNCUT, Variant
from tests.support.tiny import TOKENS

BATCHES = batched(np.array_split(np.array(TOKENS, np.int32), 3), 16, 32)


class Log(Tap):
    def __init__(self, name, events):
        self.name, self.events, self.inputs, self.streams = name, events, {}, {}

    def matrix(self, ref, x, routing):
        self.inputs.setdefault(ref.name, []).append(x)

    def advanced(self, sublayer, before, after):
        self.events.append((sublayer, self.name, len(after.batch.lengths)))
        self.streams.setdefault(sublayer, []).append(after.x)


def final(network, variant):
    return np.vstack([network.forward(network.batch(ids, 16), variant, {}).x for ids in BATCHES])


@pytest.mark.parametrize("name", ["llama", "gemma4-e", "granitemoe", "qwen35"])
def test_all_the_text_takes_a_sublayer_before_the_next_and_ends_as_a_forward_pass(tiny, name):
    network, variant, events = engine.load(tiny(name), "cpu").network, Variant("mlp:1"), []
    tap = Log("child", events)

    Walk(network, BATCHES, 16, Side(tap, variant)).finish()

    assert events == [(part, "child", windows) for part in network.sublayers for windows in (2, 1)]
    np.testing.assert_array_equal(np.vstack(tap.streams[network.head]), final(network, variant))
    assert not np.allclose(final(network, UNCUT), final(network, variant), atol=0.01)


def test_it_can_look_at_a_sublayer_and_then_take_it_changed(tiny):
    network = engine.load(tiny(), "cpu").network
    first, second = (step for step in network.steps if step.kind == "mlp" and step.block in (1, 2))
    walk = Walk(network, BATCHES, 16)

    walk.take(first, Side(variant=Variant("mlp:1")))
    seen = np.vstack([after.x for after in walk.preview(second)])
    walk.take(second, Side(variant=Variant("mlp:2")))

    assert not np.allclose(seen, np.vstack([stream.x for stream in walk.streams]), atol=0.01)
    walk.finish()
    np.testing.assert_array_equal(np.vstack([s.x for s in walk.streams]), final(network, Variant("mlp:1,mlp:2")))


@pytest.mark.parametrize("name", ["llama", "granite", "gemma4", "gpt2"])
def test_the_head_shows_what_it_would_multiply_and_makes_no_logits(tiny, name, monkeypatch):
    network, whole, walked = engine.load(tiny(name), "cpu").network, Log("whole", []), Log("walked", [])
    network.head(network.ops, final(network, UNCUT), tap=whole)
    walk = Walk(network, BATCHES, 16)
    walk.take(network.steps[-1])
    monkeypatch.setattr(network.ops, "matmul", lambda *_: pytest.fail("the head made logits"))

    walk.take(network.head, Side(walked))

    (matrix,) = network.head.matrices
    np.testing.assert_array_equal(np.vstack(walked.inputs[matrix]), *whole.inputs[matrix])
