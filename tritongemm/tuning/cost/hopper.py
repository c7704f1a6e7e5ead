"""What each 16-bit tile costs on an H100 or an H200, which have the same SMs.

The figures come from fitting the cost model to ragged shapes on those cards, as `perf.fit` does.
"""

from tritongemm.spec.device import Device, TileCosts

MIN_SMS = 100  # An H20 has 78, and much slower tensor cores. A MIG slice has fewer still.

TILES = {
    "general 128×256×64, 3 stages, 8 warps": TileCosts(0.83, 0.88, 0.91),
    "general 128×128×64, 3 stages, 8 warps": TileCosts(1.05, 0.82, 1.27),
    "general 64×64×64, 4 stages, 4 warps": TileCosts(0.78, 1.01, 2.96),
    "general 64×32×128, 4 stages, 4 warps": TileCosts(0.73, 1.19, 2.78),
    "general 64×32×128, 6 stages, 4 warps": TileCosts(1.24, 1.01, 3.8),
    "general 64×32×64, 4 stages, 4 warps, unroll 2": TileCosts(0.67, 1.24, 3.19),
    "general 64×16×128, 3 stages, 4 warps": TileCosts(0.74, 1.13, 3.06),
    "general 64×128×64, 4 stages, 4 warps": TileCosts(0.66, 0.95, 2.04),
    "general 16×32×64, 3 stages, 4 warps": TileCosts(0.82, 1.14, 1.1),
    "persistent 128×256×64, 4 stages, 8 warps": TileCosts(0.57, 0.99, 1.14),
    "persistent 128×256×64, 3 stages, 8 warps": TileCosts(0.73, 0.98, 1.19),
    "persistent 128×192×64, 5 stages, 4 warps": TileCosts(0.78, 0.98, 1.79),
    "persistent 128×128×64, 5 stages, 4 warps": TileCosts(0.83, 0.82, 1.31),
    "persistent 128×128×64, 5 stages, 8 warps": TileCosts(0.91, 0.76, 1.41),
    "persistent 128×128×64, 3 stages, 4 warps": TileCosts(0.9, 1.07, 0.93),
    "persistent 128×64×64, 3 stages, 4 warps": TileCosts(0.87, 0.97, 0.91),
    "persistent 64×320×64, 4 stages, 4 warps": TileCosts(0.63, 0.81, 1.66),
    "persistent 64×288×64, 5 stages, 4 warps": TileCosts(0.55, 0.84, 1.89),
    "persistent 64×256×64, 5 stages, 4 warps": TileCosts(0.69, 0.73, 1.32),
    "persistent 64×192×64, 7 stages, 4 warps": TileCosts(0.66, 0.86, 2.64),
    "persistent 64×160×128, 4 stages, 4 warps": TileCosts(0.53, 0.8, 2.21),
    "persistent 64×144×128, 4 stages, 4 warps": TileCosts(0.58, 0.83, 2.31),
    "persistent 64×128×128, 4 stages, 4 warps": TileCosts(0.7, 0.68, 1.34),
    "persistent 64×128×64, 4 stages, 4 warps": TileCosts(0.71, 0.98, 1.08),
    "persistent 64×96×128, 5 stages, 4 warps": TileCosts(0.65, 0.87, 4.27),
    "persistent 64×64×128, 6 stages, 4 warps": TileCosts(0.7, 0.56, 3.22),
    "persistent 64×64×128, 3 stages, 4 warps": TileCosts(0.77, 0.92, 1.01),
    "persistent 64×32×128, 8 stages, 4 warps": TileCosts(0.98, 0.98, 2.86),
    "persistent 64×32×128, 4 stages, 4 warps": TileCosts(0.73, 0.97, 0.28),
    "persistent 64×16×128, 5 stages, 4 warps": TileCosts(0.81, 1.07, 0.75),
    "persistent 64×16×256, 5 stages, 4 warps": TileCosts(0.89, 0.87, 0.91),
    "specialised 128×352×64, 3 stages, 8 warps": TileCosts(0.78, 1.06, 1.2),
    "specialised 128×320×64, 3 stages, 8 warps": TileCosts(0.82, 1.02, 1.16),
    "specialised 128×288×64, 4 stages, 8 warps": TileCosts(0.9, 0.98, 1.15),
    "specialised 128×272×64, 4 stages, 8 warps": TileCosts(0.88, 1.02, 1.48),
    "specialised 128×256×64, 4 stages, 8 warps": TileCosts(0.69, 1.04, 0.93),
    "specialised 128×256×64, 3 stages, 8 warps": TileCosts(0.73, 1.09, 0.93),
    "specialised 128×224×64, 4 stages, 8 warps": TileCosts(0.73, 0.94, 1.41),
    "specialised 128×128×64, 6 stages, 4 warps": TileCosts(0.98, 0.98, 1.02),
    "specialised 128×96×64, 7 stages, 8 warps": TileCosts(0.81, 0.65, 1.16),
    "specialised_packed 288×128×64, 4 stages, 8 warps, unroll 2": TileCosts(0.97, 0.94, 1.04),
    "specialised_packed 256×128×64, 5 stages, 8 warps, unroll 2": TileCosts(0.88, 0.84, 0.84),
    "specialised_packed 192×192×64, 6 stages, 12 warps, unroll 2": TileCosts(0.88, 0.88, 0.87),
    "specialised_packed 192×128×64, 6 stages, 8 warps, unroll 2": TileCosts(0.94, 0.89, 0.68),
    "specialised_packed 160×192×64, 6 stages, 12 warps, unroll 2": TileCosts(0.92, 0.92, 0.86),
    "specialised_packed 128×192×64, 8 stages, 12 warps, unroll 2": TileCosts(0.88, 0.88, 0.86),
    "specialised_packed 128×128×128, 4 stages, 8 warps, unroll 2": TileCosts(0.75, 0.96, 1.17),
    "specialised_packed 128×256×64, 6 stages, 8 warps, unroll 2": TileCosts(0.89, 0.87, 0.99),
    "specialised_packed 96×128×128, 5 stages, 8 warps, unroll 2": TileCosts(0.74, 1.05, 2.05),
    "specialised_packed 64×128×128, 6 stages, 8 warps, unroll 2": TileCosts(1.02, 1.02, 1.6),
    "specialised_packed 64×256×64, 8 stages, 8 warps, unroll 2": TileCosts(1.05, 1.13, 1.0),
}


def is_described(device: Device) -> bool:
    """Whether the figures in `TILES` hold for this GPU."""
    return device.arch == 90 and device.sms >= MIN_SMS
