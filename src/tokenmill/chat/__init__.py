"""From rows of conversations to ids and loss masks.

messages    a message in any of the usual shapes -> the one that templates read
rows        a row in any of the usual shapes -> messages and variables
probes      made-up conversations, in which each piece of text is a word of its own
sandbox     Jinja, set up as transformers does
tracing     one render, which also tells which message each part of the text was printed for
targets     the assistant's parts, less the generation prompt -> spans of text
traits      what a template does with the probes
verify      the check of its targets on a probe
checking    the check that it printed all of a row
escaping    special tokens inside messages, found again after rendering
renderer    all of the above: a row -> marked text
options     a tokenizer and the user's options -> a renderer
encoder     a batch of marked text -> ids and masks
showing     ids and masks -> text with its targets in brackets
"""
