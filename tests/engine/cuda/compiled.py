"""A kernel's PTX, kept between test runs until a kernel or the compiler changes."""

from engine.cuda import compiler
from surgery.support.atomic import whole_or_nothing


def ptx_path(kernel, kinds, capability):
    path = compiler.cache_path(kernel, kinds, capability).with_suffix(".ptx")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_or_nothing(path, sync=False) as partial:
            partial.write_text(compiler.to_ptx(kernel, kinds, capability))
    return path
