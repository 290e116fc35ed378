import re
import sys
from collections import deque
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from hvdclip import Cursor, ElasticState
from tests.elastic import own_loop
from tests.jobs import HOROVODRUN, LOCAL_HOSTS, elastic_horovodrun, horovodrun, require, run


@pytest.mark.parametrize(("decorator", "workers"), [("ours", 3), ("stock", 2)])
def test_a_users_loop_ends_where_a_dense_one_does(tmp_path, decorator, workers):
    program = [sys.executable, "-m", own_loop.__name__, tmp_path, decorator]
    run(*elastic_horovodrun(workers), *program)
    assert len(list(tmp_path.glob("died*"))) == workers - 1 and (tmp_path / "unreduced").exists()
    model, optimizer = own_loop.build(seed=0)
    scheduler = own_loop.schedule(optimizer)
    for step in range(own_loop.STEPS):
        x, y = own_loop.batch(step)
        logits, targets = 2 * model[0](x) @ model[1](y).T, torch.arange(7)
        optimizer.zero_grad()
        ((F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    end = torch.load(tmp_path / "end.pt")
    torch.testing.assert_close(end["model"], model.state_dict(), rtol=0, atol=1e-9)
    assert end["seen"] == list(range(12)) and end["scale"] == 16
    assert end["cursor"] == {"epoch": 2, "epoch_step": 2, "step": 12}
    assert end["share"] == 9, "the last worker's sampler must have all the samples"


def test_what_torch_state_handles_lives_through_a_failure_a_kill_and_a_join(tmp_path):
    require("horovod")
    (tmp_path / "hosts").write_text("".join(f"{host}:1\n" for host in LOCAL_HOSTS[:3]))
    (script := tmp_path / "discover").write_text(f"#!/bin/sh\ncat {tmp_path}/hosts\n")
    script.chmod(0o755)
    start = [*HOROVODRUN, "-np", 3, "--min-np", 1, "--max-np", 3, "--network-interface", "lo"]
    program = [sys.executable, "-m", "tests.elastic.stock_loop", tmp_path]
    run(*start, "--host-discovery-script", script, *program, timeout=150)
    assert all((tmp_path / fault).exists() for fault in ("failed", "died", "grown"))
    ends = [torch.load(tmp_path / f"end{rank}.pt") for rank in range(3)]
    assert ends[0]["resets"] == [3, 2, 3] and ends[2]["resets"] == []
    for end in ends:
        # The last 108 samples divide among three workers, so the sampler pads nothing.
        assert end["counts"] == [1] * 200
        assert end["steps"] == [18] * 3 and end["first"] == ends[0]["first"] and all(end["agreed"])
        assert end["sizes"] == {3: [*range(5), *range(9, 18)], 2: [5, 6, 7, 8]}


def make_state(**options):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    state = ElasticState(model, torch.optim.AdamW(model.parameters()), **options)
    state.sync()
    return state


def take_step(state):
    state.model(torch.randn(4, 3)).square().sum().backward()
    state.optimizer.step()
    state.cursor.advance()


def test_a_commit_copies_no_weights_and_a_rollback_puts_back_the_rest():
    state = make_state(notes={"a": [1]})
    take_step(state)
    state.commit()
    mean = state.model[1].running_mean.clone()
    for _ in range(2):  # The first rollback must not hand out the snapshot itself.
        state.model(torch.randn(4, 3)).sum().backward()
        state.model[0].weight.data.fill_(7)
        state.cursor.advance()
        state.notes["a"].append(2)
        state.restore()
        assert (state.cursor, state.notes) == (Cursor(0, 1, 1), {"a": [1]})
        assert torch.equal(state.model[1].running_mean, mean)
        assert state.model[0].weight.grad is None and (state.model[0].weight == 7).all()


class Counting(torch.nn.Module):
    calls = 0

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def test_values_of_any_type_and_new_objects_are_rolled_back():
    scale, history = torch.nn.Parameter(torch.ones(())), deque([1], maxlen=2)
    state = make_state(scale=scale, history=history, counting=Counting(), scheduler=None)
    assert state.history is history
    old, state.optimizer = state.optimizer, torch.optim.SGD(state.model.parameters(), lr=1)
    state.scheduler = scheduler = torch.optim.lr_scheduler.ExponentialLR(state.optimizer, 0.5)
    for _ in range(2):
        old.step()  # It is no longer the state's concern.
    take_step(state)
    scheduler.step()
    state.commit()
    scheduler.step()
    scale.data += 1
    state.history.append(2)
    state.counting.calls += 1
    state.restore()
    assert state.scale is scale and scale.item() == 1 and state.counting.calls == 0
    assert list(state.history) == [1] and state.history.maxlen == 2
    assert state.scheduler is scheduler and scheduler.last_epoch == 1
    assert state.optimizer.param_groups[0]["lr"] == 0.5


def test_a_second_step_needs_a_commit_or_real_snapshots():
    state = make_state()
    take_step(state)
    with pytest.raises(RuntimeError, match="copy_weights=True"):
        take_step(state)
    state = make_state(copy_weights=True)
    take_step(state)
    state.commit()
    weights = state.model[0].weight.clone()
    for _ in range(2):
        take_step(state)
        take_step(state)
        state.restore()
        assert torch.equal(state.model[0].weight, weights)
        assert state.optimizer.state[state.model[0].weight]["step"] == 1


def test_weights_with_an_uncommitted_step_are_never_passed_off_as_intact():
    state = make_state()
    take_step(state)
    state.restore()
    with pytest.raises(RuntimeError, match="no worker has intact weights"):
        state.sync()
    loaded = []
    state = make_state(load_checkpoint=loaded.append)
    take_step(state)
    state.restore()
    state.sync()
    assert loaded == [state]


@pytest.mark.parametrize(
    ("operation", "victim", "workers"),
    [("broadcast", 0, 2), ("broadcast", 1, 2), ("allreduce", 1, 3)],
)
def test_a_death_in_the_middle_of_a_message_needs_no_timeout(operation, victim, workers):
    command = [sys.executable, Path(__file__).with_name("cut_short.py"), operation, victim]
    start = [*elastic_horovodrun(workers), "--gloo-timeout-seconds", 3600]
    output = run(*start, *command, timeout=120, code=None)
    assert output.count("a survivor heard: HorovodInternalError") == workers - 1


def test_an_idle_horovod_sleeps():
    output = run(*horovodrun(2), sys.executable, Path(__file__).with_name("idle.py"))
    # Its stock cycle of 1 ms wakes two threads, over 2,000 times a second between them.
    rates = [int(x) for x in re.findall(r"woke (\d+) times", output)]
    assert len(rates) == 2 and max(rates) < 600
