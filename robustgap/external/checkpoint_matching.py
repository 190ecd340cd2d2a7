"""Finding a model's weights among the tensors of a file, by their names and shapes.

An entry is a prefix of the file's keys under which all of the model's weights stand, such as
`state_dict.module`. No prefix is known in advance.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from robustgap.errors import Refusal, first_line, suggest
from robustgap.external.checkpoint_files import StateDict, read_tensors
from robustgap.external.normalization import Normalization, in_tensors
from robustgap.formatting import join_words

TOP = "top"  # the name of the entry that has no prefix
# PyTorch's wrappers can be put around any submodule, so these can stand anywhere in a key.
WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
# Unused tensors that cannot be part of the function: those of a loss or a metric, counts of
# operations, and a block that TRADES' wide ResNet never calls.
UNUSED = re.compile(
    r"(^|[._])(criterion|loss|losses|metrics?|acc|accuracy)([._]|$)"
    r"|(^|\.)(sub_block1\.|total_(ops|params)$)"
)

log = logging.getLogger(__name__)


@dataclass
class Match:
    state: StateDict  # under the model's own names
    entry: str
    passed_over: list[str]
    normalization: Normalization | None  # if the file has one that the model does not use


@dataclass
class _Entry:
    prefix: str
    keys: dict[str, str] = field(default_factory=dict)  # the file's key for each of the model's

    @property
    def name(self) -> str:
        return self.prefix.rstrip(".") or TOP


def match_checkpoint(
    path: Path, net: nn.Module, entry: str | None = None, key: str = "entry"
) -> Match:
    """The weights for `net` in a file. `entry`, the setting `key`, chooses between several sets."""
    wanted = {name: value for name, value in net.state_dict().items() if isinstance(value, Tensor)}
    tensors = _with_dotted_averages(read_tensors(path), wanted)
    parameters = [name for name, _ in net.named_parameters()]
    entries = _find_entries(tensors, wanted)
    for translate in _without_wrappers, _with_plain_weights, _renamed_by_transformers:
        if not any(found.keys.keys() >= set(parameters) for found in entries):
            tensors = translate(tensors, net)
            entries = _find_entries(tensors, wanted)
    complete = [found for found in entries if found.keys.keys() >= set(parameters)]
    fitting = [found for found in complete if not _misshapen(found, tensors, wanted)]
    fitting += _parameter_lists(tensors, {name: wanted[name] for name in parameters})
    candidates = fitting or complete[:1] or entries[:1] or [_Entry("")]
    if entry is not None:  # an entry that does not fit is refused below, by the weight's name
        named = _named(candidates, entry) or _named(entries, entry)[:1]
        if not named:
            hint = suggest(entry, [found.name for found in candidates])
            raise Refusal(f"{path} has no weights for this model under '{entry}'. {hint}")
    chosen = _only(candidates if entry is None else named, tensors, path, key)

    state = {name: tensors[file_key] for name, file_key in chosen.keys.items()}
    with_buffers = _distinct([found for found in fitting if len(found.keys) > len(state)], tensors)
    if len(with_buffers) == 1 and state.keys() >= set(parameters):
        # An average of the weights is often saved without the buffers, which it shares.
        state = {name: tensors[file_key] for name, file_key in with_buffers[0].keys.items()} | state
    tied = {wanted[name].data_ptr() for name in state}
    missing = [
        name
        for name, tensor in wanted.items()
        if not (name in state or name.endswith("num_batches_tracked") or tensor.data_ptr() in tied)
    ]
    own_keys = f"The file's keys are {join_words(tensors, 4)}."
    if name := next(iter(_misshapen(chosen, tensors, wanted)), None):
        raise Refusal(
            f"{path} has {chosen.keys[name]} of shape {tuple(state[name].shape)}, where the model "
            f"has {tuple(wanted[name].shape)}. Check model= and dataset=."
        )
    if missing:
        is_variant = hasattr(net, "layer4") and all(name.startswith("bn.") for name in missing)
        remedy = "For a PreActResNet without the final batch norm, give model.final_bn=false"
        remedy = remedy if is_variant else "Check model=, or give model._target_"
        raise Refusal(f"{path} lacks {join_words(missing, 3)}. {own_keys} {remedy}.")

    taken = {file_key for found in candidates for file_key in found.keys.values()}
    rest = {file_key: tensor for file_key, tensor in tensors.items() if file_key not in taken}
    normalization = _pop_normalization(rest, chosen.prefix, path)
    if extra := _extra_weights(rest, chosen, candidates, net):
        raise Refusal(
            f"{path} has {join_words(extra, 3)}, which the model lacks. {own_keys} Check model=."
        )
    others = [found.name for found in candidates if not found.keys.items() <= chosen.keys.items()]
    passed_over = [*others, *(_group(file_key, chosen.prefix) for file_key in rest)]
    state = {name: tensor.to(wanted[name].dtype) for name, tensor in state.items()}
    return Match(state, chosen.name, list(dict.fromkeys(passed_over)), normalization)


def _find_entries(tensors: StateDict, wanted: StateDict) -> list[_Entry]:
    """Each prefix under which some of the model's names stand, the most complete first."""
    entries: list[_Entry] = []
    for names in _spellings(wanted):
        by_prefix: dict[str, _Entry] = {}
        for key in tensors:
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
                if name := names.get(key[start:]):
                    by_prefix.setdefault(key[:start], _Entry(key[:start])).keys[name] = key
        seen = {frozenset(found.keys.items()) for found in entries}
        entries += [e for e in by_prefix.values() if frozenset(e.keys.items()) not in seen]
    return sorted(entries, key=lambda found: -len(found.keys))


