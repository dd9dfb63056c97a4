"""The commands and their flags. Torch is imported only once a command needs it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn


class UsageError(Exception):
    """The command cannot be done as it was asked. The message is for the user."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="firstlight", description="A drop-in compiler for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="compile a pretrained model, check it and time it")
    demo.add_argument("--built-in", action="store_true", help="use a model that needs no download")
    demo.set_defaults(action=_demo)
    return parser


def _demo(args: argparse.Namespace) -> int:
    from firstlight.cli import demo

    return demo.run(args.built_in)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.action(args)
    except UsageError as error:
        print(f"firstlight {args.command}: {error}", file=sys.stderr)
        return 2
