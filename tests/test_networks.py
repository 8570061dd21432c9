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
from support import ROOT, fails, load, run

from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.extract.extraction import Extraction
from fvcli.extract.options import ExtractOptions
from fvcli.io.read.options import InputOptions
from fvcli.io.shards import Shard
from fvcli.io.write.publish import Output

pytestmark = pytest.mark.deep
IMAGES = ROOT / "sample_data" / "images"
PICTURE = Image.fromarray(data.astronaut()[:200, 100:400])  # 300 wide and 200 high
MEAN, DEVIATION = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]
TOWER = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
PATCHES = {**TOWER, "image_size": 64, "patch_size": 16}
STAGES = {"hidden_sizes": [8, 12, 20], "depths": [1, 2, 1]}
PAIR = {"vision_config": PATCHES, "text_config": {**TOWER, "vocab_size": 50}}


def saved(architecture, settings, folder="model", seed=0):
    import torch
    import transformers

    torch.manual_seed(seed)
    model_class = getattr(transformers, architecture)
    model = model_class(model_class.config_class(**settings)).eval()
    model.save_pretrained(folder)
    preprocessing = {"size": 64, "image_mean": MEAN, "image_std": DEVIATION, "resample": 2}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return model


def extracted(images=None, network="model", to="out.h5", threads=1, shard=None, **options):
    if images is None:
        PICTURE.save(images := "picture.png")
    job = Job(Output(to, kind="descriptors"), Machine(threads=threads), shard)
    extraction = Extraction(
        job.files, [images], ExtractOptions(network, **options), InputOptions(), job.machine, shard
    )
    extraction.write(job.start(), job.machine)
    return load(to)


def origin(**options):
    extracted(**options)
    with h5py.File("out.h5") as file:
        return json.loads(file.attrs["origin"])


def pixels(side=64):
    import torch

    values = (np.asarray(PICTURE.resize((side, side), Image.Resampling.BILINEAR)) / 255 - MEAN) / DEVIATION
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
    ("name", "layer", "leading", "across"),
    [
        ("facebook/dinov2-small", None, 1, 16),
        ("facebook/dinov2-small", 9, 1, 16),
        ("microsoft/resnet-50", None, 0, 7),
        ("microsoft/resnet-50", 3, 0, 14),
    ],
)
def test_a_real_network_gives_what_transformers_does(name, layer, leading, across):
    import torch
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(name)
    square = PICTURE.resize((224, 224), processor.resample)
    inputs = processor(square, do_resize=False, do_center_crop=False, return_tensors="pt")
    with torch.no_grad():
        output = transformers.AutoModel.from_pretrained(name)(**inputs, output_hidden_states=True)
    found = extracted(network=name, layer=layer)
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
    assert_rows(extracted(size=96), model(pixels(96), interpolate_pos_encoding=True).last_hidden_state, 1)
    with pytest.raises(FvError, match="Give 96 or 112"):
        extracted(size=100)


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
    edit_config(auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    edit_config(attn_implementation="own/kernel", _attn_implementation_internal="own/kernel")
    assert len(extracted()["descriptors"]) == 16  # the class built into transformers serves
    edit_config(model_type="own")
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
