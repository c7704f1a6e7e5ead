"""Making formulas: by hand, by tracing a torch function, and by taking derivatives."""
