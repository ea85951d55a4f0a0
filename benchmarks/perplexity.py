"""What --quantization int8 costs in perplexity, against the same engine at 16 bits."""

import argparse
import math
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

from tests.support.engines import make_engine, run_until_idle, submit
from tests.support.processes import REAL_MODEL

MODELS = [REAL_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"]
PASSAGE_TOKENS = 512
TARGET = 0.01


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--text", type=Path, help="by default, the language reference that ships with Python")
    parser.add_argument(
        "--passages", type=int, default=8, choices=range(2, 1025), metavar="N", help="of 512 tokens"
    )
    args = parser.parse_args()
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    met = True
    for model in args.models:
        wide, narrow = (losses(model, text, args.passages, each) for each in (None, "int8"))
        changes = [after - before for before, after in zip(wide, narrow, strict=True)]
        change, error = (
            math.expm1(statistics.fmean(changes)),
            statistics.stdev(changes) / math.sqrt(len(changes)),
        )
        before, after = (math.exp(statistics.fmean(each)) for each in (wide, narrow))
        print(f"{model}: {before:.3f} in bfloat16, {after:.3f} in int8: ", end="")
        print(f"{change:+.2%}, standard error {error:.2%} (target: within {TARGET:.0%})", flush=True)
        met &= abs(change) <= TARGET
    sys.exit(not met)


if __name__ == "__main__":
    main()
