"""Refined Schedule-Free AdamW."""

from torch.optim.optimizer import ParamsT

from sharded_sf.optim.hyperparameters import Default
from sharded_sf.optim.schedule_free import ScheduleFree
from sharded_sf.rules.adam import ADAM


class RefinedSFAdamW(ScheduleFree):
    """Refined Schedule-Free AdamW. The model trains at y, and shows the average x whenever it is evaluated or saved.

    Args:
        params: parameters or groups, as for any torch optimizer.
        lr: the learning rate. It needs no decay.
        betas: β1 places y between z (0) and x (1); β2 is AdamW's.
        eps: added to √v̂.
        weight_decay: decoupled, as in AdamW.
        warmup_steps: the steps over which the rate rises linearly.
        decoupling_c: C. (1−β1)·C says how much faster than in the original method x follows z. About 5
            suits most runs. None is the original.
        storage: "full" keeps z, x and v (16 bytes a parameter with its weight); "lean" takes 12, and
            "compact" 8.
        r, weight_lr_power: step t has the weight tʳ·γₜ^power in the average.
        inner_momentum: above 0, z follows a moving average of the gradient, for 4 more bytes.
        weight_decay_at: "y" or "z", the point that the decay is proportional to.
    """

    DIRECTION = ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float = Default(2e-3),
        betas: tuple[float, float] = (0.95, 0.99),
        eps: float = 1e-8,
        weight_decay: float = Default(0.0),
        warmup_steps: int = 0,
        decoupling_c: float | None = 100.0,
        storage: str = "full",
        *,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        inner_momentum: float = 0.0,
        weight_decay_at: str = "y",
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            decoupling_c=decoupling_c,
            storage=storage,
            r=r,
            weight_lr_power=weight_lr_power,
            inner_momentum=inner_momentum,
            # A group without this key means "y". dcp.load would refuse every save that lacks a key of the live groups.
            **({} if weight_decay_at == "y" else {"weight_decay_at": weight_decay_at}),
        )
