"""The tensor subclass that stands for a quantised weight, with its views and its products."""
