import dataclasses
import random

import numpy as np
import pytest
import torch
from helpers import tiny

from robustgap.errors import Refusal
from robustgap.scheduling import stages
from robustgap.store.tensors import load_tensors
from robustgap.training.compile import no_draws_on_the_host


@pytest.mark.slow
def test_a_compiled_run_ends_where_an_eager_one_does(tmp_path, monkeypatch):
    def trained(name, compile):
        # 96 images at 40 a batch: the last is short.
        args = "batch_size=40", "optimizer=awp", "epochs=1", "model.depth=1"
        task, runtime, run = tiny(tmp_path / name, *args)
        stages.train_task(task, dataclasses.replace(runtime, compile=compile))
        return load_tensors(run.weights("last"))[0], run.record()["starts"][0].get("compile")

    eager, _ = trained("eager", False)
    compiled, note = trained("compiled", True)
    assert note == "on"
    torch.testing.assert_close(compiled, eager, rtol=1e-2, atol=1e-3)

    def failing(graph, inputs):
        raise RuntimeError("no compiler")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=failing))
    fallen_back, note = trained("fallback", True)
    assert note.startswith("off: ")
    torch.testing.assert_close(fallen_back, eager, rtol=0, atol=0)


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.rand, random.random])
def test_a_draw_on_the_cpu_is_noticed_before_a_graph_would_freeze_it(draw):
    with no_draws_on_the_host():
        torch.ones(3).sum()
    with pytest.raises(Refusal, match="random numbers"), no_draws_on_the_host():
        draw()
