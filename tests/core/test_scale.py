"""Each state of a 3D-parallel job gets its verdict, however many ranks pile up behind the fault."""

import pytest
from cluster_simulation import SCENARIOS, simulate
from simulation import RULES

from rankwatch.diagnose.engine import judge


@pytest.mark.parametrize("size", [64, 256])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario_gets_its_cause_and_culprits(scenario, size):
    verdict = judge(simulate(scenario, size), RULES)
    assert SCENARIOS[scenario].is_met_by(verdict), verdict.summary
