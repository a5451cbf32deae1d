"""The `pipeline` command group. It imports a command only to run it, so --help is instant."""

import errno
import io
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from importlib import import_module
from typing import Any

import click

from pipeline.errors import PipelineError
from pipeline.system.process import leads, share_cores

COMMANDS = {
    "fit": ("train.fit:fit", "From pictures and questions to the best model, in one step."),
    "extract": ("extract.pictures:extract", "Cache an encoder's features for a folder of images."),
    "train": ("train.commands:train", "Train a model on the cached features."),
    "eval": ("eval.commands:evaluate", "Score a run, or a results file, on a split."),
    "ask": ("eval.ask:ask", "Answer a question about a picture."),
    "predict": ("eval.predict:predict", "Answer a table of questions, into a table."),
    "serve": ("eval.serve.command:serve", "Answer from a page and a JSON API."),
    "info": ("eval.info:info", "Say what a model was trained on, and how well it scores."),
    "pack": ("eval.pack:pack", "Write one file that holds all that answering needs."),
    "data": ("pipeline.cli.data:data", "Show how the question files are read."),
    "finetune": ("train.commands:finetune", "Train self-attention inside the frozen ResNet."),
    "report": ("eval.commands:report", "Write an HTML page about a run, or compare runs."),
    "ablate": ("train.commands:ablate", "Run a table of variants over several seeds."),
    "verify": ("extract.commands:verify", "Check every byte of a feature store."),
    "import": ("extract.commands:import_", "Read bottom-up TSV or HDF5 features into a store."),
    "export": ("extract.commands:export", "Write a store as pytorch-vqa's HDF5."),
    "download": ("extract.commands:download", "Fetch VQA's questions and COCO's images."),
    "demo": ("pipeline.cli.demo.command:demo", "Draw a small data set and run the three stages."),
}
CONTINUE = "Finished work is kept: the same command continues it."
# Whoever repeats one of these means both. For any other option, as in most programs, the later
# value overrides the earlier.
NEVER_OVERRIDDEN = (
    "--images",
    "--data",
    "--columns",
    "--split",
    "--splits",
    "--results",
    "--config",
)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, name = COMMANDS[cmd_name][0].split(":")
        return getattr(import_module(module), name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] != "serve" and leads():  # a server is quiet while it waits
            from pipeline.system.console import heartbeat

            ctx.with_resource(heartbeat())
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            _check_repeats(command, rest, click.Context(command, ctx, name))
        return name, command, rest

    def main(self, *arguments: Any, **options: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # standard error does this already
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        """Turn whatever the user can mend into one message."""
        share_cores()
        try:
            with _interruptible():
                return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            is_serving = ctx.invoked_subcommand == "serve"
            click.echo("Stopped." if is_serving else f"\nStopped. {CONTINUE}", err=True)
            sys.exit(128 + (interrupt.args or [signal.SIGINT])[0])
        except click.exceptions.Exit, click.Abort, BrokenPipeError:
            raise
        except click.ClickException as error:
            error.message = _escaped(error.message)  # type: ignore[misc]
            raise
        except (PipelineError, OSError, MemoryError, RuntimeError) as error:
            if (message := explain(error)) is None:
                raise
            raise click.ClickException(_escaped(message)) from error


def _escaped(message: str) -> str:
    from pipeline.system.console import escaped

    return escaped(message)


def _check_repeats(command: click.Command, arguments: Sequence[str], ctx: click.Context) -> None:
    """Left alone, click keeps an option's last value and drops the others without a word."""
    twin, single = copy(command), list[click.Option]()
    twin.params = [*map(copy, command.params)]
    for option in twin.params:
        if isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            option.multiple = True
            single.append(option)
    given = twin.make_parser(ctx).parse_args([*arguments])[0]
    for option in single:
        name, values = option.opts[0], given.get(option.name or "", ())
        if len(set(values)) < 2:
            continue
        got = f"{name} takes one value here, and was given {' and '.join(map(repr, values))}."
        if name in NEVER_OVERRIDDEN:
            several = "Join them with a comma." if name in ("--columns", "--splits") else ""
            raise click.UsageError(f"{got} {several or 'Give one at a time.'}", ctx)
        click.echo(f"WARNING: {got} Only the last is used.", err=True)


@contextmanager
def _interruptible() -> Iterator[None]:
    """SIGTERM acts as Ctrl-C does. Libraries turn either into errors of their own, such as a
    damaged file's, so any error that follows one is taken for it."""
    arrived: list[int] = []

    def interrupt(number: int, _: object) -> None:
        arrived.append(number)
        raise KeyboardInterrupt(number)

    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    except Exception:
        if arrived:
            raise KeyboardInterrupt(arrived[0]) from None
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def explain(error: Exception) -> str | None:
    """None for a fault of ours, whose traceback is wanted."""
    if isinstance(error, PipelineError):
        return str(error)
    if isinstance(error, OSError):
        where = f" ({error.filename})" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"The disk is full{where}. Free some space. {CONTINUE}"
        return f"{error.strerror or error}{where}. Check the path, its permissions and the disk."
    if isinstance(error, MemoryError) or any(
        sign in str(error) for sign in ("out of memory", "can't allocate memory")
    ):
        return (
            f"Out of {'GPU ' if 'CUDA' in str(error) else ''}memory. Close other programs that use "
            "it, choose another --device, or start a new run with a smaller --set batch_size=N "
            f"(for extract, a smaller --size). {CONTINUE}"
        )
    return None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="vqa-pipeline")
def main() -> None:
    """Train visual question answering models on cached image features.

    \b
    Example, with your own pictures and train.csv:
      pipeline fit --images images/

    \b
    Example, in a folder that holds coco/ and vqa/:
      pipeline extract --images coco/
      pipeline train
      pipeline eval --split val
    """
