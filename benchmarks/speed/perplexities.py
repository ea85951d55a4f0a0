"""Perplexity on the same text in both engines, by llama.cpp's method: the second half of each passage."""

import math
import re
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pydoc_data.topics import topics

from benchmarks.speed.contestants import gguf, llama_program, output_of
from testkit.engines.losses import token_losses
from testkit.engines.serving import make_engine

PASSAGES, LENGTH = 8, 512


def text():
    """Evenly spaced parts of Python's language reference, each about a passage long."""
    whole = "\n".join(topics.values())
    return "\n".join(
        whole[start:][: 5 * LENGTH] for start in range(0, len(whole), len(whole) // (PASSAGES + 2))
    )


@cache
def ours(setup, quantization):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:  # which gives the model's memory back
        return process.submit(_score, setup, quantization).result()


def _score(setup, quantization):
    engine = make_engine(
        setup.model, device="cpu", dtype="bfloat16", threads=setup.threads, quantization=quantization
    )
    tokens = engine.model.tokenizer.encode(text(), add_special_tokens=False)
    passages = [tokens[index * LENGTH :][:LENGTH] for index in range(PASSAGES)]
    return math.exp(
        statistics.fmean(loss for each in token_losses(engine, passages) for loss in each[LENGTH // 2 :])
    )


def llama_cpp(setup, kind):
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(text(), end="", file=file, flush=True)
        settings = ["-f", file.name, "-c", LENGTH, "--chunks", PASSAGES, "-t", setup.threads]
        log = output_of(llama_program("perplexity"), "-m", gguf(setup.model, kind), *settings)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])
