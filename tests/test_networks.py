"""extract with a network: real ones from the hub, and tiny random ones for the other architectures."""

import json
import os
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from skimage import data
from support import ROOT, distance, fails, load, run

from fvcli.backends import choose_backend
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.extract.extraction import Extraction
from fvcli.extract.options import ExtractOptions
from fvcli.io.read.files import Files
from fvcli.io.read.options import InputOptions
from fvcli.io.shards import Shard
from fvcli.io.stages import Stages
from fvcli.io.write.publish import Output

pytestmark = pytest.mark.deep
IMAGES = ROOT / "sample_data" / "images"
PICTURE = Image.fromarray(data.astronaut()[:200, 100:400])  # 300 wide and 200 high
MEAN, DEVIATION = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]
TOWER = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
PATCHES = {**TOWER, "image_size": 64, "patch_size": 16}
STAGES = {"hidden_sizes": [8, 12, 20], "depths": [1, 2, 1]}
MOBILE = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "initializer_range": 0.2}
PAIR = {"vision_config": PATCHES, "text_config": {**TOWER, "vocab_size": 50}}


def saved(architecture, settings, folder="model", seed=0, processor="ViT", **preprocessing):
    import torch
    import transformers

    torch.manual_seed(seed)
    model_class = getattr(transformers, architecture)
    model = model_class(model_class.config_class(**settings)).eval()
    model.save_pretrained(folder)
    usual = {"size": {"height": 64, "width": 64}, "image_mean": MEAN, "image_std": DEVIATION, "resample": 2}
    preprocessing = {"image_processor_type": f"{processor}ImageProcessor", **(preprocessing or usual)}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return model


def saved_from_timm(architecture, side=64, built=(), **arguments):
    """`built` are arguments that the network has, and that its config.json leaves out."""
    import timm
    from safetensors.torch import save_file

    arguments |= {"img_size": side, "num_classes": 3}
    model = timm.create_model(architecture, **arguments, **dict(built)).eval()
    scaling = {"input_size": (3, side, side), "mean": MEAN, "std": DEVIATION, "interpolation": "bilinear"}
    config = {
        "architecture": architecture,
        "num_classes": 3,
        "model_args": arguments,
        "pretrained_cfg": scaling,
    }
    shutil.rmtree("model", ignore_errors=True)
    os.mkdir("model")
    Path("model/config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), "model/model.safetensors")
    return model


def extracted(images=None, network="model", to="out.h5", threads=1, shard=None, backend="auto", **options):
    if images is None:
        PICTURE.save(images := "picture.png")
    machine = Machine(threads=threads, backend=choose_backend(backend))
    job = Job(Output(to, kind="descriptors"), machine, shard)
    Extraction(job.files, [images], ExtractOptions(network, **options), InputOptions(), machine, shard).write(
        job
    )
    return load(to)


@pytest.fixture
def card(monkeypatch):
    """The card's code, on the CPU. Gives the size and the precision of each batch that a layer gets."""
    import torch

    from fvcli.extract.layers import Layer

    monkeypatch.setenv("FVCLI_TORCH_DEVICE", "cpu")
    calls = []
    call = Layer.__call__

    def watched(layer, inputs):
        calls.append((len(inputs["pixel_values"]), torch.is_autocast_enabled("cpu")))
        return call(layer, inputs)

    monkeypatch.setattr(Layer, "__call__", watched)
    return calls


def origin(**options):
    extracted(**options)
    with h5py.File("out.h5") as file:
        return json.loads(file.attrs["origin"])


def pixels(side=64, width=None):
    import torch

    values = (
        np.asarray(PICTURE.resize((width or side, side), Image.Resampling.BILINEAR)) / 255 - MEAN
    ) / DEVIATION
    return torch.tensor(values.transpose(2, 0, 1)[None], dtype=torch.float32)


def assert_rows(found, state, leading=0):
    """`state` is one image's map, or its tokens, of which the `leading` are no patches."""
    state = state[0].detach()
    expected = (state.flatten(1).T if state.ndim == 3 else state[leading:]).numpy()
    np.testing.assert_allclose(found["descriptors"], expected, atol=1e-4 * np.abs(expected).max())


def edit_config(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "layer", "leading", "across", "fingerprint"),
    [
        ("facebook/dinov2-small", 9, 1, 16, "f153864f0a8347b4"),
        ("microsoft/resnet-50", None, 0, 7, "41a914468c02beff"),
    ],
)
def test_a_real_network_gives_what_transformers_does(name, layer, leading, across, fingerprint):
    """The fingerprints are those in the files of version 0.2."""
    import torch
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(name)
    square = PICTURE.resize((224, 224), processor.resample)
    inputs = processor(square, do_resize=False, do_center_crop=False, return_tensors="pt")
    with torch.no_grad():
        output = transformers.AutoModel.from_pretrained(name)(**inputs, output_hidden_states=True)
    assert origin(network=name, layer=layer)["weights"] == fingerprint
    found = load("out.h5")
    assert_rows(found, output.hidden_states[layer] if layer else output.last_hidden_state, leading)
    cells = np.array([[0.5, 0.5], [1.5, 0.5], [across - 0.5, across - 0.5]])
    np.testing.assert_allclose(found["keypoints"][[0, 1, -1]], cells * (300, 200) / across, rtol=1e-6)


