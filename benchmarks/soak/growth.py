"""Whether an engine leaks: its memory at rest, after each of many rounds of the soak's kinds of request.

Its rings of records, its prefix cache and the tokenizer's caches of words fill first. What it gains in the
second half is taken for a leak.
"""

import argparse
import random
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil

from benchmarks.soak.load import TOOL_CALL
from benchmarks.soak.sites import write_model
from benchmarks.soak.watch import private_mebibytes
from testkit.engines.serving import Http
from testkit.processes import running, wait_for

CLIENTS, REQUESTS_A_ROUND = 6, 1000
MOST_BYTES_A_REQUEST = 100  # less than the smallest record of one
FLAGS = [
    "--threads=1",
    "--max-model-len=1024",
    "--num-gpu-blocks-override=256",  # so that the prefix cache is soon full
    '--speculative-config={"method": "ngram", "num_speculative_tokens": 2}',
]


def send(engine, adapter, seed):
    chance = random.Random(seed)
    prompt = f"{seed}: a question from a tenant"  # each is new, or a cache with no bound would look full
    (kind,) = chance.choices(["plain", "adapter", "tool", "hang-up", "bad"], weights=(14, 2, 2, 1, 1))
    if kind == "hang-up":
        body = {"prompt": prompt, "max_tokens": 900, "ignore_eos": True, "stream": True}
        with closing(engine.send("POST", "/v1/completions", body)) as connection:
            response = connection.getresponse()
            response.close()
    elif kind == "tool":
        messages = [{"role": "user", "content": prompt}]
        response = engine.call("POST", "/v1/chat/completions", TOOL_CALL | {"messages": messages})
    else:
        response = engine.complete(
            prompt=prompt,
            max_tokens=-1 if kind == "bad" else chance.randint(8, 24),
            ignore_eos=True,
            stream=chance.random() < 0.5,
            **{"model": adapter} if kind == "adapter" else {},
        )
    if response.status != (400 if kind == "bad" else 200):
        sys.exit(f"a request of the kind {kind!r} got status {response.status}")


def levels_at_rest(model, rounds):
    with running("serve", model, *FLAGS) as server, ThreadPoolExecutor(CLIENTS) as clients:
        engine = Http(server.url)
        for number in range(rounds):
            adapter, first = f"adapter-{number}", number * REQUESTS_A_ROUND
            engine.set_adapters(**{adapter: f"{model}-adapter"})
            list(clients.map(partial(send, engine, adapter), range(first, first + REQUESTS_A_ROUND)))
            engine.set_adapters()
            wait_for(lambda: not any(engine.load()), "the engine to rest")
            mebibytes = private_mebibytes(psutil.Process(server.process.pid))
            print(f"{first + REQUESTS_A_ROUND:7,} requests: {mebibytes:.1f} MiB", flush=True)
            yield mebibytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help=f"of {REQUESTS_A_ROUND:,} requests")
    rounds = parser.parse_args().rounds
    if rounds < 4:
        parser.error("--rounds must be 4 or more, for the second half to have a slope")
    with tempfile.TemporaryDirectory() as folder:
        late = list(levels_at_rest(write_model(Path(folder)), rounds))[rounds // 2 :]
    growth = statistics.linear_regression(range(len(late)), late).slope * 2**20 / REQUESTS_A_ROUND
    print(f"The second half grew by {growth:.0f} bytes a request, against a limit of {MOST_BYTES_A_REQUEST}.")
    sys.exit(growth >= MOST_BYTES_A_REQUEST)


if __name__ == "__main__":
    main()
