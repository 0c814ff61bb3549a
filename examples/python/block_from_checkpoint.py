"""Runs one MoE block of a checkpoint, eagerly and compiled.

python block_from_checkpoint.py CHECKPOINT LAYER
"""

import sys

import torch

import moesaic

device = "cuda" if torch.cuda.is_available() else "cpu"
block = moesaic.load(sys.argv[1], layer=int(sys.argv[2]), device=device)
print(block)

x = torch.randn(2, 16, block.experts.spec.hidden, dtype=torch.bfloat16, device=device)
y = block(x)
compiled = torch.compile(block, fullgraph=True, dynamic=True)
assert torch.equal(compiled(x), y)
print(f"{list(x.shape)} -> {list(y.shape)} on {device}")
