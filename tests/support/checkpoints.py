"""Edits a saved model's files."""

import json

from safetensors.torch import load_file, save_file


def edit_json(path, **changes):
    """Sets keys in a JSON file, which need not exist yet."""
    content = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


def edit_tensors(folder, changes):
    """Sets tensors in a model's safetensors file, and removes those that are given as None."""
    path = folder / "model.safetensors"
    tensors = {
        name: tensor.clone()
        for name, tensor in (load_file(path) | changes).items()
        if tensor is not None
    }
    save_file(tensors, path, {"format": "pt"})
