"""The server beside llama.cpp's, and under a long mixed load: `python -m benchmarks.server`.

The two take turns on the same file and threads, each with its own defaults, and answer the same streaming clients.
"""

import shutil
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numba
import numpy as np
import psutil

from benchmarks.common import machine, model_file, spread
from surgery.support.console import human_bytes, show, show_table
from testkit.serving import Server, llama_serving, serving, wait_until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
FILES = ("smollm2-Q4_K_M", "smollm2-Q8_0", "granite-Q4_K_M")
SLOTS, CONTEXT, PROMPT, GENERATED, FIRST_TURN = 4, 4096, 32, 128, 2000
OUR_OPTIONS = "--device", "cpu", "--parallel", SLOTS, "--ctx", CONTEXT
WORDS = [
    "the",
    "river",
    "rises",
    "in",
    "hills",
    "and",
    "reaches",
    "a",
    "sea",
    "by",
    "spring",
    "when",
    "snow",
    "is",
    "gone",
    "from",
    "old",
    "stone",
    "roads",
]
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "units": {"enum": ["celsius", "fahrenheit"]}},
    "required": ["city", "units"],
}
Random = np.random.Generator


def words(rng: Random, count: int | np.integer) -> str:
    return " ".join(rng.choice(WORDS, count))


def peer_serving(program: str, path: Path) -> AbstractContextManager[Server]:
    return llama_serving([program, "-m", path, "-np", SLOTS, "-c", SLOTS * CONTEXT, "-t", numba.get_num_threads()])


def tokens_a_second(server: Server, clients: int, seed: int) -> float:
    """Of all clients together, the reading of their prompts included. No prompt is cached."""

    def generate(client: int) -> int:
        prompt = np.random.default_rng([seed, clients, client]).integers(100, 300, PROMPT).tolist()
        request = {"prompt": prompt, "max_tokens": GENERATED, "temperature": 0, "ignore_eos": True}
        *_, last = server.stream(TEXT, request | {"stream_options": {"include_usage": True}})
        return last["usage"]["completion_tokens"]

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(generate, range(clients))) / (time.perf_counter() - started)


def two_turns(server: Server, seed: int) -> tuple[float, float, int]:
    """The seconds to each turn's first token, and the tokens of the first's prompt."""

    def turn(text: str) -> tuple[float, int]:
        messages.append({"role": "user", "content": text})
        request = {"messages": messages, "max_tokens": 64, "temperature": 0, "ignore_eos": True}
        started, waits, reply = time.perf_counter(), [], ""
        for chunk in server.stream(CHAT, request | {"stream_options": {"include_usage": True}}):
            if chunk["choices"] and (piece := chunk["choices"][0]["delta"].get("content")):
                waits.append(time.perf_counter() - started)
                reply += piece
        messages.append({"role": "assistant", "content": reply})
        return waits[0], chunk["usage"]["prompt_tokens"]

    messages: list[dict[str, str]] = []
    first, length = turn(words(np.random.default_rng(seed), FIRST_TURN) + "\n\nWhat is this text about?")
    return first, turn("Say that again, in other words.")[0], length


def speeds(path: Path, program: str, rounds: int) -> None:
    with ExitStack() as stack:
        ours, peer = stack.enter_context(serving(path, *OUR_OPTIONS)), stack.enter_context(peer_serving(program, path))
        for server in (ours, peer):
            tokens_a_second(server, SLOTS, rounds)
        rates = np.array(
            [[[tokens_a_second(s, n, seed) for s in (ours, peer)] for n in (1, SLOTS)] for seed in range(rounds)]
        )  # [round, clients, server]
        turns = np.array([[two_turns(server, seed) for server in (ours, peer)] for seed in range(rounds)])

    show(f"\n{path.name}: tokens a second, {GENERATED} for each client after a prompt of {PROMPT}")
    show_table(
        ["clients", "ours", "llama.cpp", "ours / llama.cpp"],
        [
            [clients, *(f"{statistics.median(side):.0f}" for side in both.T), spread(both[:, 0] / both[:, 1])]
            for clients, both in zip((1, SLOTS), rates.swapaxes(0, 1), strict=True)
        ],
        range(4),
    )
    our_gain, peer_gain = map(spread, (rates[:, 1] / rates[:, 0]).T)
    show(f"{SLOTS} clients over one: ours {our_gain}, llama.cpp {peer_gain}")
    for name, (first, second, length) in zip(("ours", "llama.cpp"), turns.transpose(1, 2, 0), strict=True):
        show(
            f"Seconds to the first token, {name}: {spread(first)} after {length[0]:,.0f} tokens, {spread(second)} in "
            f"the next turn, a share of {spread(second / first)}"
        )


def several_clients(paths: Sequence[Path], rounds: int) -> None:
    """Ours alone, for a machine with no build of llama.cpp's server."""
    lines = []
    for path in paths:
        with serving(path, *OUR_OPTIONS) as server:
            tokens_a_second(server, SLOTS, rounds)
            one, many = np.array([[tokens_a_second(server, n, seed) for n in (1, SLOTS)] for seed in range(rounds)]).T
        lines.append([path.stem, *(f"{statistics.median(side):.0f}" for side in (one, many)), spread(many / one)])
    show_table(["file", "tokens/s, 1 client", str(SLOTS), "ratio"], lines, range(1, 4))


