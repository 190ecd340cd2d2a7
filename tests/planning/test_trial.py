"""The trial: what it refuses, what it warns of, and what it leaves alone."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import planned, refused, run, tiny
from training.interrupting import PLUGINS, RECIPES, Killed, stop_after, weights

from robustgap.config import Component
from robustgap.errors import Refusal
from robustgap.planning.trial import trial_process
from robustgap.planning.trial.attempts import _narrow, try_plugins
from robustgap.planning.trial.trial_process import choose_cases
from robustgap.scheduling.stages import train_task
from robustgap.store.run import Run, RunStatus
from robustgap.training.step import Step

OWN = "planning.tried_plugins"


def with_plugin(out, text, *args):
    """A tiny task with the plug-in "GROUP FUNCTION SETTING=VALUE ...", and its runtime."""
    task, runtime, _ = tiny(out, "dataset.train_size=90", *args)
    group, name, *settings = text.split()
    params = eval(f"dict({', '.join(settings)})")
    plugin, recipe = Component(name if "." in name else f"{OWN}.{name}", params), task.recipe
    if group == "measure":
        return replace(task, measuring=replace(task.measuring, measures={name: plugin})), runtime
    if group in ("optimizer", "dataset"):
        plugin = replace(getattr(recipe, group), function=plugin)
    if group == "aug":
        plugin = replace(tiny(out, "aug=cutout")[0].recipe.aug, function=plugin)
    return replace(task, recipe=replace(recipe, **{group: plugin})), runtime


def tried(task, runtime, here=True):
    (case,) = choose_cases([task], {task.id})
    return try_plugins(*case, runtime, here)


@pytest.mark.parametrize(
    "plugin, rule",
    [
        ("method accumulates", "calls backward() on a loss of its own"),
        ("method per_example", "of shape (8,)"),
        ("method on_the_copy", "does not reach the weights"),
        ("method infinite", "not finite"),
        ("method root_of_zero", "makes the weights infinite or NaN"),
        ("method keeps_weights", "shares its memory with the model"),
        ("method late_state", "state['seen']"),
        ("method batch_sized", "(26) must match the size of tensor b (32)"),
        ("method typo", "'cross_entrop' (tried_plugins.py, line"),
        ("method typo beta=1", "There is no setting"),
        ("method needs_gpu", "CUDA"),
        ("regularizer no_create_graph", "create_graph=True"),
        ("aug normalizes", "from -2 to 2, but images must stay in [0, 1]"),
        ("aug rarely_brightens", "to 1.2"),
        ("aug divides", "do not divide it by 255"),
        ("aug to_bytes", "torch.uint8"),
        ("optimizer Lookahead", "Add slow to its state_dict"),
        ("optimizer Lookahead k=30", "Add slow to its state_dict"),
        ("optimizer Forgetful momentum=0.9", "fails after saving and loading"),
        ("optimizer on_copies", "changes no weight"),
        ("schedule of_epochs", "always 0"),
        ("schedule negative_late", "at least 0"),
        ("model linear outputs=5", "5 logits"),
        ("dataset images unseeded=True", "other data each time"),
        ("measure matrix", "of shape (32, 10)"),
        ("measure reserved", "'gap'"),
        ("measure misspelt", "'logit' (tried_plugins.py, line"),
    ],
)
def test_a_broken_rule_is_refused_with_the_name_of_its_plugin(tmp_path, plugin, rule):
    args = ["dataset.test_size=50"] * plugin.startswith("dataset")
    (problem,) = tried(*with_plugin(tmp_path, plugin, *args))[1]
    assert rule in problem and f"{OWN}.{plugin.split()[1]}" in problem


@pytest.mark.parametrize(
    "plugin, note",
    [
        ("method own_attack", "They are discarded"),
        ("method attack_in_loss", "They are discarded"),
        ("method attack_in_training_mode", "changes the batch norm statistics"),
        ("method stays_in_eval", "leaves the model in eval mode"),
        ("method frozen_statistics", "in eval mode"),
        ("method freezes_late", "in eval mode"),
        ("method unclamped", "outside [0, 1]"),
        ("method global_warm_up", "another step after saving and loading"),
        ("method global_anchor", "another step after saving and loading"),
        ("method late_typo", "After a jump to epoch 3"),
        ("method swallows beat=6", "ignores its setting 'beat'"),
        ("aug own_generator", "another step after saving and loading"),
        ("aug reseeds", "torch.manual_seed"),
        ("optimizer Collecting", "its resuming is not checked"),
        ("optimizer FixedRate", "ignores the lr"),
        ("schedule counted", "depends on more than `progress`"),
        ("model linear outputs=1000", "1,000 logits"),
        ("model linear training=False", "in eval mode"),
        ("model linear seed=0", "torch.manual_seed"),
        ("model Listed", "neither trained nor saved"),
        ("model Counting", "in a buffer"),
        ("measure fiftieth", "On 32 images"),
        ("measure unseeded", "another value each time"),
    ],
)
def test_what_may_be_meant_draws_a_warning(tmp_path, plugin, note):
    (said,), problems = tried(*with_plugin(tmp_path, plugin))
    assert note in said and f"{OWN}.{plugin.split()[1]}" in said and not problems


@pytest.mark.parametrize(
    "plugin, args",
    [
        ("method own_attack backward=False", "optimizer=awp"),
        ("method precomputed", ""),
        ("method forwards label_smoothing=0.1", ""),
        ("method hardest_twenty", ""),
        ("method needs_real_width", "model.width=128 batch_size=2"),
        ("method needs_both_sizes", "model.width=128 batch_size=10"),
        ("method clears_in_loss", ""),
        ("regularizer weighted_decay", "optimizer=awp"),
        ("method trains_only_in_loss", ""),
        ("aug dims", ""),
        ("method checkpointed", ""),
        ("method with_teacher", ""),
        ("method learned_temperature", "optimizer=sam"),
        ("method training.own_optimizers.counting", "averaging=ema extra_data=heldout"),
        ("regularizer off_at_first", ""),
        ("optimizer Lookahead saves=True", ""),
        ("optimizer Masked", ""),
        ("optimizer training.own_optimizers.WrappedSam", ""),
        ("optimizer training.own_optimizers.ScheduleFree", ""),
        ("optimizer torch.optim.LBFGS max_iter=3", ""),
        ("optimizer torch.optim.NAdam", "optimizer=awp lr=1e6"),
        ("dataset images", "dataset.test_size=50"),
        ("measure tensor_error", ""),
    ],
)
def test_correct_plugins_pass_in_silence(tmp_path, plugin, args):
    assert tried(*with_plugin(tmp_path, plugin, *args.split())) == ([], [])


@pytest.mark.parametrize(
    "args", [RECIPES["plugins"], (*PLUGINS, "model=mlp", "method=pairing", "measures=entropy")]
)
def test_the_examples_pass_in_silence(tmp_path, args):
    assert tried(*tiny(tmp_path, *args)[:2]) == ([], [])


def test_a_wide_model_is_first_tried_at_an_eighth_of_its_width(tmp_path):
    assert _narrow(tiny(tmp_path, "model.width=128")[0].recipe.model).params["width"] == 16


def test_a_loss_that_is_called_twice_has_more_rules(tmp_path):
    def said(name):
        return tried(*with_plugin(tmp_path, f"method {name}", "optimizer=awp"))

    assert "must call the model inside its loss function" in said("precomputed")[1][0]
    assert "changes its state inside" in said("counts_in_loss")[0][0]
    assert "attacks inside" in said("attacks_twice")[0][0]


@pytest.mark.parametrize("name", ["needs_gpu", "needs_variable", "only_on_the_nodes.loss"])
def test_what_a_login_node_lacks_is_not_the_fault_of_a_plugin(tmp_path, name):
    (note,), problems = tried(*with_plugin(tmp_path, f"method {name}"), here=False)
    assert "not tried on this machine" in note and not problems


def test_a_dataset_that_only_the_nodes_have_does_not_stop_a_submission(tmp_path, monkeypatch):
    def in_this_process(cases, runtime, here):
        return [problem for case in cases for problem in try_plugins(*case, runtime, here)[1]]

    monkeypatch.setattr(trial_process, "_try_elsewhere", in_this_process)
    task, runtime = with_plugin(tmp_path, "dataset on_the_nodes")
    waiting = [task], [RunStatus(task.id, {}, "todo", "train")], runtime
    with pytest.raises(Refusal, match="on_the_nodes did not return"):
        trial_process.run_trial(*waiting, here=True)
    trial_process.run_trial(*waiting, here=False)


def test_a_dataset_may_not_write_to_its_path(tmp_path):
    task, runtime = with_plugin(tmp_path, "dataset images")
    recipe = replace(task.recipe, dataset=replace(task.recipe.dataset, path=str(tmp_path)))
    assert "writes to dataset.path" in tried(replace(task, recipe=recipe), runtime)[1][0]


def test_each_plugin_is_tried_once_and_a_swept_number_at_its_ends():
    grid = "grid.seed=[0,1]", "grid.lr=[0.1,0.2]", "grid.model=[resnet18,tiny_cnn]"
    own = f"++aug._target_={OWN}.scales", "method=trades", f"method._target_={OWN}.swallows"
    tasks = planned("name=a", "dataset=digits", *grid, *own, "grid.method.beta=[2,1,4,3]").tasks
    cases = choose_cases(tasks, {task.id for task in tasks})
    assert sorted(group for case in cases for group in case.plugins) == ["aug", "method", "method"]
    assert {c.plugins["method"].params["beta"] for c in cases if "method" in c.plugins} == {1, 4}
    assert {case.task.labels["model"] for case in cases} == {"tiny_cnn"}
    assert not choose_cases(tasks, untrained=set())


def test_gradients_that_an_attack_leaves_do_not_train(tmp_path):
    def trained(plugin):
        task, runtime = with_plugin(tmp_path, plugin, "epochs=1")
        train_task(task, runtime)
        return (tmp_path / "runs" / task.id / "weights/last.safetensors").read_bytes()

    clean = trained("method own_attack backward=False")
    assert trained("method own_attack") == trained("method attack_in_loss") == clean


def test_a_loss_of_shape_1_trains_as_a_scalar_does(tmp_path):
    def losses(plugin):
        task, runtime = with_plugin(tmp_path, plugin, "epochs=1")
        assert tried(task, runtime) == ([], [])
        train_task(task, runtime)
        return Run.at(tmp_path, task.id).history()[0]["train_loss"]

    assert losses("method one_by_one") == losses("method forwards")


def test_a_learned_tensor_and_its_view_resume_bit_for_bit(tmp_path):
    whole, runtime = with_plugin(tmp_path / "whole", "method learned_temperature")
    train_task(whole, runtime)
    with pytest.raises(Killed):
        train_task(whole, replace(runtime, out=tmp_path), stop_after(1))
    train_task(whole, replace(runtime, out=tmp_path))
    first, second = (Run.at(out, whole.id) for out in (tmp_path, runtime.out))
    assert weights(first) == weights(second)


def test_without_a_trial_a_state_is_refused_at_the_first_step(tmp_path, monkeypatch):
    steps, real = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *args: steps.append(1) or real(*args))
    with pytest.raises(Refusal, match="keeps_weights: state..start"):
        train_task(*with_plugin(tmp_path, "method keeps_weights"))
    assert steps == [1]


@pytest.mark.slow
def test_the_commands_try_a_plugin_first_and_leave_its_globals_alone(tmp_path):
    shutil.copy(Path(__file__).with_name("tried_plugins.py"), tmp_path / "mine.py")
    args = "dataset=digits", "dataset.limit=64", "epochs=1", "steps=1", "device=cpu"
    (tmp_path / "aug").mkdir()
    (tmp_path / "aug/scales.yaml").write_text("_target_: mine.scales\nfactor: 1")
    study = "--config-dir=.", *args, "name=a", "aug=scales"
    said = refused("study", *study, "grid.aug.factor=[0.5,1,2]", "dry_run=true", cwd=tmp_path)
    assert "mine.scales returns pixels from 0 to 2" in said and "trial=false" in said
    assert not (tmp_path / "outputs").exists()

    def trained(out, *more):
        own = "++aug._target_=mine.own_generator"
        said = run("train", *args, own, f"out={out}", *more, cwd=tmp_path)
        return said, next(tmp_path.glob(f"{out}/runs/*/weights/last.*")).read_bytes()

    (said, after_trial), (_, without) = trained("a"), trained("b", "trial=false")
    assert "warning: mine.own_generator" in said and after_trial == without
