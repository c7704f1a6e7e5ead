"""Writes numbers as people read them: 1,900 and 0.00053, with no exponent."""

import math


def plain(value: float, digits: int = 3) -> str:
    """Write at least `digits` significant digits. NaN means "not measured", and is left blank."""
    if math.isnan(value):
        return ""
    if value == 0 or math.isinf(value):
        return f"{value:.0f}"
    whole_digits = math.floor(math.log10(abs(value))) + 1
    return f"{value:,.{max(0, digits - whole_digits)}f}"


def ratio(value: float, decimals: int = 2) -> str:
    """Write a ratio so that those near 1 all have `decimals` places, as 0.95 and 1.05 do."""
    return plain(value, digits=decimals + (value >= 1))


def tick(value: float, _position: float = 0) -> str:
    """Write a round number for an axis. matplotlib also passes the tick's position."""
    text = plain(value, digits=6)  # Enough for any tick, and too few to show a float's rounding.
    return text.rstrip("0").rstrip(".") if "." in text else text