def _spellings(wanted: Iterable[str]) -> list[dict[str, str]]:
    """The model's names as they are, and without the prefixes of the model's own wrappers."""
    spellings = [{name: name for name in wanted}]
    spellings.append({WRAPPERS.sub("", name).removeprefix("model."): name for name in wanted})
    last = spellings[-1]
    while len({n.partition(".")[0] for n in last}) == 1 and all(n.count(".") > 1 for n in last):
        last = {short.partition(".")[2]: name for short, name in last.items()}
        spellings.append(last)
    return [names for names in spellings if len(names) == len(spellings[0])]


def _with_dotted_averages(tensors: StateDict, wanted: StateDict) -> StateDict:
    """A buffer's name has no dots, so the average of `fc.bias` is `ema_fc_bias` or `fcbias`."""
    dotted = {f"ema_{name.replace('.', '_')}": f"ema.{name}" for name in wanted}
    dotted |= {name.replace(".", ""): name for name in wanted}
    for name in wanted:  # the model may have such a name itself
        dotted.pop(name.rpartition(".")[2], None)
    parts = ((*key.rpartition("."), tensor) for key, tensor in tensors.items())
    renamed = {start + dot + dotted.get(end, end): tensor for start, dot, end, tensor in parts}
    return renamed if len(renamed) == len(tensors) else tensors


def _without_wrappers(tensors: StateDict, _net: nn.Module) -> StateDict:
    plain = {WRAPPERS.sub("", key): tensor for key, tensor in tensors.items()}
    return plain if len(plain) == len(tensors) else tensors


def _with_plain_weights(tensors: StateDict, net: nn.Module) -> StateDict:
    """For a file that was saved with pruning or weight norm, when the model has neither."""
    tensors = dict(tensors)
    pairs = {"_orig": "_mask", "_v": "_g", ".original1": ".original0"}
    for suffix, partner in pairs.items():
        if any(name.endswith(suffix) for name in net.state_dict()):
            continue
        for key in [key for key in tensors if key.endswith(suffix)]:
            stem = key.removesuffix(suffix)
            if stem + partner in tensors:
                value, factor = tensors.pop(key), tensors.pop(stem + partner)
                if partner != "_mask":  # the gain has size 1 in the dimensions of the norm
                    factor = factor / value.square().sum_to_size(factor.shape).sqrt()
                tensors[stem.replace("parametrizations.", "")] = value * factor
    return tensors


def _renamed_by_transformers(tensors: StateDict, net: nn.Module) -> StateDict:
    """Hugging Face's library saves some layers under older names, which only it can translate."""
    theirs = (one for one in net.modules() if type(one).__module__.startswith("transformers."))
    if (module := next((one for one in theirs if hasattr(one, "from_pretrained")), None)) is None:
        return tensors
    try:
        loaded, report = type(module).from_pretrained(  # type: ignore[attr-defined]
            None, config=module.config, state_dict=dict(tensors), output_loading_info=True
        )
    except (RuntimeError, ValueError) as error:
        log.warning("transformers cannot load these weights: %s", first_line(error))
        return tensors
    state = {k: t for k, t in loaded.state_dict().items() if k not in report["missing_keys"]}
    unexpected = {key: tensors.get(key, torch.empty(0)) for key in report["unexpected_keys"]}
    return state | unexpected if state else tensors


