"""A saved status with one field that can't be read."""

import json
import shutil
from copy import deepcopy
from functools import reduce
from operator import getitem

import pytest

from setpoint_operator.control.plan import plan_pass
from setpoint_operator.control.rollout.revisions import digest_of_spec, revision_of, stored
from setpoint_operator.local.store import Store
from setpoint_operator.manifest import parse_spec
from setpoint_operator.status import Status
from setpoint_operator.status.rollout import Candidate, Revision, RolloutState
from setpoint_operator.status.salvage import has_lost_its_rollout, salvaged
from testkit.processes import ROOT

RELEASED = ROOT / "tests/fixtures/state-v1-519f385.json"
GOOD, BAD = parse_spec({"model": "org/good"}), parse_spec({"model": "org/bad"})
ROLLED_BACK = RolloutState(
    stable=Revision(id=revision_of(GOOD), spec=stored(GOOD), commit="abc", has_served=True),
    candidate=Candidate(id=revision_of(BAD), stage="RolledBack", since=0, spec_digest=digest_of_spec(BAD)),
)
STORED = json.loads(RELEASED.read_text())["resource"]["status"] | Status(rollout=ROLLED_BACK).model_dump(
    mode="json", include={"rollout"}, exclude_none=True
)


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        yield path
        return
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(each, (*path, key))


def test_whichever_field_is_damaged_the_rest_is_kept_and_what_was_rolled_back_stays_so():
    whole = Status.model_validate(STORED)
    for path in leaves(STORED):
        damaged = deepcopy(STORED)
        reduce(getitem, path[:-1], damaged)[path[-1]] = {"not": ["this"]}
        status, lost = salvaged(Status, damaged)
        changed = {name for name in STORED if status.as_json().get(name) != whole.as_json()[name]}
        assert changed <= {path[0]} and (lost or not changed), path
        if path[:2] != ("tuning", "knobs"):
            assert status.tuning.knobs == whole.tuning.knobs, path
        if not has_lost_its_rollout(lost):
            plan = plan_pass(BAD, status.model_copy(update={"ready_replicas": 1}), 0)
            assert (plan.stable.model, plan.revisions.candidate.stage) == ("org/good", "RolledBack"), path
        else:
            assert path[:3] == ("rollout", "stable", "spec")


@pytest.mark.parametrize(
    "knobs", [{"maxNumSeqs": 7, "chunkSize": "big"}, {"maxNumSeqs": 7, "fromTheFuture": 1}]
)
def test_one_bad_knob_costs_no_other(knobs):
    status, lost = salvaged(Status, STORED | {"tuning": STORED["tuning"] | {"knobs": knobs}})
    assert (status.tuning.knobs.max_num_seqs, lost) == (7, ["status.tuning.knobs"])


def test_up_keeps_what_it_can_read_and_the_file_as_it_was(tmp_path, caplog):
    (tmp_path / "chat").mkdir()
    path = shutil.copy(RELEASED, tmp_path / "chat/state.json")
    whole = Store(tmp_path).load("chat").status
    path.write_text(damaged := path.read_text().replace('"verdict": "', '"verdict": "No'))
    assert Store(tmp_path).load_or_set_aside("chat").status.tuning.trials == whole.tuning.trials
    assert [each.read_text() for each in path.parent.glob("state.damaged-*")] == [damaged]
    assert "status.slo" in caplog.text
