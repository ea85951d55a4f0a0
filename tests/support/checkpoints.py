"""Tiny random checkpoints, written by Transformers so that they are in its real format."""

import json
from contextlib import contextmanager

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

BOS, EOS, SECOND_EOS = 0, 1, 2
VOCAB = 272  # a few ids past the tokenizer's, as in real models
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "[{{ message.role }}] {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def byte_level_tokenizer():
    """One token for each byte, so that every non-ASCII character is split across tokens. It adds BOS."""
    specials = ["<s>", "</s>", "<end>"]
    pieces = specials + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def llama2_tokenizer():
    """As Llama 2's tokenizer.json is: its normalizer puts a space before every piece of text."""
    specials = ["<s>", "</s>", "<unk>"]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary, merges = {piece: index for index, piece in enumerate(pieces)}, [("▁", "a"), ("a", "b")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.add_special_tokens(specials)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def write_checkpoint(folder, family="llama", *, shard_size="1GB", **overrides):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings | overrides)
    )
    with torch.no_grad():
        # Norms and biases start as ones and zeros, which would hide a mistake in either.
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.generation_config.eos_token_id = [EOS, SECOND_EOS]
    model.save_pretrained(folder, max_shard_size=shard_size)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def edit_json(file, **changes):
    """None removes a field."""
    content = (json.loads(file.read_text()) if file.exists() else {}) | changes
    file.write_text(
        json.dumps({key: value for key, value in content.items() if changes.get(key, 0) is not None})
    )


def edit_config(folder, **changes):
    edit_json(folder / "config.json", **changes)


@contextmanager
def editing_tensors(folder):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}  # off the mapped file
    yield tensors
    save_file(tensors, file, {"format": "pt"})
