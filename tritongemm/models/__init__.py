"""Ways into a model that is already written."""
