"""What is kept, sent again and sent ahead, on a device that only notes what it is asked."""

from unittest.mock import MagicMock

import numpy as np
import pytest

from engine.backend import Matrix
from surgery.support.errors import SurgeryError

pytest.importorskip("numba_cuda", reason="needs the cuda-check extra")

from engine.cuda.memory import Memory

SIZE = 16 * 128


def model(count):
    return [Matrix("F32", 32, np.zeros((16, 128), np.uint8)) for _ in range(count)]


def memory_for(matrices):
    device = MagicMock()
    device.upload = lambda after, parts: device.sent()  # a mock would keep the parts, and so their memory
    return Memory(device, matrices * SIZE), device


def use(memory, matrices, work=lambda: None):
    for matrix in matrices:
        with memory.using(*memory.panels(matrix)):
            work()


def test_a_model_that_fits_is_sent_once():
    (memory, _), matrices = memory_for(30), model(30)

    use(memory, matrices * 3)

    assert memory.uploaded == 30 * SIZE


def test_a_sweep_sends_each_matrix_once_a_pass_and_keeps_the_first_blocks():
    (memory, _), matrices, sent = memory_for(25), model(42), []

    for _ in range(3):
        before = memory.uploaded
        for sublayer in range(0, 42, 7):
            use(memory, matrices[sublayer : sublayer + 7] * 5)  # five streams
        sent.append((memory.uploaded - before) // SIZE)

    assert sent[0] == 42
    assert max(sent[1:]) <= 42 - (25 - 11), "discarding the least recently used would send all 42"
    assert memory.peak <= memory.budget


def test_the_next_matrix_is_sent_beside_the_work_on_this_one():
    (memory, device), matrices = memory_for(12), model(30)
    use(memory, matrices + matrices[:15])
    device.reset_mock()

    use(memory, matrices[15:17], device.work)

    order = [call[0] for call in device.mock_calls if call[0] in ("wait", "mark", "work", "sent")]
    assert order == ["wait", "mark", "work", "sent"] * 2


def test_weights_make_way_for_activations_and_a_refusal_says_what_would_fit():
    (memory, _), matrices = memory_for(4), model(4)
    use(memory, matrices)

    held = memory.empty((3 * SIZE,), np.uint8)

    with pytest.raises(
        MemoryError, match=r"at least 10\.0 KiB of GPU memory at once, and 8\.0 KiB is allowed"
    ) as caught:
        memory.empty((2 * SIZE,), np.uint8)
    assert isinstance(caught.value, SurgeryError)
    del held
    assert memory.empty((4 * SIZE,), np.uint8).nbytes == memory.budget


def test_a_device_fuller_than_the_budget_costs_weights_before_it_refuses():
    (memory, device), matrices = memory_for(100), model(2)
    use(memory, matrices)

    device.allocate.side_effect = [MemoryError, 0]
    memory.empty((1,), np.uint8)
    assert device.free.call_count == 1
    device.allocate.side_effect = MemoryError
    with pytest.raises(SurgeryError, match="other programs have taken it"):
        memory.empty((1,), np.uint8)


def test_a_matrix_that_is_dropped_leaves_the_device():
    memory, _ = memory_for(4)
    use(memory, model(3))

    memory.empty((256,), np.uint8)

    assert memory.used == 256


def test_addresses_and_lengths_pass_32_bits():
    memory, device = memory_for(1 << 30)
    device.allocate.return_value = 0

    logits = memory.empty((45_056, 262_144), np.float32)

    assert (logits[-1:].address, logits.flat(5).size) == (45_055 << 20, (45_056 << 18) - 5)
