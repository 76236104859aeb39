import pytest
import torch

from rsa.approximation import generate
from rsa.controlnet import Translator, train_controlnet
from rsa.core.device import generator, seeded
from rsa.data.cohort import open_cohort
from rsa.data.grid import Grid
from rsa.data.slices import Example, to_slices
from rsa.diffusion import ddim, diffusion_loss, draw_noise, fold, make_denoiser, noise_process, train_ddpm, unfold
from rsa.methods import load_models
from rsa.profiles import load_settings, settings_of

TARGETS = [("linear", "noise"), ("cosine", "v"), ("cosine", "image")]


def oracle(schedule, prediction, image):
    """The process, and the exact denoiser for a data set of one image."""
    process = noise_process(
        load_settings("smoke", denoiser_noise_schedule=schedule, denoiser_prediction=prediction).denoiser
    )

    def denoise(x, t):
        level = process.alphas_cumprod[t].view(-1, 1, 1, 1)
        signal, spread, clean = level.sqrt(), (1 - level).sqrt(), (2 * image - 1).expand_as(x)
        noise = (x - signal * clean) / spread
        return {"noise": noise, "v": signal * noise - spread * clean, "image": clean}[prediction]

    return process, denoise


@pytest.mark.parametrize(("schedule", "prediction"), TARGETS)
def test_the_exact_denoiser_has_no_loss_and_ddim_finds_its_image(schedule, prediction):
    image, noise = torch.rand(1, 1, 8, 8, generator=generator(0)), torch.randn(3, 1, 8, 8, generator=generator(1))
    process, denoise = oracle(schedule, prediction, image)
    assert diffusion_loss(denoise, process, image.expand_as(noise), torch.tensor([10, 500, 999]), noise) < 1e-8
    for steps in (2, 50):
        assert torch.allclose(ddim(denoise, process, noise, steps), image, atol=1e-3)


def test_timesteps_are_uniform_in_the_paper_and_noisier_on_the_cpu():
    images = torch.zeros(20000, 1, 1, 1)
    paper, cpu = (
        draw_noise(images, 1000, load_settings(name).controlnet, generator(0))[0] for name in ("paper", "cpu")
    )
    assert (paper.min(), paper.max()) == (0, 999) and paper.float().mean() == pytest.approx(499.5, abs=8)
    assert (cpu == 999).float().mean() == pytest.approx(load_settings("cpu").controlnet.pure_noise, abs=0.02)


@pytest.mark.parametrize("shape", [(32, 48), (21, 37)])
def test_an_untrained_controlnet_is_exactly_the_ddpm(shape):
    network = load_settings("smoke", denoiser_attention_levels="2", denoiser_layers=2).denoiser
    with seeded(0):
        ddpm = make_denoiser(network)
    model = Translator(network, (16, 16), ddpm.state_dict())
    x, t = torch.randn(2, 1, *shape, generator=generator(0)), torch.tensor([3, 900])
    with torch.no_grad():
        steered, plain = model(x, t, model.hint(x.sign())), unfold(ddpm(fold(x, network), t).sample, network, x)
    assert torch.allclose(steered, plain, atol=1e-4)  # two memory layouts round differently


def test_training_leaves_the_locked_network_bit_identical_and_makes_edges_matter():
    settings = load_settings("smoke", ddpm_steps=2, controlnet_steps=4)
    image = torch.rand(1, 32, 32, generator=generator(0))
    data = ([Example(image, image > 0.9)], (32, 32), settings.source_augment)
    ddpm = train_ddpm(*data, settings.denoiser, settings.ddpm, 0)
    trained = train_controlnet(ddpm, *data, settings.source_edges, settings.denoiser, settings.controlnet, 0)
    assert all(torch.equal(trained[f"locked.{name}"], tensor) for name, tensor in ddpm.items())
    assert not torch.equal(trained["copy.conv_in.weight"], ddpm["conv_in.weight"])
    with seeded(0):
        model = Translator(settings.denoiser, settings.controlnet.edge_widths)
    model.load_state_dict(trained)
    x, t = image[None], torch.tensor([900])
    assert not torch.equal(model(x, t, model.hint(x.round())), model(x, t, model.hint(x * 0)))


def test_generations_depend_on_the_slice_and_seed_but_not_on_the_batch(study, bundle, monkeypatch):
    monkeypatch.setenv("RSA_PRECISION", "fp32")
    settings, model = settings_of(bundle), load_models(bundle, ["translator"], settings_of(bundle))["translator"]
    slices = to_slices(open_cohort(study / "target")["target-00"], Grid(**bundle.manifest.grid))

    def drawn(some, seed=0):
        return generate(model, some, settings.target_edges, settings.sampler, seed)["images"].int()

    together, alone = drawn(slices)[13], drawn([slices[13]])[0]
    assert together.shape[:2] == (2, 3) and (together - alone).abs().max() <= 1
    renamed, moved = slices[13]._replace(case="other"), slices[13]._replace(position=0)
    for different in (drawn([slices[13]], seed=1)[0], drawn([renamed])[0], drawn([moved])[0], alone.roll(1, 1)):
        assert (different - alone).abs().max() > 1


def test_each_edge_map_is_encoded_once(study, bundle):
    settings, model = settings_of(bundle), load_models(bundle, ["translator"], settings_of(bundle))["translator"]
    slices, encoded = to_slices(open_cohort(study / "target")["target-00"], Grid(**bundle.manifest.grid))[:5], []
    model.edge_encoder.register_forward_hook(lambda module, inputs, output: encoded.append(len(output)))
    generate(model, slices, settings.target_edges, settings.sampler, 0)
    assert encoded == [5 * settings.target_edges.n]