@pytest.mark.parametrize(
    ("architecture", "settings", "part", "leading"),
    [
        ("ViTForImageClassification", PATCHES, "vit", 1),
        ("DeiTModel", PATCHES, "", 2),
        ("Dinov2WithRegistersModel", {**PATCHES, "num_register_tokens": 8}, "", 9),  # 25 tokens: a square
        ("DINOv3ViTModel", {**PATCHES, "num_register_tokens": 4}, "", 5),
        ("CLIPModel", PAIR, "vision_model", 1),
        ("SiglipModel", PAIR, "vision_model", 0),
        ("SwinModel", {"embed_dim": 8, "depths": [1, 2, 1], "num_heads": [1] * 3, "window_size": 4}, "", 0),
        ("ConvNextModel", {**STAGES, "num_stages": 3}, "", 0),
        ("ResNetModel", {**STAGES, "embedding_size": 8}, "", 0),
    ],
)
def test_each_architecture_gives_its_patches_or_its_map(architecture, settings, part, leading):
    output = saved(architecture, settings).get_submodule(part)(pixels(), output_hidden_states=True)
    assert_rows(extracted(), output.last_hidden_state, leading)
    assert_rows(extracted(layer=2), output.hidden_states[2], leading)
    with pytest.raises(FvError, match="it has 3 layers"):
        extracted(layer=4)


def test_layers_count_from_the_first_block_when_no_embedding_is_listed():
    model = saved("SegformerModel", {"hidden_sizes": [8, 8, 10, 16], "depths": [1] * 4})
    assert_rows(extracted(layer=1), model(pixels(), output_hidden_states=True).hidden_states[0])


def test_a_masked_autoencoder_keeps_all_its_patches_in_order():
    model = saved("ViTMAEModel", {**PATCHES, "mask_ratio": 0.0})
    edit_config(mask_ratio=0.75)
    output = model(pixels())
    assert_rows(extracted(), output.last_hidden_state[:, 1:][:, output.ids_restore[0]])


def test_another_size_is_never_a_crop():
    model = saved("ViTModel", PATCHES)
    found = extracted(size="48x96")
    assert_rows(found, model(pixels(48, 96), interpolate_pos_encoding=True).last_hidden_state, 1)
    np.testing.assert_allclose(found["keypoints"][[0, 6]], [[25, 200 / 6], [25, 100]])
    with pytest.raises(FvError, match="Give 96 or 112"):
        extracted(size=100)
    model = saved("ResNetModel", {**STAGES, "embedding_size": 8})
    assert_rows(extracted(size="96x40"), model(pixels(96, 40)).last_hidden_state)


