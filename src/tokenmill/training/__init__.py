"""Runs a training, an extension or a pruning: from a corpus or its counts to a checked tokenizer."""
