"""Nested factors, levels that set several keys, and the settings beyond the paper's recipe."""

import pandas as pd
import pytest
from helpers import planned, tiny

from robustgap.analysis.stats.correlation import psi
from robustgap.config import AnalysisSettings
from robustgap.errors import Refusal
from robustgap.external.table_import import import_results
from robustgap.planning import preflight

STUDY = "name=s", "dataset=digits"


def levels(*args):
    return [tuple(cell.levels.values()) for cell in planned(*STUDY, *args).cells]


def test_a_nested_factor_applies_to_the_runs_that_have_it():
    args = "grid.method=[at,trades]", "grid.method.beta=[1,6]"
    assert levels(*args) == [("at", None), ("trades", 1), ("trades", 6)]
    assert levels(*args[::-1]) == [(None, "at"), (1, "trades"), (6, "trades")]
    alone = [planned(*STUDY, *one).tasks[0].id for one in (["method=at"], ["method=trades"])]
    assert [task.id for task in planned(*STUDY, *args).tasks][::2] == alone
    assert levels("grid.schedule=[step,cosine]", "grid.lr_decay=[0.1,0.5]") == [
        *(("step", 0.1), ("step", 0.5), ("cosine", None))
    ]
    assert len(levels("grid.averaging=[none,ema]", "grid.averaging.decay=[0.9,0.99]")) == 3


def test_a_nested_factor_adds_to_a_ready_study():
    study = "study=demo", "method=at", "aug=none", "early_stop=on"
    plan = planned(*study, "grid.optimizer.weight_decay=[0,5e-4]")
    assert len(plan.tasks) == 2 * len(planned(*study).tasks) == 8
    assert {task.recipe.optimizer.weight_decay for task in plan.tasks} == {0, 5e-4}


def test_a_level_sets_several_keys(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/threats.yaml").write_text(
        "# @package _global_\ngrid:\n  threat:\n"
        "    linf: {norm: linf, eps: 8/255}\n    l2: {norm: l2, eps: 0.5}\n"
    )
    from_file = "--config-dir", str(tmp_path), "study=threats"
    typed = "name=s", "grid.threat={linf:{norm:linf,eps:8/255},l2:{norm:l2,eps:0.5}}"
    for args in from_file, typed:
        plan = planned(*args)
        attacks = [(task.recipe.attack.norm, task.recipe.attack.eps) for task in plan.tasks]
        assert attacks == [("linf", pytest.approx(8 / 255)), ("l2", 0.5)]
        assert [cell.levels["threat"] for cell in plan.cells] == ["linf", "l2"]
    assert [t.recipe.attack.norm for t in planned(*from_file, "grid.threat=[l2]").tasks] == ["l2"]


def test_the_ready_study_crosses_its_factors_over_three_seeds():
    plan = planned("study=recipes")
    assert (len(plan.tasks), len(plan.cells)) == (48, 96)
    assert {task.recipe.dataset.name for task in plan.tasks} == {"cifar10"}


def test_a_setting_enters_the_id_only_when_it_is_on(tmp_path):
    base = "extra_data=heldout"
    off = (
        *("schedule=step", "schedule.warmup=0", "averaging=none", "label_smoothing=0"),
        *("optimizer.nesterov=false", "optimizer.decay_norms=true", "extra_data.share=0.5"),
        *("model.activation=relu", "regularizer=grad_align", "regularizer.weight=0"),
    )
    on = (
        *("schedule=cosine", "schedule=constant", "schedule.warmup=0.1", "averaging=ema"),
        *("label_smoothing=0.1", "optimizer.nesterov=true", "optimizer.decay_norms=false"),
        *("optimizer.clip=1", "extra_data.share=0.7", "model.activation=silu", "aug=cutout"),
        *("regularizer=grad_align", "optimizer=adamw", "method=nfgsm"),
    )
    plain = tiny(tmp_path, base)[0].id
    assert tiny(tmp_path, base, *off)[0].id == plain
    assert len({plain, *(tiny(tmp_path, base, arg)[0].id for arg in on)}) == len(on) + 1


@pytest.mark.parametrize(
    "args, message",
    [
        ("optimizer=adamw +optimizer.nesterov=true", "Adam has no"),
        ("optimizer.nesterov=true optimizer.momentum=0", "needs an optimizer.momentum"),
        ("method=nfgsm grid.norm=[linf,l2]", "only for norm=linf"),
        ("schedule=one_cycle schedule.warmup=0.1", "its own rise"),
        ("schedule=cosine schedule.warmup=1", "schedule.warmup"),
        ("schedule=cosine milestones=[0.3]", "schedule=step only"),
        ("label_smoothing=1.5", "label_smoothing"),
        ("averaging=ema averaging.decay=1", "averaging.decay"),
        ("optimizer.clip=-1", "optimizer.clip"),
        ("extra_data.share=0.7", "no extra data"),
        ("extra_data=heldout extra_data.share=0.001", "both kinds"),
        ("model.activation=tanh", "model.activation"),
        ("model=timm", "model.name"),
        ("model=tiny_vit model.heads=5", "multiple"),
        ("grid.method.beta=[1,6]", "none of its runs has"),
        ("method=trades grid.method.bta=[1,6]", "method.bta"),
        ("grid.t={a:{eps:0.1},b:{eps:0.2}} grid.eps=[0.1]", "Both grid.t and grid.eps"),
        ("grid.t={a:{epz:0.1}}", "cannot set 'epz'"),
        ("schedule=cosine grid.lr_decay=[0.1,0.2]", "none of its runs has"),
        ("grid.test_error={a:{lr:0.1}}", "cannot be called"),
        ("grid.average_ce={a:{lr:0.1}}", "cannot be called"),
        ("grid.t={a:{eps:0.1},b:{eps:0.1}}", "the same run"),
    ],
)
def test_an_impossible_combination_is_refused_while_planning(args, message):
    with pytest.raises(Refusal, match=message):
        preflight.check_settings(planned(*STUDY, *args.split()).tasks)


def test_a_warmup_factor_skips_the_schedule_with_its_own_rise():
    assert levels("grid.schedule=[cosine,one_cycle]", "grid.schedule.warmup=[0,0.1]") == [
        *(("cosine", 0), ("cosine", 0.1), ("one_cycle", None))
    ]


def test_named_levels_are_compared_although_they_set_eps_or_the_method():
    table = pd.DataFrame(
        {"setup": ["a", "b", "b"], "method.beta": [None, 1, 6], "eps": [0.1, 0.5, 0.5]}
    ).assign(seed=0, gap=[1, 2, 3], margin=[1, 2, 0])
    settings = AnalysisSettings(factors=("setup", "method.beta", "eps"))
    row = psi(import_results(table, settings)).set_index("factor").loc["setup"]
    assert (row["n"], row["value"], row["std"]) == (2, 0, 1)
