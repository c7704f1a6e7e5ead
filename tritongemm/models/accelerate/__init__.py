"""What `accelerate()` finds in a model, and the forwards that it gives to its modules."""
