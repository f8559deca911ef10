"""Reads training blocks from a token store. Usage: show_blocks.py TOKENIZER TOKENS"""

import sys

import tokenmill

tokenizer = tokenmill.Tokenizer.load(sys.argv[1])
tokens = tokenmill.Tokens.open(sys.argv[2])
blocks = tokens.blocks(8192)
ids = blocks[0]["input_ids"]

print(f"{len(tokens):,} documents make {len(blocks):,} blocks of {len(ids):,} tokens.")
print("The first block starts with the ids", ids[:12].tolist())
print("which spell", repr(tokenizer.decode(ids[:12])))
