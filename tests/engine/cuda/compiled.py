"""A kernel's PTX, kept between test runs until a kernel or the compiler changes."""

from unittest.mock import patch

from numba.cuda import compiler as numba_compiler

from engine.cuda import compiler
from surgery.support.atomic import whole_or_nothing

_lower, _lowered = numba_compiler._compile_pyfunc_with_fixup, {}


def _lower_once(kernel, signature, **options):
    """numba's half of the work is the same for every capability. Only NVVM's, which follows, differs."""
    if (kernel, signature) not in _lowered:
        _lowered.clear()
        _lowered[kernel, signature] = _lower(kernel, signature, **options)
    return _lowered[kernel, signature]


@patch.object(numba_compiler, "_compile_pyfunc_with_fixup", _lower_once)
def ptx_path(kernel, kinds, capability):
    path = compiler.cache_path(kernel, kinds, capability).with_suffix(".ptx")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_or_nothing(path, sync=False) as partial:
            partial.write_text(compiler.to_ptx(kernel, kinds, capability))
    return path
