"""The drop-ins for transformers and tokenizers."""
