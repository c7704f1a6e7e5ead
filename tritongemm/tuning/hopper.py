"""What each 16-bit tile costs on an H100 or an H200.

The figures come from fitting the cost model to ragged shapes, as `python -m perf.fit` does.
"""

from tritongemm.spec.device import Device, TileCosts

MIN_SMS = 100  # An H20 has 78, and much slower tensor cores. A MIG slice has fewer still.

TILES = {
    "general 128×256×64, 3 stages, 8 warps": TileCosts(0.94, 0.91, 0.45),
    "general 128×128×64, 3 stages, 8 warps": TileCosts(1.02, 0.88, 1.42),
    "general 64×64×64, 4 stages, 4 warps": TileCosts(0.84, 1.0, 2.42),
    "general 64×32×128, 4 stages, 4 warps": TileCosts(0.7, 1.07, 3.03),
    "general 64×32×128, 6 stages, 4 warps": TileCosts(1.16, 0.59, 3.89),
    "general 64×32×64, 4 stages, 4 warps, unroll 2": TileCosts(0.65, 1.12, 3.41),
    "general 64×16×128, 3 stages, 4 warps": TileCosts(0.67, 1.02, 3.95),
    "general 64×128×64, 4 stages, 4 warps": TileCosts(0.74, 1.01, 1.51),
    "general 16×32×64, 3 stages, 4 warps": TileCosts(0.78, 1.11, 1.19),
    "persistent 128×320×64, 4 stages, 8 warps": TileCosts(0.81, 0.96, 1.34),
    "persistent 128×288×64, 4 stages, 8 warps": TileCosts(0.83, 0.98, 1.51),
    "persistent 128×256×64, 4 stages, 8 warps": TileCosts(0.81, 0.96, 1.02),
    "persistent 128×256×64, 3 stages, 8 warps": TileCosts(0.71, 0.97, 1.09),
    "persistent 128×192×64, 5 stages, 4 warps": TileCosts(0.77, 0.93, 1.5),
    "persistent 128×160×64, 6 stages, 4 warps": TileCosts(0.77, 0.98, 1.58),
    "persistent 128×128×64, 5 stages, 4 warps": TileCosts(0.82, 0.82, 1.35),
    "persistent 128×128×64, 5 stages, 8 warps": TileCosts(0.91, 0.79, 1.36),
    "persistent 128×128×64, 3 stages, 4 warps": TileCosts(0.91, 1.12, 0.9),
    "persistent 128×64×64, 3 stages, 4 warps": TileCosts(0.91, 0.92, 0.94),
    "persistent 64×320×64, 4 stages, 4 warps": TileCosts(0.64, 0.76, 1.65),
    "persistent 64×256×64, 5 stages, 4 warps": TileCosts(0.69, 0.72, 1.27),
    "persistent 64×192×64, 7 stages, 4 warps": TileCosts(0.67, 0.82, 2.32),
    "persistent 64×160×128, 4 stages, 4 warps": TileCosts(0.85, 0.95, 1.72),
    "persistent 64×128×128, 4 stages, 4 warps": TileCosts(0.79, 0.53, 1.61),
    "persistent 64×128×64, 4 stages, 4 warps": TileCosts(0.71, 0.98, 1.31),
    "persistent 64×96×128, 5 stages, 4 warps": TileCosts(0.67, 0.86, 2.91),
    "persistent 64×64×128, 6 stages, 4 warps": TileCosts(0.66, 0.65, 2.63),
    "persistent 64×64×128, 3 stages, 4 warps": TileCosts(0.77, 0.94, 1.44),
    "persistent 64×32×128, 8 stages, 4 warps": TileCosts(0.9, 0.88, 4.48),
    "persistent 64×32×128, 4 stages, 4 warps": TileCosts(0.76, 0.93, 0.77),
    "persistent 64×16×128, 5 stages, 4 warps": TileCosts(0.78, 0.99, 1.44),
    "persistent 64×16×256, 5 stages, 4 warps": TileCosts(0.79, 0.77, 2.55),
}


def is_described(device: Device) -> bool:
    return device.arch == 90 and device.sms >= MIN_SMS
