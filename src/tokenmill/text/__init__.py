"""Text as flat buffers: strings, batches, UTF-8, bit masks, hashing, and tables of words."""
