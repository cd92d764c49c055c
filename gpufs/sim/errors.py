"""The simulator's error, and how it says where in a kernel something happened."""

import inspect
import os
from collections.abc import Callable, Iterable
from types import FrameType

_SIMULATOR_FOLDER = os.path.dirname(__file__) + os.sep
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class SimulationError(RuntimeError):
    """A kernel did something that would hang, fault or be undefined on a GPU, or that the simulator does not offer."""


def locate(stack: Iterable[tuple[FrameType, int]]) -> str:
    """Name the user's line in a stack, and the innermost line if that is another. The innermost frame comes first."""
    lines = [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in stack
        if not frame.f_code.co_filename.startswith(_SIMULATOR_FOLDER)
    ]
    if not lines:
        return "the kernel's start"
    users = next((line for line in lines if not line.startswith(_PACKAGE_FOLDER)), lines[-1])
    return users if users == lines[0] else f"{users} (innermost: {lines[0]})"


def usage(function: Callable[..., object]) -> str:
    """Return a function's name and parameters, for the message about a wrong call."""
    return f"{function.__name__}({', '.join(inspect.signature(function).parameters)})"


class Unsupported:
    """Stands for something that the simulator lacks. A kernel may name it: only using it is an error."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise SimulationError(f"the simulator does not offer {self._name}")

    def __getattr__(self, attribute: str) -> None:
        raise SimulationError(f"the simulator does not offer {self._name}.{attribute}")
