import os
import pickle

import numpy as np
import pytest
from data.reading import loaded, pixels
from data.standin import write_standin

from robustgap.config.recipe import Dataset, ExtraData
from robustgap.data.load import missing_data, prepare_data
from robustgap.errors import Refusal

CIFAR, CARMON = Dataset("cifar10"), ExtraData("carmon")
X = np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
Y = np.arange(30) // 3
CONTENT = {"data": X, "extrapolated_targets": Y, "model": "wrn", "epoch": np.int64(200)}


@pytest.fixture
def file(tmp_path):
    write_standin(tmp_path, ["cifar10"], images=10)
    return tmp_path / "ti_500K_pseudo_labeled.pickle"


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_the_pickle_is_converted_once(protocol, file, tmp_path):
    content = pickle.dumps(CONTENT, protocol)
    if protocol < 4:  # as numpy 1 wrote it
        content = content.replace(b"numpy._core", b"numpy.core")
    file.write_bytes(content)
    assert f"Convert {file}" in missing_data(CIFAR, CARMON, tmp_path)[0]
    assert "30 extra images" in prepare_data(CIFAR, CARMON, tmp_path)[1]
    file.unlink()
    assert "Already prepared" in prepare_data(CIFAR, CARMON, tmp_path)[1]
    extra = loaded(tmp_path, "cifar10", extra=CARMON).extra
    assert np.array_equal(pixels(extra), X) and np.array_equal(extra.y, Y)


def test_the_pickle_may_lie_elsewhere_and_in_another_layout(file, tmp_path):
    with pytest.raises(Refusal, match="semisup-adv"):
        prepare_data(CIFAR, CARMON, tmp_path)
    other = tmp_path / "other.pkl"
    content = {"data": np.asfortranarray(X), "extrapolated_targets": Y.astype(">i4")}
    other.write_bytes(pickle.dumps(content))
    prepare_data(CIFAR, ExtraData("carmon", str(other)), tmp_path)
    extra = loaded(tmp_path, "cifar10", extra=CARMON).extra
    assert np.array_equal(pixels(extra), X) and np.array_equal(extra.y, Y)


def test_a_pickle_runs_no_code(file, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file.write_bytes(pickle.dumps({**CONTENT, "model": Call()}))
    with pytest.raises(Refusal, match="mkdir, and only arrays"):
        prepare_data(CIFAR, CARMON, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps(CONTENT)[:5000], "download it again"),
        (b"<html>Too many users have downloaded this file</html>", "download it again"),
        (pickle.dumps({"data": X}), "no entry 'extrapolated_targets'"),
        (pickle.dumps({**CONTENT, "extrapolated_targets": Y.astype(object)}), "than numbers"),
        (pickle.dumps({**CONTENT, "extrapolated_targets": Y + 1}), "11 classes"),
        (pickle.dumps({**CONTENT, "data": X[1:]}), "29 images but 30 labels"),
    ],
    ids=["truncated", "page", "key", "objects", "classes", "lengths"],
)
def test_a_bad_pickle_is_refused_and_left_alone(content, message, file, tmp_path):
    file.write_bytes(content)
    with pytest.raises(Refusal, match=message):
        prepare_data(CIFAR, CARMON, tmp_path)
    assert missing_data(CIFAR, CARMON, tmp_path) and file.read_bytes() == content
