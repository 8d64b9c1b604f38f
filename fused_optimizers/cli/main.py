"""The command line. Frameworks load only after the config's shape and files have been checked."""

import argparse
import json
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from .. import __version__
from . import arrays, devices, reading, schema, sources
from .errors import ConfigError
from .output import Output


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


def _run(arguments: argparse.Namespace) -> None:
    content = reading.read(arguments.config)
    for setting in arguments.set:
        reading.override(content, setting)
    run = schema.validate(content, schema.Run)
    folder = arguments.config.absolute().parent
    inputs, data = [arguments.config.resolve()], None
    if not sources.is_function(run.model):
        inputs.append(sources.file("model", run.model, folder, (".keras", ".json")))
    if not sources.is_function(run.data):
        data = arrays.read_npz(sources.file("data", run.data, folder, (".npz",)))
    output = Output(sources.located(run.output_dir, folder))
    if arguments.command == "train":
        output.check(inputs, arguments.resume, arguments.overwrite)

    scope, replicas = devices.start(run)
    from . import commands, preparation

    with scope:
        prepared = preparation.prepare(run, folder, data, replicas)
        if arguments.command == "check":
            commands.check(prepared)
        else:
            commands.train(prepared, folder, output, arguments.resume)


def _stop(number: int, _: FrameType | None) -> None:
    # Every file is whole at every moment, so there is nothing to finish. An exception raised
    # here could be swallowed by a framework's callback, and the run would go on.
    os.write(2, b"\nStopped. Continue with --resume.\n")
    os._exit(128 + number)


def _one_line(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.command == "schema":
        print(json.dumps(schema.Run.model_json_schema(), indent=2))
        return 0
    numbers = (signal.SIGINT, signal.SIGTERM) if arguments.command == "train" else ()
    handlers = {number: signal.signal(number, _stop) for number in numbers}
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _one_line
            warnings.simplefilter("ignore", DeprecationWarning)  # those are for developers
            _run(arguments)
    except ConfigError as error:
        print(f"error: {arguments.config}: {error}", file=sys.stderr)
        return 2
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return 0
