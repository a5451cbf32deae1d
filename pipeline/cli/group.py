"""The `pipeline` command group. It imports a command only to run it, so --help is instant."""

import errno
import signal
import sys
from importlib import import_module
from typing import Any

import click

from pipeline.errors import PipelineError
from pipeline.system.process import share_cores

COMMANDS = {
    "fit": ("train.fit:fit", "From pictures and questions to the best model, in one step."),
    "extract": ("extract.pictures:extract", "Cache an encoder's features for a folder of images."),
    "train": ("train.commands:train", "Train a model on the cached features."),
    "eval": ("eval.commands:evaluate", "Score a run, or a results file, on a split."),
    "ask": ("eval.commands:ask", "Answer a question about a picture."),
    "predict": ("eval.predict:predict", "Answer a table of questions, into a table."),
    "serve": ("eval.serve.command:serve", "Answer from a page and a JSON API."),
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

    def invoke(self, ctx: click.Context) -> Any:
        """Turn whatever the user can mend into one message."""
        share_cores()
        previous = signal.signal(signal.SIGTERM, _terminate)
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            click.echo(f"\nStopped. {CONTINUE}", err=True)
            sys.exit(128 + (interrupt.args or [signal.SIGINT])[0])
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except (PipelineError, OSError, MemoryError, RuntimeError) as error:
            if (message := explain(error)) is None:
                raise
            raise click.ClickException(message) from error
        finally:
            signal.signal(signal.SIGTERM, previous)


def _terminate(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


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
