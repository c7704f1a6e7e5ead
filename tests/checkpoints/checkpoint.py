"""A small model's quantised checkpoint, with the dense model that it stands for."""

import torch
import transformers

import tritongemm
from tests.checkpoints.models import dense_checkpoint, save
from tests.reference import DEVICE

MATRICES = "proj", "w1", "w2", "w3", "c_attn", "c_fc"
TOKENS = torch.tensor([[5, 17, 90, 3]], device=DEVICE)


class Checkpoint:
    """A small model, with random quantised weights in the layers whose names end in `ends`."""

    def __init__(self, folder, layout, kind="llama", ends=MATRICES, **settings):
        self.folder = folder
        self.config, self.dense = dense_checkpoint(kind, folder / "original", **settings)
        self.tensors = dict(self.dense)
        for key, x in list(self.dense.items()):
            if key.removesuffix(".weight").endswith(ends):
                self.quantize(key, layout, x.shape, is_transposed=kind == "gpt2" or x.dim() == 3)

    def quantize(self, key, layout, shape, is_transposed=False):
        *experts, rows, columns = shape
        n, k = (columns, rows) if is_transposed else (rows, columns)
        parts, self.scheme, weight = layout(*experts, n, k)
        self.tensors.pop(key, None)
        prefix = f"{key}_" if experts else key.removesuffix("weight")
        self.tensors |= {prefix + part: x for part, x in parts.items()}
        self.dense[key] = weight.mT if is_transposed else weight

    def remove(self, prefix):
        self.tensors = {key: x for key, x in self.tensors.items() if not key.startswith(prefix)}

    def save(self, shards=1):
        return save(self.folder / "quantized", self.config, self.tensors, self.scheme, shards)

    def load(self, shards=1, **kwargs):
        """On the device, and with no key reported as missing or unexpected."""
        folder = self.save(shards)
        model, report = tritongemm.from_pretrained(folder, output_loading_info=True, **kwargs)
        assert not any(report.values())
        return model if "device_map" in kwargs else model.to(DEVICE)

    def dense_model(self, dtype=torch.bfloat16):
        folder = save(self.folder / "dense", self.config, self.dense)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)


def assert_same_logits(model, dense_model):
    with torch.no_grad():
        found, expected = model(TOKENS).logits.float(), dense_model(TOKENS).logits.float()
    # A few roundings apart. A wrong weight would make the difference as large as the logits.
    assert (found - expected).norm() < 4 * torch.finfo(model.dtype).eps * expected.norm()
