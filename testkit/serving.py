"""Runs `gguf-engine serve` as a user does, on a free port of this machine, and talks to it with no client library."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ENGINE = (sys.executable, "-c", "from engine.cli import main; main()")
PATIENCE = 600  # seconds, in which kernels may be compiled on a busy machine


def wait_until(condition: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the server never came to the state that was waited for")
        time.sleep(0.005)
    return result


class Server:
    """Any OpenAI-compatible server at a port of 127.0.0.1."""

    def __init__(self, process: subprocess.Popen, port: int, log: Path, key: str | None = None) -> None:
        self.process, self.port, self._log, self.key = process, port, log, key
        self.url = f"http://127.0.0.1:{port}"
        self.patience: float | None = PATIENCE

    @property
    def log(self) -> str:
        return self._log.read_text()

    def send(self, path: str, body: Any = None, headers: dict | None = None, method: str | None = None):
        """The connection, with its response still to be read. A body of bytes goes as it is, and any other as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=self.patience)
        usual = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, usual | (headers or {}))
        return connection

    def ask(self, *request: Any, **named: Any) -> tuple[int, Any]:
        """The status and the JSON body."""
        with closing(self.send(*request, **named)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def stream(self, path: str, body: dict) -> Generator[Any, None, None]:
        """Each event's JSON. Closing it drops the connection."""
        with closing(self.send(path, body | {"stream": True})) as connection, connection.getresponse() as response:
            if response.status != 200:
                raise RuntimeError(f"{response.status}: {response.read().decode()}")
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])

    def load(self) -> tuple[int, int]:
        """The slots in use, and the sequences that wait."""
        health = self.ask("/health")[1]
        return health["slots"] - health["slots_free"], health["waiting"]


@contextmanager
def running(command: list, env: dict | None = None) -> Iterator[tuple[subprocess.Popen, Path]]:
    """The process and its log."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder) / "log").open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)
        try:
            yield process, log
        finally:
            process.kill()
            process.wait()


@contextmanager
def llama_serving(command: list, env: dict | None = None, *, offline: bool = True) -> Iterator[Server]:
    """llama-server, on a free port, once it has loaded its model. Only beside a mock of the Hub is it not `offline`."""
    with running([*command, "--host", "127.0.0.1", "--port", 0, *(["--offline"] if offline else [])], env) as (
        process,
        log,
    ):

        def announcement() -> re.Match | None:
            if process.poll() is not None:
                raise RuntimeError(f"llama-server ended with {process.returncode}:\n{log.read_text()[-2000:]}")
            time.sleep(0.05)
            return re.search(r"listening on http://127\.0\.0\.1:(\d+)", log.read_text())

        yield Server(process, int(wait_until(announcement)[1]), log)


@contextmanager
def serving(
    model: Path | str, *options: Any, key: str | None = None, env: dict | None = None, program: tuple = ENGINE
) -> Iterator[Server]:
    command = [*program, "serve", "-m", model, "--port", 0, *options, *(["--api-key", key] if key else [])]
    with running(command, env) as (process, log):

        def announcement() -> re.Match | None:
            if process.poll() is not None:
                raise RuntimeError(f"the server ended with {process.returncode}:\n{log.read_text()}")
            time.sleep(0.05)
            return re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log.read_text())

        yield Server(process, int(wait_until(announcement)[1]), log, key)
