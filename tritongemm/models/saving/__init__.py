"""`save_pretrained` for a transformers model that has quantised weights."""
