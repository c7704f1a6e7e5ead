"""The manual's worked example, on the real SmolLM2-135M-Instruct."""

import re

import pytest

from tests.reference import DEVICE, ON_GPU, ROOT, python

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEED = "import torch; torch.manual_seed(0)\n"
CHECKS = """
assert {x.format for x in model.parameters() if hasattr(x, "group_size")} == {"int8"}
with torch.no_grad():
    print("loss", model(tokens, labels=tokens).loss.item())
"""


def test_from_loading_in_int4_to_generating(tmp_path):
    pytest.importorskip("peft")
    try:
        pytest.importorskip("transformers").AutoConfig.from_pretrained(MODEL)
    except OSError:
        pytest.skip(f"needs {MODEL}, from Hugging Face")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/lifecycle.md").read_text(), re.S)
    (code,) = [x for x in examples if MODEL in x]
    code = code.replace('"cuda"', repr(DEVICE)).replace(
        '"smol-int8"', repr(str(tmp_path / "saved"))
    )
    if not ON_GPU:  # There a step takes seconds, even with torch in place of the interpreter.
        code = code.replace("range(12)", "range(3)").replace("new_tokens=4", "new_tokens=2")
    done = python("-c", SEED + code + CHECKS, TRITON_INTERPRET=None, TRITONGEMM_STRICT=None)
    *_, text, loss = done.stdout.splitlines()
    assert re.match(r"The lighthouse keeper's cat is \w+", text)
    assert not ON_GPU or "called Biscuit" in text
    assert float(loss.removeprefix("loss")) < 3.5  # It is about 5 before the training.
