import pytest
from helpers import composed

from robustgap.config import AnalysisSettings
from robustgap.config.component import Component
from robustgap.config.recipe import Attack, AugmentationConfig, OptimizerConfig
from robustgap.errors import Refusal
from robustgap.planning import grid, preflight
from robustgap.planning.stored_plan import stored_task


def task(*args):
    return grid.single_task(composed(*args))


def test_the_default_is_the_papers_resnet18_run():
    recipe = task().recipe
    assert (recipe.dataset.name, recipe.dataset.val_size) == ("cifar10", 1024)
    assert recipe.model == Component("robustgap.models.resnet", {"depth": 18, "width": 64})
    assert recipe.method.target == "robustgap.training.at"
    assert recipe.attack == recipe.selection.attack == Attack(8 / 255, 10, 2 / 255)
    assert recipe.optimizer == OptimizerConfig("sgd", 0.9, 5e-4)
    assert (recipe.lr, recipe.epochs, recipe.batch_size) == (0.1, 200, 128)
    assert recipe.aug == AugmentationConfig(4, True)


def test_settings_work_as_people_type_them():
    found = task("batch_size=48", "early_stop=false", "method=TRADES", "eps=4/255", "steps=1")
    assert (found.recipe.batch_size, found.checkpoints) == (48, ("last",))
    assert found.labels["method"] == "trades"
    assert found.recipe.attack == Attack(4 / 255, 1, 4 / 255)
    assert task("batch_size=64", "early_stop=true").checkpoints == ("best",)
    assert task("early_stop=on").checkpoints == ("best",)


def test_the_settings_of_methods_and_measures_are_hashed_and_stored_as_given():
    parsed = task("method=trades", "measures.average_flat.rho='0.5'")
    assert repr(parsed.recipe.method.params) == "{'beta': 6}"
    assert parsed.measuring.measures["average_flat"].params["rho"] == "0.5"


def test_a_large_seed_may_be_written_as_a_float():
    assert task("seed=1e20").recipe.seed == 10**20


def test_a_threshold_must_be_a_number():
    with pytest.raises(Refusal, match="robust_threshold=1/2.*a number"):
        AnalysisSettings(robust_threshold="1/2")


def test_a_stored_run_accepts_no_added_settings():
    stored, config = task(), composed("run=a", "++dataset.path=x", verb="measure")
    with pytest.raises(Refusal, match="run=ID fixes the recipe"):
        stored_task(config, stored.recipe, stored.labels, has_best=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "args, message",
    [
        ("method=trdes", "Did you mean 'trades'"),
        ("eps=8", "eps=8/255"),
        ("eps=1/0", "eps=1/0"),
        ("epochs=0", "epochs=0"),
        ("batch_size=-1", "batch_size=-1"),
        ("lr=nan", "lr=nan.*finite"),
        ("epochs=true", "epochs=True.*an integer"),
        ("epochs=2.5", "epochs=2.5.*an integer"),
        ("epochs=6/2", "epochs=6/2.*an integer"),
        ("seed='3'", "seed=3.*an integer"),
        ("+extra_data.sise=9", "Did you mean 'size'"),
        ("method=trades method.beta='6'", "method.beta=6.*a number"),
        ("lr=fast", "lr=fast.*a number"),
        ("milestones=0.5", "milestones=0.5.*a list"),
        ("milestones=[100,150]", "milestones=.*Each entry.*less than 1"),
        ("dataset.std=[63,62,67]", "dataset.std=.*divide it by 255"),
        ("aug.flip=1", "aug.flip=1.*true or false"),
        ("precision=fp16", "precision=fp16.*'auto', 'fp32' or 'bf16'"),
        ("optimizer.momentum=1", "optimizer.momentum=1.*less than 1"),
        ("~optimizer.weight_decay", "optimizer.weight_decay=None.*a number"),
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
        preflight.check_settings([task(*args.split())])


def test_a_users_file_may_choose_an_option_by_interpolation(tmp_path):
    files = {
        "study/mine": "# @package _global_\ndefaults:\n  - /extras: ${study}",
        "extras/mine": "# @package _global_\nepochs: 7",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.yaml").write_text(text)
    config = composed(f"--config-dir={tmp_path}", "study=mine", verb="study")
    assert config.settings["epochs"] == 7