@pytest.mark.parametrize(
    ("architecture", "settings", "processor", "preprocessing", "leading"),
    [
        ("ViTModel", PATCHES, "ViT", {"size": 64, "image_mean": MEAN, "image_std": DEVIATION}, 1),
        (
            "MobileViTModel",
            MOBILE,
            "MobileViT",
            {"crop_size": 64, "image_mean": MEAN, "image_std": DEVIATION},
            0,
        ),
        ("Siglip2VisionModel", {**TOWER, "num_patches": 16}, "Siglip2", {"max_num_patches": 16}, 0),
    ],
)
def test_what_a_config_leaves_out_is_the_processors_choice(
    architecture, settings, processor, preprocessing, leading
):
    import transformers

    model = saved(architecture, settings, processor=processor, **preprocessing)
    own = transformers.AutoImageProcessor.from_pretrained("model")
    inputs = own(PICTURE.resize((64, 64), own.resample), do_resize=False, return_tensors="pt")
    assert_rows(extracted(), model(**inputs).last_hidden_state, leading)


def test_a_timm_network_runs_whole_or_not_at_all():
    tiny = {"embed_dim": 16, "depth": 2, "num_heads": 2}
    model = saved_from_timm("vit_tiny_patch16_224", init_values=0.5, **tiny)
    assert_rows(extracted(), model.forward_features(pixels()), 1)
    assert len(extracted(size="32x48", layer=1)["descriptors"]) == 6
    saved_from_timm("vit_tiny_patch16_224", built={"init_values": 0.5}, **tiny)
    with pytest.raises(FvError, match=r"no place for its weights .*ls1.gamma"):
        extracted()
    # Its rotary positions are not in the checkpoint, and timm before 1.0.23 left them uninitialised.
    model = saved_from_timm("vit_small_patch16_dinov3", **tiny)
    assert_rows(extracted(), model.forward_features(pixels()), 5)


@pytest.mark.parametrize("architecture", ["ViTModel", "ViTForImageClassification", "CLIPModel"])
def test_unused_weights_are_an_error_only_in_the_vision_part(architecture):
    if architecture == "CLIPModel":
        saved(architecture, PAIR)
        edit_config(text_config=PAIR["text_config"] | {"num_hidden_layers": 2})
        fewer = {"vision_config": PATCHES | {"num_hidden_layers": 2}}
    else:
        saved(architecture, PATCHES)
        edit_config(architectures=["OurOwnClassifier"] if architecture == "ViTModel" else [architecture])
        fewer = {"num_hidden_layers": 2}
    assert len(extracted()["descriptors"]) == 16
    edit_config(**fewer)
    with pytest.raises(FvError, match="no place for its weights"):
        extracted()


def test_a_head_of_an_unknown_class_is_left_out():
    model = saved("ViTForImageClassification", PATCHES)
    edit_config(architectures=["OurOwnClassifier"])
    assert_rows(extracted(), model.vit(pixels()).last_hidden_state, 1)
    edit_config(num_hidden_layers=2)
    with pytest.raises(FvError, match="no place for its weights"):
        extracted()


def test_class_and_group_tokens_are_no_grid():
    saved_from_timm("pit_ti_224", base_dims=[4] * 3, depth=[1] * 3, heads=[1, 2, 4])
    with pytest.raises(FvError, match="no grid"):
        extracted()
    assert len(extracted(layer=1)["descriptors"]) == 49
    groups = {"depths": [1] * 3, "num_group_tokens": [4, 2, 0], "num_output_groups": [4, 2, 2]}
    saved("GroupViTVisionModel", PATCHES | groups)
    with pytest.raises(FvError, match="no grid"):
        extracted(layer=1)


