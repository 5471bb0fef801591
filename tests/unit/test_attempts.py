"""The agent's reconciliation, with no server and no supervisor."""

import asyncio
import io
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from pooldeck.agent import network
from pooldeck.agent.attempts import Attempts
from pooldeck.agent.home import AgentHome
from pooldeck.errors import PooldeckError
from pooldeck.protocol.messages import Assignment, Missing, Wanted


def test_an_unforeseen_failure_to_start_is_reported_with_its_cause_and_not_tried_again(tmp_path, monkeypatch):
    monkeypatch.setenv("POOLDECK_HOME", str(tmp_path))
    launcher = Mock()
    launcher.spawn.side_effect = lambda folder: SimpleNamespace(stdin=io.BytesIO())
    launcher.prepare.side_effect = ValueError("embedded null byte")

    async def ask_twice():
        attempts = Attempts(AgentHome("lab", "node-1"), launcher, AsyncMock(), AsyncMock())
        for _ in range(2):
            attempts.reconcile(Wanted([Assignment("a", ["true"])]), Mock())
            while "a" in attempts:
                attempts.changed.clear()
                await attempts.changed.wait()
        return list(attempts.missing())

    assert asyncio.run(ask_twice()) == [Missing("a", "The node could not prepare the task: embedded null byte.")]
    assert launcher.prepare.call_count == 1


@pytest.mark.parametrize("address", ["node 1", "node..lab", f"{'a' * 64}.lab"])
def test_an_address_that_no_other_rank_could_look_up_is_refused(address):
    with pytest.raises(PooldeckError, match="is no address"):
        network.clean_address(address)


@pytest.mark.parametrize("address", ["", "node_1.lab.", "10.0.0.7", "fd00::7"])
def test_names_and_numbers_are_addresses(address):
    assert network.clean_address(f" {address} ") == address
