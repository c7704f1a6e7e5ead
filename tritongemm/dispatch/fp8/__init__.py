"""A layer with `precision="fp8"`: casts of its operands, and then products with scales."""
