"""Which weights are hidden matrices. That is read from the model's structure, never from names."""

from math import prod
from typing import NamedTuple

from torch import nn

from sharded_sf.engines.base import Engine
from sharded_sf.engines.names import bare_module, named_modules

_EMBEDDINGS = nn.Embedding | nn.EmbeddingBag
_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d


class MatrixStack(NamedTuple):
    """A tensor read as `depth` matrices, one after another in row-major order."""

    depth: int
    rows: int
    columns: int


class Roles:
    """Decides which weights of a model are hidden matrices.

    Without an engine there is no model to ask, and only shapes count.
    """

    def __init__(self, engine: Engine | None) -> None:
        self._modules = dict(named_modules(engine.module)) if engine else {}
        self._aliases: dict[str, list[str]] = {}
        for alias, name in engine.ties().items() if engine else ():
            self._aliases.setdefault(name, []).append(alias)
        outputs = [*self._declared_outputs()] or self._last_layer_as_wide_as_an_embedding()
        self._outputs = {id(part) for output in outputs for part in map(bare_module, output.modules())}

    def stack_of(self, name: str, shape: tuple[int, ...], wanted: bool | None) -> MatrixStack | None:
        """Return the matrices in a weight, or None if it takes Adam's direction. `wanted` is its group's "matrix"."""
        if wanted and len(shape) < 2:
            raise ValueError(f'{name} has the shape {shape}, so its group cannot say "matrix": True')
        if wanted is False or len(shape) < 2 or not prod(shape):
            return None
        owners = [self._module_of(alias) for alias in (name, *self._aliases.get(name, ()))]
        is_stacked = len(shape) == 3 and not any(isinstance(owner, _CONVOLUTIONS) for owner in owners)
        stack = MatrixStack(*shape) if is_stacked else MatrixStack(1, shape[0], prod(shape[1:]))
        if wanted:
            return stack
        is_at_an_end = any(isinstance(owner, _EMBEDDINGS) or id(owner) in self._outputs for owner in owners)
        # A first dimension of 1 is there to broadcast, as in a table of positions.
        return None if is_at_an_end or 1 in (shape[0], stack.rows, stack.columns) else stack

    def is_guess(self, name: str) -> bool:
        """Tell whether a weight lies outside all the modules that are known, although some are."""
        return bool(self._modules) and self._module_of(name) is None

    def _module_of(self, name: str) -> nn.Module | None:
        return self._modules.get(name.removesuffix(name.rpartition(".")[2]))

    def _declared_outputs(self) -> list[nn.Module]:
        declaring = (module for module in self._modules.values() if hasattr(type(module), "get_output_embeddings"))
        return [output for module in declaring if (output := module.get_output_embeddings()) is not None]  # type: ignore[operator]

    def _last_layer_as_wide_as_an_embedding(self) -> list[nn.Module]:
        """Find the output layer of a model that does not declare it.

        Only the last linear layer counts: a hidden one can be as wide as a table of positions is long.
        """
        lengths = {module.num_embeddings for module in self._modules.values() if isinstance(module, _EMBEDDINGS)}
        last = [module for module in self._modules.values() if isinstance(module, nn.Linear)][-1:]
        return [layer for layer in last if layer.out_features in lengths]
