import os

import openai
import pytest

from testkit.serving import CHATML, serving


@pytest.fixture(scope="session")
def served_model(tiny):
    return tiny(
        "llama", blocks=2, tensor_type="Q4_0", keys={"context_length": 1 << 16, "tokenizer.chat_template": CHATML}
    )


@pytest.fixture(scope="session")
def server(served_model):
    """One process for all tests. Its context is so long that a request for all of it lasts until it is dropped."""
    options = "--parallel 2 --queue 2 --ctx 65536 --allow-host tunnel.test --allow-origin http://ui.test:3000"
    with serving(served_model, *options.split(), key="sesame", env=os.environ | {"NUMBA_NUM_THREADS": "1"}) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0) as client:
        yield client
