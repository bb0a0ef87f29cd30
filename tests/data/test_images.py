"""The ways in which rows give images, and the files behind them."""

import base64
import io
import json
from importlib.resources import files

import datasets
import numpy as np
import pytest
from PIL import Image, ImageCms

from tests import tiny_vision
from tests.runs import planned
from tests.tasks.rows import pairs, said
from tests.tiny_vision import picture
from trainloop import UsageError
from trainloop.config.flags import config_from_dict
from trainloop.data.images.pixels import decode
from trainloop.data.splits import held_out_lines


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture
def prepared(runs, seeing_model, tmp_path):
    picture(0).save(tmp_path / "a.png")

    def prepare(rows, **settings):
        given = {"train_path": runs.file("rows.jsonl", rows)} if isinstance(rows, list) else {"train_path": rows}
        if isinstance(rows, datasets.Dataset):
            given = {"train_path": None, "train_data": rows}
        return planned(config_from_dict(runs.settings(model_name=seeing_model, test_path=None) | given | settings))

    return prepare


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def chat(question, **columns):
    return {"messages": said("user", question) + said("assistant", "a cat")} | columns


def test_every_form_gives_the_same_example_also_when_held_out(prepared, tmp_path):
    content, asked = saved(picture(0)), {"type": "text", "text": "what"}
    uri = "data:image/png;base64," + base64.b64encode(content).decode()
    rows = [
        chat([{"type": "image", "path": "a.png"}, asked]),
        chat([{"type": "image", "image": f"file://{tmp_path}/a.png"}, asked]),
        chat([{"type": "image_url", "image_url": {"url": uri, "detail": "low"}}, asked]),
        chat([{"type": "image", "base64": uri.partition(",")[2]}, asked]),
        chat([{"type": "image"}, asked], images=["a.png"]),
        chat("what", image=str(tmp_path / "a.png")),
        {"messages": json.dumps(chat([{"type": "image", "url": "a.png"}, asked])["messages"])},
        {"messages": [{"role": "user", "content": "what", "images": ["a.png"]}, *said("assistant", "a cat")]},
        {
            "conversations": [{"from": "human", "value": "<image>\nwhat"}, {"from": "gpt", "value": "a cat"}],
            "image": uri,
        },
        {"prompt": "what", "completion": "a cat", "images": "['.\\\\a.png']"},
        chat("<img>a.png</img>what"),
        {"messages": json.dumps(chat("<img> a.png </img>what")["messages"])},
        {"prompt": "<img>a.png</img>what", "completion": "a cat"},
    ]
    _, data = prepared(rows)
    (expected,) = set(data.train.column("hash"))
    assert not data.train.parts[0].findings.warnings
    assert content[:40] not in (data.train.parts[0].table.data.to_pandas().to_json()).encode()

    hub_like = datasets.Dataset.from_list([chat("what", image={"bytes": content, "path": "x.png"})] * 2)
    hub_like = hub_like.cast_column("image", datasets.Image())
    hub_like.to_parquet(tmp_path / "hub.parquet")
    (tmp_path / "elsewhere").mkdir()
    for source in (rows, hub_like, str(tmp_path / "hub.parquet")):
        for seed in range(2):
            _, data = prepared(source, test_size=0.9, split_by="row", seed=seed)
            (tmp_path / "elsewhere" / "held.jsonl").write_text("".join(held_out_lines(data)))
            _, again = prepared(str(tmp_path / "elsewhere" / "held.jsonl"))
            assert {*data.train.column("hash"), *again.train.column("hash")} == {expected}


def test_a_caption_is_the_answer_to_its_image_and_typed_tokens_stay_text(prepared):
    task, data = prepared([{"text": "a cat", "image": "a.png"}, chat([{"image": "a.png"}, {"text": "<image>"}])])
    caption, typed = data.train.fetch([0, 1])
    assert task.show(caption) == [
        ("<s><|im_start|>user\n[a.png, 4 tokens] <|im_end|>\n<|im_start|>assistant\n", False),
        ("a cat<|im_end|>", True),
    ]
    assert typed.sequences[0].ids.count(task.language_model.processor.token_id) == 4


