"""Other tools' tokenizer formats."""
