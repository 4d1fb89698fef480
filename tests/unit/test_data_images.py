"""Images in a dataset: every way to give them, and a clear error for each way to get them wrong."""

import base64
import json
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from io import BytesIO
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image as Pillow

from rlcli import UserError
from rlcli.config.resolve import data_spec, model_spec
from rlcli.data.renderer import Renderer, load_tokenizer
from rlcli.data.tasks import load_tasks
from rlcli.models.loading import load_model_config, processor_for
from rlcli.system.pictures import encoded, opened, upright_rgb
from rlcli.types import Image
from tests.support.replay import write_pictures
from tests.support.runs import write_jsonl

IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def user(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.fixture
def picture(project):
    write_pictures(project.folder)
    return lambda name: Image((project.folder / name).read_bytes())


@pytest.fixture
def load(project, published_model, picture):
    """The training tasks of these rows, or of a dataset's entry."""

    def load(*rows, source=None, **keys):
        source = source or {"path": write_jsonl(project.folder / "rows.jsonl", rows)}
        config = project.config({"base_model": published_model("qwen3_vl"), "datasets": [source]} | keys)
        model = model_spec(config)
        renderer = Renderer(load_tokenizer(model.tokenizer), {})
        renderer.processor = processor_for(model, load_model_config(model), renderer.tokenizer)
        return load_tasks(data_spec(config), renderer, 512)[0]

    return load


@pytest.fixture
def save(project):
    def save(**columns):
        """Each column is a feature and its values."""
        features = datasets.Features({name: feature for name, (feature, _) in columns.items()})
        dataset = datasets.Dataset.from_dict({name: values for name, (_, values) in columns.items()}, features)
        dataset = dataset.add_column("prompt", ["Look"] * len(dataset))
        dataset.save_to_disk(project.folder / "saved")
        dataset.to_parquet(project.folder / "saved.parquet")

    return save


def test_every_way_to_name_an_image_gives_the_same_task(project, load, picture):
    wide, file = picture("wide.png"), project.folder / "wide.png"
    in_base64 = base64.b64encode(wide.data).decode()
    shutil.copy(file, project.folder / "no-suffix")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=project.folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/wide.png"
        names = ["wide.png", " wide.png", str(file), f"file://{file}", "no-suffix", url, in_base64]
        names += [f"data:image/png;base64,{in_base64}", {"bytes": None, "path": "wide.png"}]
        blocks = [IMAGE | {key: "wide.png"} for key in ("image", "url", "path")] + [IMAGE | {"base64": in_base64}]
        blocks += [{"type": "image_url", "image_url": {"url": url}}, {"type": "image_url", "image_url": url}]
        rows = [{"prompt": "Look", "image": name} for name in names]
        rows += [{"prompt": user(block, text("Look"))} for block in blocks]
        rows += [
            {"prompt": "Look", "images": ["wide.png"], "image": "tall.png"},
            {"prompt": "Look", "images": "['wide.png']"},
            {"prompt": "<image>Look", "images": ["wide.png"]},
            {
                "prompt": user(IMAGE | {"text": None, "image": None}, text("Look") | {"image": None}),
                "image": "wide.png",
            },
        ]
        tasks = list(load(*rows))
        server.shutdown()
    assert [(task.prompt, task.images) for task in tasks] == [(user(IMAGE, text("Look")), (wide,))] * len(rows)


def test_images_take_their_places_in_order(load, picture):
    system = {"role": "system", "content": "Be brief"}
    mixed, marked, plain = load(
        {"prompt": user(IMAGE, text("or"), IMAGE | {"path": "tall.png"}, IMAGE), "images": ["wide.png", "small.png"]},
        {"prompt": "Is <image> like <image>?", "images": ["wide.png", "tall.png"]},
        {"prompt": [system, {"role": "user", "content": "Look"}], "images": ["wide.png", "tall.png"]},
    )
    assert mixed.images == tuple(map(picture, ["wide.png", "tall.png", "small.png"]))
    assert marked.prompt == user(text("Is "), IMAGE, text(" like "), IMAGE, text("?"))
    assert plain.prompt == [system, *user(IMAGE, IMAGE, text("Look"))]


def test_a_path_is_looked_up_beside_its_dataset_first(project, load, picture):
    (project.folder / "inner").mkdir()
    shutil.copy(project.folder / "tall.png", project.folder / "inner/wide.png")
    project.write("inner/rows.csv", "prompt,image\nLook,wide.png\nNothing to see,\n")
    assert [task.images for task in load(source={"path": "inner/rows.csv"})] == [(picture("tall.png"),), ()]


@pytest.mark.parametrize("path", ["saved", "saved.parquet"])
def test_the_image_feature_of_datasets_is_read(load, save, picture, path):
    stored = {"bytes": picture("wide.png").data, "path": "a.png"}
    save(image=(datasets.Image(), [stored, None]))
    assert [task.images for task in load(source={"path": path})] == [(picture("wide.png"),), ()]
    save(images=(datasets.List(datasets.Image()), [[stored, stored]]))
    assert load(source={"path": path})[0].images == (picture("wide.png"),) * 2


def test_a_transform_may_return_bytes_or_an_image_of_pillow(project, load, picture):
    made = f"{{'images': [{picture('wide.png').data!r}, Image.new('RGB', (16, 8), 'red')]}}"
    project.write("shape.py", f"from PIL import Image\ndef default(cfg): return lambda row: {made}")
    raw, drawn = load(source={"path": "data.jsonl", "type": "shape"})[0].images
    assert raw == picture("wide.png")
    assert opened(drawn.data).getcolors() == [(128, (255, 0, 0))]


@pytest.mark.parametrize("model", ["llama", "qwen3_vl"])
@pytest.mark.parametrize(
    "columns",
    [{"image": "python:3.11-slim"}, {"images": ["ghcr.io/a/b:1"]}, {"file": "a.png"}, {"meta": {"image": "a.png"}}],
)
def test_a_docker_tag_or_other_text_is_just_a_column(load, published_model, model, columns):
    [task] = load({"prompt": "a"} | columns, base_model=published_model(model))
    assert (task.columns, task.images) == (columns, ())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "cannot read the image `gone.png`: it is not in"),
        ({"image": "wide.pgn"}, "`image` is 'wide.pgn', which is no image, although other rows have one"),
        ({"image": "page.png"}, "`page.png` is in none of the formats PNG"),
        ({"image": "cut.png"}, "`cut.png` is damaged"),
        ({"image": "huge.png"}, "`huge.png` is too large: the limits are 64,000,000 pixels"),
        ({"image": "line.png"}, "the model's processor refuses its image"),
        ({"images": ["wide.png", 7]}, "7 is no image"),
        ({"prompt": user(IMAGE, IMAGE), "image": "wide.png"}, "2 image block(s) without a picture, but 1 image(s)"),
        ({"prompt": user(IMAGE)}, "1 image block(s) without a picture, but 0 image(s)"),
        ({"prompt": "What is <|image_pad|>?", "image": "wide.png"}, "has `<|image_pad|>` 2 time(s)"),
        ({"prompt": user({"type": "video", "path": "a.mp4"})}, "type `video`, but rlcli trains on text and images"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_image_is_an_error_that_names_its_row(project, load, picture, row, message):
    project.write("page.png", "<html>Not found</html>")
    (project.folder / "cut.png").write_bytes(picture("wide.png").data[:300])
    Pillow.new("RGB", (1000, 1)).save(project.folder / "line.png")
    if row.get("image") == "huge.png":
        Pillow.new("1", (9000, 9000)).save(project.folder / "huge.png")
    with pytest.raises(UserError, match=r"rows\.jsonl:2") as raised:
        load({"prompt": "Fine", "image": "wide.png"}, {"prompt": "Look"} | row)
    assert message in str(raised.value)


def test_images_that_the_model_would_not_see_are_refused(load, save, picture, published_model):
    row = {"prompt": "Look", "image": "wide.png"}
    with pytest.raises(UserError, match=r"rows\.jsonl:1 has an image, but rlcli cannot show images to this model"):
        load(row, base_model=published_model("llama"))
    with pytest.raises(UserError, match="Use a `chat_template` that shows images"):
        load(row, chat_template_jinja="{% for block in messages[0].content %}{{ block.text }}{% endfor %}")
    save(figure=(datasets.Image(), [{"bytes": picture("wide.png").data, "path": None}]))
    with pytest.raises(UserError, match="saved row 1 has a picture in `figure`"):
        load(source={"path": "saved"})


@pytest.mark.parametrize("feature", [datasets.Audio(), datasets.Video()], ids=lambda kind: kind._type)
def test_other_media_are_refused_unless_a_transform_removes_them(project, load, feature):
    features = datasets.Features({"prompt": datasets.Value("string"), "clip": feature})
    rows = datasets.Dataset.from_dict({"prompt": ["a"], "clip": [{"bytes": b"not decodable", "path": "a"}]})
    rows.cast(features).save_to_disk(project.folder / "saved")
    with pytest.raises(UserError, match="saved row 1 has `clip`, but rlcli trains on text and images only"):
        load(source={"path": "saved"})
    project.write("shape.py", "def make(cfg): return lambda row: {}, {'remove_columns': ['clip']}")
    assert load(source={"path": "saved", "type": "shape.make"})[0].columns == {}


@pytest.mark.parametrize(
    ("keys", "tokens"),
    [
        ({}, 8),  # 32 x 16 pixels, and 8 x 8 to a token.
        ({"image_size": 24}, 9),
        ({"image_size": [16, 8], "image_resize_algorithm": "lanczos"}, 2),
        ({"processor_kwargs": {"size": {"shortest_edge": 64, "longest_edge": 128}}}, 2),
        ({"processor_kwargs": {"min_pixels": 64, "max_pixels": 128}}, 2),
    ],
)
def test_a_prompts_length_counts_the_tokens_of_its_images(load, keys, tokens):
    tasks = load({"prompt": "Look", "image": "wide.png"}, **keys)
    prompt = tasks.renderer.render(tasks[0])
    assert tasks.lengths.tolist() == [len(prompt.ids)] == [len(prompt.unexpanded_ids) - 1 + tokens]


def test_a_prompt_that_its_images_make_too_long_is_dropped_and_never_cut(load):
    rows = [{"prompt": "Look", "image": name} for name in ("wide.png", "small.png")]
    assert [task.images[0].path for task in load(*rows, sequence_len=load(*rows).lengths[1].item())] == ["small.png"]


def test_a_misspelt_setting_of_the_processor_is_refused(load):
    with pytest.raises(UserError, match=r"no such setting\. Did you mean `max_pixels`"):
        load({"prompt": "Look", "image": "wide.png"}, processor_kwargs={"max_pixel": 128})


def test_a_template_that_is_kept_with_the_processor_and_reads_only_blocks_shows_plain_text(
    project, load, published_model
):
    base = Path(shutil.copytree(published_model("qwen3_vl"), project.folder / "base"))
    (base / "chat_template.jinja").unlink()
    template = "{% for m in messages %}{% for block in m.content %}{{ block['text'] }}{% endfor %}{% endfor %}"
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    tasks = load({"prompt": [{"role": "user", "content": "Hello"}]}, base_model=str(base))
    assert tasks.renderer.text(tasks[0].prompt) == "Hello"


def test_the_model_sees_a_picture_as_a_viewer_shows_it():
    def seen(picture, **options):
        picture.save(file := BytesIO(), "PNG", **options)
        return upright_rgb(opened(file.getvalue()))

    turned = Pillow.Exif()
    turned[0x0112] = 6
    assert seen(Pillow.new("RGB", (4, 2)), exif=turned).size == (2, 4)
    assert seen(Pillow.new("RGBA", (1, 1), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert seen(Pillow.fromarray(np.full((1, 1), 100 * 257, np.uint16))).getpixel((0, 0)) == (100, 100, 100)


def test_an_image_counts_by_its_content_in_the_fingerprint_and_in_what_is_held_out(project, load):
    shutil.copy(project.folder / "wide.png", project.folder / "copy.png")
    rows = [{"prompt": "Look", "image": name} for name in ("wide.png", "copy.png", "tall.png")]
    tasks = load(*rows)
    assert tasks.identities[0] == tasks.identities[1] != tasks.identities[2]
    (project.folder / "copy.png").write_bytes(encoded(Pillow.new("RGB", (32, 16)), "PNG"))
    assert load(*rows).fingerprint != tasks.fingerprint
