"""Plain float64 transcriptions of the equations. They share no code with the package."""

import math

import torch


def polar(matrices):
    """What five Newton–Schulz steps do, worked out on each singular value."""
    u, s, vh = torch.linalg.svd(matrices, full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u @ s.diag_embed() @ vh


class Matrices:
    """Muon's direction, for a weight that is read as a stack of this shape. The iteration acts on singular values."""

    def __init__(self, shape):
        self.shape, self.momentum = shape, 0

    def direction(self, g, mu):
        self.momentum = mu * self.momentum + (1 - mu) * g
        factor = polar(((1 - mu) * g + mu * self.momentum).reshape(self.shape))
        return 0.2 * math.sqrt(max(self.shape[-2:])) * factor.reshape(g.shape)


class ScheduleFree:
    def __init__(self, weight, stack=None):
        self.stack = stack and Matrices(stack)
        self.z = weight.detach().double().clone()
        self.x, self.y = self.z.clone(), self.z.clone()
        self.v, self.m = torch.zeros_like(self.z), torch.zeros_like(self.z)
        self.t, self.weight_sum = 0, 0.0

    def step(
        self,
        g,
        lr=2e-3,
        betas=(0.95, 0.99),
        eps=1e-8,
        weight_decay=0.0,
        warmup_steps=0,
        decoupling_c=100.0,
        r=0,
        weight_lr_power=2,
        inner_momentum=0,
        weight_decay_at="y",
        momentum=None,
        **_,
    ):
        g, (beta1, beta2) = g.double(), betas
        self.t += 1
        gamma = lr * min(1, self.t / warmup_steps) if warmup_steps else lr
        self.v = beta2 * self.v + (1 - beta2) * g**2
        self.m = inner_momentum * self.m + (1 - inner_momentum) * g
        direction = self.m / (1 - inner_momentum**self.t) / ((self.v / (1 - beta2**self.t)).sqrt() + eps)
        if self.stack:
            direction = self.stack.direction(g, momentum)
        self.z = self.z - gamma * direction - gamma * weight_decay * getattr(self, weight_decay_at)
        weight = self.t**r * gamma**weight_lr_power
        self.weight_sum += weight
        big_c = 1 / (1 - beta1) if decoupling_c is None else decoupling_c
        c = min(1, (1 - beta1) * big_c * weight / self.weight_sum) if self.weight_sum else 0
        self.x = (1 - c) * self.x + c * self.z
        self.y = (1 - beta1) * self.z + beta1 * self.x

    def move(self, amount):
        self.z, self.x, self.y = self.z + amount, self.x + amount, self.y + amount


class Baseline:
    """There is no average, so x is y."""

    def __init__(self, weight, stack=None):
        self.stack = stack and Matrices(stack)
        self.y = weight.detach().double().clone()
        self.m, self.slow, self.v, self.h = (torch.zeros_like(self.y) for _ in range(4))
        self.t = 0

    @property
    def x(self):
        return self.y


class Sophia(Baseline):
    def estimate(self, g, betas, **_):
        self.h = betas[1] * self.h + (1 - betas[1]) * g.double() ** 2

    def step(self, g, lr, betas, rho, weight_decay, tokens_per_step, **_):
        self.t += 1
        self.m = betas[0] * self.m + (1 - betas[0]) * g.double()
        m, rho = self.momentum_and_rho(g.double(), rho)
        ratio = m.abs() / (rho * tokens_per_step * self.h + 1e-15)
        self.clipped = ratio >= 1
        self.y = self.y * (1 - lr * weight_decay) - lr * m.sign() * ratio.clamp(max=1)

    def momentum_and_rho(self, g, rho):
        return self.m, rho


class SophiaGPlus(Sophia):
    def momentum_and_rho(self, g, rho):
        self.slow = 0.999 * self.slow + 0.001 * g
        return 0.7 * self.m + 0.3 * self.slow, rho * (1 + 0.1 * math.log(1 + self.t))


class StableAdamW(Baseline):
    def step(self, g, lr, betas, eps, weight_decay, **_):
        g = g.double()
        self.t += 1
        self.m = betas[0] * self.m + (1 - betas[0]) * g
        self.v = betas[1] * self.v + (1 - betas[1]) * g**2
        m, v = self.m / (1 - betas[0] ** self.t), self.v / (1 - betas[1] ** self.t)
        lr = lr / max(1, (g**2 / v.clamp(min=eps**2)).mean().sqrt().item())
        self.y = self.y * (1 - lr * weight_decay) - lr * m / (v.sqrt() + eps)


class Muon(Baseline):
    def step(self, g, lr, betas, eps, weight_decay, momentum, **_):
        g = g.double()
        self.t += 1
        self.m = betas[0] * self.m + (1 - betas[0]) * g
        self.v = betas[1] * self.v + (1 - betas[1]) * g**2
        u = self.m / (1 - betas[0] ** self.t) / ((self.v / (1 - betas[1] ** self.t)).sqrt() + eps)
        self.y = self.y * (1 - lr * weight_decay) - lr * (self.stack.direction(g, momentum) if self.stack else u)


REFERENCES = {
    "RefinedSFMuon": ScheduleFree,
    "Muon": Muon,
    "RefinedSFAdamW": ScheduleFree,
    "Sophia": Sophia,
    "SophiaGPlus": SophiaGPlus,
    "StableAdamW": StableAdamW,
}
