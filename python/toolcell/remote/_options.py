"""The command line of `python -m toolcell.remote`."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import NoReturn

from toolcell.remote._streams import BridgeError

#: The service deletes a sandbox that is unused for so long, as one is whose bridge was killed.
IDLE_SECONDS = 180
LABELS = {"toolcell": "sandbox"}


@dataclass(frozen=True)
class Options:
    service: str
    image: str
    memory_mb: int
    network: bool
    cpu: float | None
    gpu: str | None
    lifetime: int
    command: list[str]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BridgeError(f"{message}; --env-option takes --network, --cpu=CORES, --gpu=TYPE and --lifetime=SECONDS")


def parse(arguments: list[str]) -> Options:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("service", choices=["modal", "daytona"])
    parser.add_argument("--image", required=True)
    parser.add_argument("--memory-mb", type=int, required=True)
    parser.add_argument("--network", action="store_true")
    parser.add_argument("--cpu", type=float)
    parser.add_argument("--gpu")
    parser.add_argument("--lifetime", type=int, default=6 * 3600)
    if "--" not in arguments[:-1]:
        raise BridgeError("name a command after --")
    split = arguments.index("--")
    options = Options(**vars(parser.parse_args(arguments[:split])), command=arguments[split + 1 :])
    if not options.image:
        raise BridgeError(f"name an image, as in {options.service}://python:3.13-slim")
    for name, value in [("memory-mb", options.memory_mb), ("cpu", options.cpu), ("lifetime", options.lifetime)]:
        if value is not None and not 0 < value < float("inf"):
            raise BridgeError(f"--{name} is {value}; set it to a number above 0")
    return options
