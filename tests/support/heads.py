"""Random Medusa and EAGLE heads in their published layouts, and the papers' draft trees."""

import json
from copy import deepcopy

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM, LlamaModel

from baton.config import SpeculativeConfig


class _Block(nn.Module):
    """A residual block of a Medusa head."""

    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + nn.functional.silu(self.linear(x))


class Heads:
    """Draft heads that are saved in `folder`, and a plain PyTorch oracle for their trees.

    The oracle has no cache: it computes everything again for each node.
    """

    def __init__(self, kind, base_folder, folder):
        self.kind = kind
        self.folder = folder
        self.base = AutoModelForCausalLM.from_pretrained(base_folder, dtype=torch.float32)
        config = deepcopy(self.base.config)
        width = self.base.config.hidden_size
        with torch.random.fork_rng():
            torch.manual_seed(0)
            if kind == "Medusa":
                layers = (
                    [_Block(width), _Block(width), nn.Linear(width, config.vocab_size, False)]
                    for _ in range(4)
                )
                self._heads = nn.ModuleList(nn.Sequential(*head) for head in layers)
                save_file(self._heads.state_dict(), folder / "medusa_lm_head.safetensors")
                (folder / "config.json").write_text(
                    json.dumps({"medusa_num_heads": 4, "medusa_num_layers": 2})
                )
            else:
                config.num_hidden_layers = 1
                config.initializer_range = 0.2
                self._layer = LlamaModel(config)
                self._layer.fc = nn.Linear(2 * width, width)
                self._layer.layers[0].input_layernorm = self._layer.norm = nn.Identity()
                save_file(self._layer.state_dict(), folder / "model.safetensors")
                config.save_pretrained(folder)

    def config(self, **settings):
        return SpeculativeConfig(
            decoding_type=self.kind,
            speculative_model=str(self.folder),
            **{"adaptive": False} | settings,
        )

    @torch.no_grad()
    def tree(self, token_ids, size, depth, branches):
        """Returns the log-prob of each of the best `size` nodes, by its path from the root."""
        hidden_states = self.base.model(torch.tensor([token_ids[:-1]])).last_hidden_state[0]
        nodes = {(): 0.0}
        tips = [()]
        for _ in range(depth):
            children = {}
            for path in tips:
                best = self._logits(token_ids, hidden_states, path).log_softmax(-1).topk(branches)
                children |= {
                    (*path, int(token)): nodes[path] + float(log_prob)
                    for log_prob, token in zip(*best, strict=True)
                }
            nodes = nodes | children
            tips = sorted(children, key=children.get, reverse=True)[:branches]
        return {
            path: nodes[path] for path in sorted(nodes, key=nodes.get, reverse=True)[1 : size + 1]
        }

    def _logits(self, token_ids, hidden_states, path):
        if self.kind == "Medusa":
            return self._heads[len(path)](hidden_states[-1])
        for length in range(len(path) + 1):
            embedded = self.base.model.embed_tokens(torch.tensor([*token_ids[1:], *path[:length]]))
            fused = self._layer.fc(torch.cat([embedded, hidden_states], dim=1))
            hidden_states = torch.cat(
                [hidden_states, self._layer(inputs_embeds=fused[None]).last_hidden_state[0, -1:]]
            )
        return self.base.lm_head(hidden_states[-1])
