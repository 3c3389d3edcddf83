"""Computes exp, log1p and the sigmoid by branch-free polynomials, so that loops over them vectorise."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from fastlogreg.kernels.jit import exactly_ordered
from fastlogreg.kernels.numba_internals import cgutils

# ln 2 in two parts, the first short enough that its product with an exponent is exact.
LN2_HIGH, LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
LN2, SQRT2 = math.log(2), math.sqrt(2)
# Below this, exp rounds to zero in float64.
EXP_UNDERFLOW = -746.0
# Taylor coefficients, highest power first: of exp(r) in r, and of atanh(s) / s in s².
EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
ATANH_SERIES = tuple(1 / power for power in range(21, 0, -2))
EXPONENT_BIAS, MANTISSA_BITS = 1023, 52


def reinterpreter(source: Any, target: Any) -> Any:
    """Return an intrinsic that reads the bits of a `source` value as a `target` value."""

    def define(typing: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.bitcast(values[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(define)


bits = reinterpreter(types.float64, types.int64)
from_bits = reinterpreter(types.int64, types.float64)


@intrinsic
def polynomial(typing: Any, x: Any, coefficients: Any) -> Any:
    """Evaluate a polynomial whose `coefficients` start with the highest power.

    Odd and even powers form separate Horner chains in x², which halves the latency.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def horner(at: Any, terms: list[Any]) -> Any:
            total = terms[0]
            for term in terms[1:]:
                total = builder.fadd(builder.fmul(total, at, flags=["contract"]), term, flags=["contract"])
            return total

        x = values[0]
        *higher, linear, constant = cgutils.unpack_tuple(builder, values[1])
        rising = higher[::-1]  # the coefficients of x², x³, x⁴ and so on
        odd = horner(builder.fmul(x, x), rising[1::2][::-1])
        even = horner(builder.fmul(x, x), rising[0::2][::-1])
        return horner(x, [odd, even, linear, constant])

    return types.float64(types.float64, coefficients), generate


@exactly_ordered
def exp_negative(x: float) -> float:
    """Return exp(x) for x <= 0, as 2^k exp(x - k ln 2) with k the integer nearest x / ln 2."""
    x = EXP_UNDERFLOW if x < EXP_UNDERFLOW else x
    power = np.floor(x * (1 / LN2) + 0.5)
    series = polynomial((x - power * LN2_HIGH) - power * LN2_LOW, EXP_SERIES)
    # Adding 2^52 leaves an integer in the low bits. The detour by 2^64 rounds subnormal results properly.
    scale = from_bits(bits(power + (2.0**MANTISSA_BITS + EXPONENT_BIAS + 64)) << MANTISSA_BITS)
    return series * scale * 2.0**-64


@exactly_ordered
def log1p_positive(x: float) -> float:
    """Return log(1 + x) for x >= 0, as k ln 2 + 2 atanh(s).

    Here 2^k is the power of two nearest 1 + x, and s = (1 + x - 2^k) / (1 + x + 2^k).
    """
    exponent = bits((1 + x) * SQRT2) >> MANTISSA_BITS
    nearest = from_bits(exponent << MANTISSA_BITS)
    twice_s = (x - (nearest - 1)) / (0.5 * (x + (nearest + 1)))
    log_nearest = np.int32(exponent - EXPONENT_BIAS) * LN2
    return log_nearest + twice_s * polynomial(0.25 * twice_s * twice_s, ATANH_SERIES)


@exactly_ordered
def sigmoid_of(z: float) -> float:
    """Return 1 / (1 + exp(-z)), without overflow for either sign of z."""
    tail = exp_negative(-abs(z))
    return (1.0 if z >= 0 else tail) / (1 + tail)


@exactly_ordered
def log_sigmoid_of(z: float) -> float:
    """Return log(sigmoid(z)), as min(z, 0) - log1p(exp(-|z|))."""
    return (0.0 if z >= 0 else z) - log1p_positive(exp_negative(-abs(z)))
