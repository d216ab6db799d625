"""The names and shapes of the tensors that each kind of model loads.

With these, the orchestrator checks a checkpoint from its headers alone. A vision encoder's tensors
are left out, because only transformers' modules know them.
"""

from collections.abc import Container, Iterator
from itertools import product

from model_engine.config.encoder_spec import BertSpec, T5Spec, WhisperSpec
from model_engine.config.head_specs import EagleSpec, HeadSpec, MedusaSpec
from model_engine.config.model_spec import ModelSpec, layer_name

Shapes = Iterator[tuple[str, tuple[int, ...]]]  # each tensor's name and shape


def tensor_shapes(spec: ModelSpec, stored: Container[str]) -> Shapes:
    """Lists a model's tensors.

    `stored` has the checkpoint's names. They decide for a tensor that may have one of several
    names.
    """
    match spec.encoder:
        case BertSpec() as encoder:
            return _bert_shapes(spec, encoder, stored)
        case T5Spec() as encoder:
            return _t5_shapes(spec, encoder, stored)
        case WhisperSpec() as encoder:
            return _whisper_shapes(spec, encoder, stored)
    return _decoder_shapes(spec, stored)


def head_shapes(heads: HeadSpec, model: ModelSpec, stored: Container[str]) -> Shapes:
    """Lists the tensors of Medusa's or EAGLE's heads for this model."""
    hidden_size = model.hidden_size
    match heads:
        case EagleSpec():
            yield from _linear("fc", hidden_size, 2 * hidden_size, heads.has_bias)
            yield from _decoder_layer_shapes(heads.layer, "layers.0", 0)
        case MedusaSpec():
            prefix = "medusa_head." if "medusa_head.0.0.linear.weight" in stored else ""
            for head in range(heads.max_depth):
                for block in range(heads.num_blocks):
                    yield from _linear(f"{prefix}{head}.{block}.linear", hidden_size, hidden_size)
                yield f"{prefix}{head}.{heads.num_blocks}.weight", (model.vocab_size, hidden_size)


def _decoder_shapes(spec: ModelSpec, stored: Container[str]) -> Shapes:
    tables = [f"{spec.base_model_prefix}.embed_tokens.weight", "lm_head.weight"]
    if spec.tie_word_embeddings:
        tables = [name for name in tables if name in stored] or tables[:1]
    for name in tables:
        yield name, (spec.vocab_size, spec.hidden_size)
    norms = (
        ["input", "pre_feedforward", "post_feedforward"] if spec.has_sandwich_norms else ["input"]
    )
    for index in range(spec.num_layers):
        layer = layer_name(index, spec.base_model_prefix)
        for norm in norms:
            yield f"{layer}.{norm}_layernorm.weight", (spec.hidden_size,)
        yield from _decoder_layer_shapes(spec, layer, index)
    yield f"{spec.base_model_prefix}.norm.weight", (spec.hidden_size,)


def _decoder_layer_shapes(spec: ModelSpec, layer: str, index: int) -> Shapes:
    """Lists a layer's attention, its MLP and the norm between them. EAGLE's layer has no more."""
    hidden_size = spec.hidden_size
    for letter in "qkvo":
        module = f"self_attn.{letter}_proj"
        has_bias = spec.output_bias if letter == "o" else spec.qkv_bias
        yield from _linear(f"{layer}.{module}", *spec.projection_shapes[module], has_bias)
        if spec.qk_norm and letter in "qk":
            yield f"{layer}.self_attn.{letter}_norm.weight", (spec.head_dim,)
    yield f"{layer}.post_attention_layernorm.weight", (hidden_size,)
    mlps = [f"{layer}.mlp"]
    gate = "gate_proj"
    up = "up_proj"
    down = "down_proj"
    size = spec.intermediate_size
    if experts := spec.get_experts(index):
        yield f"{layer}.{experts.module}.gate.weight", (experts.num_experts, hidden_size)
        mlps = [
            f"{layer}.{experts.module}.experts.{number}" for number in range(experts.num_experts)
        ]
        gate, up, down = experts.projections
        size = experts.intermediate_size
    for mlp in mlps:
        yield from _linear(f"{mlp}.{gate}", size, hidden_size, spec.mlp_bias)
        yield from _linear(f"{mlp}.{up}", size, hidden_size, spec.mlp_bias)
        yield from _linear(f"{mlp}.{down}", hidden_size, size, spec.mlp_bias)


