"""Other people's models and data give the right number, or a reason."""

import copy
import math
import warnings
from collections import UserList, namedtuple
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from measures.measuring import digits, linear, trained
from measures.test_evaluate import everything
from pytest import approx
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils import data as loading
from torchvision import transforms

import robustgap
from robustgap.errors import Refusal

FEW = [
    "average_ce",
    "average_ce_pgd",
    "local_lip",
    "path_norm",
    "w_grad_norm",
    "estimated_sharpness",
]


class Around(nn.Module):
    def __init__(self, net, forward):
        super().__init__()
        self.net, self.function = net, forward

    def forward(self, x):
        return self.function(self.net, x)


def few(model, train, test, **options):
    return robustgap.evaluate(
        model, train, test, 0.1, FEW, **{"steps": 4, "few_examples": 4} | options
    )


unchecked = partial(robustgap.evaluate, steps=1, attack_check=False)


@pytest.fixture(scope="module")
def expected(network, data):
    result = few(network[0], *data)
    assert result.notes == []
    return result


Outputs = namedtuple("Outputs", "aux logits")
ADAPTED = {
    "softmax": lambda net, x: net(x).softmax(1),
    "module": lambda net, x: nn.Softmax(-1)(net(x)),
    "log_softmax": lambda net, x: F.log_softmax(net(x), dim=1),
    "log of softmax": lambda net, x: torch.log(F.softmax(net(x), 1)),
    "sigmoid": lambda net, x: torch.sigmoid(net(x)),
    "tuple": lambda net, x: (x.flatten(1), net(x)),
    "with probabilities": lambda net, x: [net(x).softmax(1), net(x)],
    "dict": lambda net, x: {"loss": None, "out": net(x)},
    "namedtuple": lambda net, x: Outputs(-net(x), net(x)),
    "attribute": lambda net, x: SimpleNamespace(logits=net(x)),
    "1x1 map": lambda net, x: net(x)[..., None, None],
    "squeeze": lambda net, x: net(x).squeeze(),
    "in place": lambda net, x: net(x.mul_(2) / 2),
    "in place, same values": lambda net, x: net(x.mul_(1)),
    "exp of log_softmax": lambda net, x: net(x).log_softmax(1).exp(),
    "with log-probabilities": lambda net, x: (net(x).log_softmax(1), net(x), net(x)),
}


@pytest.mark.parametrize("forward", ADAPTED.values(), ids=ADAPTED)
def test_what_has_one_meaning_gives_the_values_of_the_plain_model(network, data, expected, forward):
    before = data[0][0].clone()
    result = few(Around(network[0], forward), *data)
    assert result == approx(expected, rel=1e-4)
    assert len(result.notes) == (forward is not ADAPTED["squeeze"]) and torch.equal(
        data[0][0], before
    )


@pytest.mark.parametrize(
    "last",
    [lambda z: z, lambda z: z[:, 0], lambda z: z.sigmoid().squeeze(1), lambda z: z.sigmoid()[:, 0]],
)
def test_one_logit_gives_the_binary_cross_entropy(data, last):
    torch.manual_seed(0)
    net, (x, y) = linear(torch.randn(1, 64), torch.tensor([-2.0])), data[0]
    result = few(Around(net, lambda net, x: last(net(x))), (x, y % 2), (data[1][0], data[1][1] % 2))
    loss = F.binary_cross_entropy_with_logits(net(x)[:, 0], (y % 2).float())
    assert result["average_ce"] == approx(loss.item(), rel=1e-5)
    assert result["path_norm"] == approx(sum(p.square().sum().item() for p in net.parameters()))


REFUSED = {
    "training=self.training": lambda net, x: net(F.dropout(x, 0.1)),
    "No gradient reaches": lambda net, x: torch.no_grad()(net)(x),
    "rounding": lambda net, x: net((x * 4).round() / 4),
    "other images in its batch": lambda net, x: net(x - x.mean()),
    "batch's size": lambda net, x: net(x) / len(x),
    "fails on a batch of one": lambda net, x: net(x.view(4, 1, 8, 8)),
    "returns probabilities": lambda net, x: (p := net(x).exp()) / p.sum(1, keepdim=True),
    "cannot be found": lambda net, x: net(x).sigmoid().clamp(1e-7, 1 - 1e-7),
    "need logits": lambda net, x: net(x).softmax(1) + net(x.flip(3)).softmax(1),
    "softmax or sigmoid": lambda net, x: net(x).sigmoid_(),
    "dim=1": lambda net, x: net(x).softmax(0),
    "could each be": lambda net, x: (net(x), -net(x)),
    "torch.int64": lambda net, x: net(x).argmax(1),
    "KeyError": lambda net, x: {}["image"],
    "only 2 logits": lambda net, x: net(x)[:, 0],
}


