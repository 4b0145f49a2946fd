"""What a check finds, and the table that shows it."""

import platform
import textwrap
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

import torch

from sharded_sf.format.describe import printable

_PACKAGES = ("sharded_sf", "torch", "triton", "numba", "accelerate", "transformers", "deepspeed")
_WIDTH = 120
_MOST_CHARACTERS = 600  # of an error's message


class CheckFailed(Exception):
    """A check has found a fault, which the message describes."""


class Finding(NamedTuple):
    name: str
    passed: bool
    detail: str
    remedy: str = ""


def as_table(findings: Sequence[Finding]) -> str:
    name_width = max(len(finding.name) for finding in findings)
    lines = textwrap.wrap(_versions(), _WIDTH)
    for name, passed, detail, remedy in findings:
        start = f"{'ok' if passed else 'FAIL':6}{name:{name_width}}  "
        indent = " " * len(start)
        detail = printable(textwrap.shorten(detail, _MOST_CHARACTERS))
        lines.append(textwrap.fill(detail, _WIDTH, initial_indent=start, subsequent_indent=indent))
        if not passed:
            lines.append(textwrap.fill(f"Remedy: {remedy}", _WIDTH, initial_indent=indent, subsequent_indent=indent))
    failures = sum(not finding.passed for finding in findings)
    lines.append(f"{failures} of {len(findings)} checks failed." if failures else "All checks passed.")
    return "\n".join(lines)


def _versions() -> str:
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            versions[package] = "absent"
    if torch.cuda.is_available():
        versions |= {"CUDA": str(torch.version.cuda), "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
    return ", ".join(f"{name} {number}" for name, number in versions.items())
