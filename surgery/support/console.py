"""What the three commands share at the terminal: refusals, common options, safe text and progress.

Nothing heavy is imported here, so that `--help` is instant.
"""

import errno
import glob
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from pathlib import PurePath
from typing import Any

import click

from surgery.support import quoting
from surgery.support.errors import SurgeryError
from surgery.support.sizes import TokenCount, join_units

PLAIN_PROGRESS_SECONDS = 10.0
_OUTPUTS = ("out", "output", "folder")
ON_WINDOWS = os.name == "nt"

model_option = click.option(
    "-m",
    "--model",
    metavar="MODEL",
    help="A GGUF, hf:owner/repo:Q4_K_M, hf:owner/repo/file.gguf or hf:owner/repo. [default: the only model here]",
)
min_build_option = click.option(
    "--min-build",
    type=click.IntRange(1),
    metavar="N",
    help="The oldest llama.cpp that will run the stock file. From 11549 it deletes any block of gemma3 and gpt-oss, "
    "which older builds then run wrongly without a warning.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout.")
kv_ctx_option = click.option(
    "--kv-ctx",
    type=TokenCount(1, 1 << 32),
    metavar="N",
    default=4096,
    help="The context at which the f16 KV cache is counted, such as 32k. [default: 4096]",
)


def kv_options(command: Callable[..., Any], cache: str = "full") -> Callable[..., Any]:
    """Add --kv-ctx and --kv-cache, passed as `kv_ctx` and `kv_cache`."""
    kv_cache_option = click.option(
        "--kv-cache",
        type=click.Choice(["full", "window"]),
        default=cache,
        show_default=True,
        help="Whether a sliding block caches the full context or only its window.",
    )
    return kv_ctx_option(kv_cache_option(command))


class Commands(click.Group):
    """A group whose failures are one message and a non-zero exit, with no traceback: `@click.group(cls=Commands)`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings.setdefault("help_option_names", ["-h", "--help"])

    def main(self, args: Sequence[str] | None = None, *others: Any, **options: Any) -> Any:
        if args is None and ON_WINDOWS:
            args = _expand_wildcards(sys.argv[1:])
        return super().main(args, *others, **options)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            rest = join_units(rest, command.params)
            _check_repeats(command, click.Context(command, ctx, name, resilient_parsing=True), rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a Windows pipe cannot encode every script
        try:
            with _termination_as_interrupt():
                return super().invoke(ctx)
        except SurgeryError as error:
            raise click.ClickException(printable(str(error), keep="\n")) from error
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe has gone
        except OSError as error:
            raise click.ClickException(printable(_describe(error))) from error
        except MemoryError as error:
            raise click.ClickException("there is not enough memory for this job.") from error
        except KeyboardInterrupt:
            say("Interrupted. No half-written file was left.")
            ctx.exit(130)


def _expand_wildcards(args: Sequence[str]) -> list[str]:
    """cmd.exe leaves this to the program. click's way also rewrites the %, $ and [ ] in a model's name."""
    expanded: list[str] = []
    for word in args:
        found = glob.glob(word.replace("[", "[[]"), recursive=True)  # noqa: PTH207 - it may be absolute
        expanded += sorted(found) or [word]
    return expanded


def _check_repeats(command: click.Command, ctx: click.Context, args: list[str]) -> None:
    """click keeps the last value of a repeated option, in silence.

    An input must not be dropped. Scripts override a number, a choice or an output that way, so that is only said.
    """
    single = [p for p in command.params if isinstance(p, click.Option) and not (p.multiple or p.is_flag or p.count)]
    collector = copy(command)
    collector.params = [copy(param) for param in command.params]
    for param, twin in zip(command.params, collector.params, strict=True):
        twin.multiple |= param in single
    given = collector.make_parser(ctx).parse_args(list(args))[0]
    for option in single:
        values, flag = given.get(option.name or ""), max(option.opts, key=len)
        if isinstance(values, list) and len(set(values)) > 1:
            listed = printable(" and as ".join(dict.fromkeys(f"{value!r:.300}" for value in values)))
            if isinstance(option.type, click.types.StringParamType | click.Path) and option.name not in _OUTPUTS:
                raise click.UsageError(f"{flag} takes one value, and was given as {listed}. Give it once.", ctx)
            warn([f"{flag} was given as {listed}. Only the last, {values[-1]}, is used."])


def printable(text: object, keep: str = "") -> str:
    """Untrusted text with control, direction and undecodable characters escaped, except those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(text))


def say(message: str) -> None:
    """A message for the user, on stderr."""
    click.echo(printable(message, keep="\n"), file=sys.stderr)


