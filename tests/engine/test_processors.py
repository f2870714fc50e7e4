"""The kernels for processors other than this one, each in a process of its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from surgery.support.cache import cache_dir

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86-64 host")


def python(cache, *arguments, **environment):
    # The vectors are explicit, so more optimising only takes longer.
    environment = os.environ | environment | {"NUMBA_CACHE_DIR": str(cache), "NUMBA_OPT": "1"}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def operations_pass(name, preparation, **environment):
    cache = cache_dir() / "processors" / name  # kept, since its key changes with the kernels
    code = f"import sys, pytest; {preparation}; sys.exit(pytest.main(sys.argv[1:]))"
    kinds = "Q5_1 or Q2_K or Q3_K or Q4_K or Q6_K or IQ1_M or IQ3_S or IQ4_NL or (F16 and not BF16)"
    selection = f"on_cpu and (not each_type or {kinds})"
    return " passed" in python(
        cache, "-c", code, "-q", "tests/engine/test_operations.py", "-k", selection, **environment
    )


def test_correct_with_no_instruction_set_extensions():
    check = "from engine.cpu.simd import target; assert not target.FEATURES"
    assert operations_pass("generic", check, NUMBA_CPU_NAME="generic")


def test_correct_with_the_other_register_width():
    """AVX2 itself where this processor has AVX-512; otherwise AVX-512's lanes and tile, which LLVM splits in two."""
    from engine.cpu.simd.target import LANES

    if LANES == 16:
        assert operations_pass("avx2", "pass", NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c")
    else:
        assert operations_pass(
            "wide", "from engine.cpu.simd import target as t; t.LANES, t.TILE_VECTORS, t.TILE_COLUMNS = 16, 4, 64"
        )


@pytest.mark.parametrize(
    ("triple", "processor", "features", "instruction"),
    [
        ("aarch64-unknown-linux-gnu", "haswell", "+avx,+f16c", "fmla\tv"),
        (
            "x86_64-unknown-linux-gnu",
            "skylake-avx512",
            "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl",
            "vfmadd231ps\t%zmm",
        ),
    ],
)
def test_compiles_to_vector_code(tiny, tmp_path, triple, processor, features, instruction):
    """numba also compiles for the x86 processor named, so for ARM that is one that converts float16, as ARM does."""
    model = tiny("gemma4-moe", tensor_type="IQ4_NL")

    assembly = python(
        tmp_path,
        "-m",
        "tests.support.cross_compile",
        triple,
        model,
        NUMBA_CPU_NAME=processor,
        NUMBA_CPU_FEATURES=features,
    )

    assert assembly.count(instruction) > 100


def test_a_small_grid_is_permuted_where_the_processor_can(tiny, tmp_path):
    assembly = python(
        tmp_path,
        "-m",
        "tests.support.cross_compile",
        "x86_64-unknown-linux-gnu",
        tiny("llama", tensor_type="IQ3_S", width=256),
        NUMBA_CPU_NAME="icelake-server",
        NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512vnni,+avx512vbmi",
    )

    assert "vpmultishiftqb\t%zmm" in assembly