def mixed_request(server: Server, number: int, tools: int) -> str:
    """Sends one, checks its answer, and names its kind."""
    rng = np.random.default_rng(number)
    text = words(np.random.default_rng(number % 7), rng.integers(1, 150)) + " " + words(rng, rng.integers(1, 20))
    chat: dict[str, Any] = {"messages": [{"role": "user", "content": text}], "max_tokens": int(rng.integers(1, 24))}
    plain = {"prompt": text, "max_tokens": chat["max_tokens"]}
    if number % 10 == 3:
        bad_schema = {"type": "json_schema", "json_schema": {"name": "bad", "schema": {"type": 7}}}
        bodies = [b'{"messages": [', chat | {"grammar": "a"}, chat | {"max_tokens": -2}, chat | {"messages": [7]}]
        expect(server.ask(CHAT, [*bodies, chat | {"response_format": bad_schema}][number // 10 % 5]), 400)
        return "malformed"
    if number % 10 == 7:
        long = plain | {"max_tokens": CONTEXT // 2, "ignore_eos": True}
        if rng.integers(2):
            with closing(server.stream(TEXT, long)) as events:
                list(islice(events, int(rng.integers(1, 10))))
        else:  # at any moment, so that some are still waiting or being read
            with closing(server.send(TEXT, long | {"stream": bool(rng.integers(2))})):
                time.sleep(rng.uniform(0, 0.05))
        return "dropped"
    tool = {"type": "function", "function": {"name": f"get_weather_{number % tools}", "parameters": WEATHER}}
    kinds = {
        "chat": (CHAT, chat),
        "two choices": (CHAT, chat | {"n": 2, "logprobs": True, "top_logprobs": 5}),
        "tool call": (CHAT, chat | {"tools": [tool], "tool_choice": "required"}),
        "completion": (TEXT, plain | {"stop": ["\n"]}),
        "echo": (TEXT, plain | {"echo": True, "logprobs": 1}),
    }
    path, body = kinds[kind := str(rng.choice(list(kinds)))]
    if rng.integers(2):
        expect(server.ask(path, body), 200)
    elif not (last := list(server.stream(path, body))[-1]).get("choices", [{}])[0].get("finish_reason"):
        raise click.ClickException(f"a stream ended with {last}.")
    return kind


def expect(answer: tuple[int, Any], status: int) -> None:
    if answer[0] != status:
        raise click.ClickException(f"expected the status {status}, and got {answer}.")


def soak(path: Path, requests: int, tools: int) -> None:
    show(f"\n{path.name}: {requests:,} mixed requests from {2 * SLOTS} clients")
    kinds, lines = Counter[str](), []
    with serving(path, "--parallel", SLOTS, "--ctx", CONTEXT) as server, ThreadPoolExecutor(2 * SLOTS) as pool:
        process = psutil.Process(server.process.pid)
        for numbers in np.array_split(np.arange(requests), 10):
            kinds.update(pool.map(lambda number: mixed_request(server, number, tools), numbers.tolist()))
            wait_until(lambda: server.load() == (0, 0))
            usage = [one.memory_info() for one in (process, *process.children(recursive=True))]
            memory = sum(one.rss - getattr(one, "shared", 0) for one in usage)  # less the mapped files
            files = len(process.net_connections())
            lines.append([kinds.total(), human_bytes(memory), files, SLOTS - server.load()[0]])
        if "Traceback" in server.log:
            raise click.ClickException(server.log)
    show_table(["requests", "memory", "sockets", "free slots"], lines, range(4))
    show(", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))


@click.command()
@click.option("--rounds", default=3, show_default=True)
@click.option("--requests", default=1000, show_default=True, help="For the part `soak`.")
@click.option("--tools", default=8, show_default=True, help="How many different ones the soak declares.")
@click.option("-m", "--model", "models", multiple=True, type=Path, help=f"[default: {', '.join(FILES)}]")
@click.option("--llama-server", default="llama-server", show_default=True, help="Built for this machine.")
@click.argument("parts", nargs=-1, type=click.Choice(["speed", "clients", "soak"]))
def main(
    rounds: int, requests: int, tools: int, models: tuple[Path, ...], llama_server: str, parts: tuple[str, ...]
) -> None:
    show(machine())
    paths = models or [model_file(*name.split("-")) for name in FILES]
    if "speed" in parts or not parts:
        if not (program := shutil.which(llama_server)):
            raise click.ClickException(f"{llama_server} was not found. Put it on PATH, or give --llama-server.")
        for path in paths:
            speeds(path, program, rounds)
    if "clients" in parts:
        several_clients(paths, rounds)
    if "soak" in parts or not parts:
        soak(paths[0], requests, tools)


if __name__ == "__main__":
    main()
