"""A function's annotations check its settings, whether it is built in or a user's."""

import inspect

import pytest
from helpers import composed, planned, refused

from robustgap.config.conf_files import CONF_DIR, mappings, read_yaml
from robustgap.config.parsing import omitted_defaults, parse_component
from robustgap.errors import Refusal
from robustgap.planning import grid, preflight
from robustgap.planning.stored_plan import updated_plan

PLUGIN = """
from __future__ import annotations
from pydantic import PositiveFloat

def loss(model, x, y, attacker, scale: PositiveFloat | None = 1, count: int = 1, free=None):
    return scale, count, free
"""
UNRESOLVED = "def loss(model: 'Absent', x, y, attacker, scale: 'Absent' = 1): return scale"


@pytest.fixture
def method(tmp_path, monkeypatch, request):
    """Check a plug-in method as a command does, and return what the function receives."""
    monkeypatch.syspath_prepend(tmp_path)

    def method(source=PLUGIN, **settings):
        module = f"plugin_{request.node.originalname}"
        (tmp_path / f"{module}.py").write_text(source)
        function = parse_component("method", {"_target_": f"{module}.loss", **settings})
        function.check("method")
        return lambda: function.load()(None, None, None, None)

    return method


def shipped_functions():
    for node in mappings([read_yaml(file) for file in CONF_DIR.glob("*/*.yaml")]):
        if str(node.get("_target_")).startswith("robustgap."):
            yield parse_component("conf", node)


def test_every_value_in_conf_passes_and_an_omitted_default_is_the_functions_own():
    """Commands do not check these values, which spares them the import of torch."""
    functions = list(shipped_functions())
    assert len(functions) > len(list(CONF_DIR.glob("model/*.yaml")))
    ours = ("attacks", "uses_steps", "padding", "flip", "alternate", "rho", "clip", "decay_norms")
    for function in functions:
        accepted = inspect.signature(function.function()).parameters
        for name in set(ours) - accepted.keys():
            function.params.pop(name, None)
        if function.target.endswith("one_cycle"):
            del function.params["warmup"]
        function.load()
        if function.target.startswith("robustgap.models.") and function.is_own_architecture:
            for name, default in omitted_defaults(function.target).items():
                assert name not in accepted or accepted[name].default == default, function.target


@pytest.mark.parametrize("normalize", ["true", "false"])
def test_adding_a_measure_to_a_stored_study_keeps_the_others(normalize):
    stored = planned(
        *("name=a", "dataset=digits", "measures=recent", "probe.error_examples=64"),
        f"measures.worst_case_sharpness.normalize_logits={normalize}",
    )
    config = composed("name=a", "measures=[recent,basic]", verb="study")
    before, after = (plan.tasks[0].measuring for plan in (stored, updated_plan(stored, config)))
    assert len(after.measures) > len(before.measures)
    assert all(after.key(name) == before.key(name) for name in before.measures)


def test_a_users_rules_refuse_and_convert(method):
    assert method(scale="2", free=[1])() == (2.0, 1, [1])
    assert method(scale=None)() == (None, 1, None)
    with pytest.raises(Refusal, match="method.scale=-1 cannot be used.*greater than 0"):
        method(scale=-1)
    with pytest.raises(Refusal, match="no setting 'method.scael'. Did you mean 'scale'"):
        method(scael=1)


def test_a_users_plain_annotation_warns_and_changes_nothing(method, capsys):
    assert method(count=0.5)() == (1, 0.5, None)
    assert "method.count=0.5, but the function declares it int" in capsys.readouterr().err


def test_an_annotation_that_cannot_be_resolved_is_ignored(method):
    assert method(UNRESOLVED, scale="any")() == "any"


def test_a_plug_in_that_only_a_compute_node_can_import_is_let_through(method, capsys):
    method("import only_on_the_nodes", scale=1)
    assert "cannot be checked here (ModuleNotFoundError" in capsys.readouterr().err


@pytest.mark.parametrize(
    "args, message",
    [
        ("model=preact_resnet18 model.final_bn=maybe", "model.final_bn=maybe.*true or false"),
        ("model.activation=tanh", "model.activation=tanh.*'relu', 'silu' or 'gelu'"),
        ("model.width=wide", "model.width=wide.*an integer"),
        ("+model.widht=3", "Did you mean 'width'"),
        ("+method.x=1", "method.x=1 cannot be used"),
        ("+schedule.epochs=5", "no setting 'schedule.epochs'"),
        ("schedule=cosine schedule.warmup=1", "schedule.warmup=1.*less than 1"),
        ("aug=cutout aug.size=16", "aug.size=16.*less than or equal to 1"),
        ("measures.average_ce_pgd.pgd=maybe", "pgd=maybe.*true or false"),
        ("measures.local_lip.ascend=up", "measures.local_lip.ascend=up.*'numerator' or 'ratio'"),
    ],
)
def test_a_wrong_setting_of_a_built_in_function_is_refused(args, message):
    with pytest.raises(Refusal, match=message):
        preflight.check_settings([grid.single_task(composed(*args.split()))])


def test_a_study_with_one_wrong_level_starts_nothing(tmp_path):
    study = "name=a", "dataset=digits", "grid.method=[at,trades]"
    said = refused("study", *study, "grid.method.beta=[1,-1]", cwd=tmp_path)
    assert "method.beta=-1 cannot be used" in said
    assert not (tmp_path / "outputs/runs").exists()


@pytest.mark.parametrize(
    "args, key, inherited",
    [
        ("method=at method._target_=mine.f", "method", set()),
        ("method=nfgsm method._target_=mine.f", "method", {"noise"}),
        ("regularizer=grad_align regularizer._target_=mine.f", "regularizer", {"weight"}),
        ("schedule=one_cycle schedule._target_=mine.f", "schedule", {"warmup"}),
    ],
)
def test_a_plug_in_inherits_only_the_settings_that_release_2_had(args, key, inherited):
    recipe = grid.single_task(composed(*args.split())).recipe
    assert getattr(recipe, key).params.keys() == inherited
