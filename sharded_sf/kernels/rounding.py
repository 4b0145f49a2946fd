"""16-bit floats by integer arithmetic, which every backend and device does alike."""

from sharded_sf.kernels.trace import Value

_FP16_SMALLEST_NORMAL = 2.0**-14
_FP16_INFINITY = 0x7C00
_BF16_NAN = 0x7FC0


def from_bf16(bits: Value) -> Value:
    return (bits.to("int32") << 16).view("float32")


def to_bf16(value: Value, nudge: Value | int | None = None) -> Value:
    """The top 16 bits after adding `nudge` to the rest. By default that rounds to nearest, ties to even."""
    bits = value.view("int32")
    if nudge is None:
        nudge = ((bits >> 16) & 1) + 0x7FFF
    # A NaN's bits can carry into the sign, which would make it a zero.
    return value.ne(value).choose(_BF16_NAN, (bits + nudge) >> 16).to("int16")


def split_bf16(value: Value) -> tuple[Value, Value]:
    """The nearest bf16, and the signed distance from it in fp32 steps: together, all 32 bits."""
    return to_bf16(value, 0x8000), value.view("int32").to("int16")


def join_bf16(rounded: Value, correction: Value) -> Value:
    # A weight that the user zeroed keeps its old correction, and stepping down from zero gives a NaN.
    exact = (rounded.view("int32") + correction.to("int32")).view("float32")
    return rounded.eq(0).choose(rounded, exact)


def noise(position: Value, seed: Value) -> Value:
    """32 random bits. This is a bijection of the seed, so they are as uniform and independent as the seeds."""
    bits = (position + seed) * -0x61C8864F
    return bits ^ ((bits >> 16) & 0xFFFF)


def stochastic_bf16(value: Value, noise: Value) -> Value:
    """Unbiased rounding, by the top 16 bits of the noise."""
    return to_bf16(value, (noise >> 16) & 0xFFFF)


def stochastic_fp16(value: Value, noise: Value) -> Value:
    """Unbiased rounding, by the low 13 bits of the noise. Too large a value becomes infinite."""
    # Doubling the normal numbers frees a binade for the subnormal ones. Then fp16's code for any number is
    # the top of its fp32 bits, less the difference of the exponents' biases.
    size = value.abs()
    spread = (size + size.clamp(min=_FP16_SMALLEST_NORMAL)).view("int32") & 0x7FFFFFFF
    code = ((spread - (113 << 23) + (noise & 0x1FFF)) >> 13).clamp(max=_FP16_INFINITY)
    return (code | ((value.view("int32") >> 16) & -0x8000)).to("int16").view("float16")
