"""Rounding by integer arithmetic, which every backend and device does alike."""

from sharded_sf.kernels.trace import Value

_FP16_SMALLEST_NORMAL = 2.0**-14
_BF16_NAN = 0x7FC0


def from_bf16(bits: Value) -> Value:
    return (bits.to("int32") << 16).view("float32")


def to_bf16(value: Value, nudge: Value | int | None = None) -> Value:
    """Return the top 16 bits after adding `nudge` to the rest. By default that rounds to nearest, ties to even."""
    bits = value.view("int32")
    if nudge is None:
        nudge = ((bits >> 16) & 1) + 0x7FFF
    # A NaN's bits can carry into the sign, which would make it a zero.
    return (value != value).choose(_BF16_NAN, (bits + nudge) >> 16).to("int16")


def split_bf16(value: Value) -> tuple[Value, Value]:
    """Return the nearest bf16, and the signed distance from it in fp32 steps: together, all 32 bits."""
    return to_bf16(value, 0x8000), value.view("int32").to("int16")


def join_bf16(rounded: Value, correction: Value) -> Value:
    # A weight that the user zeroed keeps its old correction, and stepping down from zero gives a NaN.
    exact = (rounded.view("int32") + correction.to("int32")).view("float32")
    return (rounded == 0).choose(rounded, exact)


def noise(key: Value, seed: Value) -> Value:
    """Return 32 random bits for an element with this key.

    They are a bijection of the seed, and so as uniform as that.
    """
    return (key + seed) * -0x61C8864F


# The next two take no care of a NaN, for speed: the step that makes one also makes the weight NaN.


def stochastic_bf16(value: Value, noise: Value) -> Value:
    """Return the bits of an unbiased rounding, by the top 16 bits of the noise."""
    return ((value.view("int32") + ((noise >> 16) & 0xFFFF)) >> 16).to("int16")


def stochastic_fp16(value: Value, noise: Value, scale: float) -> Value:
    """Return an unbiased rounding, by the low 13 bits of the noise, to an fp32 that fp16 holds once it is scaled."""
    # fp16's subnormal numbers are evenly spaced, as are the fp32 numbers around `lift` when cut to 11 bits.
    least_normal = _FP16_SMALLEST_NORMAL / scale
    lift = (value.abs() < least_normal).choose(3 * least_normal, value.like(0))
    return (((value + lift).view("int32") + (noise & 0x1FFF)) & -0x2000).view("float32") - lift


def stochastic_sum(large: Value, small: Value, noise: Value) -> Value:
    """Return `large + small` in fp32, rounded without bias, so that terms below half a step of `large` still add up."""
    nearest = large + small
    lost, bits = small - (nearest - large), nearest.view("int32")
    # The next number on the side of what was lost: one further from zero if their signs agree, or else one nearer.
    neighbour = (bits + (((bits ^ lost.view("int32")) >> 31) | 1)).view("float32")
    uniform = (((noise >> 9) & 0x7FFFFF) | 0x3F800000).view("float32") - 1
    return (lost.abs() > (neighbour - nearest).abs() * uniform).choose(neighbour, nearest)
