"""Run a function of one element over many tensors, in one pass, on any device.

The function is traced once into a `Program` (`trace`), which Triton (`gpu`), numba (`cpu`) or plain torch
(`eager`) then runs. A `Launcher` says over which tensors.
"""

from sharded_sf.kernels.element import Element
from sharded_sf.kernels.launcher import Launcher
from sharded_sf.kernels.table import ElementRun
from sharded_sf.kernels.trace import Value

__all__ = ["Element", "ElementRun", "Launcher", "Value"]
