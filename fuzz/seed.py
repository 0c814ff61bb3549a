"""Writes one reader's first inputs, and a dictionary of the words in its source: seed.py READER FOLDER."""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
DEMO = ROOT / "examples/demo"

QUANTIZERS = [
    {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "static"},
    {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False},
    {"quant_method": "awq", "version": "gemm", "modules_to_not_convert": ["shared_expert"]},
    {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"experts": {"quant_algo": "NVFP4", "group_size": 16}}},
    {
        "quant_method": "compressed-tensors",
        "config_groups": {"g": {"targets": ["mlp"], "weights": {"num_bits": 8, "type": "float", "group_size": 32}}},
        "transform_config": {"config_groups": {"r": {"apply": [{"location": "weight_input"}]}}},
    },
]


def source(pattern: str) -> str:
    return "".join(path.read_text() for path in sorted(ROOT.glob(pattern)))


def header_of(path: Path) -> bytes:
    data = path.read_bytes()
    return data[8 : 8 + int.from_bytes(data[:8], "little")]


def safetensors() -> list[bytes]:
    return [(DEMO / "input.safetensors").read_bytes(), *map(header_of, DEMO.rglob("*.safetensors"))]


def config() -> list[bytes]:
    demo = json.loads((DEMO / "checkpoint/config.json").read_text())
    extras = {"n_group": 2, "topk_group": 1, "swiglu_limit": float("inf"), "hybrid_override_pattern": "EM"}
    extras |= {"first_k_dense_replace": 0, "shared_expert_intermediate_size": 32, "n_shared_experts": 1}
    families = re.findall(r'model_types = \{"(\w+)"', source("src/checkpoint/families.cpp"))
    texts = [json.dumps({"text_config": demo | extras | {"model_type": family}}) for family in families]
    texts += [json.dumps(demo | {"quantization_config": settings}) for settings in QUANTIZERS]
    texts += [json.dumps(demo) + "\0" + json.dumps({"quantization": {"quant_algo": "W4A8_AWQ", "group_size": 32}})]
    return [text.encode() for text in texts]


def index() -> list[bytes]:
    names = list(json.loads(header_of(DEMO / "checkpoint/model.safetensors")))
    drafts = ["mtp.0.mlp.experts.0.up_proj.weight", "model.layers.1.mlp.experts.gate_up_proj"]
    return [json.dumps({"weight_map": dict.fromkeys(keys, "shard")}).encode() for keys in (names, drafts)]


def tuning() -> list[bytes]:
    schedule = {"tile_rows": 128, "tile_width": 16, "blocks_per_sm": 1, "task_kib": 96, "slabs": 1}
    entry = {
        **{"library": "1", "gpu": "G", "sm_count": 9, "experts": 8, "total_experts": 8, "top_k": 2, "hidden": 256},
        **{"intermediate": 128, "format": "bf16", "math": "bf16", "group": 0, "gated": True},
        "choices": [{"tokens": 4, "us": 7.5, "default_us": 9.5, "schedule": schedule}],
    }
    return [json.dumps({"moesaic_tuning": 1, "entries": [entry] * count}).encode() for count in (1, 2)]


reader, folder = sys.argv[1], Path(sys.argv[2])
(folder / "corpus").mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(globals()[reader]()):
    (folder / f"corpus/seed-{number}").write_bytes(seed)
words = set(re.findall(r'"[\w.-]+"', source("src/tuning/*pp" if reader == "tuning" else "src/checkpoint/*pp")))
words |= {'"Infinity"', '"NaN"', '"null"', '"1e99"', '"2147483647"', '"-2147483647"', r'"\\u001b"', '"../"'}
(folder / "words").write_text("\n".join(sorted(words)) + "\n")