def test_an_image_is_never_cut(prepared):
    row = {"messages": 2 * chat("<image>")["messages"], "images": ["a.png"] * 2}
    _, data = prepared([row])
    _, second = data.train.fetch([0])[0].sequences[0].images
    task, data = prepared([row], ctx_len=second.stop - 1)
    (cut,) = data.train.fetch([0])[0].sequences
    assert len(cut.images) == 1 and cut.ids.count(task.language_model.processor.token_id) == 4
    _, data = prepared([row], ctx_len=second.stop - 1, long_rows="split")
    assert [len(example.sequences[0].images) for example in data.train.fetch([0, 1])] == [1, 1]
    follow_up = {"messages": chat("<image>")["messages"] + chat("what")["messages"], "images": ["a.png"]}
    assert len(prepared([follow_up], ctx_len=second.start, long_rows="split")[1].train) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("what", image="none.png"), "there is no image file"),
        (chat("what", image="rows.jsonl"), "is damaged, or none of PNG"),
        (chat("what", image="cut.png"), "cut.png is damaged or cut short"),
        (chat("what", image="huge.png"), "more than the limit of 67,108,864 pixels"),
        (chat("what", image="https://example.invalid/a.png"), "is remote, and is not fetched"),
        (chat("what", image="data:image/png;base64,a"), "data URI is damaged"),
        (chat("<image> and <image>", image="a.png"), "places for 2 images, and the row's column has 1"),
        (chat([{"type": "image"}]), "places for 1 images"),
        (chat([{"type": "image", "image": 7}]), "an image is given as 7"),
        ({"messages": said("user", "draw") + said("assistant", [{"image": "a.png"}])}, "no model can write"),
        (chat("<img>none.png</img>what"), "there is no image file"),
        (chat("<img>https://example.invalid/a</img>"), "is remote, and is not fetched"),
        (chat("<img>a.png</img>", image="a.png"), "Keep them in one place"),
        (chat("<image>what"), "a place for an image, <image>,"),
        (chat("is <image> a cat", images=[]), "a place for an image"),
        ({"prompt": "what\n<|image_1|>", "completion": "a cat"}, "a place for an image"),
        ({"text": "<img>a.png</img> a cat"}, "no model can write"),
        ({"text": "an <image> here"}, "spells the model's image token"),
    ],
)
def test_a_bad_image_is_a_bad_row(prepared, tmp_path, row, message):
    (tmp_path / "cut.png").write_bytes(saved(picture(0, (300, 300)))[:200])
    Image.new("1", (8193, 8192)).save(tmp_path / "huge.png")
    with pytest.raises(UsageError, match=f"rows.jsonl:2: .*{message}"):
        prepared([chat("what", image="a.png"), row])


def test_talk_about_tags_stays_text_and_so_do_tags_for_a_text_model(prepared, model_folder):
    talk = ["is <img>PATH</img> right", "see `<img>a.png</img>`", "what does <image> mean", "```\n<image>\n```"]
    rows = [*map(chat, talk), chat("<image> tags in SVG", images=[]), chat("<image>\n<url>a</url>\n</image>")]
    _, data = prepared(rows)
    assert len(data.train) == len(rows) and not data.has_images
    _, data = prepared([chat("<img>a.png</img>"), chat("<image>what")], model_name=model_folder())
    assert len(data.train) == 2 and "1 rows name image files" in data.train.parts[0].findings.warnings[0]


def test_paths_start_from_the_image_folder_also_when_held_out(prepared, tmp_path):
    rows = [chat("what", image="a.png"), chat("<img>a.png</img>who")]
    for seed in (1, 2):  # the second folder must not get the first one's cached tokens
        folder = tmp_path / f"pics{seed}"
        folder.mkdir()
        picture(seed).save(folder / "a.png")
        task, data = prepared(rows, image_folder=folder, test_size=0.5)
        task.grader(data.tests)
        assert data.train.shortest().sequences[0].images[0].file == str(folder / "a.png")
        assert str(folder / "a.png") in next(held_out_lines(data))
    with pytest.raises(UsageError, match=r"--image-folder .* is no folder"):
        prepared(rows, image_folder=tmp_path / "none")


def test_a_skipped_row_comes_back_with_its_image(prepared, tmp_path):
    rows = [chat("what", image="a.png"), chat("what", image="b.png")]
    assert len(prepared(rows, skip_bad_rows=True)[1].train) == 1
    picture(1).save(tmp_path / "b.png")
    assert len(prepared(rows, skip_bad_rows=True)[1].train) == 2


