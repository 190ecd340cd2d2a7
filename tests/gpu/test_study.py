"""A small but complete study, run through the commands with a GPU."""

import dataclasses
import json
import shutil

import pandas as pd
import pytest
from helpers import composed, planned, run, tiny

from robustgap.config.runtime import Runtime
from robustgap.planning.audit_plan import plan_audit
from robustgap.scheduling import stages
from robustgap.store import profiles, values
from robustgap.store.run import Run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figures")]

STUDY = (
    *("study=tian_small", "dataset=digits", "grid.seed=0", "model.depth=2", "dataset.limit=null"),
    *("dataset.train_size=64", "dataset.val_size=16", "dataset.test_size=32", "batch_size=32"),
    *("epochs=3", "keep_epochs=[3]", "induced.epochs=2", "steps=1", "history_size=16"),
    *(
        "measures=[kim2023,dispersion,recent]",
        "probe.examples=16",
        "probe.few_examples=8",
    ),
)


class Stopped(BaseException):
    pass


def stop(row):
    raise Stopped


def test_a_study_begun_on_the_cpu_ends_on_a_shared_gpu_with_the_cpus_values(tmp_path, gpu_env):
    out, (parent, *others) = tmp_path / "outputs", planned(*STUDY).tasks
    with pytest.raises(Stopped):
        stages.train_task(parent, Runtime(out, device="cpu"), stop)
    said = run(
        "study", *STUDY, "cluster.runs_per_gpu=2", "compile=graph", cwd=tmp_path, env=gpu_env
    )
    assert "3 runs in" in said and "on 2 workers" in said and any(t.parent for t in others)

    stored = Run.at(out, parent.id)
    starts = [
        (s["epoch"], "cpu" in s["device"], s.get("cuda_graph")) for s in stored.record()["starts"]
    ]
    assert starts == [(0, True, None), (1, False, "on")]
    assert (out / "reports/tian_small/index.html").exists()

    def values():
        files = sorted(stored.folder.glob("measures/*/*.json"))
        found = {
            (f.parent.name, name): value["value"]
            for f in files
            for name, value in json.loads(f.read_text())["values"].items()
        }
        for file in files:
            file.unlink()
        return pd.Series(found)

    on_gpu = values()
    stages.measure_task(parent, Runtime(out, device="cpu"))
    assert len(on_gpu) >= 28 + 5 + 6
    pd.testing.assert_series_equal(on_gpu, values(), rtol=0.05, atol=1e-3)


def test_calibrating_a_gpu_verifies_a_graph_that_training_then_uses(tmp_path, gpu_env):
    study = "study=demo", "method=at", "steps=2", "optimizer=sgd", "aug=none", "measures=errors"
    study += "dataset.train_size=64", "dataset.test_size=32", "batch_size=32", "device=cuda"
    fast = gpu_env | {"FAST_CLOCK": "1"}
    said = run("calibrate", *study, "compile=graph", "minutes=60", cwd=tmp_path, env=fast)
    assert "in mode graph" in said and "Set cluster.runs_per_gpu=" in said, said
    price = json.loads(run("study", *study, "dry_run=true", "json=true", cwd=tmp_path))
    assert price["calibrated"] and price["memory_gb"]["tiny_cnn"].keys() == {"host", "device"}

    # Real timings vary, so the test itself makes the graph the fastest mode.
    (profile,) = profiles.load_all(tmp_path / "outputs")
    (timing,) = profile.models.values()
    timing.modes["graph"] = profiles.Mode(0, {"32": 1e-6})
    profiles.save(tmp_path / "outputs", profile)
    run("train", "dataset=digits", *study[1:], "epochs=2", cwd=tmp_path, env=gpu_env)
    (start,) = Run(next(tmp_path.glob("outputs/runs/*"))).record()["starts"]
    assert (start["mode"], start["cuda_graph"]) == ("graph", "on")


def test_an_audit_on_a_gpu_finds_what_it_finds_on_the_cpu(tmp_path, gpu):
    task, runtime, stored = tiny(tmp_path, "epochs=8", "measures=audit")
    stages.train_task(task, runtime)
    config = composed(f"run={task.id}", f"out={tmp_path}", "effort=quick", verb="audit")
    (task,), found = plan_audit(config, runtime, False)[0].tasks, []
    for device in "cpu", "cuda":
        stages.measure_task(task, dataclasses.replace(runtime, device=device))
        found.append(values.load_all(stored.measures("best"), task.measuring))
        shutil.rmtree(stored.measures("best"))
    cpu, cuda = (one["audit_curve"].record["accuracies"] for one in found)
    assert cuda == pytest.approx(cpu, abs=7) and cpu[0] > cpu[-1]  # two of 32 images
