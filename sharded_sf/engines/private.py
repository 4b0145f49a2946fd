"""Some of what an engine must know about torch has no public name. A release that drops one gets a clear error."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def using_private_names(feature: str) -> Iterator[None]:
    """Turn a missing private name into an error that says which version of torch lacks it.

    Use it as a decorator, on a function that imports its private names itself.
    """
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise RuntimeError(
            f"sharded_sf's support for {feature} does not fit torch {torch.__version__} ({error}). "
            "Upgrade sharded_sf, or install a torch that it declares."
        ) from error
