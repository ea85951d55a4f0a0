"""`setpoint plan`."""

import math
import re
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from setpoint_cli.options.traffic import TimeUnit, check_writable
from setpoint_cli.support import CommandError, explained
from setpoint_cli.views.progress import progress_bar
from setpoint_engine.core.errors import SettingError

if TYPE_CHECKING:
    from setpoint_operator.manifest import Manifest
    from setpoint_operator.planning import Market
    from setpoint_operator.spec import Spec
    from setpoint_tuner.estimating.options import Ranking
    from setpoint_tuner.mixes import Length
    from setpoint_tuner.traces import Trace

_MOST_GPUS, _MOST_TOKENS, _MADE_UP_REQUESTS = 16, 1 << 20, 3000
_PAGE, _MANIFEST = (".html",), (".yaml", ".yml")
Lengths = Annotated[str | None, Option(metavar="N[-N]", help="In each request, such as 200-2000.")]


def plan(
    file: Annotated[
        Path, Argument(help="An LLMDeployment manifest, for the SLO, the starting knobs and the bounds.")
    ],
    gpus: Annotated[
        list[str] | None,
        Option(
            "--gpu",
            metavar="NAME=PRICE",
            help="a100, l40s, h100, h200, b200 or a file of rated figures, with the price of one for an hour."
            " Repeat it to compare.",
        ),
    ] = None,
    config: Annotated[
        str | None,
        Option(help="The model's config.json, if spec.model can't give it."),
    ] = None,
    profile: Annotated[
        str | None,
        Option(
            help="A file from `setpoint profile`, llama2-70b-8xh100 or llama2-70b-8xa100.",
        ),
    ] = None,
    price: Annotated[
        float | None,
        Option(
            min=0,
            help="Of the profile's replica for an hour, if not pricePerHour.",
        ),
    ] = None,
    stands_in: Annotated[
        bool,
        Option(
            "--stands-in",
            help="The profile is of another model, and stands for this one.",
        ),
    ] = False,
    trace: Annotated[
        Path | None,
        Option(help="CSV or JSON Lines, with a time and two lengths for each request."),
    ] = None,
    time_unit: TimeUnit = None,
    rate: Annotated[
        float | None,
        Option(min=1e-3, max=1e6, help="Requests a second at the peak."),
    ] = None,
    prompt_tokens: Lengths = None,
    output_tokens: Lengths = None,
    scale: Annotated[float, Option(min=1e-6, max=1e6, help="Multiplies the traffic.")] = 1,
    outputs: Annotated[
        list[Path] | None,
        Option(
            "--output", "-o", help="With --gpu: a .html page of cost against latency, or the winner as .yaml."
        ),
    ] = None,
    settings: Annotated[
        int | None, Option(min=10, max=5000, help="How many settings to search: 120, or 60 for each option.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Find GPUs, knobs, replicas and cost, before deploying.

    Give the hardware with --gpu or --profile. Give the traffic with --trace, or with --rate and both lengths.

    \b
    Examples:
      setpoint plan examples/qwen3-32b.yaml --trace requests.csv \\
        --gpu h100=3 --gpu l40s=1 -o plan.html -o winner.yaml
      setpoint plan examples/qwen3-32b.yaml --gpu h200=3.5 \\
        --rate 20 --prompt-tokens 500-4000 --output-tokens 50-400
      setpoint plan examples/chat.yaml --trace requests.csv --profile smol.json
    """
    from setpoint_operator.manifest import ManifestError, read_manifest
    from setpoint_tuner.estimating import EstimateError
    from setpoint_tuner.profiles import ProfileError
    from setpoint_tuner.traces import TraceError, read_trace

    for flag, value in {"--price": price, "--rate": rate, "--scale": scale}.items():
        if not math.isfinite(value or 0):
            raise CommandError(f"{flag} must be a number")
    if bool(gpus) == bool(profile):
        raise CommandError("give either --gpu NAME=PRICE, for estimates, or --profile")
    if (price is not None or stands_in) if gpus else (outputs or config):
        raise CommandError("--price and --stands-in go with --profile, and -o and --config with --gpu")
    described = (rate, prompt_tokens, output_tokens)
    if any(described) if trace else not all(described):
        raise CommandError("give either --trace, or all of --rate, --prompt-tokens and --output-tokens")
    offers = [_offer(each) for each in gpus or ()]
    for output in outputs or ():
        if output.suffix.lower() not in _PAGE + _MANIFEST:
            raise CommandError(f"-o {output} must end in .html, for a page, or .yaml, for a manifest")
        check_writable(output, file, *(name for name, _ in offers))

    with explained(ManifestError, ProfileError, TraceError, SettingError, EstimateError):
        manifest = read_manifest(file)
        market = _market(manifest.spec, offers, config) if offers else None
        requests = (
            read_trace(trace, time_unit) if trace else _made_up(rate or 0, prompt_tokens, output_tokens)
        )
        if market:
            _rank(manifest, market, requests, scale, settings, outputs or [], as_json=as_json)
        elif profile:
            _plan_one(manifest.spec, profile, price, requests, scale, settings, stands_in, as_json=as_json)


def _made_up(rate: float, prompts: str | None, answers: str | None) -> "Trace":
    from setpoint_tuner.mixes import SyntheticMix
    from setpoint_tuner.traces import Trace

    mix = SyntheticMix(_lengths("--prompt-tokens", prompts), _lengths("--output-tokens", answers))
    requests = mix.draw(_MADE_UP_REQUESTS).at_rate(rate).requests
    return Trace(list(requests), Counter(), ["Arrivals are at random, and share no prefix."], is_steady=True)


def _lengths(flag: str, text: str | None) -> "Length":
    from setpoint_tuner.mixes import between

    ends = re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", text or "")
    least, most = (int(ends[1]), int(ends[2] or ends[1])) if ends else (0, 0)
    if not 1 <= least <= most <= _MOST_TOKENS:
        raise CommandError(
            f"{flag} must be a length or a range, such as 200-2000, from 1 to {_MOST_TOKENS:,}"
        )
    return between(least, most)


def _plan_one(
    spec: "Spec",
    profile: str,
    price: float | None,
    requests: "Trace",
    scale: float,
    settings: int | None,
    stands_in: bool,
    *,
    as_json: bool,
) -> None:
    from setpoint_cli.views.plans import show_plan
    from setpoint_operator.planning import NO_SPECULATION, planner_for
    from setpoint_tuner.deciding.search import SETTINGS
    from setpoint_tuner.profiles import load_profile

    costs = load_profile(profile)
    if not (stands_in or costs.is_of(spec.model)):
        raise CommandError(
            f"the profile is of {costs.model}, and the manifest's model is {spec.model}. Measure it "
            "with `setpoint profile`, or give --stands-in if the two cost the same to run"
        )
    planner = planner_for(spec, costs, price)
    with progress_bar("Searching for knobs", settings or SETTINGS) as advance:
        found = planner.plan(requests, settings or SETTINGS, advance, scale)
    if not costs.is_of(spec.model):
        found.notes.append(f"These are the figures of {costs.model}, which stands in for {spec.model}.")
    if spec.engine.speculative:
        found.notes.append(NO_SPECULATION)
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        show_plan(found, spec, planner.policy)


def _market(spec: "Spec", offers: list[tuple[str, float]], config: str | None) -> "Market":
    from setpoint_operator.planning import Market
    from setpoint_tuner.estimating.configs import read_architecture
    from setpoint_tuner.estimating.gpus import find_gpu

    if len(offers) > _MOST_GPUS:
        raise CommandError(f"give at most {_MOST_GPUS} GPUs")
    found = ((find_gpu(name), price) for name, price in offers)
    gpus = {gpu.rated.name: (gpu, price) for gpu, price in found}
    if len(gpus) < len(offers):
        raise CommandError("a GPU is given twice")
    if not config and "://" in spec.model:
        raise CommandError(f"{spec.model} can't be read from here; give its config.json with --config")
    return Market(spec, read_architecture(config or spec.model, spec.source.revision), gpus)


def _offer(text: str) -> tuple[str, float]:
    name, _, price = text.rpartition("=")
    if not (name and re.fullmatch(r"[0-9]{0,5}\.?[0-9]+", price) and 0 < float(price) <= 100_000):
        raise CommandError(
            f"--gpu {text[:200]}: give a name and the price of one for an hour, such as h100=2.5"
        )
    return name, float(price)


def _rank(
    manifest: "Manifest[Spec]",
    market: "Market",
    requests: "Trace",
    scale: float,
    settings: int | None,
    outputs: list[Path],
    *,
    as_json: bool,
) -> None:
    from setpoint_cli.views.plans import show_ranking

    with progress_bar("Planning each option", market.size) as advance:
        found = market.rank(requests, scale, settings, advance)
    try:
        for output in sorted(outputs, key=lambda each: each.suffix.lower() in _MANIFEST):
            _write(output, manifest, market, found)  # first, or a pipe that closes early would lose them
    finally:
        if as_json:
            print(found.model_dump_json(indent=2))
        else:
            show_ranking(found)


def _write(output: Path, manifest: "Manifest[Spec]", market: "Market", found: "Ranking") -> None:
    import yaml

    from setpoint_operator.manifest import ManifestError
    from setpoint_tuner.files import write_atomically
    from setpoint_tuner.offline.report.options import render_options

    if output.suffix.lower() in _PAGE:
        text = render_options(manifest.name, manifest.spec.slo.as_slo(), found)
    elif not found.options:
        raise CommandError("no manifest was written, since no option meets the SLO")
    else:
        try:
            text = yaml.safe_dump(market.manifest(manifest, found.options), sort_keys=False)
        except ManifestError as error:
            raise CommandError(f"no manifest was written, since the winner's {error}") from None
    with explained(OSError):
        write_atomically(output, text)
    print(f"Wrote {output}.", file=sys.stderr)