@pytest.mark.parametrize("cause, forward", REFUSED.items(), ids=REFUSED)
def test_what_is_in_doubt_is_refused_with_its_cause(network, data, cause, forward):
    with pytest.raises(Refusal, match=cause):
        few(Around(network[0], forward), *data)


@pytest.mark.filterwarnings("ignore")
def test_traced_models_keep_their_adaptation_and_their_init(data):
    torch.manual_seed(0)
    (x, y), test = data
    splits = (x, y % 2), (test[0], test[1] % 2)
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 5), nn.Sigmoid(), nn.Linear(5, 1))
    init = {name: 2 * tensor for name, tensor in net.state_dict().items()}
    names = ["average_ce", "w_grad_norm", "euclid_init_norm"]
    measure = partial(robustgap.evaluate, measures=names, init=init, steps=1, few_examples=4)
    plain, squashed = measure(net, *splits), nn.Sequential(*net, nn.Sigmoid())
    for model in torch.jit.script(net), torch.fx.symbolic_trace(squashed):
        assert measure(model, *splits) == approx(plain, rel=1e-5)
    with pytest.raises(Refusal, match="returns probabilities"):
        measure(torch.jit.script(squashed), *splits)


def flags(result):
    return set(result.records["gap"].flags)


def test_signs_of_a_mismatch_are_named_and_flagged(network, data):
    model, (x, y) = network[0], digits()
    train, test = (x[:128], y[:128]), (x[-200:], y[-200:])
    errors = partial(unchecked, eps=0.02, measures=[])
    assert flags(errors(model, train, test)) == set()
    wide = Around(model, lambda net, x: F.pad(net(x), (0, 990), value=-99))
    for flag, arguments in {
        "extra_logits": (wide, train, test),
        "test_in_train": (model, train, (x[100:200], y[100:200])),
        "repeated_examples": (model, [torch.cat([part, part]) for part in train], test),
        "classes_differ": (model, train, (test[0][test[1] < 7], test[1][test[1] < 7])),
        "pixels_differ": (model, train, (test[0] / 2 + 0.1, test[1])),
        "chance": (model, train, (test[0], (test[1] + 1) % 10)),
    }.items():
        result = errors(*arguments)
        assert flag in flags(result) and "warning" in result.notes[0]
    with pytest.raises(Refusal, match="same range"):
        errors(model, train, (test[0] / 255, test[1]))


def test_robust_accuracy_from_one_class_is_flagged(data):
    constant = linear(1e-3 * torch.eye(10, 64), torch.eye(10)[4])
    assert "one_class" in flags(robustgap.evaluate(constant, data[1], data[0], 0.1, [], steps=1))


def test_initial_weights_that_were_never_copied_are_noticed(network, data):
    model = nn.DataParallel(network[0])
    result = robustgap.evaluate(
        model, *data, 0.1, ["euclid_init_norm"], model.state_dict(), steps=1
    )
    assert "deepcopy" in result.reasons["euclid_init_norm"] and "deepcopy" in result.notes[0]


