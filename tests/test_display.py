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
    perfect = list(rsa.open_cohort(study / "test", "labels").values())
    assert "| patient | 100.00 | 0.00 |" in shown(rsa.evaluate(perfect, study / "test"))["text/markdown"]


def test_a_mask_of_another_scan_is_not_drawn():
    with pytest.raises(rsa.RSAError, match="different grids"):
        rsa.show(patient("a", "hrT2")[0], rsa.Scan("a", np.ones((4, 4, 4)), np.eye(4)))


def test_each_label_value_has_its_own_colour_and_0_255_is_one_class():
    scan = patient("a", "hrT2")[0]
    voxels = np.zeros(scan.voxels.shape, np.uint8)
    voxels[20:40, 20:40], voxels[100:120, 20:40] = 1, 2
    orange, blue = (0, 140, 255), (255, 170, 70)
    for values, colours in [(voxels, {orange, blue}), (2.0 * (voxels == 2), {blue}), (255 * (voxels > 0), {orange})]:
        (picture,) = pictures(rsa.show(scan, rsa.Scan("a", values, scan.affine), slices=1))
        assert {tuple(pixel) for pixel in picture[np.ptp(picture, axis=-1) > 0].tolist()} == colours
    assert "1 is orange, 2 is blue" in repr(rsa.show(scan, rsa.Scan("a", voxels, scan.affine)))


def test_a_stack_that_is_not_axial_says_how_it_is_shown():
    scan = rsa.Scan("a", np.random.default_rng(0).random((4, 30, 20)), np.diag([5, 1, 1, 1]))
    assert "sagittal slices that run from A to P" in repr(rsa.show(scan)) and pictures(scan)[0].shape == (147, 220, 3)
