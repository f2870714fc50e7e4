"""The `gguf-engine` command."""

import re
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

import engine
from engine.options import ACTIVATIONS, FASTEST, device_options
from surgery.support.console import (
    Commands,
    human_bytes,
    json_option,
    model_option,
    say,
    show_json,
    show_table,
)
from surgery.support.sizes import TokenCount

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_without_option = click.option(
    "--without", multiple=True, metavar="CUTS", help="Mask these cuts, such as attn:3,expert:7.2."
)
_context_option = click.option(
    "-c",
    "--ctx",
    type=TokenCount(2),
    help="The most tokens in one conversation. [default: a fitted file's own, or 4096, or the model's if less]",
)


def _generation_options(activations: str, kv_type: str | None = "f32") -> _Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in (
            click.option("--force", is_flag=True, help="Load a model whose envelope says outside-envelope."),
            click.option(
                "--activations",
                type=click.Choice(ACTIVATIONS),
                default=activations,
                show_default=True,
                help="float32 is exact. int16 rounds the inputs of matrix products, which is faster on a CPU; "
                "int8 is coarser and faster still; llama.cpp rounds them as llama.cpp's CPU does.",
            ),
            click.option(
                "--kv-type",
                type=click.Choice(["f32", "f16", "q8_0", "q4_0"]),
                default=kv_type,
                help="The KV cache's type, as llama.cpp's -ctk and -ctv: 32, 16, 8.5 or 4.5 bits a value. "
                + (f"[default: {kv_type}]" if kv_type else "[default: a fitted file's own, or f32]"),
            ),
        ):
            command = option(command)
        return device_options(command)

    return decorate


def _sampling_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option(
            "--top-p", type=float, default=1.0, help="Sample among the tokens that hold this share. [default: 1]"
        ),
        click.option("--top-k", type=int, default=0, help="Sample among this many tokens. [default: all]"),
        click.option("--temperature", type=float, default=0.0, help="0, the default, always takes the best token."),
    ):
        command = option(command)
    return command


@click.group(cls=Commands)
@click.version_option(package_name="gguf-surgery")
def main() -> None:
    """Run GGUF models, whole or cut.

    \b
    Example:
      gguf-engine run -m model.gguf -p "The capital of France is" -n 20
    """


