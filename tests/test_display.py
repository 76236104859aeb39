"""How inputs and results show in a notebook."""

import base64
import re

import cv2
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter

import rsa
from rsa.data.phantom import patient


def shown(thing):
    return DisplayFormatter().format(thing)[0]


def pictures(thing):
    encoded = re.findall(r'base64,([^"]+)"', shown(thing)["text/html"])
    return [cv2.imdecode(np.frombuffer(base64.b64decode(each), np.uint8), cv2.IMREAD_COLOR) for each in encoded]


def test_a_left_tumour_is_drawn_on_the_right_in_true_proportions():
    scan, label = patient("a", "hrT2", sides=["left"])
    stretched = [
        rsa.Scan("a", each.voxels.repeat(2, axis=1), each.affine @ np.diag([1, 0.5, 1, 1])) for each in (scan, label)
    ]
    for picture in pictures(rsa.show(*stretched)):
        _, columns = (picture == (0, 140, 255)).all(-1).nonzero()
        assert picture.shape[:2] == (132, 220) and columns.min() > 110
    assert len(pictures(scan)) == 3 and all(each.max() == 255 for each in pictures(label))


def test_a_cohort_and_a_check_are_pictures_and_scores_are_a_table(study):
    assert len(pictures(rsa.open_cohort(study / "test"))) == 2 and len(pictures(rsa.check(study))) == 1
    assert "| patient | 100.00 | 0.00 |" in shown(rsa.evaluate(study / "test", study / "test"))["text/markdown"]


def test_a_mask_of_another_scan_is_not_drawn():
    with pytest.raises(rsa.RSAError, match="different grids"):
        rsa.show(patient("a", "hrT2")[0], rsa.Scan("a", np.ones((4, 4, 4)), np.eye(4)))
