"""How well an engine predicts a text."""

import statistics
import sys

from testkit.engines.serving import make_engine, run_until_idle, submit

PASSAGE_TOKENS = 512


def losses(model, text, passages, quantization, length=PASSAGE_TOKENS):
    """The mean negative log probability of each of several evenly spaced passages."""
    engine = make_engine(model, device="cpu", dtype="bfloat16", quantization=quantization)
    tokens = engine.model.tokenizer.encode(text, add_special_tokens=False)
    if (spacing := len(tokens) // passages) < length:
        sys.exit(f"the text has {len(tokens)} tokens, but {passages * length} are needed")
    prompts = [tokens[index * spacing :][:length] for index in range(passages)]
    return list(map(statistics.fmean, token_losses(engine, prompts)))


def token_losses(engine, prompts):
    """Of each prompt's tokens after its first."""
    generations = submit(engine, prompt=prompts, max_tokens=1, echo=True, logprobs=0)
    run_until_idle(engine)
    return [[-token.logprob for token in each.sampler.prompt_scores[1:]] for each in generations]
