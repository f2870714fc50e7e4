"""Compiles the CPU kernels for a processor that need not be this one, and prints their assembly. Nothing is run.

python -m tests.support.cross_compile TRIPLE MODEL...
"""

import sys

from llvmlite import binding

from engine.cpu.simd import target


def main(triple, *models):
    if not triple.startswith("x86_64"):
        target.FEATURES, target.CONVERTS_HALVES = set(), True
    import engine
    from engine.cpu.runtime import launch

    kernels, compile_kernel = set(), launch._compile

    def remembering(*key):
        kernels.add(kernel := compile_kernel(*key))
        return kernel

    launch._compile, launch.run = remembering, lambda tape: None
    for path in models:
        model = engine.load(path, "cpu")
        for activations in ("float32", "int16", "int8"):
            session = model.session(8, "f16", activations)
            session.prefill([1, 2])
            session.decode(3)

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(
        features=",".join(f"+{f}" for f in target.FEATURES)
    )
    for kernel in kernels:
        module = binding.parse_assembly(kernel.inspect_llvm())
        module.triple, module.data_layout = triple, str(machine.target_data)
        print(machine.emit_assembly(module))


if __name__ == "__main__":
    main(*sys.argv[1:])
