"""Tiny random checkpoints, written by Transformers so that they are in its real format."""

import copy
import json
from contextlib import contextmanager

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

BOS, EOS, SECOND_EOS = 0, 1, 2
VOCAB = 272  # a few ids past the tokenizer's, as in real models
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"image_size": 4, "patch_size": 2}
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


def write_checkpoint(folder, family="llama", *, shard_size="1GB", original_names=True, **overrides):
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
    settings |= copy.deepcopy(overrides)  # Transformers fills nested settings in where they lie
    if family == "gemma3":
        settings = {"text_config": settings, "vision_config": VISION, "mm_tokens_per_image": 1}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    with torch.no_grad():
        # Norms and biases start as ones and zeros, which would hide a mistake in either.
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.generation_config.eos_token_id = [EOS, SECOND_EOS]
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=original_names)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def greedy_tokens(model, prompt, count):
    """From a model of Transformers or PEFT, and past any EOS."""
    ids = torch.tensor([prompt])
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)[
        0, len(prompt) :
    ].tolist()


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


def write_adapter(folder, base, *, seed=0, **settings):
    """A random LoRA adapter, written by PEFT. Returns the model that PEFT makes of the two."""
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False}
    peft.get_peft_model(model, peft.LoraConfig(**defaults | settings)).save_pretrained(folder)
    return peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), folder)
