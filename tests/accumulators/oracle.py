"""Matrix units' sums in Python's exact fractions, one dot product at a time."""

import math
from fractions import Fraction

import numpy as np

TWO = Fraction(2)
ROUND = {
    "nearest": round,
    "trunc": math.trunc,
    "down": math.floor,
    "away": lambda x: int(math.copysign(1, x)) * math.floor(abs(x) + Fraction(1, 2)),
}


def exponent(x, least=-1000):
    if x == 0:
        return least
    guess = abs(x).numerator.bit_length() - x.denominator.bit_length()
    return max(guess - (TWO**guess > abs(x)), least)


def to_multiple(x, power, mode):
    return ROUND[mode](x / TWO**power) * TWO**power


def floating(exponent_bits, mantissa_bits, mode="nearest", saturate=False):
    """Rounds to an IEEE format. An infinity is a float, and so absorbs later terms."""
    top = 2 ** (exponent_bits - 1) - 1
    largest = (2 - TWO**-mantissa_bits) * TWO**top

    def rounded(x):
        if isinstance(x, float):
            return x
        x = to_multiple(x, exponent(x, 1 - top) - mantissa_bits, mode)
        beyond = largest if saturate else math.inf
        return beyond if x > largest else -beyond if x < -largest else x

    return rounded


def fixed(bits, fraction, mode="nearest", wrap=False):
    def rounded(x):
        steps, half = ROUND[mode](x * TWO**fraction), 2 ** (bits - 1)
        steps = (steps + half) % (2 * half) - half if wrap else min(max(steps, -half), half - 1)
        return steps / TWO**fraction

    return rounded


FLOAT32 = floating(8, 23)


def aligned(terms, bits, floor=-1000):
    """Terms are (value, exponent). Gives their cut sum, and the exponent that they align to."""
    top = max([floor, *(e for x, e in terms if x)])
    return sum(to_multiple(x, top - bits, "trunc") for x, _ in terms), top


def products(pairs, least):
    return [(a * b, exponent(a, least) + exponent(b, least)) for a, b in pairs]


def exact_step(rounded, product=lambda x: x):
    return lambda c, pairs: rounded(c + sum(product(a * b) for a, b in pairs))


def fused_step(rounded, bits, least, floor=-1000, sum_least=-126):
    def step(c, pairs):
        terms = [*products(pairs, least), (c, exponent(c, sum_least))]
        return rounded(aligned(terms, bits, floor)[0])

    return step


def mma_sync_step(c, pairs):
    half = fused_step(floating(8, 23, "trunc"), 25, -14)
    first = half(Fraction(0), [pair for i, pair in enumerate(pairs) if i % 4 < 2])
    return FLOAT32(c + half(first, [pair for i, pair in enumerate(pairs) if i % 4 >= 2]))


def cdna2_step(least):
    def flushed(x, least=-126):
        return FLOAT32(x) if abs(FLOAT32(x)) >= TWO**least else Fraction(0)

    def step(c, pairs):
        p = [flushed(flushed(a, least) * flushed(b, least)) for a, b in pairs]
        return flushed(flushed(c) + flushed(flushed(p[0] + p[1]) + flushed(p[2] + p[3])))

    return step


def cdna3_step(least, fp8=False):
    def step(c, pairs):
        terms = products(pairs, least)
        sums = [aligned(part, 24) for part in ([terms[::2], terms[1::2]] if fp8 else [terms])]
        top = max(e for _, e in sums)
        dot = sum(to_multiple(x, top - 24, "down") for x, _ in sums)
        top = max(top, exponent(c, -126))
        c = 0 if fp8 and exponent(c, -126) < top - 25 else c
        total = to_multiple(dot, top - 32, "down") + to_multiple(c, top - 24, "down")
        return FLOAT32(to_multiple(total, exponent(total, -126) - 31, "down"))

    return step


def dot(step, terms, a, b, c=0.0):
    pairs = [(Fraction(float(x)), Fraction(float(y))) for x, y in zip(a, b, strict=True)]
    pairs += [(Fraction(0), Fraction(0))] * (-len(pairs) % terms)
    c = Fraction(float(c))
    for first in range(0, len(pairs), terms):
        c = c if isinstance(c, float) else step(c, pairs[first : first + terms])
    return np.float32(FLOAT32(c))


def matmul(step, terms, a, b):
    return np.array([[dot(step, terms, row, column) for column in b.T] for row in a])


def assert_same(ours, expected):
    """Every bit but the sign of zero. NumPy does not flush subnormals."""
    np.testing.assert_array_equal(np.asarray(ours), np.asarray(expected, np.float32))