def _parameter_lists(tensors: StateDict, parameters: StateDict) -> list[_Entry]:
    """Lists with the shapes of the model's parameters. Some packages save an average that way."""
    sizes = Counter(m[1] for key in tensors if (m := re.fullmatch(r"(.*\.|)\d+", key)))
    entries = [
        _Entry(prefix, {name: f"{prefix}{number}" for number, name in enumerate(parameters)})
        for prefix, size in sizes.items()
        if size == len(parameters)
    ]
    complete = (found for found in entries if tensors.keys() >= set(found.keys.values()))
    return [found for found in complete if not _misshapen(found, tensors, parameters)]


def _misshapen(entry: _Entry, tensors: StateDict, wanted: StateDict) -> list[str]:
    return [name for name, key in entry.keys.items() if tensors[key].shape != wanted[name].shape]


def _distinct(entries: list[_Entry], tensors: StateDict) -> list[_Entry]:
    """Without the entries that only repeat the values of an earlier one."""

    def repeats(later: _Entry, earlier: _Entry) -> bool:
        return all(
            name in earlier.keys and torch.equal(tensors[key], tensors[earlier.keys[name]])
            for name, key in later.keys.items()
        )

    return [e for at, e in enumerate(entries) if not any(repeats(e, one) for one in entries[:at])]


def _named(entries: list[_Entry], name: str) -> list[_Entry]:
    """The entry with this name, or else those below it."""
    below = [found for found in entries if found.name.startswith(f"{name}.")]
    return [found for found in entries if found.name == name] or below


def _only(entries: list[_Entry], tensors: StateDict, path: Path, key: str) -> _Entry:
    if len(entries := _distinct(entries, tensors)) > 1:
        choices = " or ".join(f"{key}={found.name}" for found in entries[:8])
        raise Refusal(
            f"{path} holds {len(entries)} different sets of weights for this model, such as the "
            f"trained ones and their moving average. Choose one with {choices}."
        )
    return entries[0]


def _pop_normalization(rest: StateDict, prefix: str, path: Path) -> Normalization | None:
    """The one that stands closest to the chosen entry."""
    pairs = {keys: one for keys, one in in_tensors(rest).items() if not UNUSED.search(keys[0])}
    for key in {key for pair in pairs for key in pair}:
        del rest[key]
    closeness = {pair: _shared_depth(pair[0], prefix) for pair in pairs}
    depth = max(closeness.values(), default=0)
    closest = {pairs[pair]: pair[0] for pair in pairs if closeness[pair] == depth}
    if len(closest) > 1:
        raise Refusal(
            f"{path} has several different normalisations: {join_words(closest.values())}. Save "
            "the weights with only the one that the model was trained with."
        )
    return next(iter(closest), None)


def _extra_weights(
    rest: StateDict, entry: _Entry, entries: list[_Entry], net: nn.Module
) -> list[str]:
    """The entry's tensors that the model has no place for. A deeper network would have some."""
    buffers = {name for name, _ in net.named_buffers()}  # includes those that it does not save
    children = {key.removeprefix(entry.prefix).partition(".")[0] for key in entry.keys.values()}
    # An average can stand inside the entry, with its own settings beside it.
    inner = {_group(other.prefix, entry.prefix) for other in entries} - {entry.prefix}
    inner -= {entry.prefix + child for child in children}
    extra = []
    for key, tensor in rest.items():
        name = key.removeprefix(entry.prefix)
        is_weight = tensor.is_floating_point() and not UNUSED.search(name) and name not in buffers
        # At the top of a file, bare weights can stand beside a loss or the optimizer's state.
        is_beside = not entry.prefix and name.partition(".")[0] not in children
        is_scalar = "." not in name and not tensor.dim()
        is_note = is_beside and (is_scalar or name.startswith(("opt", "sched", "scaler")))
        is_own = key.startswith(entry.prefix) and _group(key, entry.prefix) not in inner
        if is_own and is_weight and not is_note:
            extra.append(key)
    return extra


def _shared_depth(key: str, prefix: str) -> int:
    pairs = zip(key.split("."), prefix.split("."), strict=False)
    return next((depth for depth, (one, other) in enumerate(pairs) if one != other), 0)


def _group(key: str, prefix: str) -> str:
    """The key up to the first part that sets it apart from the chosen entry."""
    return ".".join(key.split(".")[: _shared_depth(key, prefix) + 1])
