"""A Llama of any shape with random weights, for timing the server with nothing to download."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def write_random_checkpoint(folder, shape, positions):
    """Token `n` is the word `wn`, and a space before it."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "torch_dtype": "float16",
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_hidden_layers": shape.num_layers,
        "num_attention_heads": shape.num_heads,
        "num_key_value_heads": shape.num_kv_heads,
        "head_dim": shape.head_dim,
        "max_position_embeddings": positions,
    }
    (folder / "config.json").write_text(json.dumps(config))
    template = {"chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(template))
    tokenizer = Tokenizer(models.WordLevel({f"Ġw{token}": token for token in range(shape.vocab_size)}, "Ġw0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.ByteLevel(use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(
        {f"{name}.weight": tensor.half() for name, tensor in _weights(shape)}, folder / "model.safetensors"
    )
    return folder


def _weights(shape):
    hidden, inner = shape.hidden_size, shape.intermediate_size
    queries, keys = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
    matrices = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    yield "model.embed_tokens", torch.randn(shape.vocab_size, hidden)
    yield "model.norm", torch.ones(hidden)
    # Logits this far apart give a few tokens most of the probability, as a trained model's do.
    yield "lm_head", 4 * torch.randn(shape.vocab_size, hidden) / hidden**0.5
    for layer in range(shape.num_layers):
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield f"model.layers.{layer}.{name}", torch.ones(hidden)
        for name, size in matrices.items():
            yield f"model.layers.{layer}.{name}", torch.randn(size) / size[1] ** 0.5