@main.command()
@model_option
@click.option("-p", "--prompt", required=True, help="The text to continue, or with --chat the user's message.")
@click.option("-n", "--tokens", type=TokenCount(0), help="The most tokens to generate. [default: 128, or what fits]")
@click.option("-c", "--ctx", type=TokenCount(1), help="Positions in the KV cache. [default: the prompt and -n]")
@click.option("--chat", is_flag=True, help="Send the prompt through the file's chat template.")
@click.option("--system", help="A system message; implies --chat.")
@_without_option
@_sampling_options
@click.option("--seed", type=int, default=0, show_default=True, help="For sampling.")
@_generation_options(FASTEST)
@click.option("-v", "--verbose", is_flag=True, help="Describe the model, the KV cache and the speed, on stderr.")
def run(
    model: str | None,
    prompt: str,
    tokens: int | None,
    ctx: int | None,
    chat: bool,
    system: str | None,
    without: tuple[str, ...],
    kv_type: str,
    activations: str,
    force: bool,
    verbose: bool,
    device: dict[str, Any],
    **sampling_settings: Any,
) -> None:
    """Generate text, and print it as it comes.

    \b
    Example:
      gguf-engine run -m model.gguf --chat -p "Name three rivers." -v
    """
    from engine.generation.chat import chat_prompt
    from engine.serving.terminal import write_line

    sampling = engine.Sampling(**sampling_settings)
    loaded = engine.load(model, without=without, force=force, **device)
    network = loaded.network
    if chat or system is not None:
        messages = [
            {"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text is not None
        ]
        ids = chat_prompt(network.file, loaded.tokenizer, messages)
    else:
        ids = loaded.tokenize(prompt)
        if found := loaded.tokenizer.special_in(prompt):
            say(
                f"Warning: {found[0]} in the prompt is spelt out as text. For a chat, give only the message and --chat."
            )
    if tokens is None:
        tokens = max(1, min(128, (ctx or network.context_length) - len(ids)))
    session = loaded.session(ctx or loaded.context_for(ids, tokens), kv_type, activations)
    if verbose:
        file, kv_size = network.file, f"{human_bytes(session.kv_bytes)} ({session.kv_bytes} bytes)"
        say(
            f"model {file.path.name}: {file.architecture}, {len(network.anatomy.blocks)} blocks, "
            f"{human_bytes(file.size)}"
        )
        say(f"device {', '.join(network.ops.describe().values())}")
        say(f"activations {activations}")
        say(f"sublayers removed {','.join(map(str, loaded.removed)) or 'none'}")
        if barred := sum(len(edit.experts) for edit in loaded.variant.slices):
            say(f"experts barred {barred}")
        say(f"kv cache {kv_size}: {kv_type}, {session.kv_blocks} blocks, context {session.context}")
        if session.state_bytes:
            say(f"recurrent state {human_bytes(session.state_bytes)} ({session.state_bytes} bytes): f32, any context")
    started = time.perf_counter()
    write_line(loaded.generate(ids, tokens, sampling, session))
    if verbose:
        say(f"{session.length} positions, {len(ids)} of them the prompt, in {time.perf_counter() - started:.2f} s")


def _matching(pattern: str, example: str) -> Callable[..., tuple[str, ...]]:
    def check(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
        values = tuple(value.lower().removesuffix("/") for value in values)
        if wrong := [value for value in values if not re.fullmatch(pattern, value)]:
            raise click.BadParameter(f"{wrong[0]!r} is not of the form {example}.")
        return values

    return check


@main.command()
@model_option
@click.option("--host", default="127.0.0.1", show_default=True, help="Any address but loopback needs --api-key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, show_default=True, help="0 takes a free one.")
@click.option("--api-key", envvar="GGUF_ENGINE_API_KEY", show_envvar=True, help="What clients must send.")
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    callback=_matching(r"[\w.-]+", "llm.example.org, with no port"),
    help="Another name by which clients reach the server, as through a tunnel.",
)
@click.option(
    "--allow-origin",
    multiple=True,
    metavar="ORIGIN",
    callback=_matching(r"[a-z][a-z0-9+.-]*://[^/\s*]+", "http://localhost:3000"),
    help="A site whose pages may call the server from a browser.",
)
@click.option(
    "--parallel", type=click.IntRange(1, 256), help="Sequences at a time. [default: 4, or 1 if fitted to a budget]"
)
@click.option("--queue", type=click.IntRange(0), default=64, show_default=True, help="Sequences that may wait.")
@_context_option
@click.option(
    "--withhold-incomplete/--no-withhold-incomplete",
    default=True,
    show_default=True,
    help="Leave out a tool call that was cut short, or complete it with values that the model never wrote.",
)
@_without_option
@_generation_options(FASTEST, kv_type=None)
def serve(
    model: str | None,
    host: str,
    port: int,
    api_key: str | None,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    parallel: int | None,
    ctx: int | None,
    kv_type: str | None,
    withhold_incomplete: bool,
    without: tuple[str, ...],
    force: bool,
    device: dict[str, Any],
    **scheduling: Any,
) -> None:
    """Serve a model over OpenAI's API, under /v1.

    \b
    Example:
      gguf-engine serve -m model.gguf --port 8080
    """
    from engine.serving.server.listening import listen

    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise click.BadParameter("a key is one or more ASCII characters, with no space.", param_hint="--api-key")
    with listen(host, port, api_key is not None) as listener:
        from engine.generation.scheduler import Scheduler
        from engine.serving.fitted import slots_for
        from engine.serving.server import running
        from engine.serving.server.access import Access
        from engine.serving.server.service import Service

        loaded = engine.load(model, without=without, force=force, **device)
        slots = slots_for(loaded.network.file, loaded.network.context_length, ctx, kv_type, parallel)
        scheduler = Scheduler(loaded, **asdict(slots), **scheduling)
        access = Access(api_key, (host.lower(), *allow_host), allow_origin)
        running.serve(Service(loaded, scheduler, withhold_incomplete), access, listener)


@main.command()
@model_option
@click.option("--system", help="A system message.")
@click.option("-n", "--tokens", type=TokenCount(1), help="The most tokens in a reply. [default: what fits]")
@_context_option
@_without_option
@_sampling_options
@click.option("--seed", type=click.IntRange(0), help="For sampling. [default: a new one for each reply]")
@_generation_options(FASTEST, kv_type=None)
def chat(
    model: str | None,
    system: str | None,
    tokens: int | None,
    ctx: int | None,
    without: tuple[str, ...],
    seed: int | None,
    kv_type: str | None,
    activations: str,
    force: bool,
    device: dict[str, Any],
    **sampling_settings: Any,
) -> None:
    """Hold a conversation in the terminal.

    \b
    Example:
      gguf-engine chat -m model.gguf --system "Answer briefly."
    """
    from engine.generation.scheduler import Scheduler
    from engine.serving.fitted import slots_for
    from engine.serving.terminal import TerminalChat

    sampling = engine.Sampling(**sampling_settings)
    loaded = engine.load(model, without=without, force=force, **device)
    slots = slots_for(loaded.network.file, loaded.network.context_length, ctx, kv_type, parallel=1)
    scheduler = Scheduler(loaded, **asdict(slots), queue=0, activations=activations)
    TerminalChat(loaded, scheduler, system, tokens, sampling, seed).hold()


@main.command()
@click.option("-m", "--model", "models", multiple=True, metavar="MODEL", help="Repeat it to compare files.")
@click.argument("more_models", nargs=-1, metavar="[MODEL]...")
@click.option("-p", "--prompt-tokens", type=TokenCount(1), default=512, show_default=True, help="Prefill length.")
@click.option("-n", "--tokens", type=TokenCount(1), default=64, show_default=True, help="Tokens decoded after it.")
@click.option("-r", "--repeats", type=click.IntRange(1), default=3, show_default=True, help="The median is reported.")
@_generation_options("float32")
@json_option
def bench(
    models: tuple[str, ...], more_models: tuple[str, ...], as_json: bool, device: dict[str, Any], **settings: Any
) -> None:
    """Measure prefill and decode speed, memory and KV size, for files side by side.

    \b
    Example:
      gguf-engine bench -m model.gguf -m model-attn3-removed.gguf
    """
    from engine.generation.bench import measure_apart

    results = [measure_apart(model, device, **settings) for model in (*models, *more_models) or [None]]
    if as_json:
        show_json({"schema_version": "gguf-surgery.bench.v1", "models": results})
        return
    show_table(
        ["model", "device", "prompt", "prefill tok/s", "decode tok/s", "file", "memory beyond file", "kv cache"],
        [
            [
                *(result["name"], result["runtime"]["backend"], result["prompt_tokens"]),
                *(f"{result['prefill_tokens_per_second']:.1f}", f"{result['decode_tokens_per_second']:.1f}"),
                *map(human_bytes, (result["file_bytes"], result["memory_bytes"], result["kv_bytes"])),
            ]
            for result in results
        ],
        right=range(2, 8),
    )
