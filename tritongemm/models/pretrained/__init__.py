"""`from_pretrained`: quantised checkpoints, loaded into transformers' models."""
