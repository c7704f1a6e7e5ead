"""What each 16-bit tile costs on an H100 or an H200.

The figures come from fitting the cost model to ragged shapes, as `python -m perf.fit` does.
"""

from tritongemm.spec.device import Device, TileCosts

MIN_SMS = 100  # An H20 has 78, and much slower tensor cores. A MIG slice has fewer still.

TILES = {
    "general 128×256×64, 3 stages, 8 warps": TileCosts(0.83, 0.88, 0.94),
    "general 128×128×64, 3 stages, 8 warps": TileCosts(1.05, 0.82, 1.4),
    "general 64×64×64, 4 stages, 4 warps": TileCosts(0.8, 1.02, 2.87),
    "general 64×32×128, 4 stages, 4 warps": TileCosts(0.74, 1.19, 2.68),
    "general 64×32×128, 6 stages, 4 warps": TileCosts(1.19, 0.89, 3.8),
    "general 64×32×64, 4 stages, 4 warps, unroll 2": TileCosts(0.68, 1.24, 3.09),
    "general 64×16×128, 3 stages, 4 warps": TileCosts(0.75, 1.12, 2.92),
    "general 64×128×64, 4 stages, 4 warps": TileCosts(0.68, 0.96, 2.01),
    "general 16×32×64, 3 stages, 4 warps": TileCosts(0.83, 1.13, 1.13),
    "persistent 128×320×64, 4 stages, 8 warps": TileCosts(0.89, 0.98, 1.79),
    "persistent 128×288×64, 4 stages, 8 warps": TileCosts(0.57, 1.05, 1.57),
    "persistent 128×272×64, 4 stages, 8 warps": TileCosts(0.59, 1.06, 1.55),
    "persistent 128×256×64, 4 stages, 8 warps": TileCosts(0.45, 1.0, 1.19),
    "persistent 128×256×64, 3 stages, 8 warps": TileCosts(0.68, 0.99, 1.24),
    "persistent 128×192×64, 5 stages, 4 warps": TileCosts(0.81, 0.98, 1.79),
    "persistent 128×128×64, 5 stages, 4 warps": TileCosts(0.84, 0.82, 1.37),
    "persistent 128×128×64, 5 stages, 8 warps": TileCosts(0.92, 0.77, 1.47),
    "persistent 128×128×64, 3 stages, 4 warps": TileCosts(0.9, 1.08, 1.01),
    "persistent 128×64×64, 3 stages, 4 warps": TileCosts(0.88, 0.97, 0.98),
    "persistent 64×320×64, 4 stages, 4 warps": TileCosts(0.67, 0.8, 1.98),
    "persistent 64×288×64, 5 stages, 4 warps": TileCosts(0.57, 0.82, 2.06),
    "persistent 64×256×64, 5 stages, 4 warps": TileCosts(0.71, 0.71, 1.4),
    "persistent 64×192×64, 7 stages, 4 warps": TileCosts(0.67, 0.86, 2.72),
    "persistent 64×160×128, 4 stages, 4 warps": TileCosts(0.54, 0.79, 2.78),
    "persistent 64×144×128, 4 stages, 4 warps": TileCosts(0.57, 0.82, 2.47),
    "persistent 64×128×128, 4 stages, 4 warps": TileCosts(0.74, 0.65, 1.57),
    "persistent 64×128×64, 4 stages, 4 warps": TileCosts(0.72, 0.99, 1.14),
    "persistent 64×96×128, 5 stages, 4 warps": TileCosts(0.65, 0.88, 4.33),
    "persistent 64×64×128, 6 stages, 4 warps": TileCosts(0.69, 0.67, 2.43),
    "persistent 64×64×128, 3 stages, 4 warps": TileCosts(0.78, 0.91, 1.05),
    "persistent 64×32×128, 8 stages, 4 warps": TileCosts(0.95, 0.97, 3.54),
    "persistent 64×32×128, 4 stages, 4 warps": TileCosts(0.75, 0.96, 0.16),
    "persistent 64×16×128, 5 stages, 4 warps": TileCosts(0.81, 1.07, 0.64),
    "persistent 64×16×256, 5 stages, 4 warps": TileCosts(0.84, 0.81, 1.14),
}


def is_described(device: Device) -> bool:
    return device.arch == 90 and device.sms >= MIN_SMS
