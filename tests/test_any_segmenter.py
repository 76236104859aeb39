"""The paper's method and its baselines ask only for logits: of any network, and for any number of classes."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from rsa.baselines import fsm
from rsa.baselines.eata import Fisher, measure_fisher
from rsa.baselines.sar import top_layers
from rsa.contract import Run
from rsa.controlnet import Translator
from rsa.core.device import generator, place, seeded
from rsa.core.messages import RSAError
from rsa.data.augment import AugmentSettings, Sampler
from rsa.data.classes import Class
from rsa.data.slices import Example, Slice, winners
from rsa.evidential import EvidentialUNet, Logits, fit_segmenter, predict
from rsa.methods import METHODS
from rsa.profiles import load_settings

pytestmark = pytest.mark.slow

BASELINES = ["bn", "tent", "eata", "sar", "tent-balanced", "eata-balanced", "sar-balanced", "cotta", "upl", "fsm"]
RUNS = [
    (name, mode)
    for name in [*BASELINES, "rsa"]
    for mode in ("centralized", "batch")
    if mode == "centralized" or METHODS[name].online
]
WINDOW = (16, 24)


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.GELU())


class Foreign(nn.Module):
    """Its layers are not declared in the order in which they run, and one of them never runs."""

    def __init__(self, classes):
        super().__init__()
        self.last, self.spare, self.coarse = block(8, 8), block(8, 8), block(8, 8, stride=2)
        self.first, self.out = block(1, 8), nn.Conv2d(8, classes, 1)

    def forward(self, images):
        fine = self.first(images)
        return Logits(self.out(self.last(fine + F.interpolate(self.coarse(fine), fine.shape[-2:]))))


def toy_cohort(classes):
    """Each class is a square with a grey level of its own."""
    random, examples = generator("toy"), []
    for _ in range(8):
        label, image = torch.zeros(classes, *WINDOW, dtype=torch.bool), 0.05 * torch.rand(1, *WINDOW, generator=random)
        for index in range(classes):
            top = int(torch.randint(10, (), generator=random))
            label[index, top : top + 6, 8 * index + 1 : 8 * index + 7] = True
            image += label[index] * (0.9 - 0.3 * index)
        examples.append(Example(image, label))
    return examples


def mean_dice(gammas, examples):
    """For each class."""
    masks, truths = winners(torch.stack(gammas).float(), dim=1), torch.stack([example.label for example in examples])
    return 2 * (masks & truths).sum((0, 2, 3)) / (masks.sum((0, 2, 3)) + truths.sum((0, 2, 3)))


@pytest.fixture(scope="module", params=[("foreign", 1), ("foreign", 3), ("ours", 3)], ids=str)
def site(request):
    """The source's models, the settings, and a dimmer target with its truth."""
    kind, classes = request.param
    changes = {f"{name}{mode}_learning_rate": 1e-3 for name in ("tent", "eata", "sar") for mode in ("", "_batch")}
    changes |= {name.replace("_", "_balanced_", 1): rate for name, rate in changes.items()}
    changes |= {"finetune_learning_rate": 0.02, "batch_mode_learning_rate": 1e-4}
    changes |= {"select_t_un": 1}  # the squares have no doubtful border, so Eq. 9 could only flood their background
    settings = load_settings("smoke", stream_batch_size=4, segmenter_steps=80, finetune_steps=120, **changes)
    named = tuple(Class(f"class {value}", (value,)) for value in range(1, classes + 1))
    still = AugmentSettings(rotation=0)  # a warp would blend one grey level into another
    settings = settings.model_copy(update={"classes": named, "finetune_augment": still})
    examples = toy_cohort(classes)
    with seeded(0):
        segmenter = Foreign(classes) if kind == "foreign" else EvidentialUNet((8, 8), classes)
        translator = place(Translator(settings.denoiser, settings.controlnet.edge_widths))
    sampler = Sampler(examples, WINDOW, still)
    training = settings.segmenter.model_copy(update={"optimiser": "adam", "learning_rate": 0.03})
    fit_segmenter(segmenter, lambda random: sampler(4, random), 8, settings.loss, training, 0, "toy")
    fisher = Fisher.of(segmenter)
    fisher.load_state_dict(measure_fisher(segmenter, examples, settings.fisher, 0))
    target = [Slice(0.25 * example.image, "case", position, (1, 1, 1)) for position, example in enumerate(examples)]
    return {"segmenter": segmenter, "fisher": place(fisher), "translator": translator}, settings, target, examples


@pytest.mark.parametrize(("name", "mode"), RUNS)
def test_every_method_adapts_and_then_finds_every_class(site, name, mode, monkeypatch):
    models, settings, target, truth = site
    source, images = models["segmenter"], [slice_.image for slice_ in target]
    before = deepcopy(source.state_dict())

    def perfect_translator(translator, slices, run):
        drawn = torch.stack([truth[slice_.position].image for slice_ in slices])
        return (255 * drawn).byte()[:, None].expand(-1, 2, 3, -1, -1)

    monkeypatch.setattr("rsa.approximation.generations", perfect_translator)
    run = Run(settings, 0, WINDOW, lambda stage, *args: stage(*args), mode)
    adapted = METHODS[name].adapt(models, target, run)
    segmenter = adapted.models["segmenter"]

    assert all(torch.equal(tensor, before[key]) for key, tensor in source.state_dict().items())
    learnt = any(not torch.equal(tensor, before[key]) for key, tensor in segmenter.named_parameters())
    assert learnt == (name != "bn") and (adapted.online is not None) == (mode == "batch")
    scores = mean_dice(adapted.online or predict(segmenter, images)[0], truth)
    assert scores.min() > 0.6
    if len(settings.classes) > 1:
        assert mean_dice(predict(source, images)[0], truth).min() < 0.3, (
            "the source model alone is lost on the dim target"
        )


def test_a_foreign_networks_levels_come_from_the_order_in_which_it_runs():
    model, image = place(Foreign(2)), torch.zeros(1, *WINDOW)
    assert top_layers(model, image) == ["last.1"]
    assert [level.layers for level in fsm.encoder_levels(model, image)] == [["first.1"], ["coarse.1"]]


@pytest.mark.parametrize("name", [name for name in BASELINES if name not in ("bn", "cotta")])
def test_a_baseline_refuses_a_network_without_a_norm(name):
    run = Run(load_settings("smoke"), 0, WINDOW, lambda stage, *args: stage(*args))
    target = [Slice(torch.zeros(1, *WINDOW), "case", 0, (1, 1, 1))]
    with pytest.raises(RSAError, match="batch norm"):
        METHODS[name].adapt({"segmenter": nn.Conv2d(1, 1, 1), "fisher": Fisher(1)}, target, run)
