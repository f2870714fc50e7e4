"""The `gguf-engine` command."""

import sys
import time
from collections.abc import Callable
from typing import Any

import click

import engine
from engine.options import device_options
from surgery.support.console import (
    Commands,
    human_bytes,
    json_option,
    model_option,
    printable,
    say,
    show_json,
    show_table,
)


def _generation_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--force", is_flag=True, help="Load a model whose envelope says outside-envelope."),
        click.option(
            "--activations",
            type=click.Choice(["float32", "int16"]),
            default="float32",
            show_default=True,
            help="int16 rounds what meets quantised weights while generating, which is faster on a CPU.",
        ),
        click.option(
            "--kv-type",
            type=click.Choice(["f32", "f16", "q8_0", "q4_0"]),
            default="f32",
            show_default=True,
            help="The KV cache's type, as llama.cpp's -ctk and -ctv: 32, 16, 8.5 or 4.5 bits a value.",
        ),
    ):
        command = option(command)
    return device_options(command)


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
@click.option(
    "-n", "--tokens", type=click.IntRange(0), help="The most tokens to generate. [default: 128, or what fits]"
)
@click.option("-c", "--ctx", type=click.IntRange(1), help="Positions in the KV cache. [default: the prompt and -n]")
@click.option("--chat", is_flag=True, help="Send the prompt through the file's chat template.")
@click.option("--system", help="A system message; implies --chat.")
@click.option("--without", multiple=True, metavar="CUTS", help="Mask these cuts, such as attn:3,expert:7.2.")
@click.option("--temperature", type=float, default=0.0, help="0, the default, always takes the best token.")
@click.option("--top-k", type=int, default=0, help="Sample among this many tokens. [default: all]")
@click.option("--top-p", type=float, default=1.0, help="Sample among the tokens that hold this share. [default: 1]")
@click.option("--seed", type=int, default=0, show_default=True, help="For sampling.")
@_generation_options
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
        say(f"sublayers removed {','.join(map(str, loaded.removed)) or 'none'}")
        if barred := sum(len(edit.experts) for edit in loaded.variant.slices):
            say(f"experts barred {barred}")
        say(f"kv cache {kv_size}: {kv_type}, {session.kv_blocks} blocks, context {session.context}")
    started = time.perf_counter()
    for piece in loaded.generate(ids, tokens, sampling, session):
        # A model must not send escape sequences to a terminal; a pipe gets its text unchanged.
        sys.stdout.write(printable(piece, keep="\n\t\u200c\u200d") if sys.stdout.isatty() else piece)
        sys.stdout.flush()
    sys.stdout.write("\n")
    if verbose:
        say(f"{session.length} positions, {len(ids)} of them the prompt, in {time.perf_counter() - started:.2f} s")


@main.command()
@click.option("-m", "--model", "models", multiple=True, metavar="MODEL", help="Repeat it to compare files.")
@click.argument("more_models", nargs=-1, metavar="[MODEL]...")
@click.option("-p", "--prompt-tokens", type=click.IntRange(1), default=512, show_default=True, help="Prefill length.")
@click.option("-n", "--tokens", type=click.IntRange(1), default=64, show_default=True, help="Tokens decoded after it.")
@click.option("-r", "--repeats", type=click.IntRange(1), default=3, show_default=True, help="The median is reported.")
@_generation_options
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
