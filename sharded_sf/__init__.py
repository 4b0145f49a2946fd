"""Refined Schedule-Free optimizers for DeepSpeed ZeRO and FSDP.

`__init__.pyi` lists the public names. Each loads on first use, so that the checkpoint tool starts without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("hf")  # it needs `transformers`, which `from sharded_sf import *` must not
