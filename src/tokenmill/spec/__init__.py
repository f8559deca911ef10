"""tokenizer.json and its configuration as data, and the presets. No kernels."""
