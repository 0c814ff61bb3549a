"""Makes the demo's files: a tiny Qwen3-MoE of random weights, an input, and what transformers computes from it.

python examples/demo/make_demo.py    # needs torch, transformers and safetensors
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

FOLDER = Path(__file__).parent
TOKENS = 32
CONFIG = Qwen3MoeConfig(
    vocab_size=32,
    hidden_size=96,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
    norm_topk_prob=True,
    initializer_range=0.1,
)


def main() -> None:
    torch.manual_seed(0)
    Qwen3MoeForCausalLM(CONFIG).bfloat16().save_pretrained(FOLDER / "checkpoint")
    (FOLDER / "checkpoint" / "generation_config.json").unlink()

    # Read back, so that the expected output comes from the saved weights and nothing else.
    model = Qwen3MoeForCausalLM.from_pretrained(
        FOLDER / "checkpoint", dtype=torch.float32, experts_implementation="eager"
    )
    x = torch.randn(1, TOKENS, CONFIG.hidden_size).bfloat16()
    with torch.no_grad():
        y = model.model.layers[0].mlp(x.float())
    save_file({"hidden_states": x}, FOLDER / "input.safetensors")
    save_file({"hidden_states": y}, FOLDER / "expected.safetensors")


if __name__ == "__main__":
    main()
