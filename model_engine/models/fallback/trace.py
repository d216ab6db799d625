"""Makes a model's spec by tracing one forward pass of transformers' module, with no weights.

The trace shows each layer's cache, and which weights the kernels can take. Whatever it shows that
paged attention would get wrong is an UnsupportedModelError.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.models.auto import modeling_auto

from baton.messages import SlidingWindow
from model_engine.config.cache_spec import CacheSpec, KvSpec
from model_engine.config.expert_spec import ExpertSpec
from model_engine.config.fallback_spec import FallbackSpec, WeightUse
from model_engine.config.model_config import ModelConfig, UnsupportedModelError
from model_engine.config.model_spec import ModelSpec
from model_engine.config.rope import count_positions
from model_engine.models.config_keys import read_modeling_source, to_plain_config
from model_engine.models.fallback.torch_calls import (
    CASTS,
    TRACED_ATTENTION,
    WEIGHT_CALLS,
    attention,
    hand_to_mode,
    is_expert_lookup,
    name_pattern,
)

_NUM_ROWS = 3
_DEFAULT_MAX_POSITIONS = 4096  # for a config that gives no limit
_MAX_DENSE_ELEMENTS = 1 << 22  # a larger tensor of zeros is a view of one number
_METADATA_GETTERS = ("__get__", "__len__", "size", "dim", "numel", "is_floating_point")
_PAGED_LAYER_TYPES = ("full_attention", "sliding_attention")
# Attention applies the first two, and the trace checks the third. The mask covers the others.
_KNOWN_OPTIONS = (
    "scaling", "softcap", "is_causal", "dropout", "sliding_window", "position_ids", "use_cache",
    "output_attentions", "output_hidden_states", "output_router_logits", "return_dict",
    "logits_to_keep", "cache_position", "position_embeddings",
)  # fmt: skip


def trace_model_spec(config: Any, reason: str) -> ModelSpec:
    """Returns the spec of a model for the fallback. `reason` is why no file of Baton's runs it."""
    model_class = _find_model_class(config)
    _require_paged_attention(config)
    plain_config = to_plain_config(config)
    text_config = to_plain_config(config.get_text_config())
    max_positions = _DEFAULT_MAX_POSITIONS
    if text_config.get("max_position_embeddings", 0) > 0:
        max_positions = count_positions(ModelConfig(text_config))
    try:
        tracer = _Tracer(_build_with_zeros(model_class, config), max_positions)
        logits = tracer.run()
    except UnsupportedModelError:
        raise
    except Exception as error:  # a model's code may raise anything
        raise UnsupportedModelError(f"its forward pass fails with {error!r:.300}") from error
    if not tracer.caches or tracer.backbone is None:
        raise UnsupportedModelError("none of its layers calls an attention back end")
    if logits.shape[:-1] != (_NUM_ROWS, 1):
        raise UnsupportedModelError("it does not give one row of logits for each token")

    cache = CacheSpec.from_layers(tracer.caches)
    embeddings = tracer.model.get_input_embeddings().weight
    first = tracer.caches[0]
    has_alike_kv_heads = len({layer.num_kv_heads for layer in tracer.caches}) == 1
    uses = tracer.list_weight_uses()
    spec = ModelSpec(
        model_type=config.model_type,
        config=text_config,
        vocab_size=min(logits.shape[-1], len(embeddings)),
        hidden_size=embeddings.shape[1],
        intermediate_size=0,
        num_layers=len(cache.layers),
        # A tensor parallel size must divide every layer's query heads. With unlike KV heads, the
        # only size is 1.
        num_heads=math.gcd(*tracer.num_heads) if has_alike_kv_heads else tracer.num_heads[0],
        num_kv_heads=first.num_kv_heads,
        head_dim=first.head_dim,
        max_positions=max_positions,
        cache=cache,
        tie_word_embeddings=tracer.is_head(embeddings),
        experts=_find_experts(tracer, text_config, embeddings.shape[1]),
        fallback=FallbackSpec(
            reason=reason,
            class_name=model_class.__name__,
            config=plain_config,
            backbone=tracer.backbone,
            cache=cache,
            weight_uses=uses,
            other_matrices=frozenset(tracer.uses).difference(uses),
        ),
    )
    num_uncounted = (
        sum(matrix.numel() for matrix in tracer.list_used_matrices()) - spec.num_parameters
    )
    return replace(spec, other_parameters_per_layer=num_uncounted // spec.num_layers)


def _find_model_class(config: Any) -> Any:
    """Returns the causal class that config.json names. A multimodal one is served as text."""
    mappings = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    known = [mapping[config.model_type] for mapping in mappings if config.model_type in mapping]
    names = [name for name in config.architectures or known if name in known]
    if not names or config.is_encoder_decoder:
        raise UnsupportedModelError("transformers does not have it as a causal language model")
    return getattr(transformers, names[0])


def _require_paged_attention(config: Any) -> None:
    """Refuses what shows without a trace: other kinds of layer, or no choice of attention."""
    text_config = config.get_text_config()
    source = read_modeling_source(text_config)  # empty if the type borrows another's class
    if source and "ALL_ATTENTION_FUNCTIONS" not in source:
        raise UnsupportedModelError("its class takes no attention back end")
    for layer_type in getattr(text_config, "layer_types", None) or ():
        if layer_type not in _PAGED_LAYER_TYPES:
            raise UnsupportedModelError(
                f"it has {layer_type} layers, which only a family's own file can run"
            )


def _build_with_zeros(model_class: Any, config: Any) -> Any:
    """Builds the model in float32 on the CPU, with weights of zeros that take no memory."""
    with torch.device("meta"):
        model = model_class._from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            attn_implementation=TRACED_ATTENTION,
            experts_implementation="eager",
        )
    zeros: dict[Tensor, Tensor] = {}  # this keeps tied weights tied
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            expanded = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
            setattr(module, name, zeros.setdefault(parameter, nn.Parameter(expanded, False)))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _zeros_like(buffer))
    return model.eval()


