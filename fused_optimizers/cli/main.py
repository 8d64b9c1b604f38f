"""Runs the command line. A framework loads only once the config's shape and files are checked."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any

from .. import __version__
from . import devices, reading, schema, sources
from .errors import ConfigError, WriteError
from .output import Output
from .signals import StopRequest


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fused-optimizers",
        description="Train a Keras model with the batch that you want, on the batch that fits.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help="train as a config file says")
    check = commands.add_parser("check", help="validate a config file and print its plan")
    commands.add_parser("schema", help="print the config file's JSON Schema")
    for command in (train, check):
        command.add_argument("config", type=Path, help="a YAML, JSON or TOML file")
        command.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="override a value, as in --set fit.epochs=5; may be repeated",
        )
    existing = train.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run in output_dir")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in output_dir")
    return parser


def _run(arguments: argparse.Namespace, stop: StopRequest, held: ExitStack) -> None:
    content = reading.read(arguments.config)
    for setting in arguments.set:
        reading.override(content, setting)
    run = schema.validate(content, schema.Run)
    folder = arguments.config.absolute().parent
    inputs = [arguments.config.resolve()]
    if isinstance(run.model, str) and not sources.is_function(run.model):
        inputs.append(sources.file("model", run.model, folder, (".keras", ".json")))
    if isinstance(run.data, str) and not sources.is_function(run.data):
        sources.of_arrays(run.data, folder)
    output = Output(sources.located(run.output_dir, folder))
    if arguments.command == "train":
        held.enter_context(output.claimed(inputs, arguments.resume, arguments.overwrite))
    # Nothing tells a path from other text among a function's arguments, and a dataset opens its
    # files all through the run.
    if list(schema.calls_in(run)):
        held.enter_context(chdir(folder))

    machine = devices.start(run)
    from . import commands, preparation

    with machine.scope:
        prepared = preparation.prepare(run, folder, machine)
        if arguments.command == "check":
            commands.check(prepared, output)
        else:
            commands.train(prepared, folder, output, arguments.resume, stop)


def _one_line(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.command == "schema":
        print(json.dumps(schema.Run.model_json_schema(), indent=2))
        return 0
    stop = StopRequest()
    try:
        with ExitStack() as held, warnings.catch_warnings():
            warnings.showwarning = _one_line
            warnings.simplefilter("ignore", DeprecationWarning)  # those are for developers
            if arguments.command == "train":
                held.enter_context(stop.listening())
            _run(arguments, stop, held)
    except ConfigError as error:
        print(f"error: {arguments.config}: {error}", file=sys.stderr)
        return 2
    except WriteError as error:
        print(f"error: {error} {stop.advice}", file=sys.stderr)
        return 1
    return 0
