"""The public functions. Each describes its call as a product, and hands that to `dispatch`."""
