import subprocess
import sys

import pytest

import moesaic


def test_the_command_has_the_packages_version(command):
    assert moesaic.__version__ in subprocess.run([command, "--version"], capture_output=True, text=True).stdout


@pytest.mark.slow
def test_a_first_result_imports_no_compiler_and_no_hub():
    script = """
import sys, torch, moesaic
weights = moesaic.Weights(torch.ones(1, 32, 32, dtype=torch.bfloat16))
moesaic.Experts(weights, weights, weights)(weights.data[0], torch.zeros(32, 1, dtype=torch.int32))
print([name for name in ("torch._dynamo", "transformers", "huggingface_hub") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_tune_refuses_the_cpu_and_unknown_models():
    with pytest.raises(ValueError, match="GPU"):
        moesaic.tune("qwen3-30b", device="cpu")
    with pytest.raises(ValueError, match="no-such-preset"):
        moesaic.tune("no-such-preset", device="cpu")


@pytest.mark.gpu
def test_tune_saves_choices_that_can_be_printed(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("MOESAIC_TUNING_FILE", str(tmp_path / "tuning.json"))
    before = moesaic.saved_tuning()
    assert moesaic.tune("qwen3-30b", format="mxfp4", ep=16, max_tokens=2)
    assert "tuning [##]" in capfd.readouterr().err
    assert moesaic.saved_tuning() != before