def warn(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        say(f"Warning: {sentence}")


def show(text: str = "") -> None:
    """A result, on stdout."""
    click.echo(printable(text, keep="\n"))


def command_line(words: Sequence[str | PurePath], *, for_cmd: bool | None = None) -> str:
    """A line that runs as it stands, and is safe to show. Give a file as a Path, so that it cannot pass for an option.

    POSIX shells and cmd.exe get the same line, unless a word holds one of "$`! or a control character, or has a
    backslash that is doubled or last. It is then for this machine's shell, or for the one that `for_cmd` chooses.
    """
    quote = quoting.for_cmd if (ON_WINDOWS if for_cmd is None else for_cmd) else quoting.for_posix
    return " ".join(quote(as_file(str(word)) if isinstance(word, PurePath) else word) for word in words)


def as_file(path: str) -> str:
    """A path as an argument that cannot be taken for an option, a home folder or a name on the Hub."""
    return f"./{path}" if path.startswith(("-", "~", "hf:")) else path


def show_command(words: Sequence[str | PurePath], lead: str = "") -> None:
    """A command on stdout, after a `lead` such as "Next: ". `show` would spell out the wider spaces in a name."""
    click.echo(printable(lead) + command_line(words))


def show_json(document: Any) -> None:
    from surgery.support.atomic import to_json

    click.echo(to_json(document), nl=False)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[int] = ()) -> None:
    """Columns of plain text on stdout, never cut short. `right` lists the columns to align right."""
    lines = [list(headings), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    numeric = set(right)
    for line in lines:
        cells = (cell.rjust(widths[i]) if i in numeric else cell.ljust(widths[i]) for i, cell in enumerate(line))
        click.echo(click.style("  ".join(cells).rstrip(), bold=line is lines[0]))


def human_bytes(count: float) -> str:
    """A size in binary units: `512 B`, `70.9 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1023.95 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def human_duration(seconds: float) -> str:
    """`42 s`, `3 min 05 s` or `1 h 12 min`."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


class Timeline:
    """A job's stages, with the seconds expected of each. While it is entered, progress shows the time left in all."""

    def __init__(self, expected: Mapping[str, float]) -> None:
        self._expected, self._stage = dict(expected), next(iter(expected))
        self._started = time.monotonic()

    def __enter__(self) -> "Timeline":
        self._token = _timeline.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _timeline.reset(self._token)

    def begin(self, stage: str) -> None:
        self._stage, self._started = stage, time.monotonic()

    def seconds_left(self, in_this_part: float) -> float:
        stages = list(self._expected)
        later = sum(self._expected[stage] for stage in stages[stages.index(self._stage) + 1 :])
        return later + max(in_this_part, self._expected[self._stage] - (time.monotonic() - self._started))


_timeline = ContextVar[Timeline | None]("timeline", default=None)


def begin_stage(stage: str) -> None:
    """Of the timeline, if there is one."""
    if timeline := _timeline.get():
        timeline.begin(stage)


def _time_left(timeline: Timeline | None, in_this_part: float) -> str:
    if timeline:
        return f"{human_duration(timeline.seconds_left(in_this_part))} left in all"
    return f"{human_duration(in_this_part)} remaining"


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[..., None]]:
    """Show progress and the time remaining on stderr: `with progress("Mapping", n) as advance: advance(1)`.

    A terminal gets a bar, which goes when the work ends. A log gets a plain line every ten seconds. Where the total
    is only an estimate, `advance(amount, remaining)` revises it.
    """
    description = printable(description)
    if not sys.stderr.isatty():
        yield _PlainProgress(description, total).advance
        return
    from rich import progress as bars
    from rich.console import Console

    columns = [bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TaskProgressColumn()]
    timeline = _timeline.get()  # the bar is drawn on another thread

    class TimeLeft(bars.ProgressColumn):
        def render(self, task: bars.Task) -> str:
            return _time_left(timeline, task.time_remaining or 0) if timeline or task.time_remaining else ""

    with bars.Progress(
        *columns,
        TimeLeft(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task(description, total=total)

        def advance(amount: float, remaining: float | None = None) -> None:
            revised = None if remaining is None else bar.tasks[0].completed + amount + remaining
            bar.update(task, advance=amount, total=revised)

        yield advance


class StepCounter:
    """Progress of work whose steps turn up one by one, perhaps in the middle of other output."""

    def __init__(self, description: str) -> None:
        self._description, self._count, self._unreported = description, 0, 0.0

    @contextmanager
    def step(self) -> Iterator[None]:
        """A terminal shows the count at the cursor while the step lasts. A log or a bar gets a line now and then."""
        self._count += 1
        text, started = f"[{self._description} {self._count}]", time.monotonic()
        in_place = sys.stderr.isatty() and sys.stderr is sys.__stderr__  # a bar puts a proxy in its place
        if in_place:
            click.echo(text, nl=False, err=True)
        elif self._unreported >= PLAIN_PROGRESS_SECONDS / 2:
            self._unreported = 0.0
            say(text)
        try:
            yield
        finally:
            self._unreported += time.monotonic() - started
            if in_place:
                click.echo("\b \b" * len(text), nl=False, err=True)


class _PlainProgress:
    def __init__(self, description: str, total: float) -> None:
        self.description, self.total = description, total
        self.done = 0.0
        self.started = self.printed = time.monotonic()

    def advance(self, amount: float, remaining: float | None = None) -> None:
        self.done += amount
        if remaining is not None:
            self.total = self.done + remaining
        now = time.monotonic()
        if now - self.printed >= PLAIN_PROGRESS_SECONDS and 0 < self.done < self.total:
            self.printed = now
            seconds = (now - self.started) * (self.total - self.done) / self.done
            say(f"{self.description}: {self.done / self.total:.0%}, about {_time_left(_timeline.get(), seconds)}")


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Let `kill` unwind the stack as Ctrl-C does, so that partial files are deleted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _describe(error: OSError) -> str:
    if error.errno == errno.ENOSPC:
        return f"the disk is full, so {error.filename or 'the output'} was not written. Free some space and try again."
    reason = error.strerror or str(error)
    return f"{error.filename}: {reason}." if error.filename else f"{reason.rstrip('.')}."