def _zeros_like(tensor: Tensor) -> Tensor:
    zeros = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    return zeros.contiguous() if tensor.numel() <= _MAX_DENSE_ELEMENTS else zeros


def _find_experts(tracer: "_Tracer", config: dict[str, Any], hidden_size: int) -> ExpertSpec | None:
    """Returns the sizes of any stacked experts, spread evenly over the layers, for the planner."""
    stacks = [matrix for matrix in tracer.list_used_matrices() if matrix.ndim == 3]
    top_k = config.get("num_experts_per_tok")
    if not stacks or not isinstance(top_k, int) or top_k > len(stacks[0]):
        return None
    num_experts = len(stacks[0])
    per_expert = sum(stack.numel() for stack in stacks) // (num_experts * len(tracer.caches))
    return ExpertSpec(
        num_experts=num_experts, top_k=top_k, intermediate_size=per_expert // (3 * hidden_size)
    )


def _trace_mask(mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
    """The mask function that transformers calls. It hands over to the active _Tracer."""
    return hand_to_mode(_trace_mask, mask_function)


transformers.AttentionMaskInterface.register(TRACED_ATTENTION, _trace_mask)


class _RepeatLastToken(TorchFunctionMode):
    """Clamps the indices into a table of [rows, tokens], as if the step's token were repeated.

    A multimodal model's mask looks up each position in such a table, to see if it is an image's.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        match function, args:
            case Tensor.__getitem__, (table, (Tensor() as rows, Tensor() as tokens)):
                return table[rows, tokens.clamp(max=table.shape[1] - 1)]
        return function(*args, **kwargs or {})


class _Tracer(TorchFunctionMode):
    """Notes each call of attention, and each use of a matrix, in one forward pass."""

    def __init__(self, model: Any, max_positions: int) -> None:
        super().__init__()
        self.model = model
        self.caches: list[KvSpec] = []  # for each call of attention
        self.num_heads: list[int] = []
        self.backbone: str | None = None
        self.uses: dict[str, set[str]] = defaultdict(set)  # by a matrix's name pattern
        self._max_positions = max_positions
        # These two are keyed by tensors, which hash by their identity.
        self._windows: dict[Tensor, SlidingWindow | None] = {}
        self._patterns: dict[Tensor, set[str]] = defaultdict(set)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter.ndim > 1:
                self._patterns[parameter].add(name_pattern(name))
        self._running: list[str] = []  # the modules whose forward is running, the outermost first

    def run(self) -> Tensor:
        """Traces a step of `_NUM_ROWS` tokens, and returns its logits."""
        for name, module in self.model.named_modules():
            module.register_forward_pre_hook(partial(self._enter_module, name))
            module.register_forward_hook(self._leave_module)
        zeros = torch.zeros(_NUM_ROWS, 1, dtype=torch.int64)
        with torch.no_grad(), self:
            return self.model(input_ids=zeros, position_ids=zeros, use_cache=False).logits

    def list_weight_uses(self) -> dict[str, WeightUse]:
        """Returns how each matrix is used, if the kernels can take over all of its uses."""
        uses: dict[str, WeightUse] = {}
        for pattern, seen in self.uses.items():
            if seen <= {"linear", "embedding"}:
                uses[pattern] = "embedding" if "embedding" in seen else "linear"
            elif seen == {"transposed"}:
                uses[pattern] = "transposed"
        return uses

    def list_used_matrices(self) -> list[Tensor]:
        parameters = self.model.named_parameters()
        return [matrix for name, matrix in parameters if name_pattern(name) in self.uses]

    def is_head(self, matrix: Tensor) -> bool:
        return any("linear" in self.uses.get(pattern, ()) for pattern in self._patterns[matrix])

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is _trace_mask:
            return self._make_mask(*args)
        if function is attention:
            return self._attend(*args, **kwargs)
        if function is functional.conv1d:
            raise UnsupportedModelError(
                "it has a convolution over tokens, which Baton has no cache for"
            )
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        matrices = [tensor for tensor in tensors if tensor in self._patterns]
        if not matrices:
            return function(*args, **kwargs)
        if function.__name__ in _METADATA_GETTERS:
            result = function(*args, **kwargs)
            if not isinstance(result, Tensor):  # `weight.T` is an attribute too
                return result
        if function in CASTS and args[0] in self._patterns:
            return args[0]
        if function is Tensor.type_as or function is Tensor.to:  # the matrix only gives the dtype
            return function(*args, **kwargs)
        if is_expert_lookup(function, args):
            expert = args[0][0]
            self._patterns[expert] = self._patterns[args[0]]
            return expert
        call = WEIGHT_CALLS[function](*args, **kwargs) if function in WEIGHT_CALLS else None
        for matrix in matrices:
            is_weight = call and call.weight is matrix and matrix.ndim == 2
            for pattern in self._patterns[matrix]:
                self.uses[pattern].add(call.use if call and is_weight else "other")
        return self._compute_shapes(function, args, kwargs)

    def _compute_shapes(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Returns zeros in the shape of a call's result, since a real weight may take gigabytes."""

        def to_zeros(result: Tensor) -> Tensor:
            zeros = _zeros_like(result)
            if zeros.numel() > _MAX_DENSE_ELEMENTS:  # so calls with it are not computed either
                self._patterns[zeros] = set()
            return zeros

        meta_args, meta_kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
        return tree_map_only(Tensor, to_zeros, function(*meta_args, **meta_kwargs))

    def _make_mask(self, is_visible: Callable[..., Tensor]) -> Tensor:
        """Returns a stand-in for a mask, after finding the sliding window that it amounts to.

        The last position shows the window. Two more show that it slides, and hides later keys. Any
        other mask gets no entry in `_windows`, and is refused only if attention is given it.
        """
        keys = torch.arange(self._max_positions)
        queries = keys[[-1, -2, len(keys) // 2]][:, None]
        zero = torch.zeros_like(queries)
        with _RepeatLastToken():
            visible = is_visible(zero, zero, queries, keys).expand(len(queries), -1)
        size = int(visible[0].sum())
        mask = torch.zeros(_NUM_ROWS, 1, 1, 1)
        if torch.equal(visible, (keys <= queries) & (keys > queries - size)):
            self._windows[mask] = SlidingWindow(size) if size < len(keys) else None
        return mask

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
    ) -> Tensor:
        if not isinstance(mask, Tensor) or mask not in self._windows:
            raise UnsupportedModelError("its attention mask is neither causal nor a sliding window")
        # transformers' default attention goes by this flag, even where the mask is causal.
        if options["is_causal"] is False:
            raise UnsupportedModelError("its attention is not causal")
        for name, option in options.items():
            if name not in _KNOWN_OPTIONS and option is not None:
                raise UnsupportedModelError(f"its attention takes {name}, which Baton's does not")
        num_rows, num_heads, _, key_dim = query.shape
        if (
            key.shape[::2] != (_NUM_ROWS, 1)
            or key.shape[:3] != value.shape[:3]
            or num_heads % key.shape[1]
        ):
            raise UnsupportedModelError(
                "its attention does not have a key and a value for each token"
            )
        # Keys and values of unequal sizes are cached at the larger one.
        head_dim = max(key_dim, value.shape[3])
        self.caches.append(KvSpec(key.shape[1], head_dim + head_dim % 2, self._windows[mask]))
        self.num_heads.append(num_heads)
        self.backbone = self._running[1]  # the first is the whole model
        return query.new_zeros(num_rows, 1, num_heads, value.shape[3])

    def _enter_module(self, name: str, *_: Any) -> None:
        self._running.append(name)

    def _leave_module(self, *_: Any) -> None:
        self._running.pop()
