"""WordLevel: each word is one token, or unknown."""