def _bert_shapes(spec: ModelSpec, encoder: BertSpec, stored: Container[str]) -> Shapes:
    hidden_size = spec.hidden_size
    prefixes = ("bert.", "roberta.")
    word_embeddings = "embeddings.word_embeddings.weight"
    prefix = next((prefix for prefix in prefixes if prefix + word_embeddings in stored), "")
    num_positions = encoder.first_position + encoder.max_length
    table_sizes = {
        "word": spec.vocab_size,
        "token_type": encoder.num_token_types,
        "position": num_positions,
    }
    for kind, rows in table_sizes.items():
        yield f"{prefix}embeddings.{kind}_embeddings.weight", (rows, hidden_size)
    yield from _layer_norm(f"{prefix}embeddings.LayerNorm", hidden_size, stored)
    for index in range(encoder.num_layers):
        layer = f"{prefix}encoder.layer.{index}"
        for module in ("self.query", "self.key", "self.value", "output.dense"):
            yield from _linear(f"{layer}.attention.{module}", hidden_size, hidden_size)
        yield from _linear(f"{layer}.intermediate.dense", encoder.intermediate_size, hidden_size)
        yield from _linear(f"{layer}.output.dense", hidden_size, encoder.intermediate_size)
        for module in ("attention.output", "output"):
            yield from _layer_norm(f"{layer}.{module}.LayerNorm", hidden_size, stored)
        for language in encoder.languages:
            adapter = f"{layer}.output.adapter_modules.{language}"
            yield from _linear(f"{adapter}.dense1", encoder.adapter_size, hidden_size)
            yield from _linear(f"{adapter}.dense2", hidden_size, encoder.adapter_size)
    if encoder.num_labels:
        is_bert = encoder.padding_id is None
        yield from _linear(
            f"{prefix}pooler.dense" if is_bert else "classifier.dense", hidden_size, hidden_size
        )
        yield from _linear(
            "classifier" if is_bert else "classifier.out_proj", encoder.num_labels, hidden_size
        )


def _t5_shapes(spec: ModelSpec, encoder: T5Spec, stored: Container[str]) -> Shapes:
    hidden_size = spec.hidden_size
    q_size = spec.num_heads * spec.head_dim
    for table in ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"):
        if table == "shared" or f"{table}.weight" in stored:
            yield f"{table}.weight", (spec.vocab_size, hidden_size)
    for stack, num_layers in {"encoder": encoder.num_layers, "decoder": spec.num_layers}.items():
        attentions = (
            ["SelfAttention", "EncDecAttention"] if stack == "decoder" else ["SelfAttention"]
        )
        bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        yield bias, (encoder.num_buckets, spec.num_heads)
        for index in range(num_layers):
            block = f"{stack}.block.{index}.layer"
            for (part, attention), letter in product(enumerate(attentions), "qkvo"):
                shape = (hidden_size, q_size) if letter == "o" else (q_size, hidden_size)
                yield f"{block}.{part}.{attention}.{letter}.weight", shape
            mlp = f"{block}.{len(attentions)}.DenseReluDense"
            up_modules = ("wi_0", "wi_1") if encoder.gate else ("wi",)
            for module in up_modules:
                yield f"{mlp}.{module}.weight", (encoder.intermediate_size, hidden_size)
            yield f"{mlp}.wo.weight", (hidden_size, encoder.intermediate_size)
            for part in range(len(attentions) + 1):
                yield f"{block}.{part}.layer_norm.weight", (hidden_size,)
        yield f"{stack}.final_layer_norm.weight", (hidden_size,)


def _whisper_shapes(spec: ModelSpec, encoder: WhisperSpec, stored: Container[str]) -> Shapes:
    hidden_size = spec.hidden_size
    yield "model.decoder.embed_tokens.weight", (spec.vocab_size, hidden_size)
    if "proj_out.weight" in stored:
        yield "proj_out.weight", (spec.vocab_size, hidden_size)
    for module, inputs in {"conv1": encoder.num_mel_bins, "conv2": hidden_size}.items():
        yield f"model.encoder.{module}.weight", (hidden_size, inputs, 3)
        yield f"model.encoder.{module}.bias", (hidden_size,)
    max_target_positions = spec.max_positions - encoder.max_length
    stacks: list[tuple[str, ModelSpec | WhisperSpec, int, list[str]]] = [
        ("model.encoder", encoder, encoder.max_length, ["self_attn"]),
        ("model.decoder", spec, max_target_positions, ["self_attn", "encoder_attn"]),
    ]
    for stack, sizes, num_positions, attentions in stacks:
        yield f"{stack}.embed_positions.weight", (num_positions, hidden_size)
        for index in range(sizes.num_layers):
            layer = f"{stack}.layers.{index}"
            for attention, module in product(
                attentions, ("q_proj", "k_proj", "v_proj", "out_proj")
            ):
                yield from _linear(
                    f"{layer}.{attention}.{module}",
                    hidden_size,
                    hidden_size,
                    has_bias=module != "k_proj",
                )
            yield from _linear(f"{layer}.fc1", sizes.intermediate_size, hidden_size)
            yield from _linear(f"{layer}.fc2", hidden_size, sizes.intermediate_size)
            for module in (*attentions, "final"):
                yield from _layer_norm(f"{layer}.{module}_layer_norm", hidden_size, stored)
        yield from _layer_norm(f"{stack}.layer_norm", hidden_size, stored)


def _linear(module: str, outputs: int, inputs: int, has_bias: bool = True) -> Shapes:
    yield f"{module}.weight", (outputs, inputs)
    if has_bias:
        yield f"{module}.bias", (outputs,)


def _layer_norm(module: str, hidden_size: int, stored: Container[str]) -> Shapes:
    for old, new in (("gamma", "weight"), ("beta", "bias")):
        yield f"{module}.{old if f'{module}.{old}' in stored else new}", (hidden_size,)