def test_whatever_cannot_see_refuses_images(prepared, model_folder, command, tmp_path):
    for row in (chat("what", image="a.png"), chat([{"image": "a.png"}]), {"text": "a cat", "image": "a.png"}):
        with pytest.raises(UsageError, match="cannot be shown"):
            prepared([row], model_name=model_folder())
    with pytest.raises(UsageError, match="cannot be shown"):
        prepared([pairs(1, chat=False)[0] | {"image": "a.png"}], task="dpo")
    assert "reads only text" in command("generate", model_folder(), "--image", tmp_path / "a.png", status=2)
    with pytest.raises(UsageError, match="has no 'crop_siz'"):
        prepared([chat("what", image="a.png")], processor_kwargs={"crop_siz": 3})
    _, data = prepared([chat("what", image="ubuntu:24.04")], model_name=model_folder())
    assert "'image' is not used" in data.train.parts[0].findings.warnings[0]


def test_pixels_are_as_a_viewer_shows_them():
    def shown(image, *kind, **options):
        return np.asarray(decode(saved(image, *kind, **options), "it")).astype(int)

    upright, exif = picture(0), Image.Exif()
    exif[0x0112] = 6  # turn it clockwise to show it
    assert (shown(upright.rotate(90, expand=True), exif=exif) == np.asarray(upright)).all()
    assert (shown(upright.quantize()) == np.asarray(upright)).all()
    assert np.abs(shown(upright.convert("CMYK"), "JPEG", quality=100) - np.asarray(upright)).mean() < 2
    grey = np.array([[0, 100, 255]])
    for stored in (grey.astype("u1"), (257 * grey).astype("u2")):
        assert (shown(Image.fromarray(stored)) == grey[..., None]).all()
    clear = Image.fromarray(np.array([[[0, 0, 0, 0], [255, 0, 0, 255], [0, 0, 0, 128]]], dtype="u1"))
    assert shown(clear).tolist() == [[[255] * 3, [255, 0, 0], [127] * 3]]
    assert shown(Image.new("P", (1, 1)), "GIF", transparency=0).tolist() == [[[255] * 3]]

    twelve_bits = Image.fromarray(np.array([[0, 1600, 4095]], dtype="u2"))
    assert (shown(twelve_bits) == grey[..., None]).all()
    white, black, nothing = [255] * 4, [0, 0, 0, 255], [0] * 4
    for pixels, greys in [([white, nothing], [255, 0]), ([white, nothing, black], [255, 128, 0])]:
        assert shown(Image.fromarray(np.array([pixels], dtype="u1")))[0, :, 0].tolist() == greys

    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    red = Image.new("RGB", (1, 1), "red")
    assert shown(red, icc_profile=swapped).tolist() == [[[0, 0, 255]]]
    assert shown(red, icc_profile=b"damaged").tolist() == [[[255, 0, 0]]]


def test_further_pages_and_frames_make_a_bad_row_but_previews_do_not():
    def of_two(kind, **options):
        return decode(saved(picture(0), kind, save_all=True, append_images=[picture(1)], **options), "it")

    for kind in ("TIFF", "GIF", "PNG", "WEBP"):
        with pytest.raises(UsageError, match="has 2 pages or frames"):
            of_two(kind)
    assert of_two("MPO").size == picture(0).size
    assert of_two("TIFF", tiffinfo={254: 1}).tobytes() == picture(0).tobytes()


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("idefics3", "idefics3"),
        ("gemma3", "gemma3"),
        ("llava", "llava_next"),
        ("qwen2_vl", "qwen2_5_vl"),
        ("qwen3_vl", "qwen3_vl"),
    ],
)
def test_published_templates_give_the_processors_own_prompt(prepared, tmp_path, family, name):
    template = files("trl") / "chat_templates" / f"{name}.jinja"
    folder = tiny_vision.save(tmp_path / "model", family)
    picture(1, (30, 90)).save(tmp_path / "b.png")
    images = [{"type": "image", "path": str(tmp_path / name)} for name in ("a.png", "b.png")]
    row = chat([images[0], {"type": "text", "text": "or"}, images[1], {"type": "text", "text": "what?"}])
    _, data = prepared([row], model_name=folder, chat_template=template)
    (sequence,) = data.train.fetch([0])[0].sequences
    options = {"chat_template": template.read_text(), "tokenize": True, "add_generation_prompt": True}
    (expected,) = tiny_vision.load_processor(folder).apply_chat_template(row["messages"][:1], **options)
    assert sequence.ids[: len(expected)] == list(expected) and not any(sequence.scored[: len(expected)])
