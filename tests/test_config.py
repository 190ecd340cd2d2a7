import dataclasses
import shutil

import pytest
from helpers import composed, planned

from robustgap.config import grid, reading
from robustgap.config.component import Component
from robustgap.config.identity import canonical, fingerprint
from robustgap.config.recipe import Attack, Augmentation, Optimizer
from robustgap.errors import Refusal
from robustgap.store.plans import load_plan, save_plan


def task(*args):
    return grid.single_task(composed(*args))


def test_the_default_is_the_papers_resnet18_run():
    recipe = task().recipe
    assert (recipe.dataset.name, recipe.dataset.val_size) == ("cifar10", 1024)
    assert recipe.model == Component("robustgap.models.resnet", {"depth": 18, "width": 64})
    assert recipe.method.target == "robustgap.training.at"
    assert recipe.attack == recipe.selection.attack == Attack(8 / 255, 10, 2 / 255)
    assert recipe.optimizer == Optimizer("sgd", 0.9, 5e-4)
    assert (recipe.lr, recipe.epochs, recipe.batch_size) == (0.1, 200, 128)
    assert recipe.aug == Augmentation(4, True)


@pytest.mark.parametrize(
    "args, run_id",
    [
        ("", "a2ca58a8cd54"),
        ("dataset=digits method=trades optimizer=awp extra_data=heldout steps=1", "ea37aa1c16ce"),
    ],
)
def test_ids_never_change(args, run_id):
    assert task(*args.split()).id == run_id


def test_settings_work_as_people_type_them():
    found = task("batch_size=48", "early_stop=false", "method=TRADES", "eps=4/255", "steps=1")
    assert (found.recipe.batch_size, found.checkpoints) == (48, ("last",))
    assert found.labels["method"] == "trades"
    assert found.recipe.attack == Attack(4 / 255, 1, 4 / 255)
    assert task("batch_size=64", "early_stop=true").checkpoints == ("best",)
    assert task("early_stop=on").checkpoints == ("best",)


def test_only_what_decides_the_weights_enters_the_id():
    first = task("method=standard", "lr=0.1", "seed=1")
    same = task(
        *("seed=1", "lr=1e-1", "method=standard", "steps=1", "early_stop=off", "epochs=200.0"),
        *("out=/tmp/a b é", "data_dir=x", "device=cpu", "history_every=7", f"eps={8 / 255}"),
    )
    assert first.id == same.id != task("method=standard", "seed=2").id


def test_the_canonical_form():
    assert canonical({"a": 1.0, "b": None, "c": (0.1 + 0.2,)}) == {"a": 1, "c": [0.3]}
    assert fingerprint({"a": 1, "b": 2}) == fingerprint({"b": 2.0, "a": 1, "later": None})
    ours, moved = Component("robustgap.training.at"), Component("robustgap.elsewhere.at")
    assert fingerprint(ours) == fingerprint(moved) != fingerprint(Component("mine.at"))
    assert fingerprint(ours) != fingerprint(dataclasses.replace(ours, revision=2))


def test_own_data_enters_the_id_by_content(tmp_path):
    first, second = tmp_path / "a.npz", tmp_path / "it's, b.npz"
    first.write_bytes(b"one")
    shutil.copy(first, second)
    ids = [task("dataset=npz", f"dataset.path={path}").id for path in (first, second)]
    first.write_bytes(b"other")
    assert ids[0] == ids[1] != task("dataset=npz", f"dataset.path={first}").id


