"""What only a GPU can show. `make gpu` runs these."""

import dataclasses

import pytest
import torch
from helpers import tiny

from robustgap import models
from robustgap.models.frozen import FrozenCopy
from robustgap.scheduling import work
from robustgap.store import values
from robustgap.store.tensors import load_tensors
from robustgap.training.step import Step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")

METHODS = ["method=standard", "method=at", "method=trades", "method=mart"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_does_not_wait_for_the_gpu(tmp_path, method, precision):
    recipe = tiny(tmp_path, method, "optimizer=awp")[0].recipe
    x, y = torch.rand(8, 1, 8, 8).cuda(), torch.arange(8).cuda()
    step = Step(models.tiny_resnet().cuda(), recipe, precision, x)
    assert isinstance(step.frozen, FrozenCopy)
    step(x, y, 0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(x, y, 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("method", METHODS)
def test_a_graphed_run_ends_where_an_eager_one_does(tmp_path, method):
    # With eps 0 the two cannot differ by their random starts. The last batch is short.
    args = method, "optimizer=awp", "batch_size=40", "device=cuda", "epochs=2"
    found = {}
    for eps in 0, 0.1:
        for compile in False, True:
            task, runtime, run = tiny(tmp_path / str(compile), *args, f"eps={eps}")
            work.train_task(task, dataclasses.replace(runtime, compile=compile))
            weights = load_tensors(run.weights("last"))[0]
            found[eps, compile] = weights, run.history()[-1]["train_loss"]
        assert run.record()["starts"][0].items() >= {("compile", "on"), ("cuda_graph", "on")}
    torch.testing.assert_close(found[0, True][0], found[0, False][0], rtol=0.05, atol=5e-3)
    assert found[0.1, True][1] == pytest.approx(found[0.1, False][1], rel=0.05)


def test_the_gpu_measures_what_the_cpu_does(tmp_path):
    task, runtime, run = tiny(tmp_path, "measures=[kim2023,dispersion]", "device=cuda")
    work.train_task(task, runtime)
    found = []
    for device in "cuda", "cpu":
        work.measure_task(task, dataclasses.replace(runtime, device=device))
        stored = values.load_all(run.measures("best"), task.measuring)
        found.append({name: value.value for name, value in stored.items()})
        run.measures("best").rename(run.measures(device))
    assert found[0] == pytest.approx(found[1], rel=0.05, abs=1e-3, nan_ok=True)
