"""The paper's claim, end to end: with a translator that has really been trained, RSA raises Dice on the phantom.

To train in half a minute, the problem is made small. As in the paper, only slices with tumour are used. Every tumour
is on the same side, and every scan is cut to the same 45 mm square there. The selection's thresholds are the paper's.
"""

from statistics import fmean

import pytest

from rsa.baselines.statistics import adapt_statistics
from rsa.contract import Run
from rsa.data.grid import Grid
from rsa.data.labels import tumour
from rsa.data.phantom import patient
from rsa.data.slices import Example, Labelled, label_slices, to_slices
from rsa.evidential import predict
from rsa.finetune import adapt_rsa
from rsa.methods import PARTS, assemble
from rsa.metrics import dice
from rsa.profiles import load_settings

pytestmark = pytest.mark.slow

GRID = Grid(pixel_mm=1.4, resize=0, window=(32, 32), field_mm=(45, 45))
SQUARE = (..., slice(8, 40), slice(8, 40))
SETTINGS = load_settings(
    "smoke",
    source_augment_elastic=1.2,
    segmenter_steps=150,
    denoiser_widths=(16,),
    ddpm_steps=60,
    controlnet_edge_widths=(16, 32, 32),
    controlnet_steps=500,
    select_t_r=0.3,
    finetune_steps=80,
)


def cohort(name, sequence):
    slices, examples = [], []
    for number in range(4):
        scan, label = patient(f"{name}-{number:02}", sequence, sides=["right"])
        whole = to_slices(scan, GRID)
        masks = label_slices(tumour(label), whole[0].image.shape[1:])["labels"]
        for slice_, mask in zip(whole, masks, strict=True):
            if mask[SQUARE].sum() > 15:
                slices.append(slice_._replace(image=slice_.image[SQUARE]))
                examples.append(Example(slice_.image[SQUARE], mask[SQUARE]))
    return Labelled(slices, examples)


def cohorts():
    return cohort("source", "ceT1"), cohort("target", "hrT2").slices, cohort("test", "hrT2").examples


def scores(source, target, test, seed):
    """The Dice on `test` with no adaptation, with the target's batch-norm statistics, and after RSA."""
    run = Run(SETTINGS, seed, GRID.window, lambda stage, *args: stage(*args))
    models = {part: assemble(part, SETTINGS, PARTS[part].train(source, run)) for part in ("segmenter", "translator")}

    def score(adapted):
        gammas, _ = predict(adapted["segmenter"], [example.image for example in test])
        return fmean(dice(p.numpy() > 0.5, example.label.numpy()) for p, example in zip(gammas, test, strict=True))

    return (
        score(models),
        score(adapt_statistics(models, target, run).models),
        score(adapt_rsa(models, target, run).models),
    )


def test_the_papers_rsa_raises_dice_on_unseen_patients():
    source_only, statistics_only, adapted = scores(*cohorts(), seed=0)
    assert adapted > max(source_only, statistics_only) + 15