@pytest.mark.parametrize(
    "args, message",
    [
        ("method=trdes", "Did you mean 'trades'"),
        ("eps=8", "eps=8/255"),
        ("eps=1/0", "eps=1/0"),
        ("epochs=0", "epochs=0"),
        ("batch_size=-1", "batch_size=-1"),
        ("lr=nan", "lr=nan"),
        ("+epoch=3", "Did you mean 'epochs'"),
        ("+optimizer.roh=1", "Did you mean 'rho'"),
        ("method=trades method.beta=-1", "method.beta=-1"),
        ("+method.beta=1", "no setting 'method.beta'"),
        ("~aug", "aug must be a group"),
        ("~probe", "probe must be a group"),
        ("study=mine", "name=NAME"),
        ("dataset=npz", "needs dataset.path"),
        ("dataset.val_size=0", "early_stop=off"),
        ("keep_epochs=[300]", "epoch 300"),
        ("extra_data.path=gen.npz", "extra_data=npz"),
        ("dataset=digits dataset.path=my.npz", "does not read dataset.path"),
        ("aug=none aug.padding=2", "would augment"),
        ("measures.average_flat.draws=0", "draws=0"),
        ("+measures.average_flat.rhoo=1", "Did you mean 'rho'"),
    ],
)
def test_bad_settings_are_refused(args, message):
    with pytest.raises(Refusal, match=message):
        task(*args.split())


def test_a_grid_gives_the_runs_that_train_would(tmp_path):
    plan = planned(
        *("study=demo", "grid.method=[standard,TRADES]", "aug=none", "grid.early_stop=[true,off]"),
        *("grid.batch_size=[32,48]", "grid.seed=[0,1]", "optimizer.weight_decay=0", "epochs=7"),
    )
    assert (len(plan.tasks), len(plan.cells)) == (3 * 2 * 2 * 2, 48)
    assert "seed" not in plan.factors
    for cell in plan.cells[0], plan.cells[-1]:
        seed = next(t.recipe.seed for t in plan.tasks if t.id == cell.run_id)
        levels = [f"{key}={value}" for key, value in cell.levels.items() if value is not None]
        shared = ("dataset=digits", "optimizer.weight_decay=0", "epochs=7")
        alone = task(*shared, f"seed={seed}", *levels)
        assert (alone.id, alone.checkpoints) == (cell.run_id, (cell.checkpoint,))
    assert {c.levels["steps"] for c in plan.cells if c.levels["method"] == "standard"} == {None}
    save_plan(tmp_path, plan)
    assert load_plan(tmp_path, "demo") == plan


def test_a_dataset_in_a_grid_brings_its_own_defaults():
    plan = planned(
        *("study=demo", "grid.dataset=[digits,mnist]", "grid.optimizer=null", "method=at"),
        *("steps=1", "grid.aug=null"),
    )
    found = [(t.recipe.attack.eps, t.labels["model"], t.labels["optimizer"]) for t in plan.tasks]
    assert found == [(0.15, "tiny_cnn", "sgd"), (0.3, "small_cnn", "adam")]
    assert [t.measuring.attack.eps for t in plan.tasks] == [0.15, 0.3]


@pytest.mark.parametrize(
    "arg, message", [("grid.step=[1]", "'steps'"), ("grid.steps=[]", "no levels")]
)
def test_bad_grids_are_refused(arg, message):
    with pytest.raises(Refusal, match=message):
        planned("study=demo", arg)


def test_interpolations_follow_the_grid():
    plan = planned("study=tian_small", "grid.seed=[1,2]", "dataset.split_seed=${seed}")
    assert [t.recipe.dataset.split_seed for t in plan.tasks[:2]] == [1, 2]
    assert (
        reading.runtime(composed("data_dir=${out}/d", "out=/o").settings).data_dir.parts[1] == "o"
    )


@pytest.mark.parametrize(
    "arg, same",
    [
        ("grid.seed=[0,1]", True),
        ("model.width=8", False),
        ("grid.epochs=[2]", False),
        ("probe.eps=2/255", False),
    ],
)
def test_only_a_narrowed_grid_counts_as_the_papers(arg, same):
    narrow = "model=resnet18 method=at optimizer=sgd aug=crop_flip extra_data=none early_stop=on"
    assert planned("study=kim2023", *narrow.split(), "batch_size=32", arg).paper_grid == same


def test_two_levels_that_are_one_run_are_refused():
    with pytest.raises(Refusal, match="optimizer=sgd and optimizer=awp"):
        planned("study=demo", "method=at", "++optimizer.rho=0.1")
