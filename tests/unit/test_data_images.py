"""Tasks carry images as references, though nothing trains on them yet."""

import datasets
import pytest

from rlcli import UserError
from rlcli.types import Image
from tests.support.runs import write_jsonl

STORED = {"bytes": b"not decodable", "path": "a.png"}
IMAGE = Image(b"not decodable", "a.png")
TEMPLATE = "{{ messages[0].content }}"


@pytest.fixture
def unrefused(monkeypatch):
    monkeypatch.setattr("rlcli.data.tasks.refuse_media", lambda task: None)


@pytest.fixture
def save(project):
    def save(feature, *values):
        features = datasets.Features({"prompt": datasets.Value("string"), "figure": feature})
        dataset = datasets.Dataset.from_dict({"prompt": ["a"] * len(values), "figure": values}).cast(features)
        dataset.save_to_disk(project.folder / "saved")
        dataset.to_parquet(project.folder / "saved.parquet")

    return save


@pytest.mark.parametrize("feature", [datasets.Image(), datasets.Audio(), datasets.Video()], ids=lambda kind: kind._type)
def test_media_are_refused_unless_a_transform_removes_them(project, load, save, feature):
    save(feature, STORED)
    with pytest.raises(UserError, match="saved row 1 has `figure`, but rlcli trains on text only"):
        load({"path": "saved"})
    project.write("shape.py", "def make(cfg): return lambda row: {}, {'remove_columns': ['figure']}")
    assert load({"path": "saved", "type": "shape.make"})[0].columns == {}


@pytest.mark.parametrize("columns", [{"image": "python:3.11-slim"}, {"file": "a.png"}, {"meta": {"image": "a.png"}}])
def test_ordinary_text_is_no_image(project, load, columns):
    [task] = load({"path": write_jsonl(project.folder / "rows.jsonl", [{"prompt": "a"} | columns])})
    assert (task.columns, task.images) == (columns, ())


@pytest.mark.usefixtures("unrefused")
@pytest.mark.parametrize("path", ["saved", "saved.parquet"])
def test_an_image_feature_is_carried_undecoded(load, save, path):
    save(datasets.Image(), STORED, None)
    assert [task.images for task in load({"path": path})] == [(IMAGE,), ()]
    save(datasets.List(datasets.Image()), [STORED, STORED])
    assert load({"path": path})[0].images == (IMAGE, IMAGE)


@pytest.mark.usefixtures("unrefused")
def test_image_blocks_keep_their_order_and_empty_ones_take_the_columns_images(project, load):
    blocks = [{"type": "image_url", "image_url": {"url": "b.jpg"}}, {"type": "text", "text": "Hi"}, {"type": "image"}]
    row = {"prompt": [{"role": "user", "content": blocks}], "images": ["a.png", "c.webp"]}
    [task] = load({"path": write_jsonl(project.folder / "rows.jsonl", [row])}, chat_template_jinja=TEMPLATE)
    assert task.prompt == row["prompt"]
    assert task.images == (Image(path="b.jpg"), Image(path="a.png"), Image(path="c.webp"))


@pytest.mark.usefixtures("unrefused")
def test_a_transform_may_return_bytes_or_a_pil_image(project, load):
    made = "{'images': [b'raw', Image.new('RGB', (2, 2))]}"
    project.write("shape.py", f"from PIL import Image\ndef default(cfg): return lambda row: {made}")
    raw, drawn = load({"path": "data.jsonl", "type": "shape"})[0].images
    assert raw == Image(b"raw")
    assert drawn.data.startswith(b"\x89PNG")


@pytest.mark.usefixtures("unrefused")
def test_an_images_content_counts_in_the_fingerprint_and_among_repeats(load_sets, save):
    fingerprints = set()
    for content in (b"old", b"new", b"new"):
        save(datasets.Image(), STORED, STORED, STORED | {"bytes": content})
        training, _ = load_sets({"path": "saved"}, dataset_exact_deduplication=True)
        fingerprints.add(training.fingerprint)
        assert len(training) == 2
    assert len(fingerprints) == 2
