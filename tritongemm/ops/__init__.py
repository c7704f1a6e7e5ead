"""One module for each family of operations: its signature, checks, reference and operator."""
