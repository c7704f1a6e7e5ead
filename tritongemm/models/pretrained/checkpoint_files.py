"""Finding a checkpoint's files, and naming a damaged one. Importing this imports transformers.

`source` is a folder or a name on the hub, and `hub` has the keywords that say where to look.
"""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from tritongemm.weights.checkpoints import UNSUPPORTED_KEYS

# Early releases of these packages kept their settings only in a file of their own.
MODELOPT_FILE = "hf_quant_config.json"
GPTQ_FILE = "quantize_config.json"
SETTINGS_FILES = MODELOPT_FILE, GPTQ_FILE, "quant_config.json"  # The last is AutoAWQ's.
LFS_POINTER = b"version https://git-lfs"  # How the file starts that git leaves for a large one.


def quantization_config(source: str, config: Any, hub: dict[str, Any]) -> dict[str, Any] | None:
    """Return the scheme in the model's config or in a file beside it. A dense model has none."""
    for holder in config, config.get_text_config():
        if found := getattr(holder, "quantization_config", None):
            return found | _refused_keys_beside(source, hub) if isinstance(found, dict) else found
    file = _first_found(source, SETTINGS_FILES, hub)
    if file is None:
        return None
    settings = _read_json(file)
    if file.name == MODELOPT_FILE:
        return _section(settings, "quantization", file)
    # The file may not name its method. Only AutoAWQ's has a `zero_point` or a `version`.
    is_awq = "zero_point" in settings or str(settings.get("version")).lower().startswith("gem")
    return settings | {
        "quant_method": settings.get("quant_method") or ("awq" if is_awq else "gptq")
    }


def _refused_keys_beside(source: str, hub: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that we must refuse from GPTQModel's own file, which alone may have them.

    The model's config has the scheme here, so the checkpoint does not need that file to be whole.
    """
    with contextlib.suppress(ValueError):
        if file := _first_found(source, [GPTQ_FILE], hub):
            return {key: x for key, x in _read_json(file).items() if key in UNSUPPORTED_KEYS and x}
    return {}


def autogptq_weights(source: str, scheme: dict[str, Any], hub: dict[str, Any]) -> str | None:
    """Return AutoGPTQ's own name for the file of weights, unless a file has a usual name."""
    stem = scheme.get("model_file_base_name")
    if stem in (None, "model"):
        return None
    own = f"{stem}.safetensors"
    file = _first_found(source, (*_usual_names(), own), hub)
    return own if file is not None and file.name == own else None


def check_weights(source: str, config: Any, hub: dict[str, Any], keywords: dict[str, Any]) -> None:
    """Raise ValueError if one of the files that transformers loads is here, but cannot be read.

    `keywords` are the others of `from_pretrained`, some of which choose the files.
    """
    own = getattr(config, "transformers_weights", None)
    usual = _usual_names(keywords.get("variant"), keywords.get("use_safetensors"))
    downloaded = hub | {"local_files_only": True, "force_download": False}
    file = _first_found(source, (own,) if own else usual, downloaded)
    if file is None:
        return
    shards = [file]
    if file.suffix == ".json":
        index = _read_json(file)
        _section(index, "metadata", file)
        names = set(map(str, _section(index, "weight_map", file).values()))
        shards = [x for x in sorted(file.parent.iterdir()) if x.name in names]
    for shard in shards:
        _check_has_content(shard)
        try:
            load_state_dict(
                shard, map_location="meta", weights_only=keywords.get("weights_only", True)
            )
        except OSError:
            raise  # It names the file, and is no sign of damage.
        except Exception as error:
            raise ValueError(f"{shard} is truncated or damaged: {error}") from error


def _usual_names(variant: str | None = None, use_safetensors: bool | None = None) -> list[str]:
    """Name the files of weights, or their indexes, in the order that transformers tries them."""
    infix = f".{variant}" if variant else ""
    names = []
    if use_safetensors is not False:
        names += [f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"]
    if not use_safetensors:
        names += [f"pytorch_model{infix}.bin", f"pytorch_model.bin.index{infix}.json"]
    return names


def _first_found(source: str, names: Iterable[str], hub: dict[str, Any]) -> Path | None:
    for name in names:
        with contextlib.suppress(OSError):
            if file := cached_file(source, name, **hub):
                return Path(file)
    return None


def _check_has_content(file: Path) -> None:
    with file.open("rb") as stream:
        start = stream.read(len(LFS_POINTER))
    if not start:
        raise ValueError(f"{file} is empty")
    if start == LFS_POINTER:
        raise ValueError(f"{file} is a Git LFS pointer: fetch its content with `git lfs pull`")


def _read_json(file: Path) -> dict[str, Any]:
    _check_has_content(file)
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object, not a {type(content).__name__}")
    return content


def _section(content: dict[str, Any], key: str, file: Path) -> dict[str, Any]:
    if not isinstance(content.get(key), dict):
        raise ValueError(f"{file} has no `{key}` object")
    return content[key]
