"""The one product operation, and its way through torch's dispatcher, autograd and DTensor."""