class Stream(loading.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Flipping(loading.TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return transforms.RandomHorizontalFlip()(x), y


def test_a_loader_is_read_as_its_examples_once_each_or_is_refused(network, data, expected):
    (x, y), test = data
    dataset = loading.TensorDataset(x, y)
    for sampler in (
        loading.WeightedRandomSampler(torch.rand(len(x)) + 0.1, 20),
        loading.RandomSampler(dataset, replacement=True),
        loading.DistributedSampler(dataset, 4, 0),
    ):
        loader = loading.DataLoader(dataset, 7, sampler=sampler, drop_last=True)
        assert few(network[0], loader, test) == expected
    batches = loading.BatchSampler(loading.RandomSampler(dataset), 7, drop_last=True)
    for train in (
        loading.DataLoader(dataset, batch_sampler=batches),
        loading.DataLoader(dataset, None, sampler=batches),
        UserList(zip(x, y, strict=True)),  # a dataset need not be a `Dataset`
    ):
        assert few(network[0], train, test) == expected
    assert few(network[0], Stream(iter(dataset)), test) == expected  # it can be read only once
    for train, cause in [
        (loading.DataLoader(Flipping(x, y), 8, shuffle=True), "twice gave different"),
        (loading.DataLoader([(object(), 0)]), "Reading train failed"),
        (Flipping(x, y), "twice gave different"),
        (loading.DataLoader(dataset, 8, sampler=[0, 1, 2, 1]), "several times"),
        (loading.DataLoader(Stream(list(dataset)), 8, num_workers=2), "several times"),
    ]:
        with pytest.raises(Refusal, match=cause), warnings.catch_warnings(action="ignore"):
            few(network[0], train, test)


def small_net():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(108, 10)
    return nn.Sequential(transforms.Normalize([0.3], [0.4]), *layers)


COMPUTED = {
    "weight_norm": parametrizations.weight_norm,
    "older weight_norm": torch.nn.utils.weight_norm,
    "spectral_norm": torch.nn.utils.spectral_norm,
    "pruning": partial(prune.l1_unstructured, name="weight", amount=0.3),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", COMPUTED.values(), ids=COMPUTED)
def test_computed_weights_give_all_27_and_those_of_the_plain_twin(data, change):
    def twin(model):
        plain = small_net().eval()
        model(data[0][0])
        for ours, theirs in zip(plain, model, strict=True):
            for name, tensor in ours.state_dict().items():
                tensor.copy_(getattr(theirs, name).detach())
        return plain

    model = small_net()
    change(model[1]), change(model[5])
    init, plain_init = copy.deepcopy(model.state_dict()), twin(model.eval()).state_dict()
    trained(model.train(), *data[0], steps=10, lr=0.05)
    result, plain = (
        everything(model, *data, init=init),
        everything(twin(model), *data, init=plain_init),
    )
    assert not result.reasons and not plain.reasons
    # Gradients are with respect to the model's own parameters, which differ between the two.
    same = [name for name in plain if not name.startswith(("w_grad", "estimated"))]
    assert [result[name] for name in same] == approx([plain[name] for name in same], rel=1e-3)


class Transformer(nn.Module):
    def __init__(self, channels=1):
        super().__init__()
        self.embed = nn.Parameter(torch.randn(8 * channels, 6) / 3)
        self.position = nn.Parameter(torch.randn(8, 6))
        self.block = nn.TransformerEncoderLayer(6, 2, 5, dropout=0, batch_first=True)
        self.head = nn.Linear(6, 10)
        self.register_buffer("mask", torch.full((8, 8), -math.inf).triu(1))

    def forward(self, x):
        return self.head(
            self.block(x.flatten(1, 2) @ self.embed + self.position, self.mask).mean(1)
        )

    def matrices(self):
        return {n: p for n, p in self.named_parameters() if p.dim() > 1 and n != "position"}


def test_every_weight_matrix_of_a_transformer_counts(data):
    torch.manual_seed(0)
    model = trained(Transformer(), *data[0], steps=20)
    init = copy.deepcopy(model.state_dict())
    init["block.self_attn.in_proj_weight"] += 1
    result, matrices = (
        everything(model, *data, init=init, few_examples=6),
        model.matrices().values(),
    )
    assert len(matrices) == 6 and result["euclid_init_norm"] == approx(math.sqrt(18 * 6) / 6)
    biases = 18 + 6 + 5 + 6 + 10
    assert result["num_params"] == sum(p.numel() for p in matrices) + biases
    for name, order in ("log_prod_of_spec", 2), ("log_prod_of_fro", "fro"):
        logs = [2 * torch.linalg.matrix_norm(p, order).log().item() for p in matrices]
        assert result[name] == approx(sum(logs), rel=1e-5)
    assert list(result.reasons) == ["path_norm"] and "attention" in result.reasons["path_norm"]

    x, y = data[0][0][:3], data[0][1][:3]
    losses = [F.cross_entropy(model(x[i, None]), y[i, None]) for i in range(3)]
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
    norms = [torch.cat([g.flatten() for g in one]).norm().item() for one in gradients]
    assert few(model, (x, y), data[1])["w_grad_norm"] == approx(sum(norms) / 3, rel=1e-4)


def test_average_flat_perturbs_the_attentions_own_weights(data):
    torch.manual_seed(0)
    model, seen = Transformer(), set()
    model.block.self_attn.register_forward_pre_hook(
        lambda module, _: seen.add(module.in_proj_weight.sum().item())
    )
    robustgap.evaluate(model, *data, 0.1, ["average_flat"], steps=1, few_examples=2)
    assert len(seen) == 1 + 10


@pytest.mark.parametrize("layer", [nn.Tanh(), nn.Hardtanh(), nn.LayerNorm(5), nn.GLU()])
def test_a_path_norm_that_is_no_sum_over_paths_is_absent(data, layer):
    torch.manual_seed(0)
    first = nn.Linear(64, 10 if isinstance(layer, nn.GLU) else 5)
    last = [nn.Sigmoid(), nn.Linear(5, 10)][not isinstance(layer, nn.GLU) :]
    model = nn.Sequential(nn.Flatten(), first, layer, *last)
    assert "the model" in unchecked(model, *data, 0.1, ["path_norm"]).reasons["path_norm"]


def path_norm_of(between, data, weight=0.25):
    """64 inputs, 5 hidden units and 10 logits. All weights are `weight`, and there is no bias."""
    first, gate, last = (linear(torch.full(shape, weight)) for shape in ((5, 64), (5, 5), (10, 5)))
    model = nn.Sequential(first, Around(gate, between), last)
    return unchecked(model, *data, 0.1, ["path_norm"]).records["path_norm"]


@pytest.mark.parametrize("relu6", [nn.ReLU6(), F.relu6, lambda h: h.clamp(0, 6)])
def test_relu6_has_a_path_norm(data, relu6):
    below, above = (path_norm_of(lambda _, h: relu6(h), data, weight) for weight in (0.25, 1.0))
    assert (below.value, below.flags) == (approx(64 * 5 * 10 / 4**4), ())
    assert (above.value, above.flags) == (approx(6 * 5 * 10), ("clipped",))


@pytest.mark.parametrize(
    "between, is_gate",
    [
        (lambda gate, h: h * gate(h).sigmoid(), True),
        (lambda gate, h: h.clone().mul_(F.hardsigmoid(gate(h))), True),
        (lambda _, h: h * h.mean(1, keepdim=True).sigmoid(), True),
        (lambda _, h: F.glu(h.repeat(1, 2)), True),
        (lambda _, h: h * h.sigmoid(), False),
        (lambda _, h: h * F.relu6(h + 3) / 6, False),
    ],
)
def test_a_gate_has_no_path_norm_but_swish_has_one(data, between, is_gate):
    value = path_norm_of(between, data)
    assert "gate" in value.reason if is_gate else value.value == approx(12.5, rel=0.02)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(64)])
@pytest.mark.parametrize("container", [list, lambda members: {"all": tuple(members)}])
def test_an_ensemble_in_a_plain_container_is_named_as_the_cause(data, layer, container):
    members = [nn.Sequential(nn.Flatten(), layer, nn.Linear(64, 10)) for _ in range(2)]
    model = Around(None, lambda _, x: sum(member(x) for member in members))
    model.members = container(members)
    with pytest.raises(Refusal, match="plain (list|dict) 'members'.* training mode.*ModuleList"):
        few(model, *data)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"eps": 0.1, "step_size": 0.001}, "less than eps"),
        ({"eps": 0.1, "steps": 3}, "less than eps"),
        ({"norm": "l2"}, "the default for norm=linf"),
    ],
)
def test_an_attack_that_is_weak_by_its_settings_is_noted(network, data, options, words):
    notes = robustgap.evaluate(network[0], *data, measures=[], **options).notes
    assert any(words in note for note in notes)


def test_own_functions_are_measures(network, data, expected):
    def scaled_loss(probe, scale=1):
        return scale * F.cross_entropy(probe.logits(), probe.examples().y, reduction="none")

    result = robustgap.evaluate(
        network[0],
        *data,
        0.1,
        [scaled_loss, lambda probe: 1 / 0],
        settings={"scaled_loss": {"scale": 3}},
    )
    assert result["scaled_loss"] == approx(3 * expected["average_ce"], rel=1e-5)
    assert "ZeroDivisionError" in result.reasons["<lambda>"]
    with pytest.raises(Refusal, match="Two measures"):
        robustgap.evaluate(network[0], *data, 0.1, [scaled_loss, partial(scaled_loss, scale=2)])