def test_the_deep_images_of_a_collection_share_one_scale():
    saved("ViTModel", PATCHES)
    grey = data.camera()[100:164, 200:264]
    for folder, scale in {"8": np.uint8(1), "12": np.uint16(16)}.items():
        os.mkdir(folder)
        for name, values in {"a": grey // 5, "b": grey}.items():  # alone, the dim one would have 10 bits
            Image.fromarray(values * scale).save(f"{folder}/{name}.png")
    expected = extracted("8", size=512, to="8.h5")["descriptors"]  # at this size a block is one image
    assert distance(extracted("12", size=512)["descriptors"], expected) < 0.02
    stored = ExtractOptions.of(Stages.of(Files().open_whole("out.h5")).settings("extractor"))
    assert (stored.size, stored.bits) == (512, 12)
    assert (
        distance(extracted("12", size=512, to="0.h5", shard=Shard(0, 2))["descriptors"], expected[:1024])
        < 0.02
    )
    with pytest.raises(FvError, match="--bits 12"):
        extracted("12", bits=10, to="10.h5")


def test_a_stored_folder_is_found_again_or_asked_for(monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    saved("ViTModel", PATCHES, folder="nets/model")
    extracted(network="nets/model")
    stage = Stages.of(Files().open_whole("out.h5")).settings("extractor")
    assert stage["options"] == {"network": "model", "folder": "~/nets/model", "size": 64}
    assert ExtractOptions.of(stage).network == os.path.abspath("nets/model")
    os.rename("nets", "moved")
    with pytest.raises(FvError, match="--network FOLDER"):
        ExtractOptions.of(stage)


def test_a_stored_fingerprint_must_agree():
    saved("ViTModel", PATCHES)
    weights = origin()["weights"]
    saved("ViTModel", PATCHES, seed=1)
    with pytest.raises(FvError, match=f"made with {weights}"):
        extracted(weights=weights)


def test_a_card_takes_large_batches_in_mixed_precision_from_other_processes(card, monkeypatch):
    import torch

    from fvcli.extract import network

    saved("ViTModel", PATCHES)
    shutil.copytree(IMAGES, "in")
    expected = extracted("in")["descriptors"]
    Path("in/zz.jpg").write_bytes(next(IMAGES.glob("*/*.jpg")).read_bytes()[:-500])
    monkeypatch.setattr(network, "CARD_BATCH_PIXELS", 20 * 64**2)
    machine = Machine(threads=2, backend=choose_backend("cuda"))
    extraction = Extraction(Files(), ["in"], ExtractOptions("model"), InputOptions(on_error="skip"), machine)
    card.clear()
    monkeypatch.setattr("fvcli.extract.images.decode", None)  # so only another process can decode
    found = torch.cat([values for _, values in extraction.batches(machine, lambda batch: batch.rows.values)])
    assert sorted(card) == [(16, True), (20, True)]
    assert [name for name, _ in extraction.skipped] == ["zz.jpg"]
    assert 0 < distance(found.numpy(), expected) < 2e-3


def test_an_overflow_is_run_again_in_float32(card):
    model = saved("ViTModel", PATCHES)
    model.embeddings.patch_embeddings.projection.weight.data *= 1e5
    model.save_pretrained("model")
    expected = extracted()["descriptors"]
    np.testing.assert_array_equal(extracted(backend="cuda")["descriptors"], expected)
    assert card[-2:] == [(1, True), (1, False)]


def test_a_full_card_gets_smaller_batches(card, monkeypatch):
    import torch

    from fvcli.extract.layers import Layer

    def on_a_small_card(layer, inputs, call=Layer.__call__):
        if len(inputs["pixel_values"]) > 10:
            raise torch.cuda.OutOfMemoryError
        return call(layer, inputs)

    saved("ViTModel", PATCHES)
    expected = extracted(IMAGES)["descriptors"]
    monkeypatch.setattr(Layer, "__call__", on_a_small_card)
    assert distance(extracted(IMAGES, backend="cuda")["descriptors"], expected) < 2e-3
    assert card[-4:] == [(9, True)] * 4


def test_the_callers_settings_are_left_alone():
    import torch
    import transformers

    def settings():
        return torch.get_num_threads(), torch.backends.cudnn.allow_tf32, transformers.logging.get_verbosity()

    saved("ViTModel", PATCHES)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    before = settings()
    extracted()
    assert settings() == before
    torch.set_num_threads(threads)


def test_grey_of_any_depth_is_the_same_picture():
    saved("ViTModel", PATCHES)
    grey = data.camera()[100:164, 200:264]
    os.mkdir("in")
    for name, values in {"8": grey, "16": grey * np.uint16(257), "rgb": np.dstack([grey] * 3)}.items():
        Image.fromarray(values).save(f"in/{name}.png")
    first, *others = np.split(extracted("in")["descriptors"], 3)
    np.testing.assert_allclose(others, [first, first], atol=1e-5)


def test_the_origin_follows_the_weights_and_the_layer_alone():
    model = saved("ResNetForImageClassification", {**STAGES, "embedding_size": 8})
    first = origin()
    shutil.copytree("model", "headless")
    model.resnet.save_pretrained("headless")
    assert origin(network="headless", layer=3, size=96) == first
    assert origin(layer=2) != first
    saved("ResNetForImageClassification", {**STAGES, "embedding_size": 8}, seed=1)
    assert origin() != first


def test_threads_and_shards_give_the_same_bytes():
    saved("ViTModel", PATCHES)
    options = {"images": IMAGES, "size": 160}  # several batches, and a short last one
    extracted(**options)
    extracted(**options, to="threads.h5", threads=3)
    for number in range(3):
        extracted(**options, to=f"{number}.h5", shard=Shard(number, 3))
    run("merge 0.h5 1.h5 2.h5 -o merged.h5")
    assert Path("out.h5").read_bytes() == Path("threads.h5").read_bytes() == Path("merged.h5").read_bytes()


def test_a_model_refuses_another_layer_and_the_libraries_say_nothing():
    saved("ViTForImageClassification", PATCHES)
    done = run("extract", IMAGES, "--network model --layer 2 -o two.h5")
    assert done.stderr == "fvcli: 576 descriptors of length 16 from 36 images\n"
    run("fit-gmm two.h5 -k 2 -o gmm.h5")
    run("encode two.h5 -m gmm.h5")
    extracted(IMAGES, layer=1)
    fails("encode out.h5 -m gmm.h5", saying="layer")


def test_a_models_own_code_never_runs():
    saved("ViTModel", PATCHES)
    Path("model/own.py").write_text("open('ran', 'w')")
    edit_config(attn_implementation="own/kernel", _attn_implementation_internal="own/kernel")
    assert len(extracted()["descriptors"]) == 16
    edit_config(auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})  # beside a known model_type
    with pytest.raises(FvError, match="needs its own code"):
        extracted()
    assert not os.path.exists("ran")


def test_weights_are_never_unpickled_freely():
    class Marker:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    saved("ViTModel", PATCHES)
    os.remove("model/model.safetensors")
    Path("model/pytorch_model.bin").write_bytes(pickle.dumps(Marker(), protocol=2))
    with pytest.raises(FvError, match=r"(?i)weights.only"):
        extracted()
    assert not os.path.exists("ran")


def test_an_unfit_model_is_a_clear_error():
    saved("BertModel", {**TOWER, "vocab_size": 50})
    with pytest.raises(FvError, match="does not take images"):
        extracted()
    model = saved("ViTModel", PATCHES)
    model.layernorm.weight.data[0] = np.nan
    model.save_pretrained("model")
    with pytest.raises(FvError, match="NaN"):
        extracted()
    edit_config(num_hidden_layers=4)
    with pytest.raises(FvError, match="would be random"):
        extracted()
    saved("ViTModel", PATCHES)
    os.remove("model/preprocessor_config.json")
    with pytest.raises(FvError, match="how its pixels are scaled"):
        extracted()
