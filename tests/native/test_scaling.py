"""Work must divide evenly among many more workers than a test machine has cores."""

import pytest

from tools.scaling import phases


@pytest.mark.heavy
@pytest.mark.parametrize(("workers", "nodes"), [(96, 1), (96, 2), (128, 2), (256, 2), (256, 8)])
def test_each_large_phase_of_step35_is_balanced(workers, nodes):
    large = [phase for phase in phases(workers, nodes) if phase.share > 0.04]
    assert sum(phase.share for phase in large) > 0.95
    assert {phase.name: phase.imbalance for phase in large if phase.imbalance >= 0.15} == {}
