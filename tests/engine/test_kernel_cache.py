import os
import subprocess
import sys

RUN = """
import hashlib, sys, engine
model = engine.load(sys.argv[1], "cpu")
session = model.session(8, "f16", "int16")
session.prefill([1, 2, 3])
print(hashlib.sha256(model.logits(list(range(20))).tobytes() + session.decode(4).tobytes()).hexdigest())
print("numba.np.arraymath" in sys.modules)
"""


def test_a_second_run_gives_the_same_bits_without_loading_the_compiler(tiny, tmp_path):
    command = [sys.executable, "-c", RUN, tiny("llama", tensor_type="Q8_0")]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}

    first, second = (
        subprocess.run(command, env=environment, capture_output=True, text=True, check=True) for _ in range(2)
    )

    logits, loaded_the_compiler = first.stdout.split()
    assert loaded_the_compiler == "True"
    assert "Compiling the kernels" in first.stderr
    assert second.stdout.split() == [logits, "False"]
    assert "Compiling" not in second.stderr
