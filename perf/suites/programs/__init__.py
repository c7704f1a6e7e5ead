"""The `programs` suite, which runs whole models in new processes."""
