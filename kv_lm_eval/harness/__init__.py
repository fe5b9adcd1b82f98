"""hf-kvcompressed, the lm-eval model. Every Python process imports this file, so it imports nothing."""
