from testkit.scenarios.audit import contradictions
from testkit.scenarios.control import FOLDER, ControlScenario
from testkit.scenarios.run import run


def simulate(name, spec=None, *, fields=None, **options):
    """One of the named scenarios, none of whose statuses may contradict itself."""
    scenario = ControlScenario.read(FOLDER / f"{name}.yaml").with_spec(spec or {})
    result = run(scenario.with_fields(**fields or {}), seed=1, **options)
    assert [(at, found) for at, status in result.statuses if (found := contradictions(status))] == []
    return result


def counts(result):
    return [count for _, count in result.replicas]


def results(result):
    return [each.result for each in result.trials]
