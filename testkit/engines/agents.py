"""Tiny models that speak each family's format of calls, and a way to put words in their mouths."""

import json
from dataclasses import dataclass

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from setpoint_engine.model.sampling.row import SamplingError, Token
from testkit.engines.checkpoints import EOS, write_checkpoint

_TOOLS = "{% if tools %}[tools] {{ tools | tojson }}{{ eos_token }}{% endif %}"
_CALL = '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
_EACH_CALL = "{% for call in message.tool_calls or [] %}"
_CHECK_ID = "{% if call.id | length != 9 %}{{ raise_exception('an id has 9 letters') }}{% endif %}"


def template(calls="", before_content="", generation_prompt=""):
    return (
        f"{_TOOLS}{{% for message in messages %}}[{{{{ message.role }}}}] {before_content}"
        f"{{{{ message.content }}}}{calls}{{{{ eos_token }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}[assistant] {generation_prompt}{{% endif %}}"
    )


@dataclass(frozen=True)
class Family:
    """`write` is apart from the engine's own descriptions, so that each checks the other."""

    template: str
    tags: tuple[str, ...]
    write: object  # takes pairs of a name and the JSON of its arguments


def _objects(calls, key="arguments"):
    return [f'{{"name": "{name}", "{key}": {arguments}}}' for name, arguments in calls]


THINKING = ("<think>", "</think>")
_SPECIALS = ["<s>", "</s>", "<end>"]
FAMILIES = {
    "hermes": Family(
        template(
            _EACH_CALL + "<tool_call>\n" + _CALL + "\n</tool_call>{% endfor %}",
            "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}",
            "{% if enable_thinking is false %}<think></think>{% elif open %}<think>\n{% endif %}",
        ),
        ("<tool_call>", "</tool_call>", *THINKING),
        lambda calls: "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in _objects(calls)),
    ),
    "llama3": Family(
        template(
            "{% if (message.tool_calls or []) | length > 1 %}{{ raise_exception('one only') }}{% endif %}"
            + _EACH_CALL
            + _CALL.replace('"arguments"', '"parameters"')
            + "{% endfor %}"
        ),
        ("<|python_tag|>",),
        lambda calls: "<|python_tag|>" + "; ".join(_objects(calls, "parameters")),
    ),
    "mistral-list": Family(
        template(
            _EACH_CALL
            + _CHECK_ID
            + "{{ '[TOOL_CALLS] [' if loop.first else ', ' }}"
            + _CALL
            + "{{ ']' if loop.last }}{% endfor %}"
        ),
        ("[TOOL_CALLS]",),
        lambda calls: f"[TOOL_CALLS] [{', '.join(_objects(calls))}]",
    ),
    "mistral": Family(
        template(
            _EACH_CALL
            + _CHECK_ID
            + "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}"
        ),
        ("[TOOL_CALLS]", "[ARGS]"),
        lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{arguments}" for name, arguments in calls),
    ),
    # As Granite 3's, the template names its marker but can't write a call.
    "granite": Family(
        "{% if tools %}Call with <|tool_call|>.{% endif %}" + template(),
        ("<|tool_call|>",),
        lambda calls: f"<tool_call>[{', '.join(_objects(calls))}]",
    ),
}


def function(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


def flat(tool):
    """As the Responses API spells it."""
    return {"type": "function"} | tool["function"]


def byte_token(byte):
    """Its id in a model of `write_agent`'s."""
    return len(_SPECIALS) + sorted(pre_tokenizers.ByteLevel.alphabet()).index(bytes_to_unicode()[byte])


def write_agent(folder, family, *, tags_are_tokens=True, pieces=(), **shape):
    """It has a token for each byte, and one for each of `pieces`, which are bytes too."""
    specials, alphabet = _SPECIALS, sorted(pre_tokenizers.ByteLevel.alphabet())
    letter_of = bytes_to_unicode()
    words = dict.fromkeys([*specials, *alphabet, *("".join(map(letter_of.get, each)) for each in pieces)])
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    if tags_are_tokens:  # Qwen's are ordinary added tokens, and the others' are special
        (tokenizer.add_tokens if family == "hermes" else tokenizer.add_special_tokens)(
            list(FAMILIES[family].tags)
        )
    write_checkpoint(folder, vocab_size=tokenizer.get_vocab_size() + 5, **shape)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=FAMILIES[family].template
    ).save_pretrained(folder)
    return folder


class Script:
    """Takes the place of an engine's weights. The samplers, and their grammars, are the real ones."""

    def __init__(self, engine, *, in_the_decoder=False):
        """In the decoder, it takes only wishes, and leaves the rest of a step as it is."""
        self._tokenizer, self._vocab_size = engine.model.tokenizer, engine.model.shape.vocab_size
        self._tokens, self._insists = [], False
        if in_the_decoder:
            self._prompt_length = None
            engine.model.decoder.forward, engine.model.decoder.logits = self._places, self._rows
        else:
            engine.steps.runner.execute = self._execute

    def wish(self, text):
        """The model prefers these tokens in turn. Where one is masked, it prefers to close what is open."""
        self._tokens, self._insists = self._tokenizer.encode(text, add_special_tokens=False), False

    def insist(self, tokens):
        """The model writes these tokens, and fails if its grammar can't follow."""
        self._tokens, self._insists = tokens, True

    def _places(self, batch, _cache):
        self._prompt_length = self._prompt_length or len(batch.positions)
        return batch.positions + 1 - self._prompt_length

    def _rows(self, places):
        return torch.stack([self._preferring(self._wished(place)) for place in places.tolist()])

    def _wished(self, place):
        return self._tokens[place] if place < len(self._tokens) else EOS

    def _preferring(self, wished):
        logits = torch.zeros(self._vocab_size)
        logits[self._tokenizer.encode('"}]', add_special_tokens=False)] = 100
        logits[EOS], logits[wished] = 200, 300
        return logits

    def _execute(self, plan, samplers):
        return {
            chunk.request_id: self._next(samplers[chunk.request_id], chunk.end)
            for chunk in plan.chunks
            if chunk.samples
        }

    def _next(self, sampler, length):
        wished = self._wished(length - len(sampler.prompt))
        try:
            if self._insists:
                sampler.accept(wished)
                return Token(wished)
            return sampler.sample(self._preferring(wished))
        except SamplingError as error:
            return error


def events_of(response):
    assert response.status == 200, response.text
    lines = (line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: "))
    return [json.loads(line) for line in lines if line != "[DONE]"]
