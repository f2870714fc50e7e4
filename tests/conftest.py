import os
import sys
from pathlib import Path

# Tests run side by side, and a thread that spins while it waits would take the core of the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # read when NumPy is imported

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from testkit import llama_cpp
from tests.support.tiny import tiny_model

pytest_plugins = ["tests.support.schemas"]

SMOLLM2 = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"

TESTS = Path(__file__).parent

# These are long, and compile in caches of their own. One worker starts with them while another fills the shared cache,
# so no kernel is compiled twice and the run ends on short tests, which the workers can share out evenly.
FIRST = (
    "engine/cuda/test_devices_agree.py",
    "engine/test_processors.py",
    "test_install.py",
    "engine/test_kernel_cache.py",
    "engine/cuda/test_compilation.py",
)

# Compiled kernels and converted models outlive a run, and stay out of the user's own cache.
os.environ.setdefault("GGUF_SURGERY_CACHE", str(TESTS.parent / ".tools" / "cache"))

settings.register_profile(
    "quick", max_examples=50, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips, unless it is marked optional")
    parser.addoption(
        "--install",
        choices=["linked", "downloaded"],
        help="also build and install the package, with dependencies linked from this environment or downloaded",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "optional: needs something that CI does not install, so it may always skip")
    config.addinivalue_line("markers", "install: builds and installs the package, so it runs only with --install")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--install"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("install")])
        items[:] = [item for item in items if not item.get_closest_marker("install")]
    places = {TESTS / name: place for place, name in enumerate(FIRST)}
    items.sort(key=lambda item: places.get(item.path, len(FIRST)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Waking a thread takes longer than a tiny model's product, so only the engine's own tests use every core."""
    if numba := sys.modules.get("numba"):
        numba.set_num_threads(numba.config.NUMBA_NUM_THREADS if item.path.is_relative_to(TESTS / "engine") else 1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(llama_cpp.NotInstalled):
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1] + 1, str(call.excinfo.value))
    if not hasattr(report, "wasxfail") and not item.get_closest_marker("optional"):
        _fail_if_skipped(report, item.config)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A module that skips while it is imported has no marks to read, so an optional one skips inside its tests."""
    report = yield
    _fail_if_skipped(report, collector.config)
    return report


def _fail_if_skipped(report, config):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[2]}"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(variant, **options)`: the path of a tiny model, written once a session. Tests must not change it."""
    models = {}

    def model(variant="llama", **options):
        # An array's repr is abbreviated, so a model with tensors of the caller's own is never shared.
        key = object() if options.get("tensors") else repr((variant, sorted(options.items())))
        if key not in models:
            models[key] = tiny_model(tmp_path_factory.mktemp("tiny") / f"{variant}.gguf", variant, **options)
        return models[key]

    return model


@pytest.fixture(scope="session")
def smollm2():
    """`smollm2(type_name)`: the real SmolLM2-135M-Instruct, as imported ("BF16") or through `llama-quantize`."""
    from surgery.sources.hub import DownloadError
    from surgery.sources.locate import locate

    try:
        imported = locate(SMOLLM2)
    except DownloadError as error:
        pytest.skip(f"SmolLM2 could not be downloaded: {error}")

    def model(type_name="F16"):
        if type_name == "BF16":
            return imported
        target = imported.parent / "quantised" / f"smollm2-{type_name}.gguf"
        target.parent.mkdir(exist_ok=True)
        # Choosing IQ4 codes takes a second a block, so only every fifth block gets them.
        options = ["--tensor-type", r"blk\.\d*[1-46-9]\.=q8_0"] * type_name.startswith("IQ")
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                llama_cpp.quantize(imported, target.with_suffix(".part"), type_name, *options).replace(target)
        return target

    return model


@pytest.fixture
def float_sums(monkeypatch):
    """Hessians in float32 on any processor, for tests of what is done with them."""
    monkeypatch.setattr("engine.encoding.byte_sums.IS_FASTER", False)
